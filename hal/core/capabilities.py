"""A backend's description of itself, and the choice of kernel that follows from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from pydantic import Field, JsonValue

from hal.core.errors import InvalidInput
from hal.core.limits import Claims, GraphLevel
from hal.core.spec import Spec
from hal.core.terminal import printable
from hal.core.types import FLOAT_DTYPES, CacheLayout, Count, Model, Scalar

Evidence = Literal["device", "interpreted", "emulated"]
ValueT = TypeVar("ValueT", bound=Scalar)
_GRAPH_LEVELS: tuple[GraphLevel, ...] = get_args(GraphLevel)


class Target(Model):
    """The device and SDK that a plugin found, or is emulating."""

    device: str = Field(description="Where tensors live, such as 'npu:0'.")
    chip: str
    sdk: str = Field("", description="Names and versions of the libraries that the kernels call.")
    evidence: Evidence = Field("device", description="How results are obtained here.")
    features: tuple[str, ...] = Field((), description="Whatever else the plugin's kernels depend on.")
    dtypes: tuple[str, ...] = Field(tuple(FLOAT_DTYPES), description="Others are refused, by the portable tier too.")
    cache_layout: CacheLayout = Field("token_major", description="Used where an attention spec names none.")
    block_size: Count = Field(16, description="Used where an attention spec names none.")
    collective: str = Field("gloo", description="The torch.distributed backend.")
    gaps: dict[str, str] = Field({}, description="By op: why native kernels are missing.")
    emulation: dict[str, JsonValue] = Field({}, description="The options that `emulate` was given.")


class Support(Model):
    """Whether a spec can run, and how. Truthy if it can."""

    op: str
    kernel: str | None = None
    native: bool = False
    verified: bool = Field(False, description="The kernel is proven on this device, or passed its trial.")
    graph: GraphLevel = "none"
    evidence: Evidence | Literal["declared"] = Field("declared", description="declared: not yet seen to run there.")
    reasons: tuple[str, ...] = Field((), description="Why each better kernel declined, those of the parts included.")
    parts: dict[str, Support] = {}  # noqa: RUF012

    def __bool__(self) -> bool:
        return self.kernel is not None

    def __str__(self) -> str:
        tier = "native" if self.native else "fallback"
        verdict = f"{self.kernel} ({tier}, {self.evidence})" if self else "unsupported"
        return printable("\n  ".join([f"{self.op}: {verdict}", *self.reasons]))


class Verdict(NamedTuple):
    """What a trial showed of an unproven kernel; neither field is set before one has run."""

    passed: bool = False
    failure: str | None = None


Judge = Callable[[Claims, Spec[Any]], Verdict]


class Capabilities(Model):
    """Everything needed to choose kernels. A saved copy answers without the hardware or its SDK."""

    format_version: Literal[1] = 1
    backend: str
    target: Target
    kernels: tuple[Claims, ...] = Field(description="In order of preference, the portable tier last.")

    def supports(self, spec: Spec[Any], *, strict: bool = False) -> Support:
        """The kernel that `build` would take, trials aside. With `strict`, a fallback does not count."""
        return select(self, settle(self, spec), strict=strict, judge=lambda claims, spec: Verdict())

    def _preferred(self, op: str, option: str, *values: ValueT) -> ValueT:
        """The first of an option's values that the op's best native kernel lists, or else the first, the plain one."""
        best = next((claims for claims in self.kernels if claims.op == op and claims.native), None)
        limit = best.limits.get(option) if best else None
        return next((value for value in values if limit and limit.admits(value)), values[0])


def settle(capabilities: Capabilities, spec: Spec[Any]) -> Spec[Any]:
    if not isinstance(spec, Spec):
        raise InvalidInput(f"spec is {type(spec).__name__}; expected a spec, such as hal.ExpertsSpec")
    return spec._settled(capabilities)


def select(
    capabilities: Capabilities, spec: Spec[Any], *, strict: bool, judge: Judge, only: str | None = None
) -> Support:
    """Take the first kernel that fits, and keep the objections of those before it."""
    target = capabilities.target
    answer = Support(op=spec.op, evidence="declared" if target.evidence == "device" else target.evidence)
    dtype = spec.traits().get("dtype")
    if dtype is not None and dtype not in target.dtypes:
        reason = f"{capabilities.backend}: dtype is {dtype}; supported on {target.chip}: {', '.join(target.dtypes)}"
        return answer.model_copy(update={"reasons": (reason,)})

    reasons: list[str] = []
    parts: dict[str, Support] = {}
    for claims in capabilities.kernels:
        if claims.op != spec.op or only not in (None, claims.name):
            continue
        objections = claims.objections(spec)
        if claims.composed and not spec.parts():
            continue
        if not claims.native and not claims.composed:
            reasons += _missing_native(capabilities, spec.op, reasons)
            if strict:
                objections.append("strict is True, which rules out the fallback")
        verdict = Verdict(passed=claims.proven) if objections or claims.proven else judge(claims, spec)
        if verdict.failure:
            objections.append(f"failed its trial: {verdict.failure}")
        reasons += [f"{capabilities.backend} {spec.op} kernel {claims.name}: {text}" for text in objections]
        if objections:
            continue
        if claims.composed:
            parts = {
                role: select(capabilities, part, strict=strict, judge=judge) for role, part in spec.parts().items()
            }
            reasons += [reason for part in parts.values() for reason in part.reasons]
            if not all(parts.values()):
                break
        found = {
            "kernel": claims.name,
            "native": all(part.native for part in parts.values()) if claims.composed else claims.native,
            "verified": verdict.passed and all(part.verified for part in parts.values()),
            "graph": min([claims.graph, *(part.graph for part in parts.values())], key=_GRAPH_LEVELS.index),
        }
        # The portable tier needs no trial, yet has run only on CPUs.
        if found["verified"] and (found["native"] or target.device == "cpu"):
            found["evidence"] = target.evidence
        answer = answer.model_copy(update=found)
        break
    if not answer and not reasons:
        reasons.append(f"{capabilities.backend}: no {spec.op} kernel fits")
    return answer.model_copy(update={"reasons": tuple(dict.fromkeys(reasons)), "parts": parts})


def _missing_native(capabilities: Capabilities, op: str, reasons: list[str]) -> list[str]:
    if gap := capabilities.target.gaps.get(op):
        return [f"{capabilities.backend} {op}: {gap}"]
    return [] if reasons else [f"{capabilities.backend} {op}: no native kernel is offered"]
