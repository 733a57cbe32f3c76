"""Ops that follow a module's weights."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

import hal
from hal.integrations._snapshot import Snapshot
from hal.integrations.transformers._declining import Declined, check_settings, settings_of
from hal.integrations.transformers._parking import LOCK, is_plain, park, unpark
from hal.vendor import Matrix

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

    settings: Mapping[str, Any] = {}  # an older pickle has none

    def __init__(self, module: nn.Module, site: Site, *, tied: bool) -> None:
        self.site = site
        self.module_class = type(module).__name__
        self.tied = tied
        self.settings = settings_of(module)
        self.quant: hal.QuantSpec | None = None
        self._codes: dict[str, Tensor] = {}  # kept while the parameters hold their decoded values
        self.support: hal.Support | None = None

    def _start_empty(self) -> None:
        self._ops: dict[Hashable, Any] = {}  # a string is the reason why there is none
        self._stamp: list[Any] | None = None
        self._values: list[tuple[str, Snapshot]] = []
        self._held: list[Tensor] = []
        self._parked: list[weakref.ref[Tensor]] = []
        self.borrowers: weakref.WeakSet[Any] = weakref.WeakSet()  # which hold its ops' memory, until their `release`

    def weights(self, module: Any) -> dict[str, Tensor]:
        """The module's own tensors, under the names that `build` takes."""
        raise NotImplementedError

    def describe(self, module: Any, variant: Any) -> hal.Spec[Any]:
        """The spec for `variant`, which is whatever only a call reveals."""
        raise NotImplementedError

    def other_tensors(self, module: Any, spec: Any) -> dict[str, Tensor]:
        """What `build` needs beside the module's own tensors."""
        return {}

    def to_canonical(self, name: str, weight: Tensor) -> Tensor:
        return weight

    def from_canonical(self, name: str, weight: Tensor) -> Tensor:
        return weight

    def built(self, module: Any, variant: Hashable = None) -> Any:
        """The op for the module's weights as they are now."""
        check_settings(module, self.settings)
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

    def quantize(self, module: Any, quant: hal.QuantSpec) -> None:
        """From now on the op holds the matrices in this format, if the backend can run them so."""
        try:
            spec = self.describe(module, self._variant).replace(quant=quant)
            fits = spec.tensors() and self.site.backend.supports(
                spec
            )  # `tensors` refuses a shape that cannot be packed
        except (hal.HalError, ValidationError):
            return
        if fits:
            self.release()
            self.quant = quant
            self.built(module, self._variant)

    def release(self) -> None:
        """Give the module its weights back, and let go of every op."""
        with LOCK:
            parked, self._parked = self._parked, []
            for reference in parked:
                unpark(reference())
            self._ops, self._stamp, self._values, self._held = {}, None, [], []
            for borrower in list(self.borrowers):
                borrower.release()

    def _build(self, module: Any, variant: Hashable, *, keep_others: bool) -> Any:
        if self._parked or not keep_others:
            self.release()
        weights = self.weights(module)
        try:
            op = self._make(module, variant, weights)
            self.support, self._variant = op.support, variant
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
        wanted = spec.tensors()
        weights = {name: weight for name, weight in weights.items() if name in wanted}
        matrices = [name for name in weights if wanted[name].kind == "matrix"]
        with torch.inference_mode(False), torch.no_grad():
            tensors = {name: self.to_canonical(name, weight.detach()) for name, weight in weights.items()}
            if self.quant:
                spec = spec.replace(quant=self.quant)
                tensors = self._encode(spec, tensors, matrices)
            op = backend.build(spec, **tensors, **self.other_tensors(module, spec))
            small = {name: weight for name, weight in weights.items() if name not in matrices}
            self._values = [(n, Snapshot(w)) for n, w in small.items() if w.is_cpu and w.numel() <= _COMPARED_ELEMENTS]
            # While these live, no new tensor can take a stamped address.
            self._held = [weight.detach() for weight in small.values()]
            held = op.weights()
            copied = [name for name in matrices if memory(held[name]) != memory(weights[name])]
        del held, tensors
        if not self.tied:  # its other owner reads it at every step
            for name in copied:
                park(weights[name], partial(self._fetch, op, name), self.release, exact=not self.quant)
                self._parked.append(weakref.ref(weights[name]))
        return op

    def _encode(self, spec: Any, tensors: dict[str, Tensor], matrices: list[str]) -> dict[str, Tensor]:
        """Quantising decoded weights would round them again, so the last codes serve while they still give them."""
        codes, self._codes = self._codes, {}
        if codes and all(
            codes[name].device == tensors[name].device and torch.equal(_decode(spec, codes, name), tensors[name])
            for name in matrices
        ):
            return codes | {name: tensor for name, tensor in tensors.items() if name not in matrices}
        return hal.quantize(spec, tensors)

    def _fetch(self, op: Any, name: str) -> Tensor:
        if not self.quant:
            return self.from_canonical(name, op.weights()[name])
        self._codes = op.weights()
        return self.from_canonical(name, _decode(op.spec, self._codes, name))


def _decode(spec: Any, codes: dict[str, Tensor], name: str) -> Tensor:
    return Matrix.find(codes, name, spec.quant).decode().to(spec.dtype)


def _stamp(weights: dict[str, Tensor]) -> list[Any]:
    """A parked weight cannot change unseen, and any other subclass has no op."""
    stamp: list[Any] = []
    for w in weights.values():
        if type(w) is nn.Parameter or type(w) is Tensor:
            stamp += (w.data_ptr(), w.shape, w.stride(), w.is_inference() or w._version)
        else:
            stamp.append(id(w))
    return stamp


def memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
