"""Argument checks. Each error names the argument, what came and what was expected."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing
from hal.core.graph.state import can_read
from hal.core.memory import plain
from hal.core.spec import Weight
from hal.core.types import FLOAT_DTYPES, dtype_name

FLOATS = tuple(FLOAT_DTYPES.values())
INTEGERS = (torch.int32, torch.int64)
_LEAST_NORMAL = torch.finfo(torch.float32).tiny


def check(
    name: str, value: Any, shape: Sequence[int | None], dtypes: Collection[torch.dtype], device: torch.device
) -> Tensor:
    """Return `value` cut off from autograd, or raise. None in `shape` is any length."""
    try:  # the usual tensor, for which `plain` would take several times as long
        is_plain = type(value) is Tensor and not is_tracing() and (storage := value.untyped_storage()).data_ptr()
        if is_plain:
            found, offset = value.shape, value.storage_offset()
            end = value.nbytes + offset * value.itemsize if offset else value.nbytes
            is_plain = value.is_contiguous() and end <= storage.nbytes() and not value.is_neg()
    except RuntimeError:
        is_plain = False
    if not is_plain:
        if not isinstance(value, Tensor):
            raise InvalidInput(f"{name} is {type(value).__name__}; expected a tensor of shape {_show(shape)}")
        value = plain(name, value)
        found = value.shape
    if value.dtype not in dtypes:
        expected = " or ".join(map(dtype_name, dtypes))
        raise InvalidInput(f"{name} has dtype {dtype_name(value.dtype)}; expected {expected}")
    is_rows = len(found) == 2 == len(shape) and found[1] == shape[1] and (shape[0] is None or found[0] == shape[0])
    if not is_rows and found != shape and not _fits(found, shape):
        raise InvalidInput(f"{name} has shape {list(found)}; expected {_show(shape)}")
    if value.device != device:
        raise InvalidInput(f"{name} is on device {value.device}; expected {device}")
    return value.detach() if value.requires_grad else value


def check_rows(name: str, value: Any, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Check a [..., width] tensor and return it as [rows, width]."""
    rank = value.ndim if isinstance(value, Tensor) else 2
    if rank == 2:
        return check(name, value, (None, width), (dtype,), device)
    return check(name, value, (None,) * (rank - 1) + (width,), (dtype,), device).reshape(-1, width)


def check_weights(
    op: str, expected: Mapping[str, Weight], given: Mapping[str, Any], device: torch.device
) -> dict[str, Tensor]:
    if unknown := [name for name in given if name not in expected]:
        takes = ", ".join(expected) or "no tensors"
        raise InvalidInput(f"{op} got {', '.join(unknown)}, which this spec does not ask for; it takes {takes}")
    if missing := [f"{name} {_show(w.shape)}" for name, w in expected.items() if w.required and name not in given]:
        raise InvalidInput(f"{op} is missing {', '.join(missing)}")
    return {name: _check_weight(name, plain(name, value), expected[name], device) for name, value in given.items()}


def check_divisor(name: str, value: Any, shape: Sequence[Any], device: torch.device) -> Tensor:
    """Scales that values are divided by, as float32. One number stands for all of them."""
    value = plain(name, value)
    if isinstance(value, Real):
        value = torch.tensor(float(value), dtype=torch.float32, device=device)
    if isinstance(value, Tensor) and value.numel() in (1, math.prod(shape)):
        value = value.reshape(()).expand(*shape) if value.numel() == 1 else value.squeeze()
    scales = check(name, value, shape, FLOATS, device).float().contiguous()
    if can_read(scales) and (wrong := [x for x in scales.flatten().tolist() if not _LEAST_NORMAL <= x < math.inf]):
        raise InvalidInput(f"{name} holds {wrong[0]}; expected positive, finite scales")
    return scales


def for_kernel(value: Tensor, weight: Weight) -> Tensor:
    value = value.detach()  # an alias of our own, whatever the caller then assigns to its tensor's `.data`
    if weight.kind == "matrix":
        return value
    return value.to(torch.float32 if weight.kind == "vector" else torch.int32).contiguous()


def _check_weight(name: str, value: Any, weight: Weight, device: torch.device) -> Tensor:
    if weight.is_divisor:
        return check_divisor(name, value, weight.shape, device)
    dtypes: tuple[torch.dtype, ...] = INTEGERS if weight.kind == "index" else FLOATS
    if weight.dtype:
        dtypes = (weight.dtype,)
        if isinstance(value, Tensor) and dtype_name(value.dtype) == weight.alias:
            value = value.detach().view(weight.dtype)
        elif hasattr(torch, weight.alias):  # so that the error names it
            dtypes += (getattr(torch, weight.alias),)
    if isinstance(value, Tensor) and weight.kind == "vector" and value.dim() == len(weight.shape) + 1:
        # Checkpoints keep a unit axis on scales, gates and convolution weights.
        squeezed = (value.squeeze(axis) for axis in range(value.dim()))
        value = next((view for view in squeezed if view.shape == weight.shape), value)
    tensor = check(name, value, weight.shape, dtypes, device)
    if tensor.numel() == 0:
        raise InvalidInput(f"{name} is empty; expected shape {_show(weight.shape)}")
    if weight.index_range:
        low, high = weight.index_range
        for extreme in (int(tensor.min()), int(tensor.max())):
            if not low <= extreme < high:
                raise InvalidInput(f"{name} holds {extreme}; expected values from {low} to {high - 1}")
    return tensor


def _fits(found: Sequence[int], shape: Sequence[int | None]) -> bool:
    if len(found) != len(shape):
        return False
    axis = 0
    for want in shape:  # on every call, from cold caches, where a generator or a zip costs several microseconds
        if want is not None and want != found[axis]:
            return False
        axis += 1  # noqa: SIM113
    return True


def _show(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('*' if length is None else str(length) for length in shape)}]"
