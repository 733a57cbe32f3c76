"""The gate before raw pointers: a tensor is plain, and its storage covers its extent."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing

_OVERLAP_WORK = 10**5  # steps of numpy's solver; the layouts of real caches take a few


def plain(name: str, value: Any) -> Any:
    """A tensor as one whose memory holds its values, or raise. Anything else comes back as it is."""
    if not isinstance(value, Tensor) or is_tracing():
        return value
    if value.layout is not torch.strided or value.is_nested:
        raise InvalidInput(f"{name} is a sparse or nested tensor; expected a dense one")
    kind = type(value)
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise InvalidInput(f"{name} is a {kind.__name__}, with no memory behind it of its own; expected a plain tensor")
    if kind is not Tensor and kind is not torch.nn.Parameter:
        value = Tensor.as_subclass(value.detach(), Tensor)  # whose shape and address no override can misstate
    if value.is_neg():
        raise InvalidInput(f"{name} is a negated view, whose memory has the other sign; expected {name}.resolve_neg()")
    if value.numel():
        size, needed = _storage_bytes(value), _end(value)
        if size < needed:
            found = f"only {size} of its {needed} bytes" if size else "no memory"
            raise InvalidInput(f"{name} has {found} behind it, as a fake, wrapped or freed tensor; expected real data")
    return value


def _storage_bytes(tensor: Tensor) -> int:
    with suppress(RuntimeError):  # the wrappers of vmap and the like have no storage
        storage = tensor.untyped_storage()
        if tensor.is_meta or storage.data_ptr():
            return storage.nbytes()
    return 0


def _end(tensor: Tensor) -> int:
    """How many bytes of storage a tensor with elements reaches into."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size()


class Held:
    """Tensors that passed the gate once and are used again, though their owner can free or reshape them in place."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._names, self._tensors = list(tensors), list(tensors.values())
        self._forms = list(map(_form, self._tensors))
        self._admit()

    def verify(self) -> None:
        if self._marks() != self._seen:
            self._admit()

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` starts in the storage of one of these."""
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # it has none, and the gate will say so
            return False
        for start, stop in self._spans:  # noqa: SIM110 (a generator costs a microsecond)
            if start <= address < stop:
                return True
        return False

    def _admit(self) -> None:
        for name, tensor, form in zip(self._names, self._tensors, self._forms, strict=True):
            plain(name, tensor)
            if _form(tensor) != form:
                raise InvalidInput(f"{name} was changed in place to {_form(tensor)}; expected it to stay {form}")
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._spans = {(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in self._storages}
        self._seen = self._marks()

    def _marks(self) -> list[Any]:
        tensors = self._tensors
        return [
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.numel, tensors),
            *map(UntypedStorage.nbytes, self._storages),
        ]


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return list(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def any_overlap(tensors: tuple[Tensor, ...]) -> bool:
    """Whether two of the tensors share an element. Views that interleave do not."""
    real = [tensor for tensor in tensors if tensor.numel() and not tensor.is_meta]
    with suppress(RuntimeError):  # numpy's TooHardError
        return any(_overlap(first, second) for first, second in combinations(real, 2))
    return True


def _overlap(first: Tensor, second: Tensor) -> bool:
    # On Apple's GPUs a storage's address is the handle of a buffer, so those of two storages cannot be compared.
    if first.is_mps and first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    return np.shares_memory(_addresses(first), _addresses(second), _OVERLAP_WORK)  # type: ignore[arg-type]


def _addresses(tensor: Tensor) -> np.ndarray[Any, Any]:
    """An array with the tensor's addresses, which may be a device's and are never read."""
    size = tensor.element_size()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(stride * size for stride in tensor.stride())}
    interface = {"version": 3, "typestr": f"|V{size}", "data": (tensor.data_ptr(), True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
