"""What a run has lost against a saved report."""

from __future__ import annotations

from pathlib import Path

from hal import InvalidInput
from hal.core.files import read_document
from hal_conformance._report import Report


def read_report(path: Path) -> Report:
    return read_document(path, Report, kind="conformance report", remedy="save one with hal conform --json")


def regressions(before: Report, now: Report, *, is_whole: bool) -> list[str]:
    """A case that failed before may fail again. `is_whole` says that each op of the run had all its cases."""
    old = {result.id: result for result in before.results}
    if before.backend != now.backend:
        raise InvalidInput(f"the saved report is of backend {before.backend}; expected one of {now.backend}")
    found = []
    for result in now.results:
        earlier = old.get(result.id)
        if earlier is None and result.status == "failed":
            found.append(f"{result.id} is new, and failed")
        elif earlier and earlier.status == "passed" and result.status != "passed":
            found.append(f"{result.id} passed, and is now {result.status}")
        elif earlier and earlier.status != "failed" and result.status == "failed":
            found.append(f"{result.id} was {earlier.status}, and is now failed")
    if is_whole and (before.effort, before.tier, before.world_size) == (now.effort, now.tier, now.world_size):
        ops = {result.op for result in now.results}
        lost = _native_features(before) - _native_features(now, passed_only=False)
        found += [
            f"{op} passed natively with {feature}, and now falls back" for op, feature in sorted(lost) if op in ops
        ]
    return found


def _native_features(report: Report, *, passed_only: bool = True) -> set[tuple[str, str]]:
    results = (result for result in report.results if result.native and (result.status == "passed" or not passed_only))
    return {(result.op, feature) for result in results for feature in result.features}
