"""What the CPU benchmarks print and save: the machine, the times, hal's standing, and the targets."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import hal

# Version 2 added "failures", "standings" and "targets", and named each arithmetic floor after its operands.
FORMAT_VERSION = 2
# Virtual machines say only "AMD EPYC". By CPUID family and model.
GENERATIONS = {("25", "1"): "Zen 3", ("25", "17"): "Zen 4", ("26", "2"): "Zen 5", ("26", "17"): "Zen 5c"}


class Target(NamedTuple):
    """`measured` is None if a contender that it needs did not run."""

    name: str
    measured: float | None
    goal: float
    at_most: bool = False

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        return "met" if (self.measured <= self.goal if self.at_most else self.measured >= self.goal) else "MISSED"


class Standing(NamedTuple):
    """One of hal's contenders in one case."""

    of_floor: float | None
    fastest_peer: str | None
    over_peer: float | None


def standing(times: Mapping[str, float], name: str, floor: float | None, peers: Iterable[str]) -> Standing:
    best = min((peer for peer in peers if peer in times), key=times.__getitem__, default=None)
    return Standing(floor and floor / times[name], best, ratio(times, best, name))


def ratio(figures: Mapping[Any, float], above: str | None, below: str | None) -> float | None:
    return figures[above] / figures[below] if above in figures and below in figures else None


def is_hal(name: str) -> bool:
    return name.startswith("hal")


def thread_count() -> int:
    """For every contender alike."""
    threads = torch.get_num_threads()
    if sys.platform == "linux" and (cores := len(os.sched_getaffinity(0))) < threads:
        raise typer.BadParameter(
            f"this process is bound to {cores} of {threads} cores, and its contenders would be too; unset OMP_PROC_BIND"
        )
    return threads


def instructions() -> str:
    """The processor's best vector instructions, which choose the targets."""
    has = torch.cpu.get_capabilities()
    if has.get("avx512_bf16") and has.get("avx512_vnni"):
        return "AVX-512 BF16"
    return "AVX-512" if has.get("avx512_f") else "AVX2" if has.get("avx2") else str(has["architecture"])


def machine() -> dict[str, Any]:
    target = hal.get_backend("cpu").capabilities.target
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    details = [instructions()]
    if found := re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", info):
        details.insert(0, GENERATIONS.get((found[1], found[2]), f"family {found[1]} model {found[2]}"))
    return {"processor": f"{target.chip} ({', '.join(details)})", "kernels": target.sdk, "threads": thread_count()}


def heading() -> str:
    return "{processor}; {kernels}; {threads} threads".format(**machine())


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def finish(
    unit: str,
    figures: Mapping[Any, Mapping[str, float]],
    failures: Mapping[Any, Mapping[str, str]],
    standings: Mapping[str, Mapping[Any, Standing]],
    targets: list[Target],
    output: Path | None,
    **details: Any,
) -> NoReturn:
    """Figures and failures go by case and then contender. Exits 1 if hal failed or a target is missed."""
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 120)
    console.print(heading())

    for first in range(0, len(figures), 5):
        some = dict(list(figures.items())[first : first + 5])
        table = Table(unit.replace("_", " "), *map(str, some), box=None)
        for name in dict.fromkeys(name for row in some.values() for name in row):
            table.add_row(name, *(_cell(row.get(name), "{:.4g}") for row in some.values()))
        console.print("", table)
    causes: dict[str, dict[str, list[str]]] = {}
    for case, failed in failures.items():
        for name, cause in failed.items():
            causes.setdefault(name, {}).setdefault(cause, []).append(str(case))
    for name, own in causes.items():
        for cause, cases in own.items():
            console.print(Text(f" {name} ({', '.join(cases)}) {cause}"))

    table = Table("", "case", "of the floor's speed", "fastest correct peer", "over that peer", box=None)
    for name, own in standings.items():
        for case, (share, peer, lead) in own.items():
            table.add_row(name, str(case), _cell(share, "{:.0%}"), peer or "-", _cell(lead, "{:.2f}x"))
    console.print("", table)

    table = Table(f"targets for {instructions()}", "measured", "target", "", box=None)
    for target in targets:
        goal = f"{'<=' if target.at_most else '>='} {target.goal}"
        table.add_row(target.name, _cell(target.measured, "{:.2f}"), goal, target.verdict)
    console.print("", table if targets else f"No targets are set for this work on {instructions()}.")

    if output:
        results = {
            unit: figures,
            "failures": {case: failed for case, failed in failures.items() if failed},
            "standings": {name: {case: own[case]._asdict() for case in own} for name, own in standings.items()},
            "targets": [target._asdict() | {"verdict": target.verdict} for target in targets],
        }
        output.write_text(
            json.dumps({"format_version": FORMAT_VERSION} | machine() | details | results, indent=2) + "\n"
        )
    raise typer.Exit(any(map(is_hal, causes)) or any(target.verdict == "MISSED" for target in targets))
