"""Summing each token's experts in a fixed order, so that a result has the same bits on every run."""

import torch
import triton
import triton.language as tl

from hal.vendor import Matrix

from .._gpu import Gpu
from .._tiles import Tile, cdiv, power_of_two
from .common import Pointer, Scalar, local_expert
from .gemm import Operand, Pairs
from .multiply import block_row, multiply, multiply_codes, weights_of

MOST_FUSED_CHOICES = 16  # the rows of the smallest tensor-core tile


@triton.jit(do_not_specialize=["top_k", "num_experts"])
def _combine(
    parts: Pointer,
    shared: Pointer,
    ids: Pointer,
    expert_map: Pointer,
    out: Pointer,
    top_k: Scalar,
    num_experts: Scalar,
    width: Scalar,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, top_k, CHOICES):
        for offset in tl.static_range(CHOICES):  # unrolled, so that the loads are in flight together
            pair = token * top_k + first + offset
            counts = local_expert(ids, expert_map, pair, first + offset < top_k, num_experts) >= 0
            total += tl.load(parts + pair * width + column, mask=inside & counts, other=0.0).to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * width + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), mask=inside)


def combine(gpu: Gpu, parts: torch.Tensor, shared: torch.Tensor | None, pairs: Pairs, out: torch.Tensor) -> None:
    """out[t] = the sum of token t's rows of `parts`, plus shared[t]."""
    tokens, width = out.shape
    top_k = pairs.ids.shape[1]
    gpu.launch(
        _combine, (tokens, cdiv(width, 1024)), parts, shared, pairs.ids, pairs.expert_map, out,
        top_k, pairs.num_experts, width, CHOICES=min(8, power_of_two(top_k)), COLUMNS=1024, num_warps=4,
    )  # fmt: skip


@triton.jit(do_not_specialize=["top_k", "num_experts"])
def _project_and_combine(
    a: Pointer,
    a_scales: Pointer,
    weight: Pointer,
    bias: Pointer,
    scales: Pointer,
    block_scales: Pointer,
    zeros: Pointer,
    weigh_output: Pointer,
    shared: Pointer,
    ids: Pointer,
    expert_map: Pointer,
    out: Pointer,
    top_k: Scalar,
    num_experts: Scalar,
    width: Scalar,
    depth: Scalar,
    a_stride: Scalar,
    expert_stride: Scalar,
    weight_stride: Scalar,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> None:
    """A token's activations are the rows of one tile, and a few columns from each of its experts the other.

    The wanted products lie on the diagonal. The rest is waste, but only of arithmetic that would sit idle: all of
    the token's experts stream through one pipelined loop, and their sum never leaves the registers.
    """
    WIDTH: tl.constexpr = COLUMNS // CHOICES
    token = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, 16)
    choice = tl.arange(0, COLUMNS) // WIDTH
    column = tl.program_id(1) * WIDTH + tl.arange(0, COLUMNS) % WIDTH
    pair = token * top_k + choice
    expert = local_expert(ids, expert_map, pair, choice < top_k, num_experts).to(tl.int64)
    counts = (expert >= 0) & (column < width)
    weight_rows = weight + expert * expert_stride + column.to(tl.int64) * weight_stride
    source, scale_row = token * top_k + row, block_row(expert, column, width, BLOCK_ROWS)
    if CODES is None:
        products = multiply(a + source * a_stride, row < top_k, weight_rows, counts, depth, DEPTH, WHOLE_STEPS, False)
    else:
        products = multiply_codes(
            a + source * a_stride, row < top_k, a_scales, source, weight_rows, counts, block_scales, zeros, scale_row,
            depth, CODES, SCALES, BLOCK, DEPTH, WHOLE_STEPS, False,
        )  # fmt: skip
    y = tl.sum(tl.where((row[:, None] == choice[None, :]) & counts[None, :], products, 0.0), 0)

    if CODES is None and a_scales is not None:
        y *= tl.load(a_scales + pair, mask=counts, other=0.0)
    if scales is not None:
        y *= tl.load(scales + scale_row, mask=counts, other=0.0)
    if bias is not None:
        y += tl.load(bias + expert * width + column, mask=counts, other=0.0)
    if weigh_output is not None:
        y *= tl.load(weigh_output + pair, mask=counts, other=0.0)
    total = tl.sum(tl.reshape(y, (CHOICES, WIDTH)), 0)
    target = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if shared is not None:
        total += tl.load(shared + token * width + target, mask=target < width, other=0.0).to(tl.float32)
    tl.store(out + token * width + target, total.to(out.dtype.element_ty), mask=target < width)


def project_and_combine(
    gpu: Gpu,
    a: Operand,
    matrices: Matrix,
    tile: Tile,
    weights: torch.Tensor | None,
    shared: torch.Tensor | None,
    pairs: Pairs,
    out: torch.Tensor,
) -> None:
    """The second product and `combine` in one launch, for a few tokens."""
    tokens, top_k = pairs.ids.shape
    weight, *parts, constants = weights_of(matrices, tile)
    width, depth = weight.shape[1:]
    choices = power_of_two(top_k)
    gpu.launch(
        _project_and_combine, (tokens, cdiv(width * choices, tile.columns)),
        a.values, a.scales, weight, *parts, weights, shared, pairs.ids, pairs.expert_map, out,
        top_k, pairs.num_experts, width, depth, a.values.stride(0), weight.stride(0), weight.stride(1),
        CHOICES=choices, COLUMNS=tile.columns, **constants, **tile.options(gpu.chip, a.values.dtype),
    )  # fmt: skip
