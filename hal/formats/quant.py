"""How the weights of experts and linears are quantised."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import model_validator

from hal.core.spec import FLAG, Option, Weight
from hal.core.types import Model, Scalar

QUANT_OPTIONS = {"quant": Option(None, (None, "w8a8", "w8a16")), "smooth": FLAG}


class QuantSpec(Model):
    """Symmetric int8 weights with one scale per output channel. Also given by name, as "w8a8".

    w8a16 leaves the activations in float. w8a8 quantises each row when called: times its smoothing vector if there is
    one, then divided by max|row| / 127 and rounded. No kernel takes fp8 or int4 yet.
    """

    scheme: Literal["w8a8", "w8a16", "fp8", "int4"]
    smooth: bool = False
    """Smoothing vectors may be given. `build` sets this when it gets one."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"scheme": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> "QuantSpec":
        if self.smooth and self.scheme != "w8a8":
            raise ValueError(f"smooth needs quantised activations; scheme is {self.scheme}, expected w8a8")
        return self


def quant_traits(quant: QuantSpec | None) -> dict[str, Scalar]:
    return {"quant": quant.scheme if quant else None, "smooth": bool(quant and quant.smooth)}


def matrix_tensors(name: str, shape: tuple[int, ...], dtype: torch.dtype, quant: QuantSpec | None) -> dict[str, Weight]:
    """A [..., out, in] matrix with the scales and smoothing that go with it."""
    if quant is None:
        return {name: Weight(shape, "matrix", dtype)}
    tensors = {name: Weight(shape, "matrix", torch.int8), f"{name}_scale": Weight(shape[:-1])}
    if quant.smooth:
        tensors[smooth_name(name)] = Weight((*shape[:-2], shape[-1]), required=False)
    return tensors


def smooth_name(matrix: str) -> str:
    return "smooth" if matrix == "weight" else f"{matrix}_smooth"


def implied_quant(quant: QuantSpec | None, arguments: Mapping[str, Any], *matrices: str) -> QuantSpec | None:
    if quant and quant.scheme == "w8a8" and any(smooth_name(name) in arguments for name in matrices):
        return QuantSpec(scheme="w8a8", smooth=True)
    return quant
