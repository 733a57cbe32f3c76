"""Launching the same calls many times, to meet a rare race."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hal_conformance._jobs import Call, Outcome, Tensors
from hal_conformance._pickling import same_bits

_ROUND = 25  # launches of each call with no sync between them
_SECONDS = 15.0  # a slow kernel gets fewer launches, and does not count as hung


@dataclass
class Relaunch:
    """A call that has been launched once, with its tensors still on the device."""

    call: Call
    first: Outcome
    launch: Callable[[], Tensors]
    pools: Tensors
    worst: float = 0.0

    def __post_init__(self) -> None:
        self._before = {name: self.call.pools[name].to(pool.device) for name, pool in self.pools.items()}

    def again(self) -> tuple[Tensors, Tensors]:
        for name, pool in self.pools.items():
            pool.copy_(self._before[name])
        return self.launch(), {name: pool.clone() for name, pool in self.pools.items()}

    def keep_if_worst(self, number: int, results: Tensors, pools: Tensors) -> None:
        pairs = [(results[name], first) for name, first in self.first.results.items()]
        pairs += [(pools[name], first) for name, first in self.first.pools.items()]
        distances = [_distance(now.cpu(), first) for now, first in pairs if not same_bits(now, first)]
        if distances and max(distances) >= self.worst:
            self.worst = max(distances)
            on_cpu = [{name: tensor.cpu() for name, tensor in each.items()} for each in (results, pools)]
            self.first.stray = number, Outcome(on_cpu[0], on_cpu[1])


def relaunch(calls: Sequence[Relaunch]) -> None:
    """The calls take turns, so that what one leaves in a workspace is wrong for the next."""
    deadline = time.monotonic() + _SECONDS
    for start in range(2, max(each.call.launches for each in calls) + 1, _ROUND):
        launched = [(each, number, each.again()) for number in range(start, start + _ROUND) for each in calls]
        for each, number, tensors in launched:
            each.keep_if_worst(number, *tensors)
        if time.monotonic() > deadline:
            return


def _distance(now: Tensor, first: Tensor) -> float:
    """The largest change, over the size of the tensor. Indices may come in any order."""
    if now.shape != first.shape or (now.isnan() != first.isnan()).any():
        return torch.inf
    if now.dtype in (torch.int32, torch.int64):
        now, first = now.sort().values, first.sort().values
    now, first = now.double().nan_to_num(0, 1e30, -1e30), first.double().nan_to_num(0, 1e30, -1e30)
    return float((now - first).abs().max() / (first.abs().mean() + 1e-30))
