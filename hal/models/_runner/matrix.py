"""A view of a stored matrix, with its scales."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """A stored [..., out, in] matrix. It is float, or has a scale per row and is int8, or int8 + 128 as uint8."""

    values: Tensor
    scale: Tensor | None = None

    def expert(self, index: int) -> Matrix:
        return Matrix(self.values[index], None if self.scale is None else self.scale[index])

    def rows(self, part: range, start: int = 0) -> Matrix:
        rows = slice(start + part.start, start + part.stop, part.step)
        return Matrix(self.values[rows], None if self.scale is None else self.scale[rows])

    def columns(self, part: range) -> Matrix:
        return Matrix(self.values[:, part.start : part.stop], self.scale)

    def read(self, dtype: torch.dtype) -> Tensor:
        """The values as int8, or else as the floats that they stand for."""
        values = (self.values ^ 128).view(torch.int8) if self.values.dtype is torch.uint8 else self.values
        return values if self.scale is None or dtype is torch.int8 else values * self.scale.float()[:, None]
