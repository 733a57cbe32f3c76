"""From a backend's capabilities to its cases."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import get_args

import hal
from hal.core.limits import FiniteSlots
from hal.vendor import Claims
from hal_conformance._cases import EFFORTS, Case, Effort
from hal_conformance._checks import all_checks, checks_of
from hal_conformance._scope import Scope
from hal_conformance._suite import find_suite

CLAIMS_CHECK = "claims"


@dataclass
class Plan:
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def make_plan(
    capabilities: hal.Capabilities,
    effort: Effort,
    *,
    full: bool,
    world_size: int,
    ops: Collection[str] = (),
    patterns: Collection[str] = (),
) -> Plan:
    """Cases that `patterns` plainly rule out are not derived; the caller still has to match the rest."""
    plan = Plan()
    known = {*all_checks(), *(claims.op for claims in capabilities.kernels)}
    for claims in capabilities.kernels:
        if ops and claims.op not in ops:
            continue
        if find_suite(claims.op) is None:
            plan.notes.append(f"{claims.op} kernel {claims.name} did not run: its op has no conformance suite")
            continue
        checks = [name for name in (*checks_of(claims.op), CLAIMS_CHECK) if _may_match(claims, name, known, patterns)]
        if not checks:
            continue
        scope = Scope(capabilities, claims, effort if claims.native else _one_less(effort), world_size, full)
        cases = _cases(scope, checks, full)
        is_untested = not cases and not scope.each_value
        if is_untested and _needs_ranks(scope):
            plan.notes.append(f"{claims.op} kernel {claims.name} did not run: it needs a --world-size that it claims")
        elif is_untested:
            cases = [Case(CLAIMS_CHECK, "", claims, capabilities.target, scope.effort)]
        plan.cases += cases
    return plan


def _may_match(claims: Claims, check: str, known: set[str], patterns: Collection[str]) -> bool:
    others = known - {claims.op, claims.name, check}
    return not patterns or any(others.isdisjoint(pattern.split("/")) for pattern in patterns)


def _one_less(effort: Effort) -> Effort:
    """The portable tier is the same code on every backend; what is new is the device under it."""
    levels = list(EFFORTS.values())
    return levels[max(levels.index(effort) - 1, 0)]


def _needs_ranks(scope: Scope) -> bool:
    return not all(scope.space.admits(*pair) for pair in scope.suite.single_rank.items())


def _cases(scope: Scope, checks: Collection[str], full: bool) -> list[Case]:
    cases, target = [], scope.capabilities.target
    for check in checks_of(scope.claims.op).values():
        if check.name in checks and (full or not check.full):
            scope.turn = check.turn
            variants = list(check.source(scope))
            variants += scope.suite.more_variants(scope, check.name, [(spec, extra) for _, spec, extra in variants])
            for index, (variant, spec, extra) in enumerate(variants):
                claims, ranks = with_parts(scope, spec), scope.world_size if "grid" in extra else 1
                cases.append(Case(check.name, variant, claims, target, scope.effort, spec, index, extra, ranks))
    return cases


def with_parts(scope: Scope, spec: object) -> Claims:
    """A composed kernel switches path wherever one of its parts does, and needs what they need."""
    chosen = {(part.op, part.kernel) for part in scope.parts(spec).values()}
    kernels = [scope.claims, *(k for k in scope.capabilities.kernels if (k.op, k.name) in chosen)]
    switches = tuple(sorted({switch for kernel in kernels for switch in kernel.switches}))
    finite_slots = max((kernel.finite_slots for kernel in kernels), key=get_args(FiniteSlots).index)
    needs = {"host_lengths": any(kernel.host_lengths for kernel in kernels), "finite_slots": finite_slots}
    return scope.claims.model_copy(update={"switches": switches, **needs})
