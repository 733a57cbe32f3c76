"""The interpreter's primitives, corrected where they differ from a GPU's. `self_test` covers each override."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from .memory import Monitor

_E4M3 = np.array(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist(), np.float32)


def _widen(handle: TensorHandle) -> TensorHandle:
    """numpy has no bfloat16 or e4m3: the interpreter holds their bits as integers, and would compute on those."""
    if handle.dtype.scalar == tl.float8e4nv:
        return TensorHandle(_E4M3[handle.data], tl.float32)
    if handle.data.dtype != np.uint16 or handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _convert(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    if dtype != tl.bfloat16:
        return TensorHandle(values.astype(_get_np_dtype(dtype)), dtype)
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    nearest_even = (bits + np.uint32(0x7FFF) + ((bits >> 16) & np.uint32(1))) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16), dtype)


def _garbage(shape: tuple[int, ...], dtype: tl.dtype) -> TensorHandle:
    return _convert(np.full(shape, np.nan if dtype.is_floating() else 0x7F7F7F7F), dtype)


class CheckedBuilder(InterpreterBuilder):
    monitor: Monitor

    def get_bf16(self, value: float) -> TensorHandle:
        return _convert(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return _convert(_widen(source).data, dtype.scalar)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        result = super().binary_op(_widen(left), _widen(right), op)
        if result.data.dtype == np.bool_:  # it would keep its operands' type, and broadcast as that
            result.dtype = tl.int1
        elif left.data.dtype == np.uint16 and left.dtype.scalar == tl.bfloat16:
            result = _convert(result.data, tl.bfloat16)
        return result

    def create_maxnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmax)  # a GPU's maximum drops NaN

    def create_minnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmin)

    def create_dot(self, a: TensorHandle, b: TensorHandle, acc: TensorHandle, precision: Any, *_: Any) -> TensorHandle:
        if acc.dtype.scalar.is_int():  # exact in float64, and BLAS is far faster than numpy's integer loop
            product = (a.data.astype(np.float64) @ b.data.astype(np.float64)).astype(np.int64)
            return _convert(product + acc.data, acc.dtype.scalar)
        left, right = (_widen(operand).data.astype(np.float32) for operand in (a, b))
        if precision.name == "TF32":  # tensor cores ignore the low 13 bits
            left, right = ((x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for x in (left, right))
        return _convert(left @ right + acc.data, acc.dtype.scalar)

    def create_histogram(self, values: TensorHandle, bins: int, mask: TensorHandle | None) -> TensorHandle:
        counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
        return _convert(np.bincount(values.data[counted], minlength=bins), tl.int32)

    def create_barrier(self) -> None:
        self.monitor.barrier()

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, other: Any, *rest: Any, **named: Any
    ) -> TensorHandle:
        self.monitor.access(pointers.data, mask.data, "reads")
        # A GPU leaves these lanes undefined, where the interpreter has zeros. A lone `other=0` also arrives as None.
        if other is None and pointers.data.size > 1:
            other = _garbage(pointers.data.shape, pointers.get_element_ty())
        return super().create_masked_load(pointers, mask, other, *rest, **named)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any) -> None:
        self.monitor.access(pointers.data, mask.data, "writes")
        super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(self, op: Any, pointers: TensorHandle, value: Any, mask: TensorHandle, *rest: Any) -> Any:
        self.monitor.access(pointers.data, mask.data, "updates")
        return super().create_atomic_rmw(op, pointers, value, mask, *rest)

    def create_atomic_cas(self, pointers: TensorHandle, *rest: Any) -> TensorHandle:
        self.monitor.access(pointers.data, np.array(True), "updates")
        return super().create_atomic_cas(pointers, *rest)
