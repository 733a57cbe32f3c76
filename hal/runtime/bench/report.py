"""The outcome of a run, as data and as a table."""

from typing import Literal

from pydantic import Field
from rich.console import Group
from rich.table import Table
from rich.text import Text

from hal.core.capabilities import Target
from hal.core.errors import InvalidInput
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
    model: str | None = Field(None, description="Whose sizes were timed. Like `dtype`, 0.1.0 did not record it.")
    dtype: str | None = None

    def regressions(self, before: "Report", slowdown: float) -> list[str]:
        """What has become slower than `slowdown` allows, both in time and beside its floor: a busy host moves both."""
        for name in ("backend", "model", "dtype"):
            if (saved := getattr(before, name)) not in (None, getattr(self, name)):
                raise InvalidInput(
                    f"the saved report's {name} is {saved}; expected {getattr(self, name)}, as this run's"
                )
        old = {(result.op, result.case): result for result in before.results}
        found = [f"{op} ran, and is now skipped" for op in self.skipped if any(op == ran for ran, _ in old)]
        pairs = [(old[key], result) for result in self.results if (key := (result.op, result.case)) in old]
        if not pairs and not found:
            raise InvalidInput(
                "the saved report has none of this run's cases; expected the same --op, --tokens and --quant"
            )
        for earlier, now in pairs:
            if earlier.native and not now.native:
                found.append(f"{now.op} {now.case} was native, and now falls back")
            elif now.ms > slowdown * earlier.ms and now.ms * earlier.floor_ms >= slowdown * earlier.ms * now.floor_ms:
                found.append(f"{now.op} {now.case} took {earlier.ms:.3f} ms, and now takes {now.ms:.3f}")
        return found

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
