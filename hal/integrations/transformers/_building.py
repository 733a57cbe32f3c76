"""Ops that follow a module's weights."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

import hal
from hal.integrations._snapshot import Snapshot
from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._parking import LOCK, is_plain, park, unpark

# A write through `.data` moves no version counter. Up to this size, comparing values on the host costs little.
_COMPARED_ELEMENTS = 1 << 16


class Site:
    """What the replacements of one model share. Copies of the model share it too, and a pickle names its backend."""

    def __init__(self, backend: hal.Backend | str) -> None:
        self._backend = backend
        self.scratch = threading.local()

    @property
    def backend(self) -> hal.Backend:
        if isinstance(self._backend, str):
            self._backend = hal.get_backend(self._backend)
        return self._backend

    def __deepcopy__(self, memo: dict[int, Any]) -> Site:
        return self

    def __reduce__(self) -> Any:
        return Site, (self._backend if isinstance(self._backend, str) else self._backend.name,)


class OpBuilder:
    """Builds a module's ops, and builds them again whenever its weights change."""

    def __init__(self, module: nn.Module, site: Site, *, tied: bool) -> None:
        self.site = site
        self.module_class = type(module).__name__
        self._tied = tied
        self.support: hal.Support | None = None

    def _start_empty(self) -> None:
        self._ops: dict[Hashable, Any] = {}  # a string is the reason why there is none
        self._stamp: list[Any] | None = None
        self._values: list[tuple[str, Snapshot]] = []
        self._held: list[Tensor] = []
        self._parked: list[weakref.ref[Tensor]] = []

    def weights(self, module: Any) -> dict[str, Tensor]:
        """The module's own tensors, under the names that `build` takes."""
        raise NotImplementedError

    def describe(self, module: Any, variant: Any) -> hal.Spec[Any]:
        """The spec for `variant`, which is whatever only a call reveals."""
        raise NotImplementedError

    def to_canonical(self, name: str, weight: Tensor) -> Tensor:
        return weight

    def from_canonical(self, name: str, weight: Tensor) -> Tensor:
        return weight

    def built(self, module: Any, variant: Hashable = None) -> Any:
        """The op for the module's weights as they are now."""
        weights = self.weights(module)
        current = _stamp(weights) == self._stamp
        for name, snapshot in self._values:
            current = current and snapshot.matches(weights[name])
        op = self._ops.get(variant) if current else None
        if op is None:
            with LOCK:
                op = self._build(module, variant, keep_others=current)
        if isinstance(op, str):
            raise Declined(op)
        return op

    def release(self) -> None:
        """Give the module its weights back, and let go of every op."""
        with LOCK:
            parked, self._parked = self._parked, []
            for reference in parked:
                unpark(reference())
            self._ops, self._stamp, self._values, self._held = {}, None, [], []

    def _build(self, module: Any, variant: Hashable, *, keep_others: bool) -> Any:
        if self._parked or not keep_others:
            self.release()
        weights = self.weights(module)
        try:
            op = self._make(module, variant, weights)
            self.support = op.support
        except (Declined, hal.HalError, ValidationError) as error:
            op = error.errors()[0]["msg"] if isinstance(error, ValidationError) else " ".join(str(error).split())
            if self.support and not self._ops:
                warnings.warn(f"{self.module_class} goes back to transformers: {op}", hal.FallbackWarning, stacklevel=2)
                self.support = None
        self._ops[variant] = op
        self._stamp = _stamp(weights)
        return op

    def _make(self, module: Any, variant: Hashable, weights: dict[str, Tensor]) -> Any:
        backend = self.site.backend
        for weight in weights.values():
            if not is_plain(weight):
                raise Declined(f"its weights are of class {type(weight).__name__}")
            if weight.device != backend.device:
                raise Declined(f"its weights are on {weight.device}, and the backend on {backend.device}")
        spec = self.describe(module, variant)
        with torch.inference_mode(False), torch.no_grad():
            op = backend.build(spec, **{name: self.to_canonical(name, w.detach()) for name, w in weights.items()})
            matrices = [name for name in weights if spec.tensors()[name].kind == "matrix"]
            small = {name: weight for name, weight in weights.items() if name not in matrices}
            self._values = [(n, Snapshot(w)) for n, w in small.items() if w.is_cpu and w.numel() <= _COMPARED_ELEMENTS]
            # While these live, no new tensor can take a stamped address.
            self._held = [weight.detach() for weight in small.values()]
            held = op.weights()
            copied = [name for name in matrices if _memory(held[name]) != _memory(weights[name])]
        del held
        for name in copied:
            self._park(op, name, weights[name])
        return op

    def _park(self, op: Any, name: str, weight: Tensor) -> None:
        if not self._tied:  # its other owner reads it at every step
            park(weight, lambda: self.from_canonical(name, op.weights()[name]), self.release)
            self._parked.append(weakref.ref(weight))


def _stamp(weights: dict[str, Tensor]) -> list[Any]:
    stamp: list[Any] = []
    for w in weights.values():
        stamp += (w.data_ptr(), w.shape, w.stride(), w.is_inference() or w._version) if is_plain(w) else (id(w),)
    return stamp


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
