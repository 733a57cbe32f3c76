"""This process's place among those that `torchrun` started."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import hal
from hal.core.collectives import in_step, reporting
from hal.core.graph.compiling import is_tracing
from hal.models._shard import Shard

Exchange = Literal["replicated", "all_to_all"]
T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The default is a single process."""

    shard: Shard = field(default_factory=Shard)
    tp_group: Any = None
    ep_group: Any = None
    exchange: Exchange = "replicated"
    """Whether the expert-parallel ranks all run every request, or each its own."""

    @classmethod
    def join(
        cls, backend: hal.Backend, tp_size: int = 1, exchange: Exchange = "replicated", timeout: float = 300
    ) -> Ranks:
        """Neighbouring ranks form tensor-parallel groups of `tp_size`, and the experts are divided among the groups."""
        world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
        if tp_size < 1 or world % tp_size:
            raise hal.InvalidInput(
                f"tp is {tp_size}; expected a divisor of the {world} processes that torchrun started"
            )
        if world == 1:
            return cls()
        patience = timedelta(seconds=timeout)
        if not dist.is_initialized():
            if backend.device.type != "cpu":
                getattr(torch, backend.device.type).set_device(backend.device)
            dist.init_process_group(backend.capabilities.target.collective, timeout=patience)
        grid = torch.arange(world).view(-1, tp_size)
        tp_group, ep_group = (dist.new_subgroups_by_enumeration(g.tolist(), patience)[0] for g in (grid, grid.T))
        ep_rank, tp_rank = divmod(dist.get_rank(), tp_size)
        shard = Shard(tp_size=tp_size, ep_size=len(grid), tp_rank=tp_rank, ep_rank=ep_rank)
        return cls(shard, tp_group, ep_group, exchange if len(grid) > 1 else "replicated")

    def sum(self, share: Tensor) -> Tensor:
        """The sum over the tensor-parallel ranks, in place."""
        if self.shard.tp_size > 1 and len(share):
            with nullcontext() if is_tracing() else in_step([self.tp_group]):
                dist.all_reduce(share, group=self.tp_group)
        return share

    def gather(self, value: T) -> list[T]:
        """The values of the ranks that run different requests."""
        if self.exchange == "replicated":
            return [value]
        values = [value] * self.shard.ep_size
        with in_step([self.ep_group]), reporting("the exchange of tokens"):
            dist.all_gather_object(values, value, self.ep_group)
        return values
