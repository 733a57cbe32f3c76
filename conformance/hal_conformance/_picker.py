"""What an op's spec maker chooses its fields with."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hal_conformance._space import Space

Traits = Mapping[str, Any]
SEARCH_WIDTH = 48


class NoFit(Exception):
    """No value that the kernel claims goes with those chosen so far."""


class Picker:
    """Each choice is the wished value, or the nearest one that the kernel claims."""

    def __init__(self, space: Space, wishes: Traits, rng: random.Random) -> None:
        self.space, self.wishes, self.rng = space, wishes, rng

    def option(self, name: str, usual: Any = None) -> Any:
        space = self.space
        if name == "dtype":
            usual = "bfloat16"
        wished = [self.wishes[name]] if name in self.wishes else []
        for value in (*wished, usual or space.spec_type.options[name].plain, *space.claimed[name]):
            if space.admits(name, value):
                return value
        raise NoFit

    def options(self, *names: str) -> dict[str, Any]:
        return {name: self.option(name) for name in names}

    def sizes(self, trait: str, default: int, *, at_least: int = 1) -> Iterator[int]:
        wish = max(self.wishes.get(trait) or default, at_least)
        return islice((size for size in self.space.sizes(trait, wish) if size >= at_least), 2 * SEARCH_WIDTH)

    def size(self, trait: str, default: int, fits: Callable[[int], bool] = lambda size: True) -> int:
        return first(size for size in self.sizes(trait, default) if fits(size))

    def bound(self, trait: str, default: int) -> int | None:
        """A size that may also be None, for no bound."""
        if self.wishes.get(trait) is None and self.space.admits(trait, None):
            return None
        return next(self.sizes(trait, default), None)

    def free(self, name: str, *values: Any) -> Any:
        """A field that no limit can name, so every kernel must honour it."""
        return self.wishes[name] if name in self.wishes else self.rng.choice(values)

    def model(self, kind: Any, **usual: Any) -> Any:
        """A model of free fields, which are as wished or else as usual."""
        return kind(**usual | {name: self.wishes[name] for name in kind.model_fields if name in self.wishes})


def first(values: Iterator[Any]) -> Any:
    for value in values:
        return value
    raise NoFit
