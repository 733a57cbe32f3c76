"""Small functions that several kernels share. The interpreter has no libdevice, so none is used."""

from typing import TypeAlias

import torch
import triton
import triton.language as tl

from .._tiles import cdiv

Pointer: TypeAlias = tl.tensor  # None where the tensor is optional, which removes its code at compile time
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple


def dense_last(x: torch.Tensor) -> torch.Tensor:
    """`x` with adjacent elements along its last axis, which wide loads need. Copies only if they are not."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


@triton.jit
def dot(a: Block, b: Block, acc: Block) -> Block:
    """acc + a @ b. Triton's default would round float32 operands to TF32."""
    return tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)


@triton.jit
def sigmoid(x: Block) -> Block:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: Block) -> Block:
    # Near 0 the quotient cancels, and the cap would multiply its error.
    series = x * (1.0 + x * x * (x * x * (2.0 / 15.0 - 17.0 / 315.0 * x * x) - 1.0 / 3.0))
    return tl.where(tl.abs(x) < 0.2, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def softplus(x: Block) -> Block:
    small = tl.exp(-tl.abs(x))
    rounded = 1.0 + small
    # log1p: the quotient undoes the rounding of 1 + small.
    return tl.where(x < 0.0, 0.0, x) + tl.where(rounded == 1.0, small, tl.log(rounded) * small / (rounded - 1.0))


@triton.jit
def local_expert(ids: Pointer, expert_map: Pointer, pair: Block, wanted: Block, num_experts: Scalar) -> Block:
    """The index into this rank's weights for each (token, choice) pair, or -1 if the pair contributes nothing."""
    expert = tl.load(ids + pair, mask=wanted, other=-1)
    known = (expert >= 0) & (expert < num_experts)  # before narrowing: ids may be int64
    if expert_map is not None:
        local = tl.load(expert_map + expert, mask=known, other=-1)
    else:
        local = tl.where(known, expert, -1).to(tl.int32)
    return local


@triton.jit
def find_tile(
    tile: Scalar, query_start: Pointer, sequences: Scalar, tokens: Scalar, rows_per_token: Scalar, ROWS: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Map a tile to (sequence, its first token, its token count, the tile's first row within it).

    Sequence s owns the tiles from query_start[s] * rows_per_token // ROWS + s on, which needs no prefix sum and
    wastes at most one tile per sequence. The padding rows count as one more sequence, numbered `sequences`.
    """
    sequence = tl.full((), 0, tl.int32)
    for first in range(1, sequences + 1, 256):
        later = first + tl.arange(0, 256)
        starts = tl.load(query_start + later, mask=later <= sequences, other=0).to(tl.int64)
        begun = (later <= sequences) & (starts * rows_per_token // ROWS + later <= tile)
        sequence += tl.sum(begun.to(tl.int32), 0)
    start = tl.minimum(tl.maximum(tl.load(query_start + sequence), 0), tokens)
    end = tl.minimum(tl.load(query_start + sequence + 1, mask=sequence < sequences, other=tokens), tokens)
    first_tile = (start.to(tl.int64) * rows_per_token // ROWS).to(tl.int32) + sequence
    return sequence, start.to(tl.int64), end - start, tl.maximum(tile - first_tile, 0) * ROWS


def count_tiles(tokens: int, sequences: int, rows_per_token: int, rows: int) -> int:
    """The grid that `find_tile` needs."""
    return cdiv(tokens * rows_per_token, rows) + sequences
