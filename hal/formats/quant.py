"""What a spec says about its matrices' format, and the traits and tensors that follow."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import model_validator

from hal.core.errors import InvalidInput
from hal.core.spec import FLAG, Option, Weight
from hal.core.types import Model, Scalar
from hal.formats.format import FLOAT, MatrixPart, WeightFormat, tensor_name
from hal.formats.registry import FORMATS

_ADDED: dict[Scalar, int] = {name: each.revision for name, each in FORMATS.items() if each.revision > 1}
QUANT_OPTIONS = {"quant": Option(None, (None, *FORMATS), added=_ADDED), "smooth": FLAG}
# A spec may name these before they are formats, and every kernel then declines it with a reason.
_RESERVED = ("fp8", "int4")


class QuantSpec(Model):
    """The format of quantised weights. Also given by name, as "w8a8". docs/ops.md describes each."""

    scheme: str
    smooth: bool = False
    """Smoothing vectors may be given. `build` sets this when it gets one."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"scheme": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> "QuantSpec":
        if self.scheme not in (*FORMATS, *_RESERVED):
            raise ValueError(f"quant is {self.scheme!r}; expected one of {', '.join(FORMATS)}")
        if self.smooth and not self._smooths:
            expected = " or ".join(name for name, each in FORMATS.items() if "smooth" in each.grids)
            raise ValueError(f"smooth needs quantised activations; scheme is {self.scheme}, expected {expected}")
        return self

    @property
    def _format(self) -> WeightFormat:
        if self.scheme not in FORMATS:
            raise InvalidInput(f"quant is {self.scheme}; expected one of {', '.join(FORMATS)}")
        return FORMATS[self.scheme]

    @property
    def _smooths(self) -> bool:
        return self.scheme in FORMATS and "smooth" in FORMATS[self.scheme].grids


def quant_traits(quant: QuantSpec | None) -> dict[str, Scalar]:
    return {"quant": quant.scheme if quant else None, "smooth": bool(quant and quant.smooth)}


def matrix_tensors(name: str, shape: tuple[int, ...], dtype: torch.dtype, quant: QuantSpec | None) -> dict[str, Weight]:
    """The tensors that store a [..., out, in] matrix."""
    weight_format = quant._format if quant else FLOAT
    packed = weight_format.grids["values"].columns or 1
    if shape[-1] % packed:
        raise InvalidInput(f"{name} has {shape[-1]} columns; {weight_format.name} expects a multiple of {packed}")
    tensors: dict[str, Weight] = {}
    for role, grid in weight_format.grids.items():
        if role == "smooth" and not (quant and quant.smooth):
            continue
        stored = grid.dtype if quant else dtype
        tensors[tensor_name(name, role)] = MatrixPart(
            grid.shape(shape),
            "matrix" if stored else "vector",
            stored,
            required=role != "smooth",
            format=weight_format,
            role=role,
            matrix=name,
            matrix_shape=shape,
        )
    return tensors


def implied_quant(quant: QuantSpec | None, arguments: Mapping[str, Any], *matrices: str) -> QuantSpec | None:
    if quant and quant._smooths and any(tensor_name(name, "smooth") in arguments for name in matrices):
        return quant.model_copy(update={"smooth": True})
    return quant
