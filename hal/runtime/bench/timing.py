"""Checks a case's contenders against each other, then times them in turn."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

import torch

from hal.runtime.backend import Backend
from hal.runtime.bench.case import Case, Options
from hal.runtime.bench.floors import Floors
from hal.runtime.bench.report import Result

_OURS = "hal"
_MOST_ROUNDS, _FEWEST_ROUNDS = 60, 3


def measure(case: Case, backend: Backend, floors: Floors, options: Options) -> Result:
    contenders: dict[str, Callable[..., Any]] = {_OURS: case.op, **(case.baselines if options.baselines else {})}
    arguments = case.draw().arguments
    outputs = {name: case.comparable(call(*arguments)) for name, call in contenders.items()}  # also the warm-up
    disagree = [name for name, output in outputs.items() if not agree(outputs[_OURS], output)]

    times: dict[str, list[float]] = {name: [] for name in contenders}
    bandwidths, rates, sizes, flops = [], [], [], []

    def wants_more(name: str) -> bool:
        return sum(times[name]) < options.seconds or len(times[name]) < (_FEWEST_ROUNDS if name == _OURS else 1)

    while len(times[_OURS]) < _MOST_ROUNDS and any(map(wants_more, contenders)):
        draw = case.draw()
        rates.append(floors.flops_per_second(draw.operands))
        for name in [_OURS, *filter(wants_more, list(contenders)[1:])]:
            bandwidths.append(floors.bytes_per_second())  # which leaves the caches cold for each contender
            start = perf_counter()
            contenders[name](*draw.arguments)
            backend.synchronize()
            times[name].append(perf_counter() - start)
        sizes.append(draw.bytes)
        flops.append(draw.flops)

    memory = median(sizes) / median(bandwidths)
    arithmetic = median(flops) / median(rates) if any(rates) else 0.0
    support = case.op.support
    return Result(
        op=support.op,
        case=case.name,
        kernel=str(support.kernel),
        native=support.native,
        ms=median(times[_OURS]) * 1e3,
        rounds=len(times[_OURS]),
        floor_ms=max(memory, arithmetic) * 1e3,
        bound="memory" if memory >= arithmetic else "arithmetic",
        read_gb_per_s=median(bandwidths) / 1e9,
        gflop_per_s=median(rates) / 1e9,
        baselines_ms={name: median(spent) * 1e3 for name, spent in times.items() if name != _OURS},
        disagrees_with=disagree,
    )


def agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether both computed the same thing. This guards the timing against a wrong call; `hal conform` is the proof.

    The median row decides, because a near-tie in routing may send a few tokens to other experts.
    """
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.flatten(1).cpu().double(), theirs.flatten(1).cpu().double()
    return bool(((ours - theirs).norm(dim=1) <= 0.05 * theirs.norm(dim=1)).double().mean() >= 0.5)


def call_overhead(call: Callable[[], object], backend: Backend) -> float:
    """Microseconds of host time for a call with next to no work in it."""
    call()
    batches = []
    for _ in range(100):
        backend.synchronize()
        start = perf_counter()
        for _ in range(20):
            call()
        batches.append((perf_counter() - start) / 20)
    return sorted(batches)[len(batches) // 4] * 1e6  # the lower quartile: threads of earlier work may still spin
