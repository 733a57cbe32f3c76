"""The tensors that the suite passes in, between guard regions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hal_conformance._jobs import View
from hal_conformance._pickling import bits_of

GUARD_BYTES = 4096
LARGEST_WATCHED_BYTES = 1 << 26
_MIXED: tuple[View, ...] = ("rows", "columns", "plain", "transposed", "inner")


class NoRoom(Exception):
    """The suite's own inputs do not fit in the device's memory."""


def allocate(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    try:
        return torch.empty(elements, dtype=dtype, device=device)
    except RuntimeError as error:
        raise NoRoom(f"no room for an input of {elements * dtype.itemsize >> 20} MiB: {error}") from error


class Guarded:
    """Tensors in one buffer, whose other elements hold NaN, or for indices a plausible value."""

    def __init__(self, name: str, dtype: torch.dtype, device: torch.device, span: int, filler: int = 1) -> None:
        self.name, self._margin = name, GUARD_BYTES // dtype.itemsize
        self._buffer = allocate(span + 2 * self._margin, dtype, device)
        # Pages of a huge buffer that nothing touches cost nothing.
        self._watched = self._buffer.nbytes <= LARGEST_WATCHED_BYTES
        if self._watched:
            self._buffer.fill_(math.nan if dtype.is_floating_point else filler)
        self.views: list[Tensor] = []
        self._saved = np.empty(0)

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
        self.views.append(self._buffer.as_strided(shape, strides, self._margin + offset))
        return self.views[-1]

    def remember(self) -> None:
        if self._watched:
            self._saved = bits_of(self._buffer).copy()

    def overwrite(self, value: Tensor) -> Guarded:
        # Through `data`, as a native kernel would write: the version counter does not move.
        self.views[0].data.copy_(value)
        self.remember()
        return self

    def damage(self, *, writable: bool = False) -> list[str]:
        """What changed since `remember`. With `writable`, the tensors themselves may."""
        if not self._watched or np.array_equal(now := bits_of(self._buffer), self._saved):
            return []
        changed = torch.from_numpy(now != self._saved)
        outside = changed.clone()
        for view in self.views:
            outside.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(False)
        self._saved = now.copy()
        if outside.numpy().any():
            first = int(outside.nonzero()[0]) - self.views[0].storage_offset()
            return [f"{int(outside.sum())} elements outside {self.name} were overwritten, the first at offset {first}"]
        return [] if writable else [f"{self.name} was changed, in {int(changed.sum())} elements; it is read-only"]

    def holds(self, tensor: Tensor) -> bool:
        return tensor.numel() > 0 and 0 <= tensor.data_ptr() - self._buffer.data_ptr() < self._buffer.nbytes


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum(max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True))


def place(
    name: str, value: Tensor, device: torch.device, view: View = "plain", turn: int = 0, filler: int = 1
) -> Guarded:
    """`value` on the device, laid out as `view`. `turn` tells a call's tensors apart."""
    strides, offset = _layout(value.shape, _MIXED[turn % len(_MIXED)] if view == "mixed" else view, turn)
    guarded = Guarded(name, value.dtype, device, offset + span_of(value.shape, strides), filler)
    rows = slice(1) if view == "broadcast" else ...
    guarded.view(value.shape, strides, offset)[rows].copy_(value[rows])
    guarded.remember()
    return guarded


def _layout(shape: Sequence[int], view: View, turn: int) -> tuple[list[int], int]:
    axes = list(range(len(shape)))
    if view == "transposed":
        axes[-2:] = axes[-2:][::-1]
    strides, stride = [0] * len(shape), 2 if view == "columns" else 1
    for axis in reversed(axes):
        if axis == 0 and view == "rows":
            stride += 8 * (1 + turn)  # still aligned, as a slice of a fused projection is
        strides[axis] = stride
        stride *= max(shape[axis], 1) + (3 if view == "inner" else 0)
    if view == "broadcast":
        strides[0] = 0
    if view == "far" and shape[0] > 1:
        strides[0] = max(strides[0], (2**31 // (shape[0] - 1) // 256 + 1) * 256)
    return strides, int(view in ("offset", "inner"))
