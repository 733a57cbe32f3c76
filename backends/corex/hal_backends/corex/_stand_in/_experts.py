"""Grouped GEMM and GEMV in 16 and 8 bits, activations, and smooth-quant."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from hal_backends._stand_in_kit.checks import (
    FLOAT,
    HALF,
    absent,
    check,
    deliver,
    garbage,
    in_range,
    marked,
    one_of,
    require,
)
from hal_backends._stand_in_kit.maths import product, quantise, spans

from ._routing import expand
from ._sdk import OPS, SINCE_07, Corex

HOST_COUNTS = "takes its counts on the CPU"
_QUANTISED = ("i8_output", "output_scales")


def by_expert(
    sdk: Corex,
    op: str,
    multiply: Callable[[int, slice], Tensor],
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    counts: Tensor,
    dst_to_src: Tensor | None,
    output: Tensor | None,
) -> Tensor:
    """Calls `multiply` on each expert's span of the sorted rows, and scatters the results."""
    experts, rows, width = shape
    require(rows, "input may not be empty")
    most = sdk.readings["gemv_rows"]
    require("gemv" not in op or not most or rows <= most, f"input has {rows} rows; a gemv takes at most {most}")
    sizes = check("the counts", counts, torch.int32, (experts,), contiguous=True).tolist()
    if output is None:
        output = garbage((rows, width), dtype)
    check("output", output, dtype, (rows if dst_to_src is None else None, width), contiguous=True)
    targets = torch.arange(rows)
    if dst_to_src is not None:
        index = check("dst_to_src", dst_to_src, torch.int32, (rows,), contiguous=True)[: sum(sizes)]
        targets = in_range("dst_to_src", index, len(output))
        if sdk.misindexed(op):
            targets = targets.argsort()
    for expert, span in spans("the counts", sizes, rows):
        output[targets[span]] = multiply(expert, span).to(dtype)
    return output


