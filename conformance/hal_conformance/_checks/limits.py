"""The edges of a kernel's claims, from inside and outside."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import hal
from hal.core.limits import NEWEST
from hal.vendor import Claims, all_options
from hal_conformance._checks.general import TINY
from hal_conformance._checks.registry import (
    EVERY_OP,
    Calls,
    Variants,
    check,
    varied,
)
from hal_conformance._draw import Draw
from hal_conformance._jobs import Build, Call
from hal_conformance._scope import Scope
from hal_conformance._space import Space


def _edges(scope: Scope) -> Variants:
    shape, index = scope.suite.awkward[0], 0
    for trait in scope.space.spec_type.sizes:
        limit = scope.space.limit(trait)
        sizes: list[Any] = list(limit.one_of or ())
        if limit.one_of is None and (limit.minimum or limit.multiple_of):
            sizes.append(next(scope.space.sizes(trait, 1), None))
        if limit.one_of is None and limit.maximum:
            sizes.append(next(scope.space.sizes(trait, int(limit.maximum)), None))
        for size in dict.fromkeys(sizes):
            index += 1
            options = scope.each_value[index % len(scope.each_value)] if scope.each_value else {}
            spec = scope.space.solve({**shape, **TINY, **options, **scope.suite.room_for(trait, size)}, {trait: size})
            if spec is not None:
                yield f"{trait}={size}".replace("/", "-"), spec, {"trait": trait}


@check(EVERY_OP, lambda scope: (edge for edge in _edges(scope) if scope.affordable(edge[1])))
def edges(draw: Draw) -> Calls:
    """The least and the greatest of each limited size, and each listed one."""
    yield draw.call(3)
    if draw.case.extra["trait"] == "max_tokens":
        yield draw.call(draw.max_tokens if draw.max_tokens <= 16 * draw.effort.tokens else draw.effort.tokens)
    elif draw.batched:
        yield draw.call(2, decode=True)


def _large_edges(scope: Scope) -> Variants:
    return (edge for edge in _edges(scope) if not scope.affordable(edge[1]) and scope.affordable(edge[1], times=32))


@check(EVERY_OP, _large_edges, full=True)
def large_edges(draw: Draw) -> Calls:
    """The edges that are too large for the default tier."""
    yield from edges(draw)


def _switching(scope: Scope) -> Variants:
    if scope.claims.switches:
        yield from varied(**TINY)(scope)


@check(EVERY_OP, _switching)
def switches(draw: Draw) -> Calls:
    """Both sides of each declared switch."""
    for tokens in [count for switch in draw.switches for count in (switch, switch + 1)] or [1]:
        yield draw.call(tokens, decode=draw.case.index % 2 == 1)


def _outside(scope: Scope) -> Variants:
    """Specs that each break one limit by as little as they can."""
    space, spec = scope.space, scope.solve({"max_tokens": 6})
    if spec is None:
        return
    target = space.target.model_copy(update={"dtypes": ("float32", "bfloat16", "float16")})
    anything = Space(Claims(op=spec.op, name="any", limits=all_options(space.spec_type, revision=NEWEST)), target)
    beyond = [(name, value) for name, values in anything.claimed.items() for value in values]
    for trait in space.spec_type.sizes:
        limit = space.limit(trait)
        bounds = [bound for bound in (limit.minimum, limit.maximum, limit.multiple_of, *(limit.one_of or ())) if bound]
        beyond += [(trait, int(bound) + step) for bound in bounds if not isinstance(bound, str) for step in (-1, 1)]
    outside = [
        (f"{trait}={value}", anything.solve({**spec.traits(), **scope.suite.room_for(trait, value)}, {trait: value}))
        for trait, value in beyond
        if not space.admits(trait, value) and (value or trait in space.claimed)
    ]
    yield "", spec, {"outside": [pair for pair in outside if pair[1] is not None], "graph": scope.graph_level(spec)}


@check(EVERY_OP, _outside)
def refusals(draw: Draw) -> Calls:
    """Just outside a claim the refusal is clean, and the op stays usable."""
    for label, spec in draw.case.extra["outside"]:
        yield Call(Build(spec, draw.claims.name, {}), label, {}, mode="refused build")
    if draw.max_tokens <= draw.effort.tokens:
        unbounded = draw.other(draw.spec.replace(max_tokens=None))
        call = unbounded.call(draw.max_tokens + 1, "one token more than max_tokens", mode="refused call")
        yield replace(call, build=draw.build)
    if draw.case.extra["graph"] == "none":
        yield draw.call(1, mode="refused capture", decode=True, bucket=hal.Bucket(1, 1, 256, True))
    yield draw.call(2)
