"""The inner loop of every product. Weights are read as they are stored, and decoded a tile at a time."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from hal.vendor import Matrix

from .._tiles import CODED, FP8_RUN, Tile
from .codes import decode_e2m1, decode_e4m3, decode_e8m0, decode_int4
from .common import Block, Pointer, Scalar, dot

_FP8_RUN = tl.constexpr(FP8_RUN)


class Weights(NamedTuple):
    """A stack of matrices as a kernel takes it. Scales and zero points are contiguous."""

    values: torch.Tensor
    bias: torch.Tensor | None
    row_scales: torch.Tensor | None  # applied to the finished sums
    block_scales: torch.Tensor | None  # applied inside the loop
    zeros: torch.Tensor | None
    constants: dict[str, Any]


def weights_of(matrices: Matrix, tile: Tile) -> Weights:
    parts, stored = matrices.parts, matrices.format
    grid = stored.grids.get("scale")
    row_scales, block_scales = parts.get("scale"), None
    block_rows, block = (grid.rows, grid.columns) if grid else (1, None)
    if block:
        row_scales, block_scales = parts.get("global_scale"), row_scales
    codes, scales = (stored.code, stored.scale_code) if stored.code in CODED else (None, None)
    constants: dict[str, Any] = {"CODES": codes, "SCALES": scales, "BLOCK_ROWS": block_rows, "BLOCK": block}
    # Whatever a tuning file says, a step of e4m3 inputs lies within one run and fills an instruction.
    depth = min(max(tile.depth, 32), FP8_RUN) if stored.activations == "fp8" else tile.depth
    constants |= {"DEPTH": depth, "WHOLE_STEPS": matrices.shape[2] % depth == 0}
    return Weights(matrices.values, parts.get("bias"), row_scales, block_scales, parts.get("zero"), constants)


@triton.jit
def _own_steps(depth: Scalar, DEPTH: tl.constexpr, SPLIT: tl.constexpr) -> tuple[Scalar, Scalar]:
    """The first step and the end. If SPLIT, the grid's second axis shares them out."""
    first, end = 0, (depth + DEPTH - 1) // DEPTH
    if SPLIT:
        share = (end + tl.num_programs(1) - 1) // tl.num_programs(1)
        first, end = tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, end)
    return first, end


