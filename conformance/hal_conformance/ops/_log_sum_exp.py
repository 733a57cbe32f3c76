"""Judging a result named lse, which is float32 whatever the op's dtype, and -inf where there is no key."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from hal_conformance._jobs import Call, Outcome
from hal_conformance._oracle.compare import Comparer, Expected
from hal_conformance._oracle.values import Findings

_EMPTY = -1e4  # stands for -inf, far from any other value


class LogSumExpComparer(Comparer):
    def result_dtype(self, call: Call, name: str) -> torch.dtype:
        return torch.float32 if name == "lse" else super().result_dtype(call, name)

    def compare_results(self, found: Findings, call: Call, outcome: Outcome, expected: Expected, rows: slice) -> None:
        if "lse" in outcome.results:
            got, want = outcome.results["lse"], expected.values["lse"]
            empty = want == -torch.inf
            # An empty softmax must give -inf itself, as a merge looks for that.
            got = torch.where(empty[rows], torch.where(got == -torch.inf, _EMPTY, 0), got)
            moved = {name: value.masked_fill(empty, 0) for name, value in expected.sensitivity.items() if name == "lse"}
            outcome = replace(outcome, results=outcome.results | {"lse": got})
            expected = Expected(
                expected.values | {"lse": want.masked_fill(empty, _EMPTY)}, expected.sensitivity | moved
            )
        super().compare_results(found, call, outcome, expected, rows)

    def size(self, call: Call, name: str, want: Tensor) -> Tensor:
        """An error in a logarithm is a relative one, so only float32's own rounding grows with its size."""
        if name != "lse":
            return super().size(call, name, want)
        if call.rounds_scores:
            return 1 + want.abs()
        return 1 + want.abs() * (torch.finfo(torch.float32).eps / torch.finfo(call.build.spec.dtype).eps)
