"""Dynamic quantisation of inputs: int8 by row, with optional per-expert smoothing, and e4m3 by run."""

import torch
import triton
import triton.language as tl

from .._gpu import Gpu
from .._tiles import FP8_RUN, cdiv
from .codes import E4M3_LARGEST, encode_e4m3, encode_int8, magnitude
from .common import Block, Pointer, Scalar, local_expert

_BLOCK = 2048


@triton.jit
def _smoothed(x: Pointer, smooth: Pointer, expert: Scalar, column: Block, width: Scalar) -> Block:
    values = tl.load(x + column, mask=column < width, other=0.0).to(tl.float32)
    if smooth is not None:
        values *= tl.load(smooth + expert.to(tl.int64) * width + column, mask=column < width, other=0.0)
    return values


@triton.jit(do_not_specialize=["num_experts", "repeats"])
def _quantize(
    x: Pointer,
    smooth: Pointer,
    ids: Pointer,
    expert_map: Pointer,
    out: Pointer,
    scales: Pointer,
    width: Scalar,
    x_stride: Scalar,
    num_experts: Scalar,
    repeats: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    expert = tl.full((), 0, tl.int32)
    if ids is not None:
        expert = local_expert(ids, expert_map, row, row >= 0, num_experts)
        if expert < 0:
            return
    x += row // repeats * x_stride
    largest = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        largest = tl.maximum(largest, magnitude(_smoothed(x, smooth, expert, first + tl.arange(0, BLOCK), width)))
    scale = tl.div_rn(tl.max(largest, 0), 127.0)
    tl.store(scales + row, scale)
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        steps = tl.div_rn(_smoothed(x, smooth, expert, column, width), tl.where(scale > 0.0, scale, 1.0))
        tl.store(out + row * width + column, encode_int8(steps), mask=column < width)


def quantize(
    gpu: Gpu,
    x: torch.Tensor,
    smooth: torch.Tensor | None,
    *,
    ids: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    num_experts: int = 1,
    repeats: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 rows and their scales, `repeats` for each row of `x`. With `ids`, only pairs that contribute are written."""
    rows, width = len(x) * repeats, x.shape[1]
    out, scales = gpu.empty(rows, width, dtype=torch.int8), gpu.empty(rows, dtype=torch.float32)
    gpu.launch(
        _quantize, (rows,), x, smooth, ids, expert_map, out, scales, width, x.stride(0), num_experts, repeats,
        BLOCK=_BLOCK, num_warps=4,
    )  # fmt: skip
    return out, scales


@triton.jit(do_not_specialize=["num_experts"])
def _quantize_runs(
    x: Pointer,
    ids: Pointer,
    expert_map: Pointer,
    out: Pointer,
    scales: Pointer,
    width: Scalar,
    x_stride: Scalar,
    num_experts: Scalar,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if ids is not None:  # noqa: SIM102 (decided when compiling, unlike the next)
        if local_expert(ids, expert_map, row, row >= 0, num_experts) < 0:
            return
    run = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    column = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    values = tl.load(x + row * x_stride + column, mask=column < width, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(magnitude(values), 1), 1e-10), E4M3_LARGEST)
    tl.store(scales + row * ((width + RUN - 1) // RUN) + run, scale, mask=run * RUN < width)
    tl.store(out + row * width + column, encode_e4m3(tl.div_rn(values, scale[:, None])), mask=column < width)


def quantize_runs(
    gpu: Gpu,
    x: torch.Tensor,
    ids: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    num_experts: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 rows as bytes, and a scale for each run. With `ids`, only pairs that contribute are written."""
    rows, width = x.shape
    out = gpu.empty(rows, width, dtype=torch.uint8)
    scales = gpu.empty(rows, cdiv(width, FP8_RUN), dtype=torch.float32)
    gpu.launch(
        _quantize_runs, (rows, cdiv(width, _BLOCK)), x, ids, expert_map, out, scales, width, x.stride(0), num_experts,
        RUN=FP8_RUN, RUNS=_BLOCK // FP8_RUN, num_warps=4,
    )  # fmt: skip
    return out, scales
