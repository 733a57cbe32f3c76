"""Whether this thread is capturing, and the one door for launches that torch cannot see."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch

if TYPE_CHECKING:
    from hal.core.graph.tape import Tape

T = TypeVar("T")


class Verifiable(Protocol):
    def verify(self) -> None: ...


@dataclass
class Uses:
    """What a step's ops check at each call, and a replay has to check for them."""

    memory: set[Verifiable] = field(default_factory=set)
    groups: set[Any] = field(default_factory=set)


class _State(threading.local):
    capturing = False
    on_demand = False  # the runner is capturing a bucket at its first use, which other ranks know nothing of
    tape: Tape | None = None
    uses: Uses | None = None  # where the runner that is running its step notes what the step depends on


state = _State()


class Extent(int):
    """Marks a launch's scalar as a tensor size, which a dynamic trace may keep symbolic."""


def is_capturing() -> bool:
    """True while a graph is captured or warmed up, by `hal` or by an engine's own CUDA graph."""
    return state.capturing or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def can_read(tensor: torch.Tensor) -> bool:
    """Whether looking at a tensor's values on the host is free and allowed."""
    if torch.compiler.is_dynamo_compiling():
        return False
    # A dispatch mode may be someone else's recorder.
    return tensor.is_cpu and not state.capturing and not torch._C._len_torch_dispatch_stack()


def launch(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call native code. A `Tape` records it as one step, with these tensors and these scalars frozen."""
    tape = state.tape
    if tape is None:
        return function(*args, **kwargs)
    return tape._launch(function, args, kwargs)


@contextmanager
def capturing() -> Iterator[None]:
    before, state.capturing = state.capturing, True
    try:
        yield
    finally:
        state.capturing = before
