"""The grouped matmul in each of its forms. The operands' types choose the form, which checks the other arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import FLOAT, HALF, absent, check, garbage, one_of, require
from hal_backends._stand_in_kit.maths import differences, product, spans

from ._formats import E2M1, E8M0, FP8, is_nz, is_transposed, read_e2m1, read_e8m0, read_int4, retile, type_name
from ._sdk import OPS, Ascend

# From an expert and its span of rows to their results.
Multiply = Callable[[int, slice], Tensor]
_MX_BLOCK, _FP8_BLOCK, _W4A8_GROUP = 32, 128, 256


@dataclass
class _Call:
    sdk: Ascend
    rows: Tensor
    weight: Tensor
    output_dtype: torch.dtype
    # The optional arguments. A form takes those that it knows, and any that is left is refused.
    tensors: dict[str, Tensor | None]
    types: dict[str, str | None]

    def __post_init__(self) -> None:
        self.nz, self.transposed = is_nz(self.weight), is_transposed(self.weight)
        # How many values an element of the weight holds.
        self.packing = 1
        if self.types["weight_dtype"] == E2M1 or self.weight.dtype == torch.int32:
            self.packing = 2 * self.weight.itemsize
        elif self.weight.dtype == torch.float32 and self.rows.dtype != torch.float32:
            self.packing = 8
        self.experts, self.depth, self.width = self.weight.shape
        if self.transposed:
            self.depth *= self.packing
        else:
            self.width *= self.packing

    def matrix(self, expert: int) -> Tensor:
        return retile(self.weight[expert]) if self.nz else self.weight[expert]

    def take(self, name: str, dtypes: torch.dtype | tuple[torch.dtype, ...], shape: tuple[int, ...] | None) -> Tensor:
        return check(name, self.tensors.pop(name), dtypes, shape)

    def bias(self, *dtypes: torch.dtype) -> Tensor:
        if self.tensors["bias"] is None:
            return torch.zeros(self.experts, 1, dtype=dtypes[0])
        return self.take("bias", dtypes, (self.experts, self.width))

    def float_bias(self) -> Tensor:
        if self.rows.dtype == torch.bfloat16:
            return self.bias(torch.float32, *([torch.bfloat16] if self.sdk.chip == "950" else []))
        return self.bias(self.rows.dtype)

    def exponents(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """E8M0 scales. Plain bytes need their type named, except as antiquant_scale."""
        scales, named = self.tensors.pop(name), self.types.pop(f"{name}_dtype", E8M0)
        if scales is not None and type_name(scales.dtype) == E8M0:
            scales, named = scales.view(torch.uint8), named or E8M0
        one_of(f"{name}_dtype", named, (E8M0,))
        return check(name, scales, torch.uint8, shape)

    def require_same_order(self, name: str, scales: Tensor) -> None:
        stored = scales.transpose(1, 2) if self.transposed else scales
        require(stored.is_contiguous(), f"{name} must be transposed if, and only if, the weight is")

    def require_nz_multiples(self, across: int, along: int) -> None:
        """`along` is for the axis that is contiguous in memory."""
        depth, width = (along, across) if self.transposed else (across, along)
        fits = self.depth % depth == 0 and self.width % width == 0
        require(fits or not self.nz, f"an NZ weight needs inputs in multiples of {depth} and outputs of {width}")


def _spread(scales: Tensor, block: int, size: int, axis: int) -> Tensor:
    """One scale for each element, from one for each block."""
    return scales.repeat_interleave(block, axis).narrow(axis, 0, size)


def _unquantised(call: _Call) -> Multiply:
    check("weight", call.weight, call.rows.dtype)
    one_of("output_dtype", call.output_dtype, (call.rows.dtype,))
    call.require_nz_multiples(16, 16)
    bias = call.float_bias()
    return lambda expert, span: product(call.rows[span], call.matrix(expert)) + bias[expert]


def _w8a8(call: _Call) -> Multiply:
    check("weight", call.weight, torch.int8)
    one_of("output_dtype", call.output_dtype, (*HALF, torch.int32))
    call.require_nz_multiples(16, 32)
    bias = call.bias(torch.int32)

    def accumulate(expert: int, span: slice) -> Tensor:
        return product(call.rows[span], call.matrix(expert)) + bias[expert]

    if call.output_dtype == torch.int32:
        return accumulate
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    if call.output_dtype == torch.bfloat16:
        dtypes = (torch.bfloat16, torch.float32) if call.sdk.chip == "950" else (torch.bfloat16,)
    columns, row_scales = call.take("scale", dtypes, (call.experts, call.width)), torch.ones(len(call.rows))
    if call.tensors["per_token_scale"] is not None:
        row_scales = call.take("per_token_scale", torch.float32, (len(call.rows),))
    return lambda expert, span: accumulate(expert, span).float() * columns[expert] * row_scales[span, None]


def _weight_only(call: _Call) -> Multiply:
    """16-bit rows, with int8, int4 or fp8 weights."""
    dtype, int4, newer = call.rows.dtype, call.weight.dtype == torch.int32, call.sdk.chip == "950"
    check("weight", call.weight, (torch.int8, torch.int32, *(FP8 if newer else ())))
    one_of("output_dtype", call.output_dtype, (dtype,))
    require(not call.nz, "with 16-bit rows, an int8, int4 or fp8 weight may not be NZ")
    scales = call.take("antiquant_scale", dtype, None)
    grouped = int4 and scales.dim() == 3
    check("antiquant_scale", scales, dtype, (call.experts, None, call.width) if grouped else (call.experts, call.width))
    groups = scales.shape[1] if grouped else 1
    require(call.depth % groups == 0, f"{groups} groups do not divide {call.depth} inputs")
    size = call.depth // groups
    if grouped and newer:
        one_of("the group size", size, (32, 64, 128, 256))
    offsets = torch.zeros_like(scales)
    if call.weight.dtype in FP8:
        require(call.transposed, "an fp8 weight for 16-bit rows must be transposed")
    elif call.tensors["antiquant_offset"] is not None or not newer:
        given = call.take("antiquant_offset", dtype, tuple(scales.shape))
        if not grouped or newer or call.sdk.readings["group_offsets"] == "added":
            offsets = given
    bias = call.float_bias()

    def multiply(expert: int, span: slice) -> Tensor:
        values = read_int4(call.matrix(expert)) if int4 else call.matrix(expert).float()
        scale, offset = (each[expert].reshape(groups, 1, -1).float() for each in (scales, offsets))
        weight = (values.reshape(groups, size, -1) + offset) * scale
        return product(call.rows[span], weight.flatten(0, 1)) + bias[expert]

    return multiply


def _w4a8(call: _Call) -> Multiply:
    one_of("output_dtype", call.output_dtype, HALF)
    require(not call.transposed and call.depth <= 18432, "an int4 weight for int8 rows: at most 18432 inputs, in rows")
    call.require_nz_multiples(16, 64)
    bits = check("scale", call.tensors.pop("scale"), torch.int64, (call.experts, None, call.width))
    groups = bits.shape[1]
    require(groups == 1 or groups * _W4A8_GROUP == call.depth, f"a scale covers all inputs, or {_W4A8_GROUP}")
    correction = call.take("bias", torch.float32, (call.experts, call.width))
    row_scales = call.take("per_token_scale", torch.float32, (len(call.rows),))

    def multiply(expert: int, span: slice) -> Tensor:
        scales = _spread(bits[expert].int().view(torch.float32), call.depth // groups, call.depth, 0)
        # The bias is no bias: it makes up for 8 taken from each row element, to split it into two int4 values.
        shifted = product(call.rows[span].float() - 8, read_int4(call.matrix(expert)) * scales)
        return (shifted + correction[expert]) * row_scales[span, None]

    return multiply


def _fp8(call: _Call) -> Multiply:
    """fp8 on both sides, with float32 scales: by tensor or channel and by row, or by blocks of 128."""
    check("weight", call.weight, FP8)
    one_of("output_dtype", call.output_dtype, FLOAT)
    require(not call.nz, "an fp8 weight with float32 scales may not be NZ")
    scales, count = call.take("scale", torch.float32, None), len(call.rows)
    if scales.dim() != 3:
        shapes = ((call.experts, call.width), (call.experts, 1), (call.experts,))
        one_of("the shape of scale", tuple(scales.shape), shapes)
        row_scales = call.take("per_token_scale", torch.float32, (count,))[:, None]
        return lambda expert, span: product(call.rows[span], call.matrix(expert)) * scales[expert] * row_scales[span]
    down, across = -(-call.depth // _FP8_BLOCK), -(-call.width // _FP8_BLOCK)
    call.require_same_order("scale", check("scale", scales, torch.float32, (call.experts, down, across)))
    row_scales = call.take("per_token_scale", torch.float32, (count, down))

    def multiply(expert: int, span: slice) -> Tensor:
        rows = call.rows[span].float() * _spread(row_scales[span], _FP8_BLOCK, call.depth, 1)
        grid = _spread(_spread(scales[expert], _FP8_BLOCK, call.depth, 0), _FP8_BLOCK, call.width, 1)
        return rows @ (call.matrix(expert).float() * grid)

    return multiply


def _mx_product(call: _Call, name: str, read: Callable[[Tensor], Tensor]) -> Multiply:
    """Both sides have a power of two for each 32 inputs, stored in pairs."""
    pairs = -(-call.depth // (2 * _MX_BLOCK))
    scales = call.exponents(name, (call.experts, pairs, call.width, 2))
    call.require_same_order(name, scales)
    row_scales = call.exponents("per_token_scale", (len(call.rows), pairs, 2))

    def multiply(expert: int, span: slice) -> Tensor:
        rows = call.rows[span].float() * _spread(read_e8m0(row_scales[span]).flatten(1), _MX_BLOCK, call.depth, 1)
        columns = read_e8m0(scales[expert]).mT.flatten(0, 1)
        return rows @ (read(call.matrix(expert)) * _spread(columns, _MX_BLOCK, call.depth, 0))

    return multiply


def _mxfp8(call: _Call) -> Multiply:
    check("weight", call.weight, FP8)
    one_of("output_dtype", call.output_dtype, FLOAT)
    call.require_nz_multiples(16, 32)
    return _mx_product(call, "scale", Tensor.float)


def _mxfp4(call: _Call) -> Multiply:
    """fp4 weights, with 16-bit rows or MXFP8 rows."""
    check("weight", call.weight, torch.uint8 if call.types.pop("weight_dtype") == E2M1 else torch.float32)
    require(call.nz, "an fp4 weight must be NZ")
    call.require_nz_multiples(64, 64)
    if call.rows.dtype in HALF:
        one_of("output_dtype", call.output_dtype, (call.rows.dtype,))
        require(not call.transposed, "an fp4 weight for 16-bit rows may not be transposed")
        scales = call.exponents("antiquant_scale", (call.experts, call.depth // _MX_BLOCK, call.width))
        call.require_same_order("antiquant_scale", scales)
        bias = call.float_bias()

        def multiply(expert: int, span: slice) -> Tensor:
            weight = read_e2m1(call.matrix(expert)) * _spread(read_e8m0(scales[expert]), _MX_BLOCK, call.depth, 0)
            return product(call.rows[span], weight) + bias[expert]

        return multiply
    check("x", call.rows, torch.float8_e4m3fn)
    one_of("output_dtype", call.output_dtype, HALF)
    require(call.transposed, "an fp4 weight for fp8 rows must be transposed")
    unbiased, bias = _mx_product(call, "antiquant_scale", read_e2m1), call.bias(call.output_dtype)
    return lambda expert, span: unbiased(expert, span) + bias[expert]


def _form(call: _Call) -> Callable[[_Call], Multiply]:
    rows, weight = call.rows.dtype, call.weight.dtype
    if call.sdk.chip == "950" and call.packing > 1 and weight != torch.int32:
        return _mxfp4
    if rows in FP8:
        scales = call.tensors["scale"]
        return _fp8 if scales is None or scales.dtype == torch.float32 else _mxfp8
    if rows == torch.int8:
        return _w4a8 if weight == torch.int32 else _w8a8
    return _weight_only if rows in HALF and weight not in FLOAT and call.sdk.chip != "310p" else _unquantised


def _single(name: str, tensors: list[Tensor] | None) -> Tensor | None:
    require(tensors is None or len(tensors) == 1, f"{name} must be a list of one tensor")
    return tensors[0] if tensors else None


@OPS.op(indexed=True)
def npu_grouped_matmul(
    sdk: Ascend,
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    offset: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    act_type: int = 0,
    output_dtype: torch.dtype | None = None,
    x_dtype: torch.dtype | int | None = None,
    weight_dtype: torch.dtype | int | None = None,
    scale_dtype: torch.dtype | int | None = None,
    per_token_scale_dtype: torch.dtype | int | None = None,
) -> list[Tensor]:
    absent(offset=offset)
    one_of("split_item", split_item, (2, 3))
    one_of("group_type", group_type, (0,))
    one_of("group_list_type", group_list_type, (0, 1))
    one_of("act_type", act_type, (0,))
    dtypes = {"310p": (torch.float16,), "950": (*FLOAT, torch.int8, *FP8)}.get(sdk.chip, (*FLOAT, torch.int8))
    rows = check("x", _single("x", x), dtypes, (None, None))
    one_of("x_dtype", type_name(x_dtype), (None, type_name(rows.dtype)))
    require(rows.shape[1] == 1 or rows.stride(1) == 1, "x may not be transposed")
    require(not is_nz(rows), "x may not be NZ")
    matrices = check("weight", _single("weight", weight), [each.dtype for each in weight], (None, None, None))
    require(matrices.is_contiguous() or is_transposed(matrices), "weight must be contiguous, or such a transpose")
    lists = {
        "bias": bias,
        "scale": scale,
        "antiquant_scale": antiquant_scale,
        "antiquant_offset": antiquant_offset,
        "per_token_scale": per_token_scale,
    }
    tensors = {name: _single(name, given) for name, given in lists.items()}
    types = {
        "weight_dtype": None if type_name(weight_dtype) == type_name(matrices.dtype) else type_name(weight_dtype),
        "scale_dtype": type_name(scale_dtype),
        "per_token_scale_dtype": type_name(per_token_scale_dtype),
    }
    call = _Call(sdk, rows, matrices, output_dtype or rows.dtype, tensors, types)
    require(call.depth == rows.shape[1], f"weight has {call.depth} inputs, and x has {rows.shape[1]}")
    require(call.experts <= 1024 and max(call.depth, call.width) < 65536, "at most 1024 experts, and dims below 65536")
    require(sdk.chip != "310p" or call.width % 16 == 0, "310P needs an output width that is a multiple of 16")
    require(group_list_type == 0 or call.experts > 1, "a group_list of counts may not have length 1")
    form = _form(call)
    multiply = form(call)
    absent(**call.tensors, **call.types)
    require(form is not _w4a8 or group_list_type == 1, "with int8 rows and int4 weights, group_list is read as counts")
    groups = check("group_list", group_list, torch.int64, (call.experts,)).tolist()
    sizes = groups if bool(group_list_type) != sdk.misindexed("npu_grouped_matmul") else differences(groups)
    result = garbage((len(rows), call.width), call.output_dtype)
    for expert, span in spans("group_list", sizes, len(rows)):
        result[span] = multiply(expert, span)
    return [result]


@OPS.op(chips=("310p",))
def npu_quant_grouped_matmul_dequant(
    sdk: Ascend,
    x: Tensor,
    quantized_weight: Tensor,
    weight_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None = None,
    quant_mode: str = "pertoken",
) -> Tensor:
    count, depth = check("x", x, torch.float16, (None, None)).shape
    experts, width, _ = check("quantized_weight", quantized_weight, torch.int8, (None, None, depth)).shape
    check("weight_scale", weight_scale, torch.float32, (experts, width))
    one_of("quant_mode", quant_mode, ("pertoken",))
    require(count and depth % 16 == 0 and width % 16 == 0, "x may not be empty, and both sizes are multiples of 16")
    smooth = 1 if smooth_scale is None else check("smooth_scale", smooth_scale, torch.float16, (depth,))
    sizes = differences(check("group_list", group_list, torch.int64, (experts,)).tolist())
    result, tiled = garbage((count, width), x.dtype), is_nz(quantized_weight)
    for expert, span in spans("group_list", sizes, count):
        rows, row_scales = sdk.quantise(x[span].float() * smooth)
        matrix = retile(quantized_weight[expert]) if tiled else quantized_weight[expert]
        result[span] = product(rows, matrix.T) * weight_scale[expert] * row_scales[:, None]
    return result
