"""Tools for finding out what a module computes by running it."""

from __future__ import annotations

import copy
import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from hal.integrations.transformers._declining import Declined

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Normal float32 values on the CPU, drawn without disturbing the user's random state."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def twin(module: nn.Module, **parameters: Tensor) -> Any:
    """A stock copy in eval mode with no hooks, which shares the module's parameters except those given."""
    other = copy.copy(module)
    state = vars(other)
    state.update({name: {} for name in state if name.endswith("_hooks")}, training=False)
    if "_hal" in state:
        for name in ("_hal", "_apply", "forward", "expand_kv"):
            state.pop(name, None)
    other._parameters = {**module._parameters, **parameters}  # type: ignore[dict-item]
    other._modules = {name: child if child is None else twin(child) for name, child in module._modules.items()}
    return other


class StandIn(nn.Module):
    """Takes a child's place in a twin, so that a test shows what the parent does, whatever the child's weights."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def scramble(width: int, seed: int) -> StandIn:
    """Stands for a projection. Its outputs differ widely in size, so that a clamp or a norm after it shows."""
    gains = noise(width, seed=seed) * (2 * noise(width, seed=seed + 1)).exp()
    return StandIn(lambda x: x[..., (torch.arange(width, device="cpu") + seed) % x.shape[-1]] * gains)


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


@cache
def mentions(function: Any) -> tuple[str, ...]:
    """Every name and string in a function's body, with repeats."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return ()
    values = [instruction.argval for instruction in dis.get_instructions(function)]
    flat = [item for value in values for item in (value if isinstance(value, tuple) else (value,))]
    return tuple(item for item in flat if isinstance(item, str))


@cache
def uses(parent: type, child: str) -> frozenset[str]:
    """The names that follow a child's in the methods of its parent, such as "weight"."""
    methods = [method for name, method in vars(parent).items() if inspect.isfunction(method) and name != "__init__"]
    return frozenset(after for method in methods for name, after in pairwise((*mentions(method), "")) if name == child)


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
