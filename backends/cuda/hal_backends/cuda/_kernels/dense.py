"""Products with a single matrix: linears, the router's logits and the shared expert's gate."""

import torch
import triton
import triton.language as tl

from hal.vendor import Matrix

from .._gpu import Gpu
from .common import Pointer, Scalar, dense_last, sigmoid
from .gemm import gemm, operand, problem

_MOST_TOKENS_BY_ROW = 4


@triton.jit
def _row_products(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    width: Scalar,
    x_stride: Scalar,
    weight_stride: Scalar,
    SQUASH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    products = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(x + token * x_stride + column, mask=column < width, other=0.0).to(tl.float32)
        products += values * tl.load(weight + row * weight_stride + column, mask=column < width, other=0.0).to(
            tl.float32
        )
    y = tl.sum(products, 0)
    if bias is not None:
        y += tl.load(bias + row)
    if SQUASH:
        y = sigmoid(y)
    tl.store(out + token * tl.num_programs(1) + row, y)


def row_products(
    gpu: Gpu, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, squash: bool = False
) -> torch.Tensor:
    """x @ weight.T + bias in float32, or its sigmoid. One program per element, for results too small to tile."""
    out = gpu.empty(len(x), len(weight), dtype=torch.float32)
    gpu.launch(
        _row_products, (len(x), len(weight)), x, weight, bias, out, x.shape[1], x.stride(0), weight.stride(0),
        SQUASH=squash, BLOCK=2048, num_warps=4, maxnreg=128,
    )  # fmt: skip
    return out


def cublas(gpu: Gpu, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    out = gpu.empty(len(x), len(weight), dtype=x.dtype)  # with `out`, a caller's autocast leaves the dtype alone
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def linear(gpu: Gpu, x: torch.Tensor, matrices: Matrix, dtype: torch.dtype) -> torch.Tensor:
    """x @ weight.T + bias as `dtype`. cuBLAS takes float32, unless the process has allowed it to use TF32."""
    if matrices.values.dtype == torch.float32 and not _cublas_uses_tf32():
        bias = matrices.parts.get("bias")
        return cublas(gpu, x, matrices.values[0], bias[0] if bias is not None else None)
    tile = gpu.tile(problem(matrices, x.dtype, len(x)))
    return gemm(gpu, operand(gpu, dense_last(x), matrices), matrices, tile, dtype)


def router_logits(gpu: Gpu, x: torch.Tensor, matrices: Matrix, may_round: bool) -> torch.Tensor:
    """The weight has the dtype of `x`, or float32. The logits are float32, unless they may round to that of `x`."""
    weight = matrices.values[0]
    if len(x) <= _MOST_TOKENS_BY_ROW:
        return row_products(gpu, dense_last(x), weight, matrices.parts.get("bias"))
    if may_round and weight.dtype != torch.float32 and "bias" not in matrices.parts:
        return cublas(gpu, x, weight, None)
    return linear(gpu, x.to(weight.dtype), matrices, torch.float32)


def _cublas_uses_tf32() -> bool:
    settings = torch.backends.cuda.matmul
    try:
        return bool(settings.fp32_precision == "tf32")
    except AttributeError:  # before torch 2.9
        return bool(settings.allow_tf32)
