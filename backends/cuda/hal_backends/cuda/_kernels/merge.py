"""Joining softmaxes over different keys: the splits of one attention, and the two parts of the merge op."""

import math

import torch
import triton
import triton.language as tl

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Block, Pointer, Scalar, dense_last

MOST_SPLITS = 64
LN_2 = tl.constexpr(math.log(2))


@triton.jit
def find_short(sequence: Scalar, query_start: Pointer, tokens: Scalar, short: Scalar) -> tuple[Scalar, Scalar]:
    """A sequence's first token, and its token count if that is at most `short`, or else 0."""
    start = tl.minimum(tl.maximum(tl.load(query_start + sequence), 0), tokens)
    count = tl.minimum(tl.maximum(tl.load(query_start + sequence + 1), 0), tokens) - start
    return start.to(tl.int64), tl.where(count <= short, count, 0)


@triton.jit(do_not_specialize=["splits", "tokens", "heads", "short"])
def _merge(
    parts: Pointer,
    log_totals: Pointer,
    out: Pointer,
    lse: Pointer,
    query_start: Pointer,
    splits: Scalar,
    tokens: Scalar,
    heads: Scalar,
    short: Scalar,
    HEAD: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    out_row = row
    if query_start is not None:
        first_token, count = find_short(tl.program_id(0) // (short * heads), query_start, tokens, short)
        within = tl.program_id(0) % (short * heads)
        if within >= count * heads:
            return
        out_row = first_token * heads + within
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.arange(0, SPLITS)
    logs = tl.load(log_totals + row * splits + split, mask=split < splits, other=float("-inf"))
    written, peak = logs != float("-inf"), tl.max(logs, 0)
    weights = tl.where(written, tl.exp2(logs - peak), 0.0)
    values = tl.load(
        parts + (row * splits + split)[:, None] * HEAD + dim[None, :],
        mask=written[:, None] & (dim < HEAD)[None, :],
        other=0.0,
    )
    total = tl.sum(weights, 0)
    total = tl.where(total == 0.0, 1.0, total)
    result = tl.sum(values * weights[:, None], 0) / total
    tl.store(out + out_row * HEAD + dim, result.to(out.dtype.element_ty), mask=dim < HEAD)
    if lse is not None:
        tl.store(lse + out_row, (peak + tl.log2(total)) * LN_2, mask=tl.program_id(1) == 0)


def merge_splits(
    gpu: Gpu,
    parts: torch.Tensor,
    log_totals: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    query_start: torch.Tensor | None,
    short: int,
) -> None:
    """`parts` is [rows, heads, splits, D]. Its rows are tokens, or with `query_start`, `short` for each sequence."""
    rows, heads, splits, size = parts.shape
    gpu.launch(
        _merge, (rows * heads, cdiv(size, 128)),
        parts, log_totals, out, lse, query_start, splits, len(out), heads, short,
        HEAD=size, SPLITS=8 if splits <= 8 else MOST_SPLITS, COLUMNS=128, num_warps=1 if splits <= 8 else 4,
    )  # fmt: skip


@triton.jit
def _weighted(part: Pointer, lse: Block, weight: Block, inside: Block) -> Block:
    """An empty part is not read: a weight of zero would not hide a NaN."""
    return tl.load(part, mask=inside & (lse != float("-inf")), other=0.0).to(tl.float32) * weight


@triton.jit(do_not_specialize=["rows", "heads", "lse1_stride", "lse2_stride"])
def _merge_pair(
    out1: Pointer,
    lse1: Pointer,
    out2: Pointer,
    lse2: Pointer,
    out: Pointer,
    lse: Pointer,
    rows: Scalar,
    heads: Scalar,
    token1_stride: Scalar,
    head1_stride: Scalar,
    lse1_stride: Scalar,
    token2_stride: Scalar,
    head2_stride: Scalar,
    lse2_stride: Scalar,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token, head, inside = row // heads, row % heads, (row < rows) & (dim < SIZE)
    first = tl.load(lse1 + token * lse1_stride + head, mask=row < rows, other=0.0)
    second = tl.load(lse2 + token * lse2_stride + head, mask=row < rows, other=0.0)
    peak = tl.maximum(first, second)
    shift = tl.where(peak == float("-inf"), 0.0, peak)
    weight1, weight2 = tl.exp(first - shift), tl.exp(second - shift)
    total = tl.where(peak == float("-inf"), 1.0, weight1 + weight2)
    result = _weighted(out1 + token * token1_stride + head * head1_stride + dim, first, weight1 / total, inside)
    result += _weighted(out2 + token * token2_stride + head * head2_stride + dim, second, weight2 / total, inside)
    tl.store(out + row * SIZE + dim, result.to(out.dtype.element_ty), mask=inside)
    tl.store(lse + row, peak + tl.log(total), mask=(row < rows) & (tl.program_id(1) == 0))


def merge(gpu: Gpu, *parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    out1, lse1, out2, lse2 = map(dense_last, parts)
    tokens, heads, size = out1.shape
    out, lse = gpu.empty(*out1.shape, dtype=out1.dtype), gpu.empty(tokens, heads, dtype=torch.float32)
    columns = min(max(power_of_two(size), 16), 1024)
    rows = 2048 // columns
    gpu.launch(
        _merge_pair, (cdiv(tokens * heads, rows), cdiv(size, columns)), out1, lse1, out2, lse2, out, lse,
        tokens * heads, heads, *out1.stride()[:2], lse1.stride(0), *out2.stride()[:2], lse2.stride(0),
        SIZE=size, ROWS=rows, COLUMNS=columns, num_warps=4,
    )  # fmt: skip
    return out, lse
