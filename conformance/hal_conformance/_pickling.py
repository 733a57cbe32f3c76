"""Jobs and outcomes as bytes."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bytes(tensor: Tensor) -> Tensor:
    """A copy, on the CPU."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def bits_of(tensor: Tensor) -> np.ndarray:
    """Its elements as integers, with no copy on the CPU. NumPy compares them many times faster than torch does."""
    return tensor.detach().cpu().view(_INTEGERS[tensor.element_size()]).numpy()


def same_bits(one: Tensor, other: Tensor) -> bool:
    return np.array_equal(bits_of(one), bits_of(other))


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    """torch's own pickling writes an archive per tensor, which would take longer than most cases."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _tensor, (as_bytes(value).numpy(), value.dtype, tuple(value.shape))
        return NotImplemented


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)
