"""A matrix as a file holds it. Cutting it copies nothing, and reading it gives one of hal's formats."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hal import QuantSpec
from hal.formats.matrix import Matrix
from hal.models._stored_quant.storage import Block

Unpack = Callable[[Tensor, range], Tensor]
"""From a stored tensor of codes to some of its rows, as hal's formats hold them."""


def take_rows(values: Tensor, rows: range) -> Tensor:
    return values[rows.start : rows.stop : rows.step]


@dataclass(frozen=True)
class StoredMatrix:
    """Some rows and columns of a matrix, or of each in a stack."""

    quant: QuantSpec | None
    values: Tensor
    own_rows: range
    own_columns: range
    grids: Mapping[str, Tensor]
    """By role: [..., row blocks, column blocks] of the whole matrix. An axis of length 1 serves every block."""
    block: Block = (None, None)
    unpack: Unpack = take_rows

    @classmethod
    def of_floats(cls, values: Tensor) -> StoredMatrix:
        return cls(None, values, range(values.shape[-2]), range(values.shape[-1]), {})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.own_rows), len(self.own_columns)

    def expert(self, index: int) -> StoredMatrix:
        return replace(self, values=self.values[index], grids={role: grid[index] for role, grid in self.grids.items()})

    def rows(self, part: range, start: int = 0) -> StoredMatrix:
        """The rows `part` of those that begin at `start`."""
        return replace(self, own_rows=self.own_rows[start + part.start : start + part.stop : part.step])

    def columns(self, part: range) -> StoredMatrix:
        return replace(self, own_columns=self.own_columns[part.start : part.stop])

    def fits(self, quant: QuantSpec) -> bool:
        """Whether `quant` holds these weights exactly: each of its blocks lies inside one of the file's."""
        if self.quant is None or _codes(self.quant) != _codes(quant):
            return False
        grids = quant._format.grids
        if "zero" in self.grids and "zero" not in grids:
            return False
        rows = _inside(self.own_rows, grids["scale"].rows, self.block[0])
        columns = _inside(self.own_columns, grids["scale"].columns, self.block[1])
        packed = grids["values"].columns or 1
        return rows and columns and self.own_columns.start % packed == self.own_columns.stop % packed == 0

    def read(self, quant: QuantSpec) -> Matrix:
        """In a format that it `fits`. Float scales keep the file's dtype."""
        grids, columns = quant._format.grids, self.own_columns
        packed = grids["values"].columns or 1
        parts = {"values": self.unpack(self.values, self.own_rows)[:, columns.start // packed : columns.stop // packed]}
        for role, stored in self.grids.items():
            part = _entries(stored, 1, columns, grids[role].columns, self.block[1])
            parts[role] = _entries(part, 0, self.own_rows, grids[role].rows, self.block[0])
        if "zero" in grids and "zero" not in parts:
            parts["zero"] = torch.full(parts["scale"].shape, grids["zero"].implied or 0, dtype=torch.uint8)
        return Matrix(quant._format, parts)

    def floats(self) -> Tensor:
        """The weights that it stands for. Float ones are neither copied nor widened."""
        if self.quant is None:
            weights = take_rows(self.values, self.own_rows)
        else:
            packed = self.quant._format.grids["values"].columns or 1
            from_the_start = range(-(-self.own_columns.stop // packed) * packed)
            weights = replace(self, own_columns=from_the_start).read(self.quant.finer()).decode()
        return weights[:, self.own_columns.start : self.own_columns.stop]


def common_format(quants: Iterable[QuantSpec | None]) -> QuantSpec | None:
    """The coarsest format that holds matrices of all these exactly. With none, they have to be decoded."""
    distinct = set(quants)
    stored = [quant for quant in distinct if quant]
    if len(stored) < len(distinct) or len({_codes(quant) for quant in stored}) != 1:
        return None
    schemes = {quant.scheme for quant in stored}
    if len(schemes) == 1:
        finest = min(stored, key=lambda quant: quant.group_size or 0)
        return finest.model_copy(update={"zero_point": any(quant.zero_point for quant in stored)})
    if "w8a16" in schemes:
        return QuantSpec(scheme="w8a16")
    return QuantSpec(scheme="fp8_row" if schemes == {"fp8_tensor", "fp8_row"} else "fp8_group")


def joined_format(quant: QuantSpec, heights: Sequence[int]) -> QuantSpec:
    """The format that holds runs of so many rows, cut from matrices in `quant`, one after the other."""
    rows = quant._format.grids["scale"].rows
    return quant if rows and all(height % rows == 0 for height in heights) else quant.finer()


def _codes(quant: QuantSpec) -> tuple[str, str]:
    return quant._format.code, quant._format.scale_code


def _inside(own: range, size: int | None, stored_size: int | None) -> bool:
    """Whether each run of `size` of `own`, or all of it for None, lies inside one stored block."""
    if stored_size is None or size == 1:
        return True
    size = size or len(own)
    if own.step == 1 and stored_size % size == own.start % size == 0:
        return True
    runs = (own[start : start + size] for start in range(0, len(own), size))
    return all(run[0] // stored_size == run[-1] // stored_size for run in runs)


def _entries(grid: Tensor, dim: int, own: range, size: int | None, stored_size: int | None) -> Tensor:
    """The grid's entry for each run of `size` of `own`. For None there is one entry, and no axis."""
    if stored_size is None or grid.shape[dim] == 1:
        if size is None:
            return grid.select(dim, 0)
        return grid.expand(*(-(-len(own) // size) if axis == dim else -1 for axis in range(grid.dim())))
    if size is None:
        return grid.select(dim, own.start // stored_size)
    if size == stored_size and own.step == 1:
        return grid.narrow(dim, own.start // size, -(-len(own) // size))
    return grid.index_select(dim, torch.arange(own.start, own.stop, own.step * size) // stored_size)
