"""The cases of `--model` and `--replay`, whose specs come from the user and not from a kernel's claims."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import hal
from hal.ops.registry import sample_of
from hal.vendor import Claims
from hal_conformance._cases import Case, Effort
from hal_conformance._plan import Plan, with_parts
from hal_conformance._saved_call import read_call
from hal_conformance._scope import Scope

# Of weights, over what the effort allows a usual case. The reference holds them in float32, several times over.
_LARGER, _LARGER_IF_FULL = 8, 128


def plan_of_model(capabilities: hal.Capabilities, effort: Effort, model: str, *, full: bool) -> Plan:
    """A case for each different spec of the model, on the kernel that the backend would choose."""
    from hal.models import model_specs

    specs = model_specs(model)
    if specs.not_covered:
        raise hal.Unsupported(f"{model} is not covered: {'; '.join(specs.not_covered)}")
    roles = {spec: role for layer in (*specs.layers, specs.final) for role, spec in layer.items()}
    plan, counts = Plan(), Counter[str]()
    most = effort.weight_elements * (_LARGER_IF_FULL if full else _LARGER)
    for wanted, role in roles.items():
        spec, claims = _chosen(capabilities, wanted)
        counts[role] += 1
        variant = role if counts[role] == 1 else f"{role}-{counts[role]}"
        small = sample_of(spec).narrowed(spec, most, lambda other, claims=claims: not claims.objections(other))  # type: ignore[misc]
        if small != spec:
            plan.notes.append(f"The matrices of {variant} were narrowed{'' if full else '; --full narrows fewer'}.")
        claims = with_parts(Scope(capabilities, claims, effort), small)
        plan.cases.append(Case("model", variant, claims, capabilities.target, effort, small))
    return plan


def plan_of_replay(capabilities: hal.Capabilities, effort: Effort, file: Path) -> Plan:
    """The saved call, on its own kernel if this backend has that, and otherwise on the one that it would choose."""
    build = read_call(file).build
    own = (claims for claims in capabilities.kernels if (claims.op, claims.name) == (build.spec.op, build.kernel))
    claims = next((claims for claims in own if not claims.objections(build.spec)), None)
    claims = claims or _chosen(capabilities, build.spec)[1]
    return Plan([Case("model", "replay", claims, capabilities.target, effort, build.spec, extra={"file": file})])


def _chosen(capabilities: hal.Capabilities, spec: Any) -> tuple[Any, Claims]:
    spec = spec._settled(capabilities)
    if not (support := capabilities.supports(spec)):
        raise hal.Unsupported(f"{capabilities.backend} cannot run {spec!r}: {'; '.join(support.reasons)}")
    return spec, next(
        claims for claims in capabilities.kernels if (claims.op, claims.name) == (spec.op, support.kernel)
    )
