"""Tools for finding out what a module computes by running it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._replacement import Replacement

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Normal float32 values on the CPU, drawn without disturbing the user's random state."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def twin(module: nn.Module, **parameters: Tensor) -> Any:
    """A stock copy in eval mode with no hooks, which shares the module's parameters except those given."""
    other = copy.copy(module)
    state = vars(other)
    state.update({name: {} for name in state if name.endswith("_hooks")}, training=False)
    if Replacement.of(module):
        for name in ("_hal", "_apply", "forward"):
            state.pop(name, None)
    other._parameters = {**module._parameters, **parameters}  # type: ignore[dict-item]
    other._modules = {name: child if child is None else twin(child) for name, child in module._modules.items()}
    return other


def rounded(value: Any) -> float:
    """A measured constant as its config would spell it."""
    return float(f"{float(value):.5g}")


def require_close(ours: Tensor, theirs: Any, what: str, dtype: torch.dtype = torch.float32) -> None:
    """Every row must agree, as closely as `dtype` allows."""
    if isinstance(theirs, Tensor) and ours.shape == theirs.shape:
        error, size = ((ours.float() - theirs.float()).norm(dim=-1), theirs.float().norm(dim=-1))
        if (error <= _TOLERANCE[dtype] * size + torch.finfo(dtype).tiny).all():
            return
    raise Declined(f"on a test input it does not compute {what}")


@contextmanager
def probing(what: str) -> Iterator[None]:
    """A module that cannot take a test input is not what it looked like."""
    try:
        with torch.no_grad():
            yield
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"tested as {what}, it raised {type(error).__name__}: {error}".splitlines()[0]) from error
