"""The cases of the later options of attention and its front end. Those of a kernel without them stay as they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hal_conformance._checks.registry import Variants
from hal_conformance._scope import Scope

OWN_VALUE_DIM = "own_value_dim"  # a wish that says that the one for value_dim is meant
Uses = Mapping[str, Mapping[str, Any]]

# The checks that run again with later options.
_REPEATED = {"mask-edges", "long-context", "extreme-scores", "strides", "padding", "batch-invariance", "positions"}
_REPEATED |= {"graph-replay", "graph-trace", "token-counts", "split-keys", "many-tokens", "high-blocks", "one-strided"}
# And those that run with every use, on a device.
_WITH_EVERY_USE = {"crossed-extremes", "unused-memory"}
_REPEATED |= {*_WITH_EVERY_USE, "many-launches"}


def solve_use(scope: Scope, wishes: Mapping[str, Any], use: Mapping[str, Any], salt: int = 0) -> Any:
    """A spec with those of these options that the kernel claims, or None if it claims none of the later ones."""
    space, needs = scope.space, {}
    for name, value in use.items():
        # A kernel that takes only some numbers gets one of those.
        plain = space.spec_type.options[name].plain
        others = [other for other in space.claimed[name] if other != plain and type(value) is int]
        if space.admits(name, value) or others:
            needs[name] = value if space.admits(name, value) else others[0]
    if all(space.spec_type.options[name].revision_of(value) == 1 for name, value in needs.items()):
        return None
    return scope.solve({**wishes, OWN_VALUE_DIM: True, "value_dim": None}, needs, salt=salt)


def each_use(scope: Scope) -> Variants:
    """Each use of the later options, or in a light plan the first with each. Options, sizes and caches take turns."""
    suite: Any = scope.suite
    shapes, caches = suite.awkward[: max(scope.effort.shapes, 3)], scope.space.claimed["cache_dtype"]
    uses = list(suite.later.items())
    if scope.is_light:
        firsts = {next((name for name, use in uses if use.get(option)), None) for option in suite.apart}
        uses = [pair for index, pair in enumerate(uses) if index < 2 or pair[0] in firsts]
    for turn in range(2 if scope.is_thorough else 1):
        for index, (name, use) in enumerate(uses, turn):
            wishes = {**scope.each_value[index % len(scope.each_value)], **shapes[(index + turn) % len(shapes)]}
            wishes["cache_dtype"] = caches[(index + turn) % len(caches)] if index % 2 else None
            if (spec := solve_use(scope, wishes, use, index)) is not None:
                yield f"{name},{turn}", spec, {}


def with_later_options(scope: Scope, check: str, specs: Sequence[tuple[Any, dict[str, Any]]], uses: Uses) -> Variants:
    """A check's usual specs in turn, with each of the two richest uses, or below thorough with one of them."""
    is_brief = scope.is_light or scope.claims.composed
    if check not in _REPEATED or not specs or (is_brief and check != "graph-replay"):
        return
    count = None if scope.is_thorough and check in _WITH_EVERY_USE else 2
    for index, (name, use) in enumerate(list(uses.items())[:count]):
        if not (scope.is_thorough or check.startswith("graph") or (scope.turn + index) % 2):
            continue
        usual, extra = specs[(scope.turn + index) % len(specs)]
        spec = solve_use(scope, usual.traits() | {"capture": usual.capture}, use)
        if spec is not None and (not check.startswith("graph") or scope.graph_level(spec) == scope.graph_level(usual)):
            yield name, spec, extra
