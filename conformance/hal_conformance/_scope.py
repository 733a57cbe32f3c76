"""What a check may ask about one kernel when it picks its specs."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations, product
from typing import Any

import hal
from hal.vendor import Claims, Limit
from hal_conformance._cases import LIGHT, THOROUGH, Effort
from hal_conformance._picker import Traits
from hal_conformance._space import Space

_CANDIDATES = 120
_GRAPH_LEVELS = ("none", "decode", "any")


class Scope:
    def __init__(
        self, capabilities: hal.Capabilities, claims: Claims, effort: Effort, world_size: int = 1, full: bool = False
    ) -> None:
        self.capabilities, self.claims, self.effort, self.world_size = capabilities, claims, effort, world_size
        self.is_light, self.is_thorough, self.is_full = effort is LIGHT, effort is THOROUGH, full
        self.space = Space(claims, capabilities.target)
        self.suite, self._spaces = self.space.suite, [self.space]
        if claims.composed and (parts := self._native_parts()):  # it is worth testing where its parts are native
            self._spaces.insert(0, Space(claims, capabilities.target, parts))
        self.turn = 0  # moves on with each check, so that a light plan still meets every dtype

    def solve(self, wishes: Traits, needs: Traits | None = None, *, salt: int = 0) -> Any:
        return next(filter(None, (space.solve(wishes, needs, salt=salt) for space in self._spaces)), None)

    def combinations(self, options: Sequence[str], wishes: Traits, needs: Traits) -> Iterator[tuple[str, Any]]:
        """Below thorough, dtypes rotate through the other options' combinations; light takes just one of those."""
        options = [name for name in options if name in self.space.options]
        needs = {name: value for name, value in needs.items() if name in self.space.options or value}
        crossed = options if self.is_thorough else [name for name in options if name != "dtype"]
        chosen = [dict(zip(crossed, values, strict=True)) for values in product(*map(self.space.options.get, crossed))]  # type: ignore[arg-type]
        dtypes = self._spaces[0].options.get("dtype") or [None]
        narrow = [dtype for dtype in dtypes if dtype != "float32"] or dtypes
        if not self.is_light and not crossed and "dtype" in options:
            chosen = [{"dtype": dtype} for dtype in narrow]
        for index, values in enumerate(chosen[::-1] if self.is_light else chosen):
            rotating = {"dtype": narrow[(self.turn + index) % len(narrow)]}
            spec = self.solve({**rotating, **wishes}, {**values, **needs}, salt=self.turn + index)
            if spec is not None:
                yield ",".join(_word(name, value) for name, value in values.items()), spec
                if self.is_light:
                    return

    def varied(self, wishes: Traits) -> Iterator[tuple[str, Any]]:
        count = 1 if self.is_light else 3
        for index, options in enumerate(self.each_value if self.is_thorough else self.each_value[:count]):
            if (spec := self.solve({**options, **wishes}, salt=index)) is not None:
                yield str(index), spec

    @cached_property
    def each_value(self) -> list[dict[str, Any]]:
        return self.cover(1, self._spaces[0]) or self.cover(1, self.space)

    def cover(self, strength: int, space: Space) -> list[dict[str, Any]]:
        """Few sets of options that have every claimed value, or with strength 2 every pair. The richest is first."""
        rng = random.Random(0)
        found = list(filter(None, (self._options(space, space.random_options(rng), rng) for _ in range(_CANDIDATES))))
        plain = space.spec_type.options
        found.sort(key=lambda options: -sum(value != plain[name].plain for name, value in options.items()))
        covers = [set(combinations(options.items(), min(strength, len(options)))) for options in found]
        missing, chosen = set().union(*covers), []
        while missing:
            best = max(range(len(found)), key=lambda index: len(covers[index] & missing))
            chosen.append(found[best])
            missing -= covers[best]
        return chosen

    def assorted(self, count: int) -> list[dict[str, Any]]:
        """Every pair, and then random sets up to `count`. Half lean to the plain options, as real models do."""
        chosen, rng, plain = self.cover(2, self.space), random.Random(1), self.space.spec_type.options
        for attempt in range(3 * count):
            wishes = self.space.random_options(rng)
            wishes |= {name: plain[name].plain for name in wishes if attempt % 2 and rng.random() < 0.5}
            if len(chosen) < count and (options := self._options(self.space, wishes, rng)) and options not in chosen:
                chosen.append(options)
        return chosen

    @staticmethod
    def _options(space: Space, wishes: Traits, rng: random.Random) -> dict[str, Any]:
        spec = space.make(wishes, rng)
        traits = spec.traits() if spec is not None and space.contains(spec) else {}
        return {name: value for name, value in traits.items() if name in space.options}

    def affordable(self, spec: Any, *, times: int = 1) -> bool:
        elements = sum(math.prod(length or 1 for length in weight.shape) for weight in spec.tensors().values())
        return elements + 8 * self.suite.entry_elements(spec) <= self.effort.weight_elements * times

    def parts(self, spec: Any) -> dict[str, hal.Support]:
        """The kernels that a composed kernel's parts get."""
        if not self.claims.composed or spec is None:
            return {}
        shared = {"capture": spec.capture, "max_tokens": spec.max_tokens}
        return {role: self.capabilities.supports(part.replace(**shared)) for role, part in spec.parts().items()}

    def graph_level(self, spec: Any) -> str:
        return min([self.claims.graph, *(part.graph for part in self.parts(spec).values())], key=_GRAPH_LEVELS.index)

    def _native_parts(self) -> list[dict[str, Limit]]:
        parts = []
        for op, outer in self.suite.parts.items():
            native = [k for k in self.capabilities.kernels if k.op == op and k.native and not k.composed]
            if native:
                space = Space(native[0], self.capabilities.target)
                traits = [*space.spec_type.sizes, *space.claimed]
                parts.append({name: space.limit(name) for name in traits if name not in outer})
        return parts


def _word(name: str, value: Any) -> str:
    return value if isinstance(value, str) else f"{name}={value}"