def _grouped(
    sdk: Corex,
    op: str,
    x: Tensor,
    weight: Tensor,
    format: str,
    dtype: torch.dtype,
    counts: Tensor,
    dst_to_src: Tensor | None,
    output: Tensor | None,
    *,
    bias: Tensor | None = None,
    scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    rows, depth = check("input", x, torch.int8 if scales else dtype, (None, None), contiguous=True).shape
    one_of("output_dtype", dtype, HALF)
    check("weight", weight, x.dtype, (None, None, depth) if format == "TN" else (None, depth, None))
    require(weight.stride(2) == 1, "the last stride of weight must be 1")
    matrices = weight.mT if format == "TN" else weight
    experts, _, width = matrices.shape
    step = sdk.readings["tn_alignment"] if format == "TN" else 1
    require(depth % step == 0 and width % step == 0, f"format TN needs K and N to be multiples of {step}")
    if scales:
        require(depth % 64 == 0, f"K is {depth}; int8 needs a multiple of 64")
        check("i_scales", scales[0], torch.float32, (rows,), contiguous=True)
        check("w_scales", scales[1], torch.float32, (experts, width), contiguous=True)
    if bias is not None:
        require(sdk.readings["gemm_bias"] != "refused", "bias must be None")
        check("bias", bias, dtype if sdk.readings["gemm_bias"] == "matching" else torch.float32, (experts, width))

    def multiply(expert: int, span: slice) -> Tensor:
        y = product(x[span], matrices[expert]).float()
        if scales:
            y *= scales[0][span, None] * scales[1][expert]
        return y if bias is None else y + bias[expert]

    return by_expert(sdk, op, multiply, (experts, rows, width), dtype, counts, dst_to_src, output)


@OPS.op(versions=SINCE_07, writes=("output",), syncs=HOST_COUNTS, indexed=True)
def moe_w16a16_group_gemm(
    sdk: Corex,
    *,
    input: Tensor,
    weight: Tensor,
    output_dtype: torch.dtype,
    tokens_per_experts: Tensor,
    dst_to_src: Tensor | None = None,
    bias: Tensor | None = None,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    one_of("format", format, ("TN",))
    op = "moe_w16a16_group_gemm"
    return _grouped(sdk, op, input, weight, format, output_dtype, tokens_per_experts, dst_to_src, output, bias=bias)


@OPS.op(versions=SINCE_07, writes=("output",), indexed=True)
def moe_w16a16_group_gemv(
    sdk: Corex,
    *,
    input: Tensor,
    weight: Tensor,
    output_dtype: torch.dtype,
    tokens_per_experts_gpu: Tensor,
    dst_to_src: Tensor | None = None,
    bias: Tensor | None = None,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    one_of("format", format, ("TN",))
    op = "moe_w16a16_group_gemv"
    return _grouped(sdk, op, input, weight, format, output_dtype, tokens_per_experts_gpu, dst_to_src, output, bias=bias)


@OPS.op(versions=SINCE_07, chips=("ivcore30",), writes=("output",))
def moe_w16a16_group_gemm_ixmm(
    sdk: Corex,
    rows: Tensor,
    weight: Tensor,
    layout: Tensor,
    /,
    *,
    output: Tensor | None = None,
    format: str = "NN",
    backend: str,
) -> Tensor:
    one_of("format", format, ("NN",))
    one_of("backend", backend, ("ixmm",))
    require(all(size % 32 == 0 for size in weight.shape[1:]), "K and N must be multiples of 32")
    counts = ~check("layout", layout, torch.int32)
    return _grouped(sdk, "moe_w16a16_group_gemm_ixmm", rows, weight, format, torch.bfloat16, counts, None, output)


@OPS.op(writes=("output",), syncs=HOST_COUNTS, indexed=True)
def moe_w8a8_group_gemm(
    sdk: Corex,
    input: Tensor,
    weight: Tensor,
    i_scales: Tensor,
    w_scales: Tensor,
    output_dtype: torch.dtype,
    tokens_per_experts: Tensor,
    dst_to_src: Tensor | None = None,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    one_of("format", format, ("TN", "NN"))
    op, scales = "moe_w8a8_group_gemm", (i_scales, w_scales)
    return _grouped(sdk, op, input, weight, format, output_dtype, tokens_per_experts, dst_to_src, output, scales=scales)


@OPS.op(versions=SINCE_07, writes=("output",), indexed=True)
def moe_w8a8_group_gemv(
    sdk: Corex,
    *,
    input: Tensor,
    weight: Tensor,
    i_scales: Tensor,
    w_scales: Tensor,
    output_dtype: torch.dtype,
    tokens_per_experts: Tensor,
    dst_to_src: Tensor | None = None,
    format: int = 0,
    output: Tensor | None = None,
) -> Tensor:
    one_of("format", format, (0,))
    op, scales = "moe_w8a8_group_gemv", (i_scales, w_scales)
    return _grouped(sdk, op, input, weight, "NN", output_dtype, tokens_per_experts, dst_to_src, output, scales=scales)


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    check("input", x, FLOAT, contiguous=True)
    require(x.numel() and x.shape[-1] % 2 == 0, "input must not be empty, and must have an even width")
    return x.float().chunk(2, -1)


@OPS.op(writes=("output",))
def silu_and_mul(sdk: Corex, input: Tensor, output: Tensor | None = None) -> Tensor:
    gate, up = _halves(input)
    return deliver("output", (silu(gate) * up).to(input.dtype), output)


@OPS.op(writes=("output",))
def gelu_and_mul(sdk: Corex, input: Tensor, output: Tensor | None = None, gate_first: bool = True) -> Tensor:
    gate, up = _halves(input)[:: 1 if gate_first else -1]
    return deliver("output", (gelu(gate) * up).to(input.dtype), output)


@OPS.op(writes=("output",))
def gelu_tanh_and_mul(sdk: Corex, input: Tensor, output: Tensor | None = None) -> Tensor:
    gate, up = _halves(input)
    return deliver("output", (gelu(gate, approximate="tanh") * up).to(input.dtype), output)


def _smoothing(sdk: Corex, table: Tensor, dst_to_src: Tensor | None, topk_ids: Tensor | None, rows: int) -> Tensor:
    """Each sorted row's line of the smoothing table."""
    ids = check("topk_ids", topk_ids, torch.int32, (None, None), contiguous=True).flatten()
    index = check("dst_to_src", dst_to_src, torch.int32, (rows,), contiguous=True)
    experts = ids[in_range("dst_to_src", index, len(ids))]
    if sdk.readings["smooth_table"] == "local":
        experts = experts - (marked(index, "first_expert") or 0)
    return table[in_range("the rows of smooth_scales", experts, len(table))].float()


def _quantised(sdk: Corex, rows: Tensor, values: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    results = quantise(rows, ties=sdk.readings["quant_ties"], zero_row=sdk.readings["zero_row"])
    return deliver("i8_output", results[0], values), deliver("output_scales", results[1], scales)


@OPS.op(writes=_QUANTISED, extents=("dst_tokens",))
def moe_expand_input_dynamic_scaled_int8(
    sdk: Corex,
    hidden_states: Tensor,
    dst_to_src: Tensor,
    dst_tokens: int,
    topk: int,
    src_to_dst: Tensor | None = None,
    topk_ids: Tensor | None = None,
    smooth_scales: Tensor | None = None,
    output_format: int = 0,
    i8_output: Tensor | None = None,
    output_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    one_of("output_format", output_format, (0,))
    rows = expand(hidden_states, dst_to_src, dst_tokens, topk, src_to_dst)
    if smooth_scales is not None:
        check("smooth_scales", smooth_scales, (rows.dtype, torch.float32), (None, rows.shape[1]), contiguous=True)
        rows = (rows * _smoothing(sdk, smooth_scales, dst_to_src, topk_ids, len(rows))).to(rows.dtype)
    return _quantised(sdk, rows.float(), i8_output, output_scales)


@OPS.op(writes=_QUANTISED)
def activation_dynamic_scaled_int8(
    sdk: Corex,
    input: Tensor,
    bias: Tensor | None = None,
    smooth_scales: Tensor | None = None,
    dst_to_src: Tensor | None = None,
    topk_ids: Tensor | None = None,
    act_type: str = "silu",
    output_format: int = 0,
    i8_output: Tensor | None = None,
    output_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    require(len(check("input", input, HALF, (None, None), contiguous=True)), "input may not be empty")
    absent(bias=bias)
    one_of("act_type", act_type, ("silu", "swiglu"))
    one_of("output_format", output_format, (0,))
    gate, up = _halves(input) if act_type == "swiglu" else (input.float(), torch.ones(()))
    rows = silu(gate) * up
    if smooth_scales is not None:
        check("smooth_scales", smooth_scales, input.dtype, (None, rows.shape[1]), contiguous=True)
        rows *= _smoothing(sdk, smooth_scales, dst_to_src, topk_ids, len(rows))
    return _quantised(sdk, rows, i8_output, output_scales)
