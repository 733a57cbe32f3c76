"""Property-based cases: hypothesis draws specs and calls from a kernel's claims."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, assume, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import HypothesisException

from hal.ops.registry import sample_of
from hal_conformance._cases import Case
from hal_conformance._scope import Scope

_VIEWS = ("plain", "mixed", "rows", "inner", "offset", "columns", "transposed")
# Each step of shrinking is a round trip to the device.
_SHRINK_STEPS = 30


class _Falsified(Exception):
    pass


def explore(case: Case, scope: Scope, run_seed: int, fails: Callable[[Case], bool]) -> None:
    """Call `fails` on drawn cases. After a failure, each later one that fails is smaller."""
    shapes = scope.suite.awkward[: case.effort.shapes][:6]
    sizes = {name: st.integers(1, max(shape[name] for shape in shapes)) for name in shapes[0]}
    options = {name: st.sampled_from(values) for name, values in scope.space.options.items() if values}
    calls = {
        "seed": st.integers(0, 1000),
        "tokens": st.integers(1, min(case.effort.tokens, 80)),
        "padding": st.integers(0, 3),
        "decode": st.booleans(),
        "source": st.sampled_from(sample_of(case.spec).sources),
        "inputs": st.sampled_from(_VIEWS),
        "weights": st.sampled_from(_VIEWS),
    }
    verdicts: dict[str, bool] = {}

    @seed(run_seed)
    @settings(
        max_examples=case.effort.examples,
        derandomize=False,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        verbosity=Verbosity.quiet,
    )
    @given(st.fixed_dictionaries(sizes | options), st.fixed_dictionaries(calls))
    def holds(wishes: dict[str, Any], call: dict[str, Any]) -> None:
        spec = scope.space.solve(wishes, salt=call["seed"])
        assume(spec is not None)
        key, seen = repr((spec, call)), list(verdicts.values())
        if key not in verdicts and (True not in seen or len(seen) - seen.index(True) < _SHRINK_STEPS):
            verdicts[key] = fails(replace(case, spec=spec, index=call["seed"], extra=call))
        if verdicts.get(key):
            raise _Falsified

    with suppress(_Falsified, HypothesisException):
        holds()
