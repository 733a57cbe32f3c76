"""What a weight format says about itself."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from hal.core.spec import Weight
from hal.core.types import Scalar
from hal.formats.activations import ROUNDINGS

if TYPE_CHECKING:
    from hal.formats.matrix import Matrix
    from hal.formats.quant import QuantSpec

Axis = Literal["rows", "columns"]


@dataclass(frozen=True)
class Grid:
    """How one stored tensor covers an [out, in] matrix. Its shape rounds up, so the last block may be short."""

    rows: int | None  # that share an entry. None: all, and the tensor has no such axis
    columns: int | None  # the same; for two codes packed in a byte, 2
    dtype: torch.dtype | None = None  # None: any float dtype, which a kernel gets as contiguous float32
    as_given: bool = False  # a float tensor that is too large to widen keeps its dtype
    alias: str = ""  # torch's own dtype for these bytes, which `build` views as `dtype`
    implied: int | None = None  # every entry, in a variant that does not store this tensor

    def shape(self, matrix_shape: tuple[int, ...]) -> tuple[int, ...]:
        *stack, rows, columns = matrix_shape
        axes = ((rows, self.rows), (columns, self.columns))
        return (*stack, *(-(-length // block) for length, block in axes if block))


@dataclass(frozen=True)
class Encoding:
    """What a quantiser knows beyond the rows that it is given."""

    largest: float  # magnitude in the whole matrix
    dtype: torch.dtype = torch.float32  # the op's, for tensors that are kept as given
    power_of_two_scales: bool = False


@dataclass(frozen=True)
class WeightFormat:
    """A way to store matrices. Shapes, sharding and decoding in pieces all follow from `grids`."""

    name: str  # as a spec's `quant` gives it
    grids: Mapping[str, Grid]
    """The stored tensors by role. "values" holds the codes; "smooth", which is optional, multiplies the inputs."""
    revision: int  # of the options, that added it
    rounding_unit: float = 0.0
    """The relative error that a kernel may add by quantising its inputs. Decoding is exact, so it is usually 0."""
    code: str = "float"  # what "values" holds: float, int8, e4m3, e2m1 or uint4
    scale_code: str = "float"  # what "scale" holds: float, e8m0 or e4m3
    activations: str | None = None  # what inputs are quantised to: int8 or fp8
    finer: str | None = None
    """If rows share a scale: the format that holds the same weights exactly, with scales for each row."""
    choices: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)
    """The other fields of a QuantSpec that this format takes, each with its values."""

    @property
    def quantizes_inputs(self) -> bool:
        return self.rounding_unit > 0

    def block(self, axis: Axis) -> int:
        """A matrix can be cut only after a multiple of this many rows, or columns."""
        return math.lcm(*(getattr(grid, axis) or 1 for grid in self.grids.values()))

    def variant(self, quant: QuantSpec) -> WeightFormat:
        """This format with the choices of `quant` made."""
        if quant.activations is None:
            return self
        return replace(self, activations=quant.activations, rounding_unit=ROUNDINGS[quant.activations].unit)

    def encode(self, weight: Tensor, encoding: Encoding) -> dict[str, Tensor]:
        """The tensors, by role, for some whole blocks of rows. `weight` is finite float32, and may be overwritten."""
        raise NotImplementedError

    def decode(self, matrix: Matrix) -> Tensor:
        """The float32 [..., out, in] weights that `matrix` stands for, with fixed shapes and no sync."""
        raise NotImplementedError

    def sample(self, role: str, noise: Tensor, columns: int) -> Tensor:
        """Turn each element of standard normal noise into one of a tensor, so that products stay near 1."""
        raise NotImplementedError

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[..., rows, in] times the weights, as float32 [..., rows, out]. It decodes a bounded piece at a time."""
        x = ROUNDINGS[self.activations](x.float()) if self.activations else x.float()
        return torch.cat([x @ self.decode(piece).mT for piece in matrix._pieces()], -1)


class _Float(WeightFormat):
    """Weights as they are, in the op's dtype."""

    def decode(self, matrix: Matrix) -> Tensor:
        return matrix.values.float()

    def sample(self, role: str, noise: Tensor, columns: int) -> Tensor:
        return noise * columns**-0.5

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.values.dtype is torch.float16:  # whose range would not hold every product that a later stage shrinks
            return super().multiply(x, matrix)
        return (x.to(matrix.values.dtype) @ matrix.values.mT).float()


FLOAT = _Float("float", {"values": Grid(1, 1)}, revision=1)


@dataclass(frozen=True, kw_only=True)
class MatrixPart(Weight):
    """A tensor that `build` takes, as one of those that store a matrix."""

    format: WeightFormat
    role: str
    matrix: str
    matrix_shape: tuple[int, ...]


def near_one(noise: Tensor) -> Tensor:
    """Factors for sample scales: varied enough that a misplaced one shows."""
    return (noise / 4).exp()


def tensor_name(matrix: str, role: str) -> str:
    """What `build` calls a matrix's tensor."""
    if role == "values":
        return matrix
    return "smooth" if (matrix, role) == ("weight", "smooth") else f"{matrix}_{role}"
