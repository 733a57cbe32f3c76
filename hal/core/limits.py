"""Limits as data, and the one function that turns a declaration and a spec into reasons."""

import sys
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from hal.core.spec import Option, Spec
from hal.core.types import Count, Model, Scalar

FiniteSlots = Literal["seen", "sequence", "all"]
GraphLevel = Literal["none", "decode", "any"]
NEWEST = sys.maxsize  # as a revision: for the code that is released together with the specs


class Limit(Model):
    """The values of one trait that a kernel takes. With no field set, it takes them all."""

    one_of: tuple[Scalar, ...] | None = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    multiple_of: Count | None = None
    note: str = Field("", description="Why the limit exists; shown with the reason.")

    def admits(self, value: Scalar) -> bool:
        if self.one_of is not None and value not in self.one_of:
            return False
        if self.minimum is None and self.maximum is None and self.multiple_of is None:
            return True
        return (
            isinstance(value, int | float)
            and (self.minimum is None or value >= self.minimum)
            and (self.maximum is None or value <= self.maximum)
            and (self.multiple_of is None or value % self.multiple_of == 0)
        )

    def __str__(self) -> str:
        terms = [] if self.one_of is None else [", ".join(map(str, self.one_of)) or "none"]
        bounds = {"multiples of": self.multiple_of, "from": self.minimum, "up to": self.maximum}
        terms += [f"{words} {bound}" for words, bound in bounds.items() if bound is not None]
        return (" ".join(terms) or "any") + (f" ({self.note})" if self.note else "")


ANY = Limit()


def one_of(*values: Scalar, note: str = "") -> Limit:
    return Limit(one_of=values, note=note)


def all_options(spec_type: type[Spec[Any]], *, revision: int = 1) -> dict[str, Limit]:
    """Limits that opt into every option and value that an op had at `revision`. Those added later stay off."""
    limits = {}
    for name, option in spec_type.options.items():
        if option.revision <= revision:
            values = [value for value in option.choices or () if option.revision_of(value) <= revision]
            limits[name] = one_of(*values) if option.choices else ANY
    return limits


class Claims(Model):
    """What one kernel says it can do. Selection, `hal check`, the docs and the conformance cases all read this."""

    op: str
    name: str
    limits: dict[str, Limit] = Field(
        description="By trait. An unlisted size is free; an unlisted option must be plain."
    )
    graph: GraphLevel = Field("none", description="Which batches it can be captured for.")
    switches: tuple[Count, ...] = Field((), description="Token counts n such that n and n + 1 take different paths.")
    batch_invariant: bool = Field(False, description="A row's bits do not depend on the rest of the batch.")
    host_lengths: bool = Field(False, description="It reads a batch's lengths on the host.")
    proven: bool = Field(False, description="It passed conformance on this device and SDK, so it needs no trial.")
    native: bool = Field(True, description="False for the portable tier.")
    composed: bool = Field(False, description="It runs the spec's parts, each with a kernel of its own.")
    finite_slots: FiniteSlots = Field(
        "seen",
        description="The cache slots that must hold finite values, as it may multiply them by zero: "
        "those that a query sees, all of its sequence's, or all.",
    )

    def objections(self, spec: Spec[Any]) -> list[str]:
        """Every reason why this kernel cannot run `spec`."""
        reasons = []
        for trait, value in spec.traits().items():
            option = spec.options.get(trait)
            limit = self.limits.get(trait)
            if limit is None:
                limit = ANY if option is None else one_of(option.plain)
            if not takes(limit, option, value):
                reasons.append(f"{trait} is {value}; supported: {limit}")
        if spec.capture and self.graph == "none":
            reasons.append("capture is True; this kernel cannot be captured")
        return reasons


def takes(limit: Limit, option: Option | None, value: Scalar) -> bool:
    if option is None:
        return limit.admits(value)
    if limit.admits(value):
        # An open limit was written before a later value existed, so that has to be listed.
        return limit.one_of is not None or value not in option.added
    superset = option.superset
    if superset is None or not limit.admits(superset):
        return False
    return option.revision_of(value) <= option.revision_of(superset)


def check_limits(kernel: str, spec_type: type[Spec[Any]], limits: Mapping[str, Limit]) -> None:
    """Refuse a declaration that would silently claim something other than its author meant."""
    known = [*spec_type.sizes, *spec_type.options]
    for trait, limit in limits.items():
        if trait not in known:
            raise ValueError(f"kernel {kernel} limits {trait!r}; {spec_type.op} has the traits {', '.join(known)}")
        if not isinstance(limit, Limit):
            raise TypeError(
                f"kernel {kernel}: the limit on {trait} is {limit!r}; expected a Limit, such as one_of(...)"
            )
        choices = spec_type.options[trait].choices if trait in spec_type.options else None
        if choices and isinstance(choices[-1], str) and (limit.one_of is None or set(limit.one_of) - set(choices)):
            raise ValueError(f"kernel {kernel} must list its {trait} values with one_of, out of {choices}")
    if "dtype" in spec_type.options and "dtype" not in limits:
        raise ValueError(f"kernel {kernel} must list its dtypes, such as limits={{'dtype': one_of('bfloat16')}}")
