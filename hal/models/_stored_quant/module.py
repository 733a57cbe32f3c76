"""The tensors of one quantised module, each checked against what the config implies."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hal import InvalidInput
from hal.core.types import dtype_name
from hal.models._stored_quant.matrix import StoredMatrix, Unpack, take_rows
from hal.models._stored_quant.storage import Block, Layout

# By name, since older torch lacks some.
E4M3 = ("float8_e4m3fn",)
E8M0 = ("uint8", "float8_e8m0fnu")
FP4_PAIRS = ("uint8", "int8", "float4_e2m1fn_x2")
FLOATS = ("float32", "bfloat16", "float16", "float64")
WORDS = ("int32",)


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...
    def peek(self, name: str) -> Tensor: ...
    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor: ...


@dataclass(frozen=True)
class StoredModule:
    tensors: Tensors
    name: str
    weight: str
    """The name of its weight. Stacked experts are parameters, so theirs is `name`."""
    shape: tuple[int, ...]
    transposed: bool = False
    """The file holds [..., in, out], where `shape` is [..., out, in]."""

    def choose(self, *names: str) -> str:
        """The first that is stored. With none, the first is named in the later error."""
        return next((name for name in names if name in self.tensors), names[0])

    def dtype(self, name: str) -> str:
        return dtype_name(self.tensors.peek(name).dtype)

    def tensor(self, name: str, dtypes: Collection[str], *shape: int) -> Tensor:
        """One matrix has this `shape`. One-byte floats are viewed as uint8."""
        self._check_dtype(name, dtypes)
        return _as_bytes(self.tensors.read(name, (*self.shape[:-2], *shape)))

    def e4m3_codes(self) -> Tensor:
        rows, columns = self.shape[-2:]
        if self.transposed:
            return self.tensor(self.weight, E4M3, columns, rows).mT
        return self.tensor(self.weight, E4M3, rows, columns)

    def packed(self, name: str, dtypes: Collection[str], codes: int) -> Tensor:
        """The bytes of a tensor with so many `codes` of a row in each element."""
        rows, columns = self.plain_shape()
        return self.tensor(name, dtypes, rows, -(-columns // codes)).view(torch.uint8)

    def plain_shape(self) -> tuple[int, int]:
        if self.transposed:
            raise InvalidInput(f"{self.name} is a transposed stack of experts; expected those in float or fp8")
        return self.shape[-2], self.shape[-1]

    def blocks(self, block: Block) -> tuple[int, int]:
        """The shape of a grid. It rounds up, and is never inferred from the tensors."""
        rows, columns = (-(-length // (size or length)) for length, size in zip(self.shape[-2:], block, strict=True))
        return rows, columns

    def grid(self, name: str, dtypes: Collection[str], block: Block) -> Tensor:
        """[..., row blocks, column blocks]. Writers differ in the axes of length 1 that they keep."""
        self._check_dtype(name, dtypes)
        stack, blocks, stored = self.shape[:-2], self.blocks(block), _as_bytes(self.tensors.read(name))
        if block == (None, None) and stored.numel() == 1:
            return stored.reshape(1).expand(*stack, 1, 1)
        shape = (*stack, *(blocks[::-1] if self.transposed else blocks))
        if stored.squeeze().shape != tuple(length for length in shape if length != 1):
            raise InvalidInput(f"{name} has shape {list(stored.shape)}; the config implies {list(shape)}")
        return stored.reshape(shape).mT if self.transposed else stored.reshape(shape)

    def float_scales(self, name: str, block: Block) -> Tensor:
        if self.dtype(name) not in E8M0:
            return self.grid(name, FLOATS, block)
        return (self.grid(name, E8M0, block).float() - 127).exp2()

    def e8m0_scales(self, name: str, block: Block) -> Tensor:
        if self.dtype(name) not in FLOATS:
            return self.grid(name, E8M0, block)
        mantissa, exponent = self.grid(name, FLOATS, block).float().frexp()
        if not ((mantissa == 0.5) & (exponent >= -126)).all():
            raise InvalidInput(f"{name} holds other scales than powers of two; expected e8m0, as the config says")
        return (exponent + 126).to(torch.uint8)

    def matrix(self, layout: Layout, values: Tensor, unpack: Unpack = take_rows, **grids: Tensor) -> StoredMatrix:
        rows, columns = self.shape[-2:]
        if columns % 2 and layout.quant._format.grids["values"].columns == 2:
            raise InvalidInput(f"{self.name} has {columns} inputs; {layout.quant.scheme} expects an even number")
        return StoredMatrix(layout.quant, values, range(rows), range(columns), grids, layout.block, unpack)

    def _check_dtype(self, name: str, dtypes: Collection[str]) -> None:
        if (found := self.dtype(name)) not in dtypes:
            raise InvalidInput(f"{name} is {found}; the config implies {' or '.join(dtypes)}")


def nibbles(words: Tensor) -> Tensor:
    """The eight codes of each int32, lowest bits first, along the last axis."""
    pairs = words.contiguous().flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape[:-1], -1)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
