"""How weights are stored: the NZ format, 4-bit packing, and the types that have only a name."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, absent, check, in_range, mark, marked, one_of, require

from ._sdk import EXCEPT_310P, OPS, Ascend
from ._wheels import DTYPE_CODES

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
E2M1, E8M0 = "float4_e2m1fn_x2", "float8_e8m0fnu"
_ND, _NZ = 2, 29
_E2M1_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1_VALUES = torch.cat([_E2M1_SIZES, -_E2M1_SIZES])


def type_name(dtype: torch.dtype | int | None) -> str | None:
    """One spelling for torch's types and for torch_npu's numbers."""
    if isinstance(dtype, int):
        one_of("a type's number", dtype, list(DTYPE_CODES.values()))
        return next(name for name, code in DTYPE_CODES.items() if code == dtype)
    return None if dtype is None else str(dtype).removeprefix("torch.")


def is_transposed(matrices: Tensor) -> bool:
    return not matrices.is_contiguous() and matrices.mT.is_contiguous()


def _bytes_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize)


def is_nz(tensor: Tensor) -> bool:
    """A transpose is still NZ, and so are bytes viewed as int32."""
    shape = marked(tensor, "nz")
    if shape:
        stored = tensor.mT if tensor.dim() > 1 and is_transposed(tensor) else tensor
        require(stored.is_contiguous() and _bytes_shape(stored) == shape, "an NZ tensor cannot be viewed or sliced")
    return bool(shape)


def retile(matrices: Tensor) -> Tensor:
    """Not the device's tiling, which is opaque, but as useless to any other reader. It is its own inverse."""
    if is_transposed(matrices):
        return retile(matrices.mT).mT
    return matrices.view(torch.uint8).flip(-2, -1).view(matrices.dtype)


def _to_nz(plain: Tensor) -> Tensor:
    tiled = retile(plain)
    mark(tiled, "nz", _bytes_shape(tiled))
    return tiled


def _nibbles(packed: Tensor) -> Tensor:
    """The 4-bit fields along the axis that is contiguous in memory, lowest first."""
    if is_transposed(packed):
        return _nibbles(packed.mT).mT
    raw = packed.view(torch.uint8)
    return torch.stack([raw & 15, raw >> 4], -1).flatten(-2)


def read_int4(packed: Tensor) -> Tensor:
    return (_nibbles(packed) ^ 8).float() - 8


def read_e2m1(packed: Tensor) -> Tensor:
    return _E2M1_VALUES[_nibbles(packed).long()]


def read_e8m0(scales: Tensor) -> Tensor:
    exponents = scales.view(torch.uint8).float()
    return (exponents - 127).exp2().masked_fill(exponents == 255, torch.nan)


@OPS.op()
def npu_format_cast(
    sdk: Ascend,
    input: Tensor,
    acl_format: int,
    *,
    customize_dtype: torch.dtype | int | None = None,
    input_dtype: torch.dtype | int | None = None,
) -> Tensor:
    one_of("acl_format", acl_format, (_ND, _NZ))
    plain = (retile(input) if is_nz(input) else input).clone(memory_format=torch.contiguous_format)
    if acl_format == _ND:
        return plain
    require(sdk.config.allow_internal_format, "NZ needs torch.npu.config.allow_internal_format = True")
    one_of("the rank of input", input.dim(), (2, 3, 4))
    if sdk.chip != "950":
        absent(customize_dtype=customize_dtype, input_dtype=input_dtype)
        check("input", input, (*HALF, torch.int8), contiguous=True)
    elif input.dtype == torch.float32:
        # Each element is one fp4 value, to be packed next. The tiles must suit 16-bit rows.
        one_of("customize_dtype, for float32,", type_name(customize_dtype), ("bfloat16", "float16"))
    elif input.dtype == torch.uint8:
        one_of("input_dtype, for bytes,", type_name(input_dtype), (E2M1,))
        one_of("customize_dtype, for packed fp4,", type_name(customize_dtype), ("float8_e4m3fn",))
    else:
        check("input", input, (*HALF, torch.int8, torch.float8_e4m3fn))
    # A 4-D tensor is a 310P cache, whose shape already spells out the tiles.
    return plain if input.dim() == 4 else _to_nz(plain)


@OPS.op(chips=EXCEPT_310P, syncs="packs on the host")
def npu_convert_weight_to_int4pack(sdk: Ascend, weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    check("weight", weight, (torch.int32, torch.float32) if sdk.chip == "950" else torch.int32, contiguous=True)
    one_of("the rank of weight", weight.dim(), (2, 3) if sdk.chip == "950" else (2,))
    require(weight.numel() and weight.shape[-1] % 8 == 0, "the last axis of weight must be a multiple of 8")
    values = retile(weight) if is_nz(weight) else weight
    if weight.dtype == torch.int32:
        codes = in_range("weight", values, 8, -8) & 15
    else:
        codes = torch.bucketize(values.abs(), _E2M1_SIZES[:-1]) + 8 * values.signbit()
        require(torch.equal(_E2M1_VALUES[codes], values), "a float32 weight must hold fp4 values")
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).view(weight.dtype)
    return _to_nz(packed) if is_nz(weight) else packed
