"""The oracle's side of a case: make its job, compute what should come back, and judge what did."""

from __future__ import annotations

import pickle
from dataclasses import replace
from typing import Any

import torch

from hal.ops.registry import sample_of
from hal_conformance._cases import Case
from hal_conformance._checks import checks_of
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Outcome
from hal_conformance._oracle.compare import Expected
from hal_conformance._oracle.reference import expect, measure_sensitivity
from hal_conformance._oracle.traces import compare_traces
from hal_conformance._oracle.values import Findings
from hal_conformance._pickling import dumps, same_bits
from hal_conformance._saved_call import read_call
from hal_conformance._suite import Suite, suite_of

# Between these shares of its tolerance, a result gets this many rounds of jitter. A few may come out low by chance,
# but six do not come out ten times too low, and no rounding explains a million.
_ROUNDS = ((0.6, 1e6, 2), (10, 1e6, 6), (0.8, 10, 24))


class Oracle:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._calls: list[Call] = []
        self._host_lengths = False
        self._expected: dict[Call, Expected] = {}

    def prepare(self, case: Case, seed: int) -> list[bytes]:
        """The job of each rank."""
        if "file" in case.extra:
            calls = self._calls = [read_call(case.extra["file"])]
            calls[0].build.kernel = case.claims.name
        else:
            calls = self._calls = list(checks_of(case.claims.op)[case.check].make(Draw(case, seed)))
            for call in calls:
                # Another kernel's own cases hold it to its own claims.
                is_other = (call.build.spec.op, call.build.kernel) != (case.claims.op, case.claims.name)
                if call.pools and (case.claims.finite_slots == "all" or is_other):
                    sample: Any = sample_of(call.build.spec)
                    call.pools = sample.without_nan(call.pools)
        self._host_lengths = case.claims.host_lengths
        if not calls:
            raise ValueError(f"{case.id} makes no call")
        if case.world_size == 1:
            return [dumps(calls)]
        return [dumps(_job_of_rank(calls, rank)) for rank in range(case.world_size)]

    def compute(self) -> None:
        self._expected = expect(self._calls)

    def judge(self, replies: dict[int, bytes]) -> Findings:
        total = Findings()
        for rank, reply in sorted(replies.items()):
            outcomes: dict[Call, Outcome] = dict(zip(self._calls, pickle.loads(reply), strict=False))
            compared = self._compare(outcomes, rank)
            for number, (call, outcome) in enumerate(outcomes.items(), 1):
                found = compared.get(call, Findings())
                if found.error is not None:
                    total.measured(found.error)
                problems = outcome.problems + found.problems or _changed_bits(call, outcomes)
                problems = problems or self._stray_launch(call, outcome)
                where = f"call {number} of {len(self._calls)} ({_title(call)})"
                if call.build.grid != (1, 1):
                    where = f"rank {rank}, {where}"
                total.problems += [f"{where}: {problem}" for problem in problems]
            for build in dict.fromkeys(call.build for call in outcomes if call.mode == "trace" and not total.problems):
                traced = [pair for pair in outcomes.items() if pair[0].build is build]
                total.problems += compare_traces(traced, self._host_lengths)
        return total

    def judge_recorded(self, recorded: bytes) -> list[Findings]:
        """Calls that a model has made, with their outcomes."""
        calls, outcomes = pickle.loads(recorded)
        self._expected = expect(calls)
        compared = self._compare(dict(zip(calls, outcomes, strict=True)), 0)
        return [compared.get(call, Findings(outcome.problems)) for call, outcome in zip(calls, outcomes, strict=True)]

    def _stray_launch(self, call: Call, first: Outcome) -> list[str]:
        """Other bits are no fault, since a kernel may sum in any order. Other values are."""
        if first.stray is None:
            return []
        number, outcome = first.stray
        problems = self._compare({call: outcome}, 0)[call].problems
        return [f"launch {number} is wrong where the first was right; suspect a race: {text}" for text in problems]

    def _compare(self, outcomes: dict[Call, Outcome], rank: int) -> dict[Call, Findings]:
        """Sensitivity takes most of the time and only widens a tolerance, so it is measured only where it matters."""

        def findings(calls: list[Call]) -> dict[Call, Findings]:
            return {c: _suite(c).compare(c, outcomes[c], self._expected[c], c.rows_of_rank(rank)) for c in calls}

        found = findings([call for call, outcome in outcomes.items() if outcome.results and call in self._expected])
        for least, most, rounds in _ROUNDS:
            measurable = (c for c in found if _suite(c).has_sensitivity and not _suite(c).assumes_sensitivity(c))
            if doubtful := [call for call in measurable if least < (found[call].error or 0) <= most]:
                measure_sensitivity(doubtful, self._expected, rounds)
                found |= findings(doubtful)
        return found


def _suite(call: Call) -> Suite:
    return suite_of(call.build.spec.op)


def _job_of_rank(calls: list[Call], rank: int) -> list[Call]:
    builds = {build: suite_of(build.spec.op).build_of_rank(build, rank) for build in {call.build for call in calls}}
    job = []
    for call in calls:
        inputs = {name: value[call.rows_of_rank(rank)] for name, value in call.inputs.items()}
        job.append(replace(call, build=builds[call.build], inputs=inputs))
    return job


def _title(call: Call) -> str:
    views = [(call.view, call.only or "inputs"), (call.build.view, call.build.only or "weights")]
    notes = [] if call.mode == "eager" else [str(call.mode)]
    notes += [f"{view} {what}" for view, what in views if view != "plain"]
    return ", ".join([call.label, *notes])


def _changed_bits(call: Call, outcomes: dict[Call, Outcome]) -> list[str]:
    if call.same_bits_as is None:
        return []
    whole, first = call.same_bits_as
    return [
        f"{name} differs in its bits from rows {first} to {first + len(alone) - 1} of ({whole.label}), by up to "
        f"{float((alone.double() - among.double()).abs().max()):.3g}, though the kernel claims batch invariance"
        for name, alone in outcomes[call].results.items()
        if not same_bits(alone, among := outcomes[whole].results[name][first:][: len(alone)])
    ]
