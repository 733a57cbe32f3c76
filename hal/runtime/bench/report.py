"""The outcome of a run, as data and as a table."""

from typing import Literal

from pydantic import Field
from rich.console import Group
from rich.table import Table
from rich.text import Text

from hal.core.capabilities import Target
from hal.core.terminal import printable
from hal.core.types import Model


class Result(Model):
    op: str
    case: str
    kernel: str
    native: bool
    ms: float = Field(description="The median of `rounds` calls, each from cold caches.")
    rounds: int
    floor_ms: float = Field(description="The larger of bytes / bandwidth and operations / peak rate.")
    bound: Literal["memory", "arithmetic"]
    read_gb_per_s: float
    gflop_per_s: float
    baselines_ms: dict[str, float]
    disagrees_with: list[str] = Field(description="Baselines whose output was not the op's.")


class Report(Model):
    format_version: Literal[1] = 1
    backend: str
    target: Target
    torch_version: str
    threads: int
    results: list[Result]
    call_overhead_us: dict[str, float] = Field(description="By op: a whole call with next to no work in it.")
    skipped: dict[str, str] = Field(description="By op: why the backend cannot run it.")

    def __rich__(self) -> Group:
        table = Table("op", "case", "ms", "floor ms", "of floor", "baselines", box=None, pad_edge=False)
        for column in table.columns[2:5]:
            column.justify = "right"
        for result in self.results:
            baselines = [
                f"{name} DISAGREES" if name in result.disagrees_with else f"{ms / result.ms:.1f}x {name}"
                for name, ms in result.baselines_ms.items()
            ]
            table.add_row(
                result.op + ("" if result.native else " (fallback)"),
                result.case,
                f"{result.ms:.3f}",
                f"{result.floor_ms:.3f}",
                f"{result.floor_ms / result.ms:.0%}",
                ", ".join(baselines),
            )
        heading = f"{self.backend} on {self.target.chip}, {self.target.sdk}, {self.threads} host threads"
        notes = [f"{op} was skipped: {reason}" for op, reason in self.skipped.items()]
        if self.results:
            first = self.results[0]
            notes.append(f"Floors, first case: {first.read_gb_per_s:.1f} GB/s, {first.gflop_per_s:.0f} GFLOP/s")
        if self.call_overhead_us:
            notes.append(
                "Call overhead, us: " + ", ".join(f"{op} {us:.1f}" for op, us in self.call_overhead_us.items())
            )
        return Group(Text(printable(heading)), table, *(Text(printable(note)) for note in notes))
