"""The random values behind sample weights and calls."""

import math
import random
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_POOL_ELEMENTS = 1 << 20


class Random:
    """With a seed, values are fixed and drawn on the CPU. Without one, they are drawn on `device`."""

    form: int | None = None
    """Picks among a call's optional inputs and dtypes. None gives those that a model uses."""
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16, torch.float16)
    """For inputs that may have any float dtype."""

    def __init__(self, seed: int | None = None, device: torch.device | str = "cpu") -> None:
        self.rng = random.Random(seed)
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.device = torch.device(device if seed is None else "cpu")

    def in_turn(self, choices: Sequence[T], *, usual: T, every: int = 1) -> T:
        return usual if self.form is None else choices[self.form // every % len(choices)]

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, spread: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).mul_(spread).to(dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.device)

    def as_index(self, values: Tensor) -> Tensor:
        return values.to(self.in_turn((torch.int32, torch.int64), usual=torch.int64))

    def choices(self, rows: int, options: int, count: int) -> Tensor:
        """`count` distinct values below `options` in each row."""
        return self.uniform(rows, options).argsort(1)[:, :count].int()

    def matrix(self, shape: Sequence[int], from_noise: Callable[[Tensor], Tensor]) -> Tensor:
        """Large ones repeat a pool of odd length, so rows still differ and a real model's layer takes no time."""
        count = math.prod(shape)
        pool = from_noise(self.normal(min(count, _POOL_ELEMENTS + 7)))
        return pool.repeat(math.ceil(count / len(pool)))[:count].view(*shape)
