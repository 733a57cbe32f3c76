"""What a suite hands to the timer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import hal


@dataclass(frozen=True)
class Shape:
    """The sizes of one model's layer."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    heads: int
    kv_heads: int
    head_dim: int


SHAPES = {
    "qwen3-30b-a3b": Shape(hidden=2048, intermediate=768, experts=128, top_k=8, heads=32, kv_heads=4, head_dim=128),
    "granite-1b-a400m": Shape(hidden=1024, intermediate=512, experts=32, top_k=8, heads=16, kv_heads=8, head_dim=64),
    "tiny": Shape(hidden=128, intermediate=128, experts=8, top_k=2, heads=4, kv_heads=2, head_dim=64),
}


@dataclass(frozen=True)
class Options:
    model: str = "qwen3-30b-a3b"
    dtype: torch.dtype = torch.bfloat16
    tokens: tuple[int, ...] = (1, 8, 64, 512)
    quants: tuple[str | None, ...] = (None,)
    seconds: float = 1.0
    """How long each contender of a case is timed for."""
    baselines: bool = True

    @property
    def shape(self) -> Shape:
        return SHAPES[self.model]


@dataclass(frozen=True)
class Draw:
    """One round's arguments, with the bytes that any kernel must move for them and the operations that it must do."""

    arguments: tuple[Any, ...]
    bytes: int
    flops: int = 0
    operands: torch.dtype | None = None
    """What those operations multiply, if not the op's dtype."""


@dataclass(frozen=True)
class Case:
    op: hal.Op[Any, Any]
    name: str
    draw: Callable[[], Draw]
    baselines: Mapping[str, Callable[..., Any]]
    """Each takes the op's arguments and returns what it returns."""
    call: Callable[..., Any] | None = None
    """Calls the op, where `op(*arguments)` will not do."""
    comparable: Callable[[Any], torch.Tensor] = lambda result: result
    """Turns a result, the op's or a baseline's, into one tensor whose rows can be compared."""


@dataclass(frozen=True)
class Suite:
    cases: Callable[[hal.Backend, Options], Iterator[Case]]
    smallest_call: Callable[[hal.Backend, Options], Callable[[], object]]
    """A call with next to no work in it, whose time is the overhead."""
