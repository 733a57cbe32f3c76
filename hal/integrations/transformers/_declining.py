"""How a replacement leaves a call to the module's own code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import hal
from hal.integrations.transformers._parking import is_plain

_MODES = ("training", "gradient_checkpointing")


class Declined(Exception):
    """The module's own code has to run. The message says why."""


def check_plain(*inputs: Any) -> None:
    for x in inputs:
        if not is_plain(x):
            raise Declined(f"its input is of class {type(x).__name__}")


def call_stateless(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Lets the op's own checks decide, since checking twice shows in the time of a decode step."""
    check_plain(*args, *kwargs.values())
    try:
        return op(*args, **kwargs)
    except hal.InvalidInput:
        raise Declined("an input's shape, dtype or device is not the op's") from None


def check_input(x: Any, dtype: torch.dtype, width: int, device: torch.device) -> None:
    """Leave any other input to the module, which copes with it or raises its usual error."""
    if not is_plain(x) or x.dtype is not dtype or x.device != device or x.is_nested or x.shape[-1:] != (width,):
        raise Declined("an input's type, dtype, device or width is not the op's")


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The module's plain attributes, such as an epsilon or a top-k. What a test found holds while they last."""
    plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | None)}
    return {name: value for name, value in plain.items() if not (name.startswith("_") or name in _MODES)}


def check_settings(module: nn.Module, settings: Mapping[str, Any]) -> None:
    if not settings.items() <= vars(module).items():
        names = [name for name, value in settings.items() if (name, value) not in vars(module).items()]
        raise Declined(f"{type(module).__name__}'s {', '.join(names)} has changed; call accelerate again")
