"""What `hal conform` prints and writes."""

from __future__ import annotations

import io
import json
import signal
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from hal import InvalidInput
from hal_conformance._formats import printable
from hal_conformance._options import Options, parse_emulation
from hal_conformance._regressions import read_report, regressions
from hal_conformance._report import Report, Result
from hal_conformance._run import Interrupted, run
from hal_conformance._session import Session


def conform(
    *,
    emulate: bool,
    emulation: list[str],
    list_cases: bool,
    as_json: bool,
    junit: Path | None,
    html: Path | None,
    compare: Path | None = None,
    **options: Any,
) -> bool:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a vendor's text must not fail a run in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    options["emulate"] = parse_emulation(emulate, emulation)
    if list_cases:
        with Session(Options(**options)) as session:
            print(*(printable(case.id) for case in session.cases), sep="\n")
        return True
    saved = read_report(compare) if compare else None
    for path in (junit, html):
        if path:
            _write(path, None)  # before the run, so that a wrong path does not cost it
    # CI systems end a job that runs too long with SIGTERM; it should still leave its reports.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = _run_with_progress(options)
    except Interrupted as interruption:
        report = interruption.report
    finally:
        signal.signal(signal.SIGTERM, before)
    if as_json:
        print(json.dumps(report.model_dump(mode="json"), indent=1))
    else:
        _print(report)
    if junit:
        _write(junit, report.to_junit())
    if html:
        _write(html, report.to_html())
    if saved is None:
        return report.passed
    is_whole = not (options["cases"] or options["model"] or options["replay"] or options["fail_fast"])
    lost = regressions(saved, report, is_whole=is_whole and not report.interrupted)
    for line in [*(f"REGRESSION: {each}" for each in lost), f"{len(lost)} regressions against {compare}"]:
        print(printable(line), file=sys.stderr)
    stopped_early = report.interrupted or (options["fail_fast"] and report.failures)
    return bool(report.results) and not lost and not stopped_early


def _run_with_progress(options: dict[str, Any]) -> Report:
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task, done = bar.add_task("planning", total=None), 0

        def advance(result: Result, total: int) -> None:
            nonlocal done
            done += 1
            bar.update(task, total=total, completed=done, description=result.op)
            if result.status == "failed":
                console.print(printable(f"failed: {result.id}"), style="red")
            if not console.is_terminal and done * 10 // total > (done - 1) * 10 // total and total >= 100:
                console.print(f"{done}/{total} cases")

        return run(progress=advance, **options)


def _print(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for result in report.results:
        if result.status == "failed":
            console.print(printable(f"FAILED {result.id}"), style="bold red")
            console.print(printable("  " + result.describe().replace("\n", "\n  ")), end="\n\n")
        elif result.status != "passed":
            console.print(printable(f"{result.status} {result.id}: {result.waiver or result.problems[0]}"))
    table = Table("op", "kernel", "tier", "passed", "worst error / tolerance", box=None)
    kernels: dict[tuple[str, str, bool], list[Result]] = {}
    for result in report.results:
        kernels.setdefault((result.op, result.kernel, result.native), []).append(result)
    for (op, kernel, native), results in kernels.items():
        passed, errors = sum(r.status == "passed" for r in results), [r.error for r in results if r.error is not None]
        cells = (op, kernel, "native" if native else "fallback", f"{passed}/{len(results)}")
        style = "red" if any(result.status == "failed" for result in results) else None
        table.add_row(*(Text(printable(cell)) for cell in cells), f"{max(errors):.3g}" if errors else "", style=style)
    console.print(table, soft_wrap=False)
    for note in report.notes:
        console.print(printable(note))
    console.print(printable(report.summary), style="bold green" if report else "bold red")


def _write(path: Path, text: str | None) -> None:
    """With no text, only make sure that it could be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        with path.open("a" if text is None else "w", encoding="utf-8") as file:
            file.write(text or "")
        if text is None and not existed:
            path.unlink()
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
