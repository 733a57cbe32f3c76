"""The suite as one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hal_conformance._options import Options
from hal_conformance._report import Report, Result
from hal_conformance._session import Session


class Interrupted(KeyboardInterrupt):
    """Carries the report of the cases that had finished."""

    def __init__(self, report: Report) -> None:
        super().__init__(report.summary)
        self.report = report


def run(backend: str | None = None, *, progress: Callable[[Result, int], None] | None = None, **options: Any) -> Report:
    """Run the suite on a backend, in child processes. `progress` gets each result and the number of cases.

    The options are those of `hal conform`: emulate (a flag or the backend's options), device, ops, cases, full,
    effort, world_size, seed, timeout, waivers, fail_fast, model and replay.
    """
    results = []
    with Session(Options(backend, **options)) as session:
        try:
            for case in session.cases:
                results.append(result := session.run(case))
                if progress:
                    progress(result, len(session.cases))
                if result.status == "failed" and session.options.fail_fast:
                    break
        except KeyboardInterrupt:
            raise Interrupted(session.report(results, interrupted=True)) from None
        return session.report(results)
