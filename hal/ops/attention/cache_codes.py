"""How an 8-bit KV cache holds a head's row: value = code * scale. Plain ops, so that no device needs an fp8 dtype."""

import torch
from torch import Tensor

from hal.core.types import CacheDType
from hal.formats.codes import E4M3

CODE_DTYPES: dict[CacheDType, torch.dtype] = {"fp8": torch.uint8, "int8": torch.int8}
_LARGEST_INT8, _LEAST_SCALE = 127, 1e-6


def encode_fp8(rows: Tensor, scale: Tensor) -> Tensor:
    """The codes of [..., heads, D] rows, under a scale for each head."""
    return E4M3.encode(rows.float() / scale[:, None])


def encode_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of [..., D] rows, and a scale for each row."""
    rows = rows.float()
    scale = (rows.abs().amax(-1) / _LARGEST_INT8).clamp(min=_LEAST_SCALE)
    return (rows / scale[..., None]).round().to(torch.int8), scale


def decode(codes: Tensor, scale: Tensor | None) -> Tensor:
    """Float32 values. The rows of a float cache, which has no scale, come back as they are."""
    if scale is None:
        return codes
    return (E4M3.decode(codes) if codes.dtype is torch.uint8 else codes) * scale[..., None]
