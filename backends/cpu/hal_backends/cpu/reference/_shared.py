"""What several reference ops use."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import hal
from hal.vendor import launch

Tensors = Mapping[str, Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


def one_launch(method: Method) -> Method:
    """The loops read their tensors afresh each time, so a graph can replay them whole, like a native kernel."""

    @functools.wraps(method)
    def launched(self: Any, *args: Any, **keywords: Any) -> Any:
        return launch(method, self, *args, **keywords)

    return cast(Method, launched)


def sequences(batch: hal.Batch) -> Iterator[tuple[int, range, int]]:
    """(index, rows, KV length) of each sequence that has new tokens."""
    starts = batch.query_start.tolist()
    for index, kv_len in enumerate(batch.kv_lens.tolist()):
        if (rows := range(starts[index], starts[index + 1])) and kv_len:
            yield index, rows, kv_len


def check_range(name: str, indices: Tensor, count: int, *, lowest: int | None = None) -> None:
    """`Batch.from_tensors` could not look at its values."""
    for index in indices.tolist():
        if index >= count or (lowest is not None and index < lowest):
            raise hal.InvalidInput(f"batch uses {name} {index}, which is out of range; expected 0 to {count - 1}")


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (offset + weight.double())


def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def softplus(x: Tensor) -> Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))
