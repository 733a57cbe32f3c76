"""Checks one call of the cuda backend, or times it beside the floors, torch and whichever peers are installed.

`hal bench` gives the time that a Python caller waits. This gives device time: every contender that never waits for
the device runs as a CUDA graph, as it would in an engine. Contenders take turns, each from a cold L2 cache, after
their results have been compared. gpu_check.py runs it; see docs/cuda.md.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from statistics import median
from typing import Any

import gpu_peers
import torch
from gpu_cases import Case, call_of, op_of
from gpu_journal import Record
from rich.console import Console
from rich.table import Table

import hal
from hal.ops.registry import sample_of
from hal.runtime.bench.timing import agree

Call = Callable[[], Any]
OURS = "hal"
NOISE = 1.03  # a linear is the same cuBLAS call as its baseline
_CHOOSING = ("router", "moe", "indexer")  # a near-tie may fall either way


def check(backend: hal.Backend, case: Case) -> Record:
    """Every row against the portable tier's, which shares no code with the kernels. It also compiles them."""
    ours, theirs = (
        _rows(case, call_of(op_of(each, case), case.steps)()) for each in (backend, backend.with_kernel("portable"))
    )
    allowed = 0.03 + 8 * sample_of(case.spec).coarsest_format().rounding_unit
    errors = (ours - theirs).norm(dim=1) / (theirs.norm(dim=1) + theirs.norm(dim=1).mean() / 10 + 1e-30)
    wrong, spared = int((~(errors <= allowed)).sum()), len(ours) // 10 + 1 if case.spec.op in _CHOOSING else 0
    if wrong > min(spared, len(ours) - 1):
        return {"problem": f"{wrong} of {len(ours)} rows differ from the portable tier's by more than {allowed:.0%}"}
    return {"median_error": float(errors.median())}


def _rows(case: Case, result: Any) -> torch.Tensor:
    rows = sample_of(case.spec).comparable(result)
    return (rows[0] if isinstance(rows, tuple) else rows).flatten(1).float()


@dataclass
class Row:
    floor_us: float | None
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
        if self.share_wanted and self.floor_us and self.floor_us / self.us[OURS] < self.share_wanted:
            found.append(f"under {self.share_wanted:.0%}")
        if (rival := self.fastest(self.from_torch)) and self.us[OURS] > NOISE * self.us[rival]:
            found.append("slower than torch")
        return found


class Race:
    def __init__(self, backend: hal.Backend, copied_bytes: int = 1 << 30, side: int = 8192, rounds: int = 21) -> None:
        self.backend, self.rounds = backend, rounds
        self.time = backend._plugin.gpu(backend.capabilities.target).stopwatch()  # type: ignore[attr-defined]
        source, target = torch.ones(2, copied_bytes // 4, device=backend.device)
        left, right = torch.randn(2, side, side, device=backend.device).bfloat16()
        floors = self.medians({"copy": lambda: target.copy_(source), "read": source.sum, "mm": lambda: left @ right.T})
        self.bandwidth = max(2 * copied_bytes / floors["copy"], copied_bytes / floors["read"])
        self.flop_rate = 2 * side**3 / floors["mm"]

    def medians(self, calls: dict[str, Call]) -> dict[str, float]:
        rounds = [[self.time(call) for call in calls.values()] for _ in range(1 + self.rounds)][1:]
        return dict(zip(calls, map(median, zip(*rounds, strict=True)), strict=True))

    def run(self, case: Case) -> Record:
        op = op_of(self.backend, case)
        ours, weights = call_of(op, case.steps), op.weights()
        row, expected = Row(self._floor_us(op, weights, case), case.share_wanted), _rows(case, ours())
        calls = {OURS: partial(self.backend.capture(ours), None)}

        makers: dict[str, Callable[..., Call]] = {}
        if _has_rivals(case):
            baselines = sample_of(op.spec).baselines(op, weights, ours.args)
            makers = {name: (lambda *_, call=call: call) for name, call in baselines.items()}
        is_plain = makers and not (getattr(op.spec, "quant", None) or getattr(op.spec, "cache_dtype", None))
        makers |= gpu_peers.TORCH.get(op.spec.op, {}) if is_plain else {}
        row.from_torch = list(makers)
        makers |= gpu_peers.OTHERS.get(op.spec.op, {}) if is_plain else {}
        for name, make in makers.items():
            try:
                call = partial(make(op, *ours.args), *ours.args, **ours.keywords)
                if not agree(expected, _rows(case, call())):
                    row.disagree.append(name)
                elif waits_for_device(call):
                    calls[name] = call
                    row.eager.append(name)
                else:
                    calls[name] = partial(self.backend.capture(call), None)
            except Exception as error:  # a peer that is absent or broken must not cost the row
                row.failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        row.us = {name: seconds * 1e6 for name, seconds in self.medians(calls).items()}
        record = vars(row) | {"bandwidth": self.bandwidth, "flop_rate": self.flop_rate}
        return record | ({"problem": f"disagrees with {', '.join(row.disagree)}"} if row.disagree else {})

    def _floor_us(self, op: Any, weights: dict[str, torch.Tensor], case: Case) -> float | None:
        if not _is_dense(case):
            return None
        costs = [sample_of(op.spec).cost(weights, call_of(op, (step,)).args) for step in case.steps]
        moved, flops = map(sum, zip(*costs, strict=True))
        return 1e6 * max(moved / self.bandwidth, flops / self.flop_rate)


def _is_dense(case: Case) -> bool:
    """Attention's costs and baselines are those of all keys."""
    spec = case.spec
    return not (isinstance(spec, hal.LatentAttentionSpec) and (spec.top_k or spec.window or spec.bare))


def _has_rivals(case: Case) -> bool:
    """They take a decode step or whole prompts."""
    return _is_dense(case) and len(case.steps) == 1 and (case.steps[0].tokens == 1 or not case.steps[0].context)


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


def show(records: list[Record]) -> None:
    """The table of the cases that were timed."""
    console, timed = Console(width=None if os.isatty(1) else 180, markup=False), [r for r in records if "us" in r]
    if not timed:
        return
    for name, reason in {name: reason for record in timed for name, reason in record["failed"].items()}.items():
        console.print(f"{name} was left out of some cases: {reason}")
    rates = f"{timed[0]['bandwidth'] / 1e9:.0f} GB/s, {timed[0]['flop_rate'] / 1e12:.0f} TFLOP/s"
    console.print(f"The floors are {rates}; * marks a rival that cannot run as a graph")
    table = Table("case", "us", "of floor", "best torch", "best peer", "targets", box=None, pad_edge=False)
    for record in timed:
        row = Row(**{each.name: record[each.name] for each in fields(Row)})
        peers = [name for name in row.us if name != OURS and name not in row.from_torch]
        rivals = [
            f"{row.us[name] / row.us[OURS]:.2f}x {name}{'*' * (name in row.eager)}" if name else ""
            for name in map(row.fastest, (row.from_torch, peers))
        ]
        share = f"{row.floor_us / row.us[OURS]:.0%}" if row.floor_us else ""
        table.add_row(record["name"], f"{row.us[OURS]:.1f}", share, *rivals, ", ".join(row.misses()) or "met")
    console.print(table)
