"""The record of one run."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from hal.vendor import Target

Status = Literal["passed", "failed", "waived", "skipped"]
_WORST_FIRST: tuple[Status, ...] = ("failed", "waived", "passed", "skipped")


class Result(BaseModel):
    """One case."""

    model_config = ConfigDict(frozen=True)

    id: str
    op: str
    kernel: str
    parts: dict[str, str] = Field({}, description="For a composed kernel: the kernel that ran each part.")
    native: bool = Field(description="False if any of it ran on the portable tier.")
    check: str
    features: tuple[str, ...] = Field(description="The spec's dtype and options, such as 'quant=w8a8'.")
    spec: dict[str, Any] | None
    status: Status
    error: float | None = Field(description="The worst error as a share of its tolerance; above 1 fails.")
    problems: tuple[str, ...] = ()
    waiver: str | None = Field(None, description="The reason given by the waiver that covers it.")
    reproduce: str
    seconds: float

    def describe(self) -> str:
        """The failure, for a person."""
        lines = list(self.problems)
        if self.spec:
            lines.append(f"spec: {_show(self.spec)}")
        if self.parts:
            lines.append(f"parts: {', '.join(f'{role} by {kernel}' for role, kernel in self.parts.items())}")
        return "\n".join([*lines, f"reproduce: {self.reproduce}"])


class Cell(BaseModel):
    """All the cases of one kernel that have one feature, or that belong to one check."""

    backend: str
    evidence: str
    op: str
    kernel: str
    native: bool
    kind: Literal["feature", "check"]
    feature: str
    status: Status
    cases: int
    passed: int
    error: float | None


class Report(BaseModel):
    """Truthy if at least one case passed and none failed, and the run was not interrupted."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    backend: str
    target: Target
    versions: dict[str, str]
    seed: int
    tier: Literal["default", "full"]
    effort: str
    world_size: int
    command: str
    started: str
    seconds: float
    notes: tuple[str, ...] = Field((), description="How the plan was scaled, and waivers that are no longer needed.")
    interrupted: bool = False
    results: tuple[Result, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        statuses = {result.status for result in self.results}
        return "passed" in statuses and "failed" not in statuses and not self.interrupted

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        """Passes are split into native and fallback."""
        found = Counter(
            r.status if r.status != "passed" else "native" if r.native else "fallback" for r in self.results
        )
        return {name: found[name] for name in ("native", "fallback", "failed", "waived", "skipped")}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def matrix(self) -> list[Cell]:
        groups: dict[tuple[Any, ...], list[Result]] = {}
        for result in self.results:
            for column in (*(("feature", feature) for feature in result.features), ("check", result.check)):
                groups.setdefault((result.op, result.kernel, result.native, *column), []).append(result)
        return [
            Cell(
                backend=self.backend,
                evidence=self.target.evidence,
                **dict(zip(("op", "kernel", "native", "kind", "feature"), key, strict=True)),
                status=min((result.status for result in results), key=_WORST_FIRST.index),
                cases=len(results),
                passed=sum(result.status == "passed" for result in results),
                error=max((result.error for result in results if result.error is not None), default=None),
            )
            for key, results in groups.items()
        ]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def summary(self) -> str:
        counts = self.counts
        why = "" if counts["failed"] else ", as it was interrupted" if self.interrupted else ", as nothing passed"
        verdict = "passed" if self else f"FAILED{why}"
        others = "".join(f", {counts[name]} {name}" for name in ("failed", "waived", "skipped") if counts[name])
        return (
            f"{self.backend} on {self.target.chip} ({self.target.evidence}) {verdict}: {counts['native']} native and "
            f"{counts['fallback']} fallback cases passed{others}, in {self.seconds:.0f} s"
        )

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        failures = [f"FAILED {result.id}\n  " + result.describe().replace("\n", "\n  ") for result in self.failures]
        return "\n".join([*failures, *self.notes, self.summary])

    __repr__ = __str__  # what pytest shows for `assert report`

    def to_html(self, *others: Report) -> str:
        """One self-contained page. With `others`, it sets several backends side by side."""
        from hal_conformance._formats.html import render

        return render([self, *others])

    def to_junit(self) -> str:
        from hal_conformance._formats.junit import render

        return render(self)


def _show(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{n}=({_show(f)})" if isinstance(f, dict) else f"{n}={f}" for n, f in value.items())
