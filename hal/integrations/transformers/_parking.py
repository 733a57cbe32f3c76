"""Keeps one copy of a weight when an op has made its own.

A parked parameter gives up its memory and keeps its identity and shape. Anything that needs its values (`state_dict`,
`.to`, an edit, the module's own forward) first gets them back from the op, and it is an ordinary parameter again.
From a quantised op it gets the decoded weights.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

LOCK = threading.RLock()
"""Held while weights change hands."""

_PROPERTIES = "shape dtype device ndim layout requires_grad grad grad_fn is_leaf is_cpu is_cuda is_meta nbytes _version"
_METHODS = "__len__ size dim numel nelement element_size stride data_ptr is_floating_point is_inference requires_grad_"
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}


class _Parked(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        for argument in tree_leaves((args, kwargs)):
            unpark(argument)
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return unpark(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unpark(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(unpark(self))


_PLAIN = (nn.Parameter, Tensor, _Parked)


def is_plain(tensor: object) -> bool:
    """Not quantised, sharded or otherwise a subclass whose memory may not be its values."""
    return type(tensor) in _PLAIN


def park(parameter: Tensor, fetch: Callable[[], Tensor], on_return: Callable[[], None], *, exact: bool) -> None:
    """Free the parameter, with `exact` only if `fetch` gives its values. `on_return` runs once it has memory again."""
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        if type(parameter) is not nn.Parameter or (exact and not torch.equal(fetch(), parameter)):
            return
        parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)
    vars(parameter)["_hal_parked"] = fetch, on_return
    parameter.__class__ = _Parked


def unpark(parameter: Any) -> Any:
    with LOCK:
        if type(parameter) is _Parked:
            fetch, on_return = vars(parameter)["_hal_parked"]
            with torch.inference_mode(parameter.is_inference()), torch.no_grad():
                values = fetch().contiguous()
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]
                parameter.data = values
            del vars(parameter)["_hal_parked"]
            on_return()
    return parameter
