"""Times the cuda backend's ops on the device, beside the floors, torch and whichever peers are installed.

`hal bench` gives the time that a Python caller waits. This gives device time: every contender that never waits for
the device runs as a CUDA graph, as it would in an engine. Contenders take turns, each from a cold L2 cache, after
their results have been compared. See docs/cuda.md.
"""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Annotated, Any

import gpu_peers
import torch
import typer
from rich.console import Console
from rich.table import Table

import hal
from hal.ops.sample import Step
from hal.runtime.bench.case import Case, Options, cases, cases_of, layer_specs
from hal.runtime.bench.timing import agree

Call = Callable[[], Any]
OURS = "hal"
NOISE = 1.03  # a linear is the same cuBLAS call as its baseline


@dataclass(frozen=True)
class Plan:
    options: Options
    steps: tuple[tuple[int, int, int], ...]  # of attention: sequences, queries and keys of each
    copied_bytes: int
    side: int  # of the matrix product
    rounds: int
    quants: tuple[str, ...] = ("w8a8", "w8a16")  # of the experts
    cache_dtypes: tuple[str, ...] = ("fp8", "int8")  # for the last two steps


PLAN = Plan(
    Options(tokens=(1, 8, 16, 64, 512, 4096)),
    ((1, 1, 2048), (1, 1, 32768), (64, 1, 2048), (256, 1, 1024), (1, 4096, 4096)),
    copied_bytes=1 << 30,
    side=8192,
    rounds=21,
    quants=("w8a8", "w8a16", "fp8", "fp8+fp8", "mxfp8", "mxfp4", "nvfp4", "int4"),
)


@dataclass
class Row:
    op: str
    case: str
    floor_us: float
    share_wanted: float | None  # of the floor's speed
    us: dict[str, float] = field(default_factory=dict)
    eager: list[str] = field(default_factory=list)
    from_torch: list[str] = field(default_factory=list)
    disagree: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    def fastest(self, names: list[str]) -> str | None:
        return min((name for name in names if name in self.us), key=self.us.__getitem__, default=None)

    def misses(self) -> list[str]:
        found = [f"disagrees with {name}" for name in self.disagree]
        if self.share_wanted and self.floor_us / self.us[OURS] < self.share_wanted:
            found.append(f"under {self.share_wanted:.0%}")
        if (rival := self.fastest(self.from_torch)) and self.us[OURS] > NOISE * self.us[rival]:
            found.append("slower than torch")
        return found


