"""From a kernel's declared limits to specs that lie within them."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from pydantic import ValidationError

from hal.core.limits import takes
from hal.ops.registry import definitions
from hal.vendor import ANY, Claims, Limit, Target, one_of
from hal_conformance._picker import SEARCH_WIDTH, NoFit, Picker, Traits
from hal_conformance._suite import suite_of

_ATTEMPTS = 40


class Space:
    """The specs that one kernel claims on one target, narrowed by the limits of any `parts` that should run too."""

    def __init__(self, claims: Claims, target: Target, parts: Sequence[Mapping[str, Limit]] = ()) -> None:
        self.claims, self.target, self._parts = claims, target, parts
        self.suite, self.spec_type = suite_of(claims.op), definitions()[claims.op].spec_type
        # Planning asks the same few questions very often. Typed, since True equals 1.
        self.admits = lru_cache(maxsize=None, typed=True)(self._admits)
        self._limits = cache(self._limits_of)
        chosen = [name for name in self.spec_type.options if name not in self.suite.single_rank]
        self.claimed = {name: self._option_values(name) for name in chosen}
        self.options = {name: self._mixed_values(name) for name in chosen if not self._is_wholly_apart(name)}
        """The claimed values that checks mix freely."""

    def limit(self, trait: str) -> Limit:
        option = self.spec_type.options.get(trait)
        return self.claims.limits.get(trait, ANY if option is None else one_of(option.plain))

    def _admits(self, trait: str, value: Any) -> bool:
        if trait == "dtype" and value not in self.target.dtypes:
            return False
        return all(takes(limit, self.spec_type.options.get(trait), value) for limit in self._limits(trait))

    def sizes(self, trait: str, wish: int) -> Iterator[int]:
        """Admitted values from `wish` upwards, so that an awkward size stays awkward, and then downwards."""
        limits = self._limits(trait)
        listed = next((limit.one_of for limit in limits if limit.one_of is not None), None)
        if listed is not None:
            values = sorted(value for value in listed if isinstance(value, int))
        else:
            step = max(limit.multiple_of or 1 for limit in limits)
            low = max(int(limit.minimum or 1) for limit in limits)
            centre = min(max(wish, low), *(int(limit.maximum or 2**31) for limit in limits)) // step
            values = [n * step for n in range(max(1, centre - SEARCH_WIDTH), centre + SEARCH_WIDTH)]
        ordered = [value for value in values if value >= wish] + [value for value in values[::-1] if value < wish]
        return (value for value in ordered if self.admits(trait, value))

    def random_options(self, rng: random.Random) -> dict[str, Any]:
        return {name: rng.choice(values) for name, values in self.options.items() if values}

    def solve(self, wishes: Traits, needs: Traits | None = None, *, salt: int = 0) -> Any:
        """A claimed spec that has every trait in `needs` and is close to `wishes`, or None."""
        needs = needs or {}
        if not all(self.admits(trait, value) for trait, value in needs.items()):
            return None
        rng = random.Random(salt)
        for attempt in range(_ATTEMPTS):
            spec = self.make({**wishes, **(self.random_options(rng) if attempt else {}), **needs}, rng)
            if spec is not None and self.contains(spec):
                traits = spec.traits()
                if all(traits.get(trait) == value for trait, value in needs.items()):
                    return spec
        return None

    def contains(self, spec: Any) -> bool:
        return not self.claims.objections(spec) and (bool(spec.parts()) or not self.claims.composed)

    def make(self, wishes: Traits, rng: random.Random) -> Any:
        pick = Picker(self, wishes, rng)
        try:
            spec = self.suite.make_spec(pick)
        except (NoFit, ValidationError):
            return None
        return spec.replace(max_tokens=pick.bound("max_tokens", 1 << 13), capture=bool(wishes.get("capture")))

    def _limits_of(self, trait: str) -> list[Limit]:
        return [self.limit(trait), *(part[trait] for part in self._parts if trait in part)]

    def _is_wholly_apart(self, name: str) -> bool:
        return name in self.suite.apart and self.spec_type.options[name].revision > 1

    def _mixed_values(self, name: str) -> list[Any]:
        option, values = self.spec_type.options[name], self.claimed[name]
        return [value for value in values if name not in self.suite.apart or option.revision_of(value) == 1] or values

    def _option_values(self, name: str) -> list[Any]:
        option, limit = self.spec_type.options[name], self.limit(name)
        values = option.choices or limit.one_of
        if not values:
            values = (*self.suite.numbers[name], limit.minimum, limit.maximum, limit.multiple_of)
        usable = [value for value in values if value is not None or option.plain is None]
        return [value for value in dict.fromkeys(usable) if self.admits(name, value)]
