"""RoPE on a stretch of each row of a tile, all of one token."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .common import Block, Pointer, Scalar

_HALF_PI = tl.constexpr(math.pi / 2)
_QUARTERS_PER_RADIAN = tl.constexpr(2 / math.pi)


class Rotation(NamedTuple):
    frequencies: torch.Tensor  # float32 [rotary size / 2]
    axes: torch.Tensor | None = None  # int32, alike: which row of the positions each frequency reads
    factor: float = 1.0
    adjacent: bool = False  # pairs are (0, 1), (2, 3), ... rather than (0, half), (1, half + 1), ...


def rotation_arguments(rotation: Rotation | None) -> dict[str, Any]:
    """What a kernel hands on to `rotate`."""
    if rotation is None:
        return {"frequencies": None, "factor": 1.0, "PAIRS": 0, "ADJACENT": False}
    frequencies, factor = rotation.frequencies, float(rotation.factor)
    return {"frequencies": frequencies, "factor": factor, "PAIRS": len(frequencies), "ADJACENT": rotation.adjacent}


@triton.jit
def _cos_sin(angle: Block) -> tuple[Block, Block]:
    """Of float64 angles, as float32. tl.cos reduces large angles through local memory, once for each function."""
    quarters = angle * tl.full((), _QUARTERS_PER_RADIAN, tl.float64)
    nearest = tl.floor(quarters + 0.5)
    x = (quarters - nearest).to(tl.float32) * _HALF_PI
    square = x * x  # |x| <= pi / 4, where these Taylor series are good to 2e-9
    sin = x + x * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
    cos = 1 + square * (
        -1 / 2 + square * (1 / 24 + square * (-1 / 720 + square * (1 / 40320 - square * (1 / 3628800))))
    )
    quadrant = nearest.to(tl.int64).to(tl.int32)
    odd = (quadrant & 1) != 0
    sign = tl.where((quadrant & 2) != 0, -1.0, 1.0)
    return sign * tl.where(odd, -sin, cos), sign * tl.where(odd, cos, sin)


@triton.jit
def rotate(
    x: Block,
    position: Pointer,
    axes: Pointer,
    axis_stride: Scalar,
    back: Scalar,
    frequencies: Pointer,
    factor: Scalar,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> Block:
    """Turn the 2 * PAIRS columns from FIRST on, to the token's position less `back`. `axes` is as in `Rotation`."""
    column = tl.arange(0, x.shape[1])
    dim = tl.maximum(column - FIRST, 0)
    turns = (column >= FIRST) & (dim < 2 * PAIRS)
    if ADJACENT:
        pair, leads, distance = dim // 2, dim % 2 == 0, 1
    else:
        pair, leads, distance = dim % PAIRS, dim < PAIRS, PAIRS
    if axes is not None:
        position += tl.load(axes + pair, mask=turns, other=0).to(tl.int64) * axis_stride
    frequency = tl.load(frequencies + pair, mask=turns, other=0.0)
    cos, sin = _cos_sin((tl.load(position) - back).to(tl.float64) * frequency.to(tl.float64))
    partner = tl.where(turns, tl.where(leads, column + distance, column - distance), column)
    others = tl.gather(x, tl.broadcast_to(partner[None, :], x.shape), 1)
    turned = x * (cos * factor)[None, :] + others * (tl.where(leads, -sin, sin) * factor)[None, :]
    return tl.where(turns[None, :], turned, x)
