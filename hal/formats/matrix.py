"""A matrix in any format: its tensors, kept together while they are found, cut, joined and multiplied."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hal.core.errors import InvalidInput
from hal.formats.format import FLOAT, Axis, Grid, WeightFormat, tensor_name
from hal.formats.runs import repeat_each

if TYPE_CHECKING:
    from hal.formats.quant import QuantSpec

# A matrix is decoded in pieces of about this many weights.
PIECE_ELEMENTS = 1 << 24

_BIAS = Grid(1, None)


@dataclass(frozen=True)
class Matrix:
    """An [out, in] matrix, or a stack of them."""

    format: WeightFormat
    parts: Mapping[str, Tensor]
    """By role: "values", whatever else the format stores, such as "scale", and perhaps "bias"."""

    @classmethod
    def find(cls, tensors: Mapping[str, Tensor], name: str, quant: QuantSpec | None, *, bias: str = "") -> Matrix:
        """The matrix called `name` among the tensors of `build`, with the tensor called `bias` if there is one."""
        weight_format = quant._format if quant else FLOAT
        names = {role: tensor_name(name, role) for role in weight_format.grids} | {"bias": bias}
        return cls(weight_format, {role: tensors[key] for role, key in names.items() if key in tensors})

    @classmethod
    def join(cls, matrices: Sequence[Matrix]) -> Matrix:
        """The rows of each in turn, as gate and up make `w13`. They share a format, and the first one's smoothing."""
        first = matrices[0]
        for matrix in matrices[1:]:
            if matrix.format != first.format:
                raise InvalidInput(
                    f"a {first.format.name} matrix cannot be joined to one of another format; convert it"
                )
            scale = first.format.grids.get("scale")
            if scale and scale.rows is None and matrix.parts["scale"] is not first.parts["scale"]:
                raise InvalidInput(
                    f"{first.format.name} matrices have a scale each; convert them to {first.format.finer} to join them"
                )
        for matrix in matrices[:-1]:
            matrix._check_boundary("rows", matrix.shape[-2])
        parts = {}
        for role, tensor in first.parts.items():
            dim = _dim(first._grid(role), "rows")
            parts[role] = tensor if dim is None else torch.cat([matrix.parts[role] for matrix in matrices], dim)
        return cls(first.format, parts)

    @property
    def values(self) -> Tensor:
        """The codes, or the weights themselves if they are float."""
        return self.parts["values"]

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, packed = self.values.shape
        return (*leading, packed * (self.format.grids["values"].columns or 1))

    @property
    def nbytes(self) -> int:
        """Of all that is stored, scales included."""
        return sum(tensor.nbytes for tensor in self.parts.values())

    def named(self, name: str, *, bias: str = "bias") -> dict[str, Tensor]:
        """The tensors as `build` takes them: the inverse of `find`."""
        return {bias if role == "bias" else tensor_name(name, role): tensor for role, tensor in self.parts.items()}

    def expert(self, index: Any) -> Matrix:
        """Index the stack, as one would a tensor's first axis."""
        return Matrix(self.format, {role: tensor[index] for role, tensor in self.parts.items()})

    def rows(self, start: int, stop: int) -> Matrix:
        """A view of some outputs. A cut through a block is refused."""
        return self._cut("rows", start, stop)

    def columns(self, start: int, stop: int) -> Matrix:
        """A view of some inputs, with the whole bias. A cut through a block is refused."""
        return self._cut("columns", start, stop)

    def convert(self, quant: QuantSpec) -> Matrix:
        """Exactly these weights, in a format that has the same codes and blocks that divide this one's.

        So fp8 becomes fp8_group, fp8_tensor any fp8, and int4 gets smaller groups or zero points. Codes are shared.
        """
        source, target = self.format, quant._format
        if not _holds_exactly(target, source):
            raise InvalidInput(f"a {source.name} matrix cannot be converted exactly to {quant.name}")
        parts = dict(self.parts)
        for role, grid in target.grids.items():
            if role not in source.grids and grid.implied is not None:
                parts[role] = self.values.new_full(grid.shape(self.shape), grid.implied, dtype=grid.dtype)
            elif role in parts and grid != source.grids[role]:
                parts[role] = self._on_grid(role, grid.rows, grid.columns).reshape(grid.shape(self.shape)).contiguous()
        return Matrix(target, parts)

    def decode(self) -> Tensor:
        """All the weights, as float32. Smoothing is not undone."""
        return self.format.decode(self)

    def project(self, x: Tensor) -> Tensor:
        """x @ weights.T + bias in plain torch, as float32. `x` is [rows, in], after the stack's axes if it has any."""
        out = self.format.multiply(x, self)
        return out + self.parts["bias"].unsqueeze(-2) if "bias" in self.parts else out

    def _by_row(self, role: str) -> Tensor:
        """A part as [..., out, blocks of columns]."""
        return self._on_grid(role, 1, self._grid(role).columns)

    def _on_grid(self, role: str, rows: int | None, columns: int | None) -> Tensor:
        """A part with both axes, repeated to have an entry for each of these smaller blocks."""
        grid, tensor = self._grid(role), self.parts[role]
        for dim, old, new in ((-1, grid.columns, columns), (-2, grid.rows, rows)):
            if old is None:
                tensor = tensor.unsqueeze(dim)
            if new and new != old:
                length = -(-self.shape[dim] // new)
                tensor = repeat_each(tensor, old // new if old else length, dim, length)
        return tensor

    def _pieces(self) -> list[Matrix]:
        """Runs of whole blocks of rows, each small enough to decode."""
        shape = self.shape
        if (size := math.prod(shape)) <= PIECE_ELEMENTS:
            return [self]
        rows, block = shape[-2], self.format.block("rows")
        step = max(1, PIECE_ELEMENTS * rows // size // block) * block
        return [self.rows(start, min(start + step, rows)) for start in range(0, rows, step)]

    def _cut(self, axis: Axis, start: int, stop: int) -> Matrix:
        self._check_boundary(axis, start)
        if stop != self.shape[-2 if axis == "rows" else -1]:
            self._check_boundary(axis, stop)
        parts = dict(self.parts)
        for role, tensor in self.parts.items():
            grid = self._grid(role)
            if (dim := _dim(grid, axis)) is not None:
                block = getattr(grid, axis)
                parts[role] = tensor.narrow(dim, start // block, -(-(stop - start) // block))
        return Matrix(self.format, parts)

    def _check_boundary(self, axis: Axis, position: int) -> None:
        if position % (block := self.format.block(axis)):
            raise InvalidInput(
                f"a {self.format.name} matrix cannot be cut or joined after {position} {axis}; "
                f"expected a multiple of {block}"
            )

    def _grid(self, role: str) -> Grid:
        return _BIAS if role == "bias" else self.format.grids[role]


def _holds_exactly(target: WeightFormat, source: WeightFormat) -> bool:
    if (target.code, target.scale_code) != (source.code, source.scale_code) or source.grids.keys() - target.grids:
        return False
    blocks = [
        (getattr(grid, axis), getattr(target.grids[role], axis))
        for role, grid in source.grids.items()
        for axis in ("rows", "columns")
    ]
    return all(old is None or (new is not None and old % new == 0) for old, new in blocks)


def _dim(grid: Grid, axis: Axis) -> int | None:
    """The dimension of a stored tensor that follows an axis of the matrix, if any does."""
    if getattr(grid, axis) is None:
        return None
    return -2 if axis == "rows" and grid.columns else -1
