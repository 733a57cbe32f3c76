"""An op that runs on another device than the model around it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import hal
from hal.models._runner.ranks import Ranks


def check_offloading(graph: bool, ranks: Ranks) -> None:
    if graph:
        raise hal.InvalidInput("a graph cannot span two backends; with the experts on another one, run without graphs")
    if ranks.shard.tp_size * ranks.shard.ep_size > 1:
        raise hal.InvalidInput("the experts run on another backend only in a single process")


class Offloaded:
    """Carries each call's tensors to `device`, and the result back."""

    def __init__(self, op: Any, device: torch.device) -> None:
        self.op, self.device = op, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("op"), name)

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        options = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), options)
        return self.op(x.to(self.device), **options).to(x.device)
