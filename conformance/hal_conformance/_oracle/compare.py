"""Holding one call's results and pools against the reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

import hal
from hal.ops.registry import sample_of
from hal_conformance._jobs import Call, Outcome, Tensors
from hal_conformance._oracle.values import Findings, compare_values, extent
from hal_conformance._pickling import bits_of
from hal_conformance._tolerances import tolerance, unit_of

# Stands in for a measured sensitivity: above that of an expert on random inputs, per size of its result.
_USUAL_SENSITIVITY = 2.5


@dataclass
class Expected:
    """Results and pools by name, with each element's change per unit of relative jitter in the inputs."""

    values: Tensors
    sensitivity: Tensors = field(default_factory=dict)


@cache
def reference() -> hal.Backend:
    return hal.get_backend("reference", strict=True)  # the portable tier must never judge itself


class Comparer:
    """The judging half of a `Suite`."""

    chain: ClassVar[str] = "short chain"
    """The tolerance that suits how many stages the op rounds in."""
    exact: ClassVar[tuple[str, ...]] = ()
    """Inputs and weights that are not jittered, as a choice must not move with the jitter."""
    has_sensitivity: ClassVar[bool] = True
    pool_axes: ClassVar[Mapping[str, str]] = {}
    """What messages call the axes of each of the pool's tensors."""
    copied: ClassVar[tuple[str, ...]] = ()
    """The pool's tensors that hold inputs as they came."""

    def build_reference(self, spec: Any, weights: Tensors) -> Any:
        """What is called in place of the op, with float32 tensors, to get the right results."""
        return reference().build(spec, **weights)

    def compare(self, call: Call, outcome: Outcome, expected: Expected, rows: slice) -> Findings:
        """`rows` are those of the call that this rank holds."""
        found = Findings()
        for name, got in outcome.results.items():
            dtype, shape = self.result_dtype(call, name), expected.values[name][rows].shape
            if (got.dtype, got.shape) != (dtype, shape):
                found.problems.append(f"{name} is {got.dtype} {list(got.shape)}; expected {dtype} {list(shape)}")
        if not found.problems:
            self.compare_results(found, call, outcome, expected, rows)
            if outcome.pools and not call.chained:
                self._compare_pools(found, call, outcome, expected)
        return found

    def result_dtype(self, call: Call, name: str) -> torch.dtype:
        return sample_of(call.build.spec).dtype

    def judged_rows(self, call: Call) -> Tensor:
        judged = torch.ones(call.tokens, dtype=torch.bool)
        judged[call.ignored_rows] = False
        return judged

    def compare_results(self, found: Findings, call: Call, outcome: Outcome, expected: Expected, rows: slice) -> None:
        judged = self.judged_rows(call)[rows]
        for name, got in outcome.results.items():
            allowed = self.allowed(call, name, expected)[rows]
            axes = "token, head, dim" if got.dim() == 3 else "token, column"
            compare_values(found, name, axes, got, expected.values[name][rows], allowed, judged)

    def assumes_sensitivity(self, call: Call) -> bool:
        """Whether a usual sensitivity stands in for the call's own, which jitter would overstate."""
        return call.cancels

    def allowed(self, call: Call, name: str, expected: Expected) -> Tensor:
        """The error that each element of a result or a pool may have."""
        spec, size = call.build.spec, self.size(call, name, expected.values[name].double())
        sensitivity = size * _USUAL_SENSITIVITY if self.assumes_sensitivity(call) else 0
        if (moved := expected.sensitivity.get(name)) is not None:
            sensitivity = (moved + self.row_rms(name, moved)) / 2
        allowed = unit_of(spec) * (tolerance(self.chain) * size + tolerance("sensitivity") * sensitivity)
        is_half = "float16" in (spec.traits().get("dtype"), spec.traits().get("state_dtype"))
        return allowed + tolerance("underflow" if is_half else "flush")

    def allowed_in_pool(self, call: Call, name: str, want: Tensor, expected: Expected) -> Tensor:
        """`want` is the values that the reference's pool stands for."""
        if name in self.copied:
            return torch.full_like(want, torch.finfo(torch.float32).tiny)
        return self.allowed(call, name, expected)

    def size(self, call: Call, name: str, want: Tensor) -> Tensor:
        return want.abs() + self.row_rms(name, want)

    def row_rms(self, name: str, values: Tensor) -> Tensor:
        return values.square().mean(-1, keepdim=True).sqrt()

    def _compare_pools(self, found: Findings, call: Call, outcome: Outcome, expected: Expected) -> None:
        sample: Any = sample_of(call.build.spec)
        values, wanted = sample.decoded(outcome.pools), sample.decoded(expected.values)
        for name, got in outcome.pools.items():
            if not got.numel():
                continue
            title, axes = f"{sample.pool_name}.{name}", self.pool_axes[name]
            index = sample.written(name, call.sequences)
            written = torch.zeros(got.shape[: len(index)], dtype=torch.bool)
            written[index] = True
            differs = (bits_of(got) != bits_of(call.pools[name])).reshape(*written.shape, -1).any(-1)
            if (changed := torch.from_numpy(differs) & ~written).any():
                found.problems.append(f"{title} changed where the batch writes nothing: {extent(changed, axes)}")
            if name not in values:  # scales are judged through the values that they give
                continue
            if name in self.copied and torch.equal(values[name][index].float(), wanted[name][index].float()):
                continue  # exact, as it nearly always is, so it needs no tolerance
            allowed = self.allowed_in_pool(call, name, wanted[name], expected)
            compare_values(found, title, axes, values[name], wanted[name], allowed, written)
