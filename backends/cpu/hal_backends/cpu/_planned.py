"""The base of kernels that read their weights in place, through the addresses in a plan."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import hal
from hal.vendor import Kernel, Matrix
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, address, dense_rows
from hal_backends.cpu._pages import use_huge_pages

_WIDEST_GROUP = 128  # columns


class Planned(Kernel[Any]):
    _watches_weights = True

    def prepare(self) -> None:
        # Aliases of our own keep the memory alive, whatever the caller then assigns to its tensors' `.data`.
        self.tensors = {name: dense_rows(tensor.detach()) for name, tensor in self.tensors.items()}
        self._held = list(self.tensors.values())
        self._row_scales: dict[str, Tensor] = {}
        self._addresses: list[int] | None = None
        self.follow_weights()
        for tensor in self._held:
            use_huge_pages(tensor)

    def make_plan(self) -> None:
        """Bind the native entry points to the addresses of `self.tensors`."""
        raise NotImplementedError

    def follow_weights(self) -> None:
        """Plan again if a storage has moved, as `share_memory_()` makes it. Each call starts with this."""
        addresses = list(map(Tensor.data_ptr, self._held))
        if addresses == self._addresses:
            return
        for name, tensor in self.tensors.items():
            last = tensor.storage_offset() + sum(
                (n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
            )
            if not tensor.data_ptr() or tensor.untyped_storage().nbytes() <= last * tensor.element_size():
                raise hal.InvalidInput(f"{name} has no memory behind it; expected its storage to outlive the op")
        self.make_plan()
        self._addresses = addresses

    def address(self, name: str) -> int:
        return address(self.tensors.get(name))

    def matrix(self, name: str, *, bias: str = "", quant: hal.QuantSpec | None = None) -> _plans.Matrix:
        """Describes a row, a matrix or a stack of them; null if the op was not given it."""
        if name not in self.tensors:
            return _plans.Matrix()
        matrix = Matrix.find(self.tensors, name, quant, bias=bias)
        weight_format, parts = matrix.format, matrix.parts
        rows, columns = (1, *matrix.shape)[-2:]
        plan = _plans.Matrix(
            codes=_stack(matrix.values, weight_format.code),
            row_scale=address(parts.get("global_scale")),
            bias=address(parts.get("bias")),
            smooth=address(parts.get("smooth")),
            quantize_input=weight_format.quantizes_inputs,
            rows=rows,
            columns=columns,
            group_rows=1,
            group_columns=_WIDEST_GROUP,
        )
        if "scale" not in parts:
            return plan
        grid, scale = weight_format.grids["scale"], parts["scale"]
        if grid.columns:
            plan.scales = _stack(scale, weight_format.scale_code)
            plan.group_rows, plan.group_columns = grid.rows, grid.columns
        else:
            if not grid.rows:  # the kernels want a scale for each row
                scale = self._row_scales.setdefault(name, scale[..., None].expand(*scale.shape, rows).contiguous())
            plan.row_scale = scale.data_ptr()
        if "zero" in parts:
            plan.zeros = _stack(parts["zero"], "uint8")
        return plan


def _stack(tensor: Tensor, code: str) -> _plans.Stack:
    stack = tensor[(None,) * (3 - tensor.dim())]
    dtype = _plans.BYTE_CODES.get(code) or DTYPE_CODES[tensor.dtype]
    return _plans.Stack(data=tensor.data_ptr(), dtype=dtype, row_stride=stack.stride(1), matrix_stride=stack.stride(0))
