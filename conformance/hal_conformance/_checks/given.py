"""Checks whose specs the user gives, so the plan of a whole backend has none of their cases."""

from hal_conformance._checks.registry import EVERY_OP, Calls, Variants, check
from hal_conformance._draw import Draw
from hal_conformance._scope import Scope


def _given(scope: Scope) -> Variants:
    return iter(())


@check(EVERY_OP, _given)
def model(draw: Draw) -> Calls:
    """A spec of the model that `--model` names: one token, and each of the kernel's paths."""
    yield draw.call(1)
    yield from draw.calls(37)
