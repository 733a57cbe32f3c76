"""RoPE on a stretch of each row of a tile, all at one position."""

from typing import Any

import triton
import triton.language as tl

from .common import Block, Pointer, Scalar
from .qkv import Rotation, _cos_sin


def rotation_arguments(rotation: Rotation | None) -> dict[str, Any]:
    """What a kernel hands on to `rotate`."""
    if rotation is None:
        return {"frequencies": None, "factor": 1.0, "PAIRS": 0, "ADJACENT": False}
    frequencies, factor = rotation.frequencies, float(rotation.factor)
    return {"frequencies": frequencies, "factor": factor, "PAIRS": len(frequencies), "ADJACENT": rotation.adjacent}


@triton.jit
def rotate(
    x: Block,
    position: Scalar,
    frequencies: Pointer,
    factor: Scalar,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> Block:
    """Turn the 2 * PAIRS columns from FIRST on."""
    column = tl.arange(0, x.shape[1])
    dim = tl.maximum(column - FIRST, 0)
    turns = (column >= FIRST) & (dim < 2 * PAIRS)
    if ADJACENT:
        pair, leads, distance = dim // 2, dim % 2 == 0, 1
    else:
        pair, leads, distance = dim % PAIRS, dim < PAIRS, PAIRS
    frequency = tl.load(frequencies + pair, mask=turns, other=0.0)
    cos, sin = _cos_sin(position.to(tl.float64) * frequency.to(tl.float64))
    partner = tl.where(turns, tl.where(leads, column + distance, column - distance), column)
    others = tl.gather(x, tl.broadcast_to(partner[None, :], x.shape), 1)
    turned = x * (cos * factor)[None, :] + others * (tl.where(leads, -sin, sin) * factor)[None, :]
    return tl.where(turns[None, :], turned, x)
