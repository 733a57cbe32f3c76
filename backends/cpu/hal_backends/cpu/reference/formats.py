"""Matrices in each weight format. These decoders share no code with hal's, so that each checks the other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hal
from hal_backends.cpu.reference._shared import Tensors

Parts = dict[str, Tensor]  # of one [out, in] matrix, by the suffix of their names
E4M3_MAX = 448


def _small_float(codes: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """A sign, a biased exponent and a mantissa, with subnormals and no infinity."""
    codes = codes.long()
    mantissa = (codes % 2**mantissa_bits).double() / 2**mantissa_bits
    exponent = codes // 2**mantissa_bits % 2**exponent_bits
    bias = 2 ** (exponent_bits - 1) - 1
    magnitude = (mantissa + (exponent > 0)) * (exponent.clamp(min=1) - bias).double().exp2()
    return torch.where(codes >= 2 ** (exponent_bits + mantissa_bits), -magnitude, magnitude)


_E4M3 = _small_float(torch.arange(256), 4, 3).index_fill(0, torch.tensor([0x7F, 0xFF]), torch.nan)
_E2M1 = _small_float(torch.arange(16), 2, 1)


def e4m3(codes: Tensor) -> Tensor:
    return _E4M3[codes.long()]


def e8m0(codes: Tensor) -> Tensor:
    return torch.where(codes == 255, torch.nan, (codes.double() - 127).exp2())


def nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed % 16, packed // 16], -1).flatten(-2).long()


def nearest_e4m3(x: Tensor) -> Tensor:
    """The value of the nearest code, or of the even one at a tie. Larger magnitudes give the largest."""
    x = x.clamp(-E4M3_MAX, E4M3_MAX)
    exponent = (torch.frexp(x).exponent - 1).clamp(min=-6)
    step = (exponent - 3).double().exp2()
    return (x / step).round() * step


def e4m3_codes(x: Tensor) -> Tensor:
    """The codes of `nearest_e4m3`. NaN sorts last, which is its code."""
    magnitudes = torch.searchsorted(_E4M3[:0x7F], nearest_e4m3(x).abs().contiguous())
    return (magnitudes + 0x80 * x.signbit()).to(torch.uint8)


def _spread(grid: Tensor, like: Tensor, rows: int, columns: int) -> Tensor:
    """For each weight, the entry of its block."""
    height, width = like.shape
    return grid.double()[torch.arange(height) // rows][:, torch.arange(width) // columns]


def _int8(parts: Parts, quant: hal.QuantSpec) -> Tensor:
    return parts[""].double() * parts["_scale"].double()[:, None]


def _fp8_blocks(parts: Parts, quant: hal.QuantSpec) -> Tensor:
    values = e4m3(parts[""])
    return values * _spread(parts["_scale"], values, 128 if quant.scheme == "fp8" else 1, 128)


def _fp8_rows(parts: Parts, quant: hal.QuantSpec) -> Tensor:
    return e4m3(parts[""]) * parts["_scale"].double().reshape(-1, 1)


def _mxfp8(parts: Parts, quant: hal.QuantSpec) -> Tensor:
    values = e4m3(parts[""])
    return values * _spread(e8m0(parts["_scale"]), values, 1, 32)


def _mxfp4(parts: Parts, quant: hal.QuantSpec) -> Tensor:
    values = _E2M1[nibbles(parts[""])]
    return values * _spread(e8m0(parts["_scale"]), values, 1, 32)


def _nvfp4(parts: Parts, quant: hal.QuantSpec) -> Tensor:
    values = _E2M1[nibbles(parts[""])]
    return values * _spread(e4m3(parts["_scale"]), values, 1, 16) * parts["_global_scale"].double()[:, None]


def _int4(parts: Parts, quant: hal.QuantSpec) -> Tensor:
    codes, group = nibbles(parts[""]), quant.group_size or 128
    zero = _spread(parts["_zero"], codes, 1, group) if quant.zero_point else 8
    return (codes - zero) * _spread(parts["_scale"], codes, 1, group)


DECODERS: dict[str, Callable[[Parts, hal.QuantSpec], Tensor]] = {
    "w8a8": _int8,
    "w8a16": _int8,
    "fp8": _fp8_blocks,
    "fp8_group": _fp8_blocks,
    "fp8_row": _fp8_rows,
    "fp8_tensor": _fp8_rows,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "int4": _int4,
}


def decode(tensors: Tensors, matrix: str, quant: hal.QuantSpec | None, expert: Any = ...) -> Tensor:
    """One expert's [out, in] weights, in float64."""
    if quant is None:
        return tensors[matrix][expert].double()
    suffixes = ("", "_scale", "_zero", "_global_scale")
    parts = {suffix: tensors[matrix + suffix][expert] for suffix in suffixes if matrix + suffix in tensors}
    return DECODERS[quant.scheme](parts, quant)


def round_to_int8(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True) / 127
    return torch.where(step == 0, 0, (x / step).round() * step)


def round_to_fp8(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / E4M3_MAX
    return nearest_e4m3(x / step) * step


def round_activations(x: Tensor, quant: hal.QuantSpec) -> Tensor:
    """The rows as a kernel's arithmetic sees them. Each run of inputs has a scale of its own."""
    if quant.scheme == "w8a8":
        return round_to_int8(x)
    if quant.activations is None:
        return x
    rounding, run = {"int8": (round_to_int8, 32), "fp8": (round_to_fp8, 128)}[quant.activations]
    return torch.cat([rounding(inputs) for inputs in x.split(run, -1)], -1)


def project(
    x: Tensor, tensors: Tensors, matrix: str, bias: str, quant: hal.QuantSpec | None, expert: Any = ...
) -> Tensor:
    """x @ matrix.T + bias, for float64 rows."""
    if (smooth := tensors.get("smooth" if matrix == "weight" else f"{matrix}_smooth")) is not None:
        x = x * smooth[expert].double()
    if quant:
        x = round_activations(x, quant)
    out = x @ decode(tensors, matrix, quant, expert).T
    return out + tensors[bias][expert].double() if bias in tensors else out
