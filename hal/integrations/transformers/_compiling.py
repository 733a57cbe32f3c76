"""What stands for a replacement under `torch.compile`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

by_handle: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""A compiled graph names its replacements by these."""


@torch.compiler.disable
def outside_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# Opaque to the compiler, so that a compiled model also follows its weights.
@torch.library.custom_op("hal_transformers::forward", mutates_args=())
def opaque_forward(handle: str, args: list[Tensor], width: int) -> Tensor:
    with torch.no_grad():
        return by_handle[handle].forward(*args).contiguous()


@opaque_forward.register_fake
def _(handle: str, args: list[Tensor], width: int) -> Tensor:
    return args[0].new_empty(*args[0].shape[:-1], width)
