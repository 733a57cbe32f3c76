"""A vendor's list of known failures."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from hal import InvalidInput
from hal.core.files import read_text
from hal_conformance._cases import Case, matches
from hal_conformance._report import Result

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FORMAT_VERSION = 1
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Waiver(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    case: Text
    reason: Text
    when: dict[str, bool | int | float | str] = {}

    def covers(self, case_id: str, traits: dict[str, Any]) -> bool:
        return matches(case_id, self.case) and all(traits.get(name) == value for name, value in self.when.items())

    def could_cover(self, case: Case) -> bool:
        return self.covers(case.id, case.spec.traits() if case.spec else {})


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: int
    waiver: list[Waiver] = []


def load_waivers(path: Path | str) -> list[Waiver]:
    try:
        document = tomllib.loads(read_text(Path(path)))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"waiver file {path} is not valid TOML: {error}") from None
    if (version := document.get("format_version")) != _FORMAT_VERSION:
        found = "no format_version" if version is None else f"format_version {version!r}"
        raise InvalidInput(f"waiver file {path} has {found}; this hal reads `format_version = {_FORMAT_VERSION}`")
    try:
        return _File.model_validate(document).waiver
    except ValidationError as error:
        problems = [
            " ".join(str(part + 1 if isinstance(part, int) else part) for part in problem["loc"])
            + f": {problem['msg']}"
            for problem in error.errors()
        ]
        raise InvalidInput(
            f"waiver file {path}: {'; '.join(problems)}. Each [[waiver]] has a case and a reason"
        ) from None


def stale_notes(waivers: list[Waiver], results: Sequence[Result], cases_like: Callable[[str], list[Case]]) -> list[str]:
    """A note for each waiver whose cases pass, or that matches none of any tier."""
    notes = []
    for waiver in waivers:
        covered = [r for r in results if r.waiver == waiver.reason and matches(r.id, waiver.case)]
        passing = sum(result.status == "passed" for result in covered)
        if passing:
            remedy = "remove it" if passing == len(covered) else "narrow it"
            notes.append(f"Waiver {waiver.case!r}: {passing} of its {len(covered)} cases pass; {remedy}.")
        elif not covered and not any(map(waiver.could_cover, cases_like(waiver.case))):
            notes.append(f"Waiver {waiver.case!r} matches no case; correct or remove it.")
    return notes