@triton.jit
def multiply(
    a: Block,
    a_rows: Block,
    b: Block,
    b_columns: Block,
    depth: Scalar,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Block:
    """The float32 products of the rows that start at pointers `a` with those at `b`. Masked rows count as zeros."""
    step = tl.arange(0, DEPTH)
    first_step, end_step = _own_steps(depth, DEPTH, SPLIT)
    a_tile = a[:, None] + (first_step * DEPTH + step)[None, :]
    b_tile = b[None, :] + (first_step * DEPTH + step)[:, None]
    if a.dtype.element_ty == tl.int8:
        acc = tl.zeros((a.shape[0], b.shape[0]), tl.int32)
    else:
        acc = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    for number in range(first_step, end_step):
        a_mask, b_mask = a_rows[:, None], tl.full((1, 1), True, tl.int1) if b_columns is None else b_columns[None, :]
        if not WHOLE_STEPS:
            a_mask &= step[None, :] < depth - number * DEPTH
            b_mask &= step[:, None] < depth - number * DEPTH
        left = tl.load(a_tile, mask=a_mask, other=0)
        right = tl.load(b_tile, mask=b_mask, other=0)
        acc = dot(left, right.to(left.dtype), acc)
        a_tile += DEPTH
        b_tile += DEPTH
    return acc.to(tl.float32)


def describe_weights(weight: torch.Tensor, halves: int, tile: Tile) -> TensorDescriptor | None:
    """For `multiply_described`, if TMA can copy them. Its tiles have a gated matrix's two halves row by row in turn."""
    (experts, channels, depth), (expert_stride, row_stride, _) = weight.shape, weight.stride()
    aligned = all(size % 16 == 0 for size in (weight.data_ptr(), *(n * weight.itemsize for n in weight.stride()[:2])))
    if not aligned or min(weight.stride()) < 1 or tile.depth > 256:
        return None
    width = channels // halves
    shape, strides = [experts, width, halves, depth], [expert_stride, row_stride, width * row_stride, 1]
    return TensorDescriptor(weight, shape, strides, [1, tile.columns // halves, halves, tile.depth])


@triton.jit
def multiply_described(
    a: Block,
    a_rows: Block,
    b: tl.tensor_descriptor,
    expert: Scalar,
    first_column: Scalar,
    depth: Scalar,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> Block:
    """`multiply`, where TMA copies the weights. That takes no thread's time or registers, and pads with zeros."""
    step = tl.arange(0, DEPTH)[None, :]
    a_tile = a[:, None] + step
    acc = tl.zeros((a.shape[0], COLUMNS), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for first in range(0, depth, DEPTH):
        left = tl.load(
            a_tile, mask=a_rows[:, None] if WHOLE_STEPS else a_rows[:, None] & (step < depth - first), other=0
        )
        right = tl.reshape(b.load([expert, first_column, 0, first]), (COLUMNS, DEPTH))
        acc = dot(left, tl.trans(right), acc)
        a_tile += DEPTH
    return acc.to(tl.float32)


@triton.jit
def multiply_codes(
    a: Block,
    a_rows: Block,
    a_scales: Pointer,
    a_index: Block,
    b: Block,
    b_columns: Block,
    scales: Pointer,
    zeros: Pointer,
    scale_row: Block,
    row_bytes: Scalar,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Block:
    """`multiply`, where `b` points to codes. With `a_scales`, `a` holds e4m3 too and neither is decoded.

    `a_index` and `scale_row` say which row of its scales each row of `a` and of `b` has.
    The weights are the left operand, the one that wgmma can take from the registers in which they were decoded.
    """
    PACKED: tl.constexpr = 1 if CODES == "e4m3" else 2
    # Where a step lies within one block, its scale can go on the sums, of which there are fewer than of weights.
    ON_SUMS: tl.constexpr = a_scales is not None or (BLOCK is not None and a.shape[0] < DEPTH and DEPTH <= BLOCK)
    if a_scales is not None:
        a, b = a.to(tl.pointer_type(tl.float8e4nv)), b.to(tl.pointer_type(tl.float8e4nv))
    depth = row_bytes * PACKED
    step, byte = tl.arange(0, DEPTH), tl.arange(0, DEPTH // PACKED)
    first_step, end_step = _own_steps(depth, DEPTH, SPLIT)
    a_tile = a[None, :] + (first_step * DEPTH + step)[:, None]
    b_tile = b[:, None] + (first_step * (DEPTH // PACKED) + byte)[None, :]
    readable = tl.full((1, 1), True, tl.int1) if b_columns is None else b_columns[:, None]
    acc = tl.zeros((b.shape[0], a.shape[0]), tl.float32)
    for number in range(first_step, end_step):
        a_mask, b_mask = a_rows[None, :], readable
        if not WHOLE_STEPS:
            a_mask &= step[:, None] < depth - number * DEPTH
            b_mask &= byte[None, :] < row_bytes - number * (DEPTH // PACKED)
        inputs = tl.load(a_tile, mask=a_mask, other=0.0)
        weights = tl.load(b_tile, mask=b_mask, other=0.0)
        scale, zero = None, None
        if scales is not None:
            scale = _load_blocks(scales, scale_row, readable, number, depth, BLOCK, DEPTH, WHOLE_STEPS)
            scale = _decode_scales(scale, SCALES, inputs.dtype)
        if zeros is not None:
            zero = _load_blocks(zeros, scale_row, readable, number, depth, BLOCK, DEPTH, WHOLE_STEPS)
        if a_scales is None:
            weights = _decode(weights, zero, None if ON_SUMS else scale, CODES, inputs.dtype)
        if ON_SUMS:
            sums = dot(weights, inputs, tl.zeros_like(acc))
            if scale is not None:
                sums *= scale.to(tl.float32)
            if a_scales is not None:
                sums *= tl.trans(
                    _load_blocks(a_scales, a_index, a_rows[:, None], number, depth, _FP8_RUN, DEPTH, WHOLE_STEPS)
                )
            acc += sums
        else:
            acc = dot(weights, inputs, acc)
        a_tile += DEPTH
        b_tile += DEPTH // PACKED
    return tl.trans(acc)


@triton.jit
def _load_blocks(
    grid: Pointer,
    row: Block,
    readable: Block,
    number: Scalar,
    depth: Scalar,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> Block:
    """The scales or zero points of the blocks that a step touches, as [rows, blocks]."""
    COUNT: tl.constexpr = (DEPTH + BLOCK - 1) // BLOCK
    if DEPTH < BLOCK:
        blocks, first = (depth + BLOCK - 1) // BLOCK, number // (BLOCK // DEPTH)
    elif WHOLE_STEPS:  # written as products, these show the compiler that the load is aligned
        blocks, first = depth // DEPTH * COUNT, number * COUNT
    else:
        blocks, first = (depth + BLOCK - 1) // BLOCK, number * COUNT
    block = first + tl.arange(0, COUNT)[None, :]
    if COUNT > 1 and not WHOLE_STEPS:
        readable &= block < blocks
    return tl.load(grid + row[:, None] * blocks + block, mask=readable, other=0)


@triton.jit
def _decode_scales(scales: Block, SCALES: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """As DTYPE where that is exact, and otherwise as float32, so that a weight is rounded only once."""
    if SCALES == "e4m3":
        values = decode_e4m3(scales, DTYPE)
    elif SCALES == "e8m0":
        values = decode_e8m0(scales).to(DTYPE if DTYPE.is_bf16() else tl.float32)
    else:
        values = scales.to(DTYPE if scales.dtype == DTYPE else tl.float32)
    return values


@triton.jit
def _decode(codes: Block, zeros: Block, scales: Block, CODES: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """(code - zero) * scale as DTYPE. Either of the two may be None."""
    if CODES == "e4m3":
        values = decode_e4m3(codes, DTYPE)
    elif CODES == "e2m1":
        values = decode_e2m1(codes, DTYPE)
    elif zeros is None:
        values = decode_int4(codes, tl.full((), 8, tl.uint8), DTYPE)
    else:
        values = decode_int4(codes, _repeat(zeros, 2 * codes.shape[1]), DTYPE)
    if scales is not None:
        values = values.to(scales.dtype) * _repeat(scales, values.shape[1])
    return values.to(DTYPE)


@triton.jit
def _repeat(blocks: Block, DEPTH: tl.constexpr) -> Block:
    """[rows, blocks] as [rows, DEPTH], with each block's entry for all of its columns."""
    ROWS: tl.constexpr = blocks.shape[0]
    COUNT: tl.constexpr = blocks.shape[1]
    return tl.reshape(tl.broadcast_to(blocks[:, :, None], (ROWS, COUNT, DEPTH // COUNT)), (ROWS, DEPTH))


@triton.jit
def block_row(expert: Block, channel: Block, channels: Scalar, BLOCK_ROWS: tl.constexpr) -> Block:
    """Which row of a stack's scales serves an output channel. BLOCK_ROWS is None where a matrix has one scale."""
    if BLOCK_ROWS is None:
        row = expert + tl.zeros_like(channel)
    else:
        row = expert * ((channels + BLOCK_ROWS - 1) // BLOCK_ROWS) + channel // BLOCK_ROWS
    return row
