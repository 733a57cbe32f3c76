"""Matrices in each weight format. These decoders share no code with hal's, so that each checks the other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hal
from hal_backends.cpu.reference._shared import Tensors


def decode_int8(tensors: Tensors, matrix: str, expert: Any) -> Tensor:
    return tensors[matrix][expert].double() * tensors[f"{matrix}_scale"][expert].double()[:, None]


def round_to_int8(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True) / 127
    return torch.where(step == 0, 0, (x / step).round() * step)


# By scheme: one expert's [out, in] matrix in float64, and for those that quantise activations, the rounded rows.
DECODERS: dict[str, Callable[[Tensors, str, Any], Tensor]] = {"w8a8": decode_int8, "w8a16": decode_int8}
ACTIVATION_ROUNDING: dict[str, Callable[[Tensor], Tensor]] = {"w8a8": round_to_int8}


def project(
    x: Tensor, tensors: Tensors, matrix: str, bias: str, quant: hal.QuantSpec | None, expert: Any = ...
) -> Tensor:
    """x @ matrix.T + bias, for float64 rows."""
    weight = DECODERS[quant.scheme](tensors, matrix, expert) if quant else tensors[matrix][expert].double()
    if (smooth := tensors.get("smooth" if matrix == "weight" else f"{matrix}_smooth")) is not None:
        x = x * smooth[expert].double()
    if quant and quant.scheme in ACTIVATION_ROUNDING:
        x = ACTIVATION_ROUNDING[quant.scheme](x)
    out = x @ weight.T
    return out + tensors[bias][expert].double() if bias in tensors else out
