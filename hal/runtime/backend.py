"""The object that model code holds: it turns specs and weights into ops."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from hal.core.capabilities import Capabilities, Support, Target, Verdict, select, settle
from hal.core.checks import check_weights, for_kernel
from hal.core.errors import FallbackWarning, InvalidInput, Unsupported
from hal.core.graph.state import capturing
from hal.core.graph.tracers import refuse_tracers
from hal.core.kernel import Offer
from hal.core.limits import Claims
from hal.core.spec import Spec
from hal.ops.definition import PORTABLE
from hal.ops.registry import definition_of, definitions
from hal.runtime import trial
from hal.runtime.agreement import agreement, take_groups
from hal.runtime.plugin import Plugin, Replay

OpT = TypeVar("OpT")
_warned: set[str] = set()


def describe(name: str, plugin: Plugin, target: Target) -> tuple[Capabilities, dict[tuple[str, str], Offer]]:
    offers: dict[tuple[str, str], Offer] = {}
    portable = [offer for definition in definitions().values() for offer in definition.portable]
    portable.sort(key=lambda offer: not offer.claims.composed)  # parts may be native, so they come first
    for offer in [*plugin.kernels(target), *portable]:
        key = (offer.claims.op, offer.claims.name)
        if offers.setdefault(key, offer) is not offer:
            raise ValueError(f"two {key[0]} kernels are named {key[1]!r}")
    return Capabilities(backend=name, target=target, kernels=tuple(o.claims for o in offers.values())), offers


class Backend:
    """One plugin on one device. `hal.get_backend()` makes it."""

    def __init__(self, name: str, plugin: Plugin, target: Target, *, strict: bool = False) -> None:
        self.name = name
        self.device = _as_tensors_report(torch.device(target.device))
        self.capabilities, self._offers = describe(name, plugin, target)
        self._plugin = plugin
        self._strict = strict
        self._pinned: dict[str, str] = {}
        self._chosen_by_hand = False

    def supports(self, spec: Spec[Any]) -> Support:
        """Which kernel `build` would take, and why better ones declined. It launches nothing."""
        definition_of(spec)
        return self._select(settle(self.capabilities, spec), run_trials=False)

    def build(self, spec: Spec[OpT], **arguments: Any) -> OpT:
        """Choose the kernel and pack the weights. The op may share their memory, and never changes them."""
        op_type = definition_of(spec).op_type
        refuse_tracers("build")
        given = {name: value for name, value in arguments.items() if value is not None}
        groups = take_groups(settle(self.capabilities, spec), given)
        with agreement(groups, self.device) as agree_on:
            spec = spec._implied_by(given | groups)._settled(self.capabilities)
            agree_on(spec)
            support = self._select(spec, run_trials=False)
            if support:
                tensors = check_weights(spec.op, spec.tensors(), given, self.device)
                support = support if support.verified else self._select(spec, run_trials=True)
            if support.kernel is None:
                raise Unsupported("\n  ".join([f"{self.name} cannot run {spec!r}:", *support.reasons]))
            if not support.native and not support.parts and not self._chosen_by_hand:
                _warn_once(support)
            expected = spec.tensors()
            prepared = spec._on_rank({name: for_kernel(t, expected[name]) for name, t in tensors.items()}, groups)

        for_parts = copy.copy(self)
        for_parts._pinned = {}
        small = {name: tensor for name, tensor in tensors.items() if expected[name].kind != "matrix"}
        with agreement(groups, self.device) as agree_on:  # again, since packing can fail on one rank alone
            agree_on(spec)
            kernel = self._offers[spec.op, support.kernel].kernel(spec, prepared, for_parts, groups)
            return cast(OpT, op_type(kernel, support, small))

    def with_kernel(self, name: str, *, op: str | None = None) -> Backend:
        """This backend held to the kernel called `name`, with no trial or warning. For tests and benchmarks.

        Other ops, and the parts of a composed kernel, choose as usual. "portable" with no `op` holds them all.
        """
        backend = copy.copy(self)
        backend._chosen_by_hand = True
        if name == PORTABLE and op is None:
            kernels = tuple(claims for claims in self.capabilities.kernels if not claims.native)
            backend.capabilities = self.capabilities.model_copy(update={"kernels": kernels})
            backend._strict, backend._pinned = False, {}
            return backend
        pinned = {key[0]: name for key in self._offers if key[1] == name and op in (None, key[0])}
        if not pinned:
            known = ", ".join(f"{kernel} ({of})" for of, kernel in self._offers if op in (None, of))
            raise InvalidInput(f"{self.name} has no kernel named {name!r}; it has: {known}")
        backend._pinned = self._pinned | pinned
        return backend

    def capture(self, step: Callable[[], None]) -> Replay:
        """The backend's capture primitive. It runs `step` more than once; `hal.GraphRunner` is the usual way in."""
        with capturing():
            return self._plugin.capture(self.capabilities.target, step)

    def synchronize(self) -> None:
        """Wait for the device to finish its queued work."""
        self._plugin.synchronize(self.capabilities.target)

    def __repr__(self) -> str:
        return f"<hal backend {self.name} on {self.device}>"

    def _rebuild(self, op: Any, tensors: dict[str, Any]) -> Any:
        """An op with the same spec, kernel and groups, on other weights."""
        backend = copy.copy(self)
        backend._pinned = {op.spec.op: op.support.kernel}
        return backend.build(op.spec, **tensors, **op._kernel.groups)

    def _end_trials(self) -> None:
        """Stop the trial's idle children now, for a caller that is about to measure the free memory."""
        trial.child.stop_all()

    def _select(self, spec: Spec[Any], *, run_trials: bool) -> Support:
        def judge(claims: Claims, spec: Spec[Any]) -> Verdict:
            if self._chosen_by_hand:
                return Verdict()
            offer, libraries = self._offers[claims.op, claims.name], self._plugin.libraries(self.capabilities.target)
            return trial.judge(self.capabilities, offer, spec, libraries, run=run_trials)

        return select(self.capabilities, spec, strict=self._strict, judge=judge, only=self._pinned.get(spec.op))


def _as_tensors_report(device: torch.device) -> torch.device:
    """Tensors report "cpu" without an index and accelerators with one; checks compare with ==."""
    return torch.device("cpu") if device.type == "cpu" else torch.device(device.type, device.index or 0)


def _warn_once(support: Support) -> None:
    message = "\n  ".join([f"{support.op} falls back to the portable tier:", *support.reasons])
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=3)
        _warned.add(message)
