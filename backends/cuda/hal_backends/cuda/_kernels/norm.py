"""RMSNorm with its residual or gate, in one pass over memory."""

import torch
import triton
import triton.language as tl

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Block, Pointer, Scalar, dense_last, sigmoid


@triton.jit
def _gate(cells: Block, inside: Block, SIGMOID: tl.constexpr) -> Block:
    gates = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    return sigmoid(gates) if SIGMOID else gates * sigmoid(gates)


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    x: Pointer,
    residual: Pointer,
    gate: Pointer,
    weight: Pointer,
    out: Pointer,
    summed: Pointer,
    rows: Scalar,
    size: Scalar,
    x_stride: Scalar,
    residual_stride: Scalar,
    gate_stride: Scalar,
    eps: Scalar,
    offset: Scalar,
    input_scale: Scalar,
    SIGMOID: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane, width = tl.arange(0, COLUMNS)[None, :], size * tl.num_programs(1)  # `size` is one group's
    column, inside = tl.program_id(1) * size + lane, (row < rows) & (lane < size)
    y = tl.load(x + row * x_stride + column, mask=inside, other=0.0).to(tl.float32) * input_scale
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, mask=inside, other=0.0).to(tl.float32)
        tl.store(summed + row * width + column, y.to(summed.dtype.element_ty), mask=inside)
    if GATE_FIRST:
        y *= _gate(gate + row * gate_stride + column, inside, SIGMOID)
    y *= tl.rsqrt(tl.sum(y * y, 1) / size + eps)[:, None]
    y *= offset + tl.load(weight + column, mask=lane < size, other=0.0)
    if gate is not None and not GATE_FIRST:
        y *= _gate(gate + row * gate_stride + column, inside, SIGMOID)
    tl.store(out + row * width + column, y.to(out.dtype.element_ty), mask=inside)


def normalize(
    gpu: Gpu,
    x: torch.Tensor,
    weight: torch.Tensor,
    residual: torch.Tensor | None = None,
    gate: torch.Tensor | None = None,
    *,
    eps: float,
    offset: float = 0.0,
    input_scale: float = 1.0,
    gate_activation: str = "silu",
    gate_first: bool = False,
    num_groups: int = 1,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The normed rows, and residual + input_scale * x if there is a residual."""
    tokens, size = x.shape
    inputs = [None if tensor is None else dense_last(tensor) for tensor in (x, residual, gate)]
    out = gpu.empty(tokens, size, dtype=x.dtype)
    summed = None if residual is None else gpu.empty(tokens, size, dtype=x.dtype)
    columns = power_of_two(size // num_groups)
    rows = max(1, 1024 // columns)
    gpu.launch(
        _normalize, (cdiv(tokens, rows), num_groups), *inputs, weight, out, summed, tokens, size // num_groups,
        *(0 if tensor is None else tensor.stride(0) for tensor in inputs),
        float(eps), float(offset), 1.0 if residual is None else float(input_scale),
        SIGMOID=gate_activation == "sigmoid", GATE_FIRST=gate_first,
        ROWS=rows, COLUMNS=columns, num_warps=min(max(4, columns // 512), 16),
    )  # fmt: skip
    return out, summed
