"""Collectives that a graph can record and whose failures name their cause."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from hal.core.errors import CaptureError, CollectiveError
from hal.core.graph.state import launch, state

_out_of_step: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # process groups, each with the cause


class Unprepared(CaptureError):
    """Raised before any exchange. Its remedy, `runner.prepare` on all ranks, needs the groups."""


@contextmanager
def in_step(groups: Collection[Any]) -> Iterator[None]:
    """Around work that every rank of the groups does.

    A rank that leaves it early would pair its next collective with the others' last, so the groups are then given up.
    """
    if state.uses is not None:
        state.uses.groups.update(groups)
    try:
        for group in groups:
            if cause := _out_of_step.get(group):
                raise CollectiveError(
                    f"this process group may be out of step since an earlier call failed on this rank ({cause}); "
                    "make new groups on all ranks, and build their ops again"
                )
        yield
    except Unprepared:
        raise
    except BaseException as error:
        for group in groups:
            _out_of_step.setdefault(group, f"{type(error).__name__}: {error}")
        raise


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
    share = share.contiguous()
    if share.numel():
        for group in _reducing(groups):
            launch(_all_reduce, share, group)
    return share


def groups_in_use(groups: Iterable[Any]) -> set[Any]:
    """These groups, and the one that sums over their grid."""
    groups = list(groups)
    return {*groups, *_reducing(groups)}


def _reducing(groups: list[Any]) -> list[Any]:
    spans_world = len(groups) == 2 and groups[0].size() * groups[1].size() == dist.get_world_size()
    return [dist.group.WORLD] if spans_world and dist.get_backend(groups[0]) == dist.get_backend() else groups


def all_to_all(rows: Tensor, group: Any, send: list[int] | None = None, receive: list[int] | None = None) -> Tensor:
    """Send `send[r]` rows to rank r, or without the counts an equal share to each."""
    received = rows.new_empty(len(rows) if receive is None else sum(receive), *rows.shape[1:])
    launch(_all_to_all, received, rows.contiguous(), receive, send, group)
    return received


def _all_reduce(share: Tensor, group: Any) -> None:
    with in_step([group]), reporting("all-reduce"):
        dist.all_reduce(share, group=group)


def _all_to_all(received: Tensor, rows: Tensor, receive: list[int] | None, send: list[int] | None, group: Any) -> None:
    with in_step([group]), reporting("all-to-all"):
        dist.all_to_all_single(received, rows, receive, send, group=group)


def gather_objects(value: Any, group: Any, device: torch.device) -> list[Any]:
    values = [None] * group.size()
    # torch stages objects on the current GPU, and NCCL refuses two ranks on one.
    staging = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with in_step([group]), staging, reporting("the exchange at build"):
        dist.all_gather_object(values, value, group=group)
    return values