class Race:
    def __init__(self, backend: hal.Backend, plan: Plan) -> None:
        self.backend, self.plan = backend, plan
        self.time = backend._plugin.gpu(backend.capabilities.target).stopwatch()  # type: ignore[attr-defined]
        source, target = torch.ones(2, plan.copied_bytes // 4, device=backend.device)
        left, right = torch.randn(2, plan.side, plan.side, device=backend.device).to(plan.options.dtype)
        floors = self.medians({"copy": lambda: target.copy_(source), "read": source.sum, "mm": lambda: left @ right.T})
        self.copy_rate, self.read_rate = 2 * plan.copied_bytes / floors["copy"], plan.copied_bytes / floors["read"]
        self.flop_rate = 2 * plan.side**3 / floors["mm"]

    def medians(self, calls: dict[str, Call]) -> dict[str, float]:
        rounds = [[self.time(call) for call in calls.values()] for _ in range(1 + self.plan.rounds)][1:]
        return dict(zip(calls, map(median, zip(*rounds, strict=True)), strict=True))

    def cases(self) -> Iterator[Case]:
        """Those with targets first, in case time runs out."""
        backend, options = self.backend, self.plan.options
        yield from cases("experts", backend, options)
        steps = {}
        for sequences, queries, keys in self.plan.steps:
            name = f"decode {sequences} x {keys}" if queries == 1 else f"prefill {keys}"
            steps[name] = Step(queries, sequences, keys - queries)
        yield from cases_of(backend, layer_specs("attention", options)[0], steps)
        ends = replace(options, tokens=tuple(dict.fromkeys((options.tokens[0], options.tokens[-1]))))
        for op in "moe", "router", "linear", "norm", "qkv", "deltanet":
            yield from cases(op, backend, ends)
        attention = layer_specs("attention", options)[0]
        for cache_dtype in self.plan.cache_dtypes:
            named = {f"{name}, {cache_dtype}": step for name, step in list(steps.items())[-2:]}
            yield from cases_of(backend, attention.replace(cache_dtype=cache_dtype), named)
        yield from cases("experts", backend, replace(ends, quants=self.plan.quants))

    def run(self, case: Case) -> Row:
        op, draw = case.op, case.draw()
        kind, plain = op.support.op, not (getattr(op.spec, "quant", None) or getattr(op.spec, "cache_dtype", None))
        floor = max(draw.bytes / max(self.copy_rate, self.read_rate), draw.flops / self.flop_rate)
        row = Row(kind, case.name, floor * 1e6, share_wanted(kind, draw.arguments) if plain else None)
        makers = {name: (lambda *_, call=call: call) for name, call in case.baselines.items()}
        makers |= gpu_peers.TORCH.get(kind, {}) if plain else {}
        row.from_torch = list(makers)
        makers |= gpu_peers.OTHERS.get(kind, {}) if plain else {}

        ours = partial(op, *draw.arguments)
        expected = case.comparable(ours())
        calls = {OURS: partial(self.backend.capture(ours), None)}
        for name, make in makers.items():
            try:
                call = partial(make(op, *draw.arguments), *draw.arguments)
                if not agree(expected, case.comparable(call())):
                    row.disagree.append(name)
                elif waits_for_device(call):
                    calls[name] = call
                    row.eager.append(name)
                else:
                    calls[name] = partial(self.backend.capture(call), None)
            except Exception as error:  # a peer that is absent or broken must not end the run
                row.failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        row.us = {name: seconds * 1e6 for name, seconds in self.medians(calls).items()}
        return row


def share_wanted(op: str, arguments: tuple[Any, ...]) -> float | None:
    """The targets, which are set for an H100."""
    if op == "attention":
        return 0.8 if arguments[2].decode_only else None
    tokens = len(arguments[0])
    return None if op != "experts" else 0.8 if 8 <= tokens <= 64 else 0.6 if tokens == 4096 else None


def waits_for_device(call: Call) -> bool:
    """Asked beforehand, because a failed capture can leave the CUDA context unusable."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def show(race: Race, rows: list[Row], complete: bool) -> None:
    console, target = Console(width=None if os.isatty(1) else 160, markup=False), race.backend.capabilities.target
    for name, reason in {name: reason for row in rows for name, reason in row.failed.items()}.items():
        console.print(f"{name} was left out of some cases: {reason}")
    console.print(f"{target.chip}, {target.sdk}" + ("" if complete else "; stopped early, at the time limit"))
    rates = f"copy {race.copy_rate / 1e9:.0f} GB/s, read {race.read_rate / 1e9:.0f} GB/s"
    console.print(f"{rates}, matmul {race.flop_rate / 1e12:.0f} TFLOP/s; * marks a rival that cannot run as a graph")
    table = Table("op", "case", "us", "of floor", "best torch", "best peer", "targets", box=None, pad_edge=False)
    for row in rows:
        peers = [name for name in row.us if name != OURS and name not in row.from_torch]
        rivals = [
            f"{row.us[name] / row.us[OURS]:.2f}x {name}{'*' * (name in row.eager)}" if name else ""
            for name in map(row.fastest, (row.from_torch, peers))
        ]
        times = f"{row.us[OURS]:.1f}", f"{row.floor_us / row.us[OURS]:.0%}"
        table.add_row(row.op, row.case, *times, *rivals, ", ".join(row.misses()) or "met")
    console.print(table)


def run(backend: hal.Backend, plan: Plan, seconds: float, output: Path | None) -> list[Row]:
    deadline, rows, complete = monotonic() + seconds, [], True
    with torch.no_grad():
        race = Race(backend, plan)
        for case in race.cases():
            if rows and monotonic() > deadline:
                complete = False
                break
            rows.append(race.run(case))
    if output:
        floors = {"copy_rate": race.copy_rate, "read_rate": race.read_rate, "flop_rate": race.flop_rate}
        report = {"format_version": 1, "target": backend.capabilities.target.model_dump(), "complete": complete}
        output.write_text(json.dumps(report | floors | {"rows": [asdict(row) for row in rows]}, indent=1) + "\n")
    show(race, rows, complete)
    return rows


def main(
    seconds: Annotated[float, typer.Option(help="Start no new case after this long.")] = 180,
    output: Annotated[Path | None, typer.Option(help="Also write every contender's time here, as JSON.")] = None,
) -> None:
    """Exits 1 if a result disagrees with a rival's, and 2 if there is no GPU. A missed target is only reported."""
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HAL_TRIAL="0")
    try:
        rows = run(hal.get_backend("cuda"), PLAN, seconds, output)
    except hal.BackendUnavailable as error:
        typer.echo(error, err=True)
        raise typer.Exit(2) from error
    raise typer.Exit(int(any(row.disagree for row in rows)))


if __name__ == "__main__":
    typer.run(main)
