"""SwiGLU, and the quantisation of rows."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from hal_backends._stand_in_kit.checks import FLOAT, HALF, absent, check, garbage, one_of, require
from hal_backends._stand_in_kit.maths import differences, spans

from ._formats import read_e8m0, type_name
from ._sdk import EXCEPT_310P, OPS, Ascend
from ._wheels import DTYPE_CODES, since

_E4M3 = torch.float8_e4m3fn
_E4M3_MAX, _E4M3_MAX_EXPONENT = 448, 8


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-_E4M3_MAX, _E4M3_MAX).to(_E4M3)


def _quantise_fp8(sdk: Ascend, rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(-1) / _E4M3_MAX
    values = _to_e4m3((rows / scales[..., None]).nan_to_num(0, 0, 0))
    return values, scales.masked_fill(scales == 0, torch.nan) if sdk.readings["zero_row"] == "nan" else scales


def quantise_mxfp8(x: Tensor, *, round_up: bool = False) -> tuple[Tensor, Tensor]:
    """The values, and a biased exponent for each 32 of them, padded to pairs.

    Unless the scale is rounded up, a block's largest values can saturate.
    """
    blocks = pad(x.float(), (0, -x.shape[-1] % 64)).unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1)
    fraction, exponent = torch.frexp(largest / _E4M3_MAX if round_up else largest)
    exponent = exponent - (fraction == 0.5).int() if round_up else exponent - 1 - _E4M3_MAX_EXPONENT
    scales = (exponent + 127).clamp(0, 254).masked_fill(largest == 0, 0).masked_fill(~largest.isfinite(), 255).byte()
    values = (blocks / read_e8m0(scales)[..., None]).flatten(-2)[..., : x.shape[-1]]
    return _to_e4m3(values).contiguous(), scales


@OPS.op()
def npu_swiglu(sdk: Ascend, input: Tensor, dim: int = -1) -> Tensor:
    narrow = sdk.chip == "310p" and sdk.readings["swiglu_310p"] == "float32_only"
    check("input", input, torch.float32 if narrow else FLOAT, contiguous=True)
    require(input.numel() and input.shape[dim] % 2 == 0, "input must not be empty, and must have an even size on dim")
    gate, up = input.float().chunk(2, dim)
    return (silu(gate) * up).to(input.dtype)


@OPS.op()
def npu_dynamic_quant(
    sdk: Ascend,
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | int | None = None,
    quant_mode: str = "pertoken",
) -> tuple[Tensor, Tensor]:
    require(check("input", input, HALF).dim() >= 2, "input must have at least 2 dims")
    one_of("dst_type", type_name(dst_type), (None, "int8", *(["float8_e4m3fn"] if sdk.chip == "950" else [])))
    one_of("quant_mode", quant_mode, ("pertoken",))
    rows = input.float().flatten(0, -2)
    if group_index is not None:
        table = check("smooth_scales", smooth_scales, input.dtype, (None, rows.shape[1]))
        sizes = differences(check("group_index", group_index, torch.int32, (len(table),)).tolist())
        for expert, span in spans("group_index", sizes, len(rows), exact=True):
            rows[span] *= table[expert]
    elif smooth_scales is not None:
        rows *= check("smooth_scales", smooth_scales, input.dtype, rows.shape[1:])
    rows = rows.reshape(input.shape)
    return _quantise_fp8(sdk, rows) if type_name(dst_type) == "float8_e4m3fn" else sdk.quantise(rows)


@OPS.op(chips=("950",))
def npu_dynamic_block_quant(
    sdk: Ascend,
    x: Tensor,
    *,
    round_mode: str = "rint",
    dst_type: torch.dtype | int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
) -> tuple[Tensor, Tensor]:
    one_of("the rank of x", check("x", x, HALF).dim(), (2, 3))
    one_of("round_mode", round_mode, ("rint",))
    one_of("dst_type", dst_type, (_E4M3, DTYPE_CODES["float8_e4m3fn"]))
    one_of("row_block_size", row_block_size, (1,))
    one_of("col_block_size", col_block_size, (64, 128, 192, 256))
    blocks = pad(x.float(), (0, -x.shape[-1] % col_block_size)).unflatten(-1, (-1, col_block_size))
    # The manual divides x by the scale, but prints the scale's own formula upside down.
    values, scales = _quantise_fp8(sdk, blocks)
    return values.flatten(-2)[..., : x.shape[-1]].contiguous(), scales


@OPS.op(chips=("950",), versions=since("2.9.0.post2"))
def npu_dynamic_mx_quant(
    sdk: Ascend,
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: torch.dtype | int = DTYPE_CODES["float4_e2m1fn_x2"],
    block_size: int = 32,
    scale_alg: int | None = 0,
) -> tuple[Tensor, Tensor]:
    check("input", input, HALF)
    one_of("axis", axis, (-1, input.dim() - 1))
    one_of("round_mode", round_mode, ("rint",))
    one_of("dst_type", type_name(dst_type), ("float8_e4m3fn",))
    one_of("block_size", block_size, (32,))
    one_of("scale_alg", scale_alg, (None, 0, 1))
    values, scales = quantise_mxfp8(input, round_up=scale_alg == 1)
    return values, scales.unflatten(-1, (-1, 2))


@OPS.op(chips=EXCEPT_310P)
def npu_dequant_swiglu_quant(
    sdk: Ascend,
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    swiglu_mode: int = 0,
) -> tuple[Tensor, Tensor]:
    count, width = check("x", x, (*HALF, torch.int32), (None, None)).shape
    absent(bias=bias, quant_offset=quant_offset)
    one_of("quant_mode", quant_mode, (1,))
    one_of("swiglu_mode", swiglu_mode, (0,))
    require(width % 2 == 0, "x must have an even width")
    sizes = [count]
    if group_index is not None:
        sizes = check("group_index", group_index, torch.int64, (None,)).tolist()
        require(width % 128 == 0 and width <= 2 * 10496, "half of x's width must be a multiple of 64, up to 10496")
    if x.dtype == torch.int32:
        columns = check("weight_scale", weight_scale, torch.float32, (len(sizes), width))
        row_scales = check("activation_scale", activation_scale, torch.float32)
        one_of("the shape of activation_scale", tuple(row_scales.shape), ((count,), (count, 1)))
    else:
        absent(weight_scale=weight_scale, activation_scale=activation_scale)
        columns, row_scales = torch.ones(len(sizes), 1), torch.ones(count)
    if quant_scale is not None:
        check("quant_scale", quant_scale, FLOAT, (len(sizes), width // 2))
    values, scales = garbage((count, width // 2), torch.int8), garbage((count,), torch.float32)
    for expert, span in spans("group_index", sizes, count):
        left, right = (x[span].float() * columns[expert] * row_scales[span].reshape(-1, 1)).chunk(2, -1)
        y = silu(left) * right if activate_left else silu(right) * left
        values[span], scales[span] = sdk.quantise(y if quant_scale is None else y * quant_scale[expert])
    return values, scales
