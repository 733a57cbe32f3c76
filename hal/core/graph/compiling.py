"""The custom ops that stand for `hal` ops under `torch.compile`.

Ops and batches travel as handle tensors, whose values a trace does not depend on: one trace serves every layer of a
kind and every batch. Caches and states travel as mutated tensors, because the compiler drops a write it cannot see.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from hal.core.errors import CaptureError

# Not `torch.compiler.is_compiling`, which is also true in a thread that runs eagerly while another compiles.
is_tracing = torch.compiler.is_dynamo_compiling

_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()

MAX_RESULTS = 4
Result = tuple[Sequence[int], torch.dtype]  # shape and dtype

_library = torch.library.Library("hal", "DEF")
_operators: dict[tuple[int, int], Any] = {}  # by the number of a pool's tensors, and of results


def register(value: Any) -> Tensor:
    """A handle that `find` turns back into `value`, for as long as that lives."""
    number = secrets.randbits(63)  # not a count: a saved program must find nothing in another process
    _objects[number] = value
    return torch.full((1,), number, dtype=torch.int64, device="cpu")


def find(handle: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        found = _objects.get(handle.tolist()[0])
    if found is None:
        raise CaptureError(
            "this program names a hal op, cache or batch that was freed or is another process's; "
            "build the ops here and trace again"
        )
    return found


def for_trace(pool: Tensor) -> Tensor:
    """The tensor that stands for a cache or state in a trace.

    Inductor clones a mutated view of shared storage and loses its offset, so such a view gets a storage of its own over
    the same memory.
    """
    if pool.untyped_storage().nbytes() > pool.nbytes:
        with suppress(RuntimeError, BufferError):  # a device without DLPack
            return from_dlpack(to_dlpack(pool))
    return pool


def trace(op: Tensor, inputs: Sequence[Tensor | None], *results: Result, pool: Sequence[Tensor] = ()) -> Any:
    """Stand for `find(op)._untraced(inputs, pool)`, which may write to `pool`. Several results come as a tuple."""
    detached = [None if tensor is None else tensor.detach() for tensor in inputs]
    forms = [part for result in results for part in result]
    return _operators[len(pool), len(results)](op, detached, *pool, *forms)


def allow_pool(tensors: int) -> None:
    """Define the custom ops for pools of this many tensors, before a trace needs them.

    Each count has its own schema, because a custom op that mutates can return no list.
    """
    for results in range(1, MAX_RESULTS + 1):
        if (tensors, results) not in _operators:
            _operators[tensors, results] = _define(tensors, results)


def _define(tensors: int, results: int) -> Any:
    def run(op: Tensor, inputs: list[Any], *rest: Any) -> Any:
        found = find(op)._untraced(inputs, rest[:tensors])
        return _own(found) if results == 1 else tuple(map(_own, found))

    def fake(op: Tensor, inputs: list[Any], *rest: Any) -> Any:
        shapes, dtypes = rest[tensors::2], rest[tensors + 1 :: 2]
        empty = [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        return empty[0] if results == 1 else tuple(empty)

    name = f"call_{tensors}_{results}"
    arguments = ["Tensor op", "Tensor?[] inputs"]
    arguments += [f"Tensor(a{i}!) pool{i}" for i in range(tensors)]
    arguments += [f"SymInt[] shape{i}, ScalarType dtype{i}" for i in range(results)]
    returns = ", ".join(["Tensor"] * results)
    _library.define(f"{name}({', '.join(arguments)}) -> ({returns})")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hal::{name}", fake, lib=_library)
    return getattr(torch.ops.hal, name).default


def _own(result: Tensor) -> Tensor:
    # The compiler assumes fresh, aligned, contiguous results.
    is_whole = result.is_contiguous() and result.storage_offset() == 0
    return result if is_whole else result.clone(memory_format=torch.contiguous_format)


# A compiled graph that is loaded from a cache may name these before any pool is made.
allow_pool(0)
allow_pool(1)
allow_pool(2)
allow_pool(4)
