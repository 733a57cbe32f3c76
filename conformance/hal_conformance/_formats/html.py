"""One page with no script and no outside resource. Every value is escaped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from hal.ops.registry import definitions
from hal_conformance._checks import all_checks
from hal_conformance._formats import printable
from hal_conformance._tolerances import TOLERANCES

if TYPE_CHECKING:
    from hal_conformance._report import Cell, Report


def render(reports: Sequence[Report]) -> str:
    environment = Environment(
        loader=PackageLoader("hal_conformance._formats", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    cells = [cell for report in reports for cell in report.matrix]
    ops = dict.fromkeys([*definitions(), *(cell.op for cell in cells)])
    tables = {op: _table([cell for cell in cells if cell.op == op]) for op in ops}
    return environment.get_template("report.html.jinja").render(
        reports=reports,
        tables={op: table for op, table in tables.items() if table["columns"]},
        about={name: check.make.__doc__ for name, check in all_checks().items()},
        tolerances=TOLERANCES,
    )


def _table(cells: list[Cell]) -> dict[str, Any]:
    """A column for each backend's kernel and tier, and a row for each feature and each check."""
    columns = list(dict.fromkeys((c.backend, c.evidence, c.kernel, c.native) for c in cells))
    rows: dict[str, dict[str, list[Cell | None]]] = {"feature": {}, "check": {}}
    for cell in cells:
        row = rows[cell.kind].setdefault(cell.feature, [None] * len(columns))
        row[columns.index((cell.backend, cell.evidence, cell.kernel, cell.native))] = cell
    return {"columns": columns, "feature": dict(sorted(rows["feature"].items())), "check": rows["check"]}
