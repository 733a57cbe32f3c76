"""What all replacements share: taking a module's forward, and the way back to its own code."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from hal.integrations.transformers._building import OpBuilder, Site
from hal.integrations.transformers._compiling import by_handle, opaque_forward, outside_graph
from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._gradients import with_gradients

_serial = itertools.count()


class Replacement(OpBuilder):
    """Runs one module instance through an op."""

    op: ClassVar[str]
    repeatable: ClassVar[bool] = True
    """Whether the module's own code can repeat a call, for its gradients."""
    may_be_bypassed = False
    """Whether its parent also reads its weight, perhaps instead of calling it."""

    def __init__(self, module: nn.Module, site: Site, *, tied: bool) -> None:
        super().__init__(module, site, tied=tied)
        self._attach(module)
        if "forward" in vars(module):
            raise Declined("another library has replaced its forward")
        with torch.no_grad():
            self.identify(module)

    def _attach(self, module: nn.Module) -> None:
        self.handle = f"{self.op}:{next(_serial)}"
        by_handle[self.handle] = self
        # Weak, so that a deleted model's memory is freed at once, even while its report is kept.
        self._module: Callable[[], Any] = weakref.ref(module, partial(_forget_ops, self.handle))
        self.reasons: dict[str, None] = {}
        self.has_run = False
        self.device_type: str = vars(self).get("device_type") or self.site.backend.device.type
        self._installed: bool = vars(self).get("_installed", True)
        self._start_empty()

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        """Whether the module looks like this kind. `identify` decides if it behaves like it."""
        raise NotImplementedError

    def identify(self, module: Any) -> None:
        """Find out what the module computes and build its first op, or raise `Declined`."""
        raise NotImplementedError

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The module's forward. It raises `Declined` before it changes any state."""
        raise NotImplementedError

    def absorbed(self, module: Any) -> tuple[str, ...]:
        """The children whose work the op does, so that they are not called."""
        return ()

    def gates(self, module: Any) -> tuple[nn.Module, ...]:
        """The children whose linears are too sensitive to quantise."""
        return ()

    def traced_width(self, module: Any, x: Tensor) -> int | None:
        """The result's last size, for a compiler. None has it trace the module's own code."""
        return x.shape[-1]

    @staticmethod
    def of(module: nn.Module) -> Replacement | None:
        return vars(module).get("_hal")

    def install(self, module: Any) -> None:
        vars(module).update(_hal=self, _apply=self._convert, forward=self.forward)

    def uninstall(self, module: Any) -> None:
        self.release()
        self._codes = {}
        del module._hal
        vars(module).pop("_apply", None)
        if vars(module).get("forward") == self.forward:
            del module.forward
        self.support, self.reasons, self._installed = None, {"it was restored": None}, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if not is_dynamo_compiling():
            return self.guarded(module, self.run, self._stock, args, kwargs)
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self.device_type):
            return outside_graph(self.forward, *args, **kwargs)
        if kwargs or (width := self.traced_width(module, args[0])) is None:
            return type(module).forward(module, *args, **kwargs)
        return opaque_forward(self.handle, list(args), width)

    def may_take_whole(self, module: Any) -> bool:
        """Whether this is plain inference, in which a module's own forward may be passed over."""
        special = is_dynamo_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled(self.device_type)
        return self._installed and not special and not module.training

    def guarded(self, module: Any, ours: Callable[..., Any], stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `ours`, unless it declines or autograd or autocast needs `stock`."""
        try:
            if not self._installed:  # another library's wrapper may still hold this forward
                raise Declined("it was restored")
            if torch.is_autocast_enabled(self.device_type):
                raise Declined("autocast is on")
            if not torch.is_grad_enabled():
                out = ours(module, *args, **kwargs)
            elif module.training:
                raise Declined("it is in training mode, with gradients on")
            else:
                out = with_gradients(module, ours, stock if self.repeatable else None, args, kwargs)
            self.has_run = True
            return out
        except Declined as reason:
            self.reasons[str(reason)] = None
        return stock(module, *args, **kwargs)

    def positional(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments in the order of the module's own signature, whatever it calls them."""
        if not kwargs:
            return args
        try:
            bound = signature(type(module).forward).bind(module, *args, **kwargs)
        except TypeError:
            bound = None
        if bound is None or bound.kwargs:
            raise Declined("it got arguments that the op does not take")
        return bound.args[1:]

    def __getstate__(self) -> dict[str, Any]:
        unshared = ("_ops", "_stamp", "_values", "_held", "_parked", "borrowers", "handle", "reasons")
        return {name: value for name, value in vars(self).items() if name not in unshared} | {"_module": self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(state["_module"])

    def _stock(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    def _convert(self, *args: Any, **kwargs: Any) -> Any:
        """Stands for `Module._apply`, so that after `.to()` no op keeps the old weights alive."""
        module = self._module()
        self.release()
        return type(module)._apply(module, *args, **kwargs)


def is_watched(module: nn.Module) -> bool:
    """Whether passing over the module's call would skip a hook."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
    )


def child_of(module: nn.Module, name: str, kind: type[Replacement]) -> tuple[Any, Any]:
    """A child and its replacement, for a parent that passes over the child's call."""
    child: Any = module._modules.get(name)
    own = getattr(child, "__dict__", {})
    replacement = own.get("_hal")
    if type(replacement) is not kind or own.get("forward") != replacement.forward or is_watched(child):
        raise Declined(f"its {name} has a hook, or is no longer hal's")
    return child, replacement


def child_op(module: nn.Module, name: str, kind: type[Replacement], variant: Any = None) -> Any:
    child, replacement = child_of(module, name, kind)
    op = replacement.built(child, variant)
    replacement.has_run = True
    return op


@cache
def signature(forward: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(forward)


def _forget_ops(handle: str, dead_module: object) -> None:
    if replacement := by_handle.get(handle):
        replacement._parked, replacement._codes = [], {}
        replacement.release()
