"""The custom ops that stand for `hal` ops under `torch.compile`.

Ops and batches travel as handle tensors, whose values a trace does not depend on: one trace serves every layer of a
kind and every batch. Caches and states travel as mutated tensors, because the compiler drops a write it cannot see.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

# Not `torch.compiler.is_compiling`, which is also true in a thread that runs eagerly while another compiles.
is_tracing = torch.compiler.is_dynamo_compiling

_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()
_serial = itertools.count()

_RESULT = "SymInt[] shape, ScalarType dtype, ScalarType? second_dtype) -> (Tensor, Tensor)"
_library = torch.library.Library("hal", "DEF")
_library.define(f"call(Tensor op, Tensor?[] inputs, {_RESULT}")
_library.define(f"update(Tensor op, Tensor?[] inputs, Tensor(a!) first, Tensor(b!) second, {_RESULT}")


def register(value: Any) -> Tensor:
    """A handle that `find` turns back into `value`, for as long as that lives."""
    serial = next(_serial)
    _objects[serial] = value
    return torch.full((1,), serial, dtype=torch.int64, device="cpu")


def find(handle: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return _objects[handle.tolist()[0]]


def for_trace(pool: Tensor) -> Tensor:
    """The tensor that stands for a cache or state in a trace.

    Inductor clones a mutated view of shared storage and loses its offset, so such a view gets a storage of its own over
    the same memory.
    """
    if pool.untyped_storage().nbytes() > pool.nbytes:
        with suppress(RuntimeError, BufferError):  # a device without DLPack
            return from_dlpack(to_dlpack(pool))
    return pool


def trace(
    op: Tensor,
    inputs: Sequence[Tensor | None],
    shape: Sequence[int],
    dtype: torch.dtype,
    second_dtype: torch.dtype | None = None,
    pool: tuple[Tensor, Tensor] | None = None,
) -> Any:
    """Stand for `find(op)._untraced(inputs, pool)`, which may write to `pool`.

    It has one result, or two of the same shape if `second_dtype` is given.
    """
    detached = [None if tensor is None else tensor.detach() for tensor in inputs]
    if pool is None:
        results = torch.ops.hal.call(op, detached, shape, dtype, second_dtype)
    else:
        results = torch.ops.hal.update(op, detached, pool[0], pool[1], shape, dtype, second_dtype)
    return results[0] if second_dtype is None else results


def _run(op: Tensor, inputs: list[Any], pool: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    results = find(op)._untraced(inputs, pool)
    first, second = results if isinstance(results, tuple) else (results, results.new_empty(0))
    return _own(first), _own(second)


def _own(result: Tensor) -> Tensor:
    # The compiler assumes fresh, aligned, contiguous results.
    is_whole = result.is_contiguous() and result.storage_offset() == 0
    return result if is_whole else result.clone(memory_format=torch.contiguous_format)


def _fake(op: Tensor, inputs: list[Any], *rest: Any) -> tuple[Tensor, Tensor]:
    shape, dtype, second_dtype = rest[-3:]
    second = inputs[0].new_empty(0 if second_dtype is None else shape, dtype=second_dtype or dtype)
    return inputs[0].new_empty(shape, dtype=dtype), second


_library.impl("call", lambda op, inputs, *result: _run(op, inputs, None), "CompositeExplicitAutograd")
_library.impl("update", lambda op, inputs, a, b, *result: _run(op, inputs, (a, b)), "CompositeExplicitAutograd")
torch.library.register_fake("hal::call", _fake, lib=_library)
torch.library.register_fake("hal::update", _fake, lib=_library)
