"""Collectives that a graph can record and whose failures name their cause."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hal.core.errors import CollectiveError
from hal.core.graph.state import launch


@contextmanager
def reporting(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(
            f"{what} failed on rank {dist.get_rank()}: a rank has died, timed out or made another call ({error})"
        ) from error


def sum_over(share: Tensor, groups: Iterable[Any]) -> Tensor:
    """The sum of `share`, which it may overwrite, over the grid of ranks that the groups span."""
    groups = list(groups)
    spans_world = len(groups) == 2 and groups[0].size() * groups[1].size() == dist.get_world_size()
    if spans_world and dist.get_backend(groups[0]) == dist.get_backend():
        groups = [dist.group.WORLD]
    share = share.contiguous()
    if share.numel():
        for group in groups:
            launch(_all_reduce, share, group)
    return share


def all_to_all(rows: Tensor, group: Any, send: list[int] | None = None, receive: list[int] | None = None) -> Tensor:
    """Send `send[r]` rows to rank r, or without the counts an equal share to each."""
    received = rows.new_empty(len(rows) if receive is None else sum(receive), *rows.shape[1:])
    launch(_all_to_all, received, rows.contiguous(), receive, send, group)
    return received


def _all_reduce(share: Tensor, group: Any) -> None:
    with reporting("all-reduce"):
        dist.all_reduce(share, group=group)


def _all_to_all(received: Tensor, rows: Tensor, receive: list[int] | None, send: list[int] | None, group: Any) -> None:
    with reporting("all-to-all"):
        dist.all_to_all_single(received, rows, receive, send, group=group)


def gather_objects(value: Any, group: Any, device: torch.device) -> list[Any]:
    values = [None] * group.size()
    # torch stages objects on the current GPU, and NCCL refuses two ranks on one.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), reporting("the exchange at build"):
        dist.all_gather_object(values, value, group=group)
    return values
