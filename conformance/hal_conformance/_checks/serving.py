"""What an engine does to a kernel: its kinds of batch, its reused buffers, its layers and its threads."""

from dataclasses import replace
from typing import Any

from hal_conformance._checks.registry import (
    BATCHED,
    EVERY_OP,
    Calls,
    Variants,
    check,
    each,
    if_thorough,
    unless_light,
    varied,
)
from hal_conformance._draw import Draw
from hal_conformance._jobs import View
from hal_conformance._scope import Scope

_SMALL: dict[str, Any] = {"num_kv_heads": 1, "heads_per_kv_head": 8, "head_dim": 16, "hidden_size": 16, "value_dim": 8}
_LAUNCHES = 500  # of two calls in two specs: each path misses a race of one in 300 once in 800 runs
# Kernels have a path for each of these, or mistake it for another. (Query lengths, keys cached before.)
_BATCH_KINDS = {
    "equal drafts": [([2, 2, 2], [30, 1, 47]), ([4, 4], [9, 62]), ([8, 8], [33, 16])],
    "nothing cached": [([5, 9, 3], [0, 0, 0]), ([6, 6], [0, 0]), ([1, 1], [0, 0])],
    "equal lengths": [([1, 1, 1], [20, 20, 20])],
    "as many tokens as sequences": [([2, 0], [7, 4]), ([1, 0, 2], [3, 0, 0])],
    "single tokens with a gap": [([1, 0, 1], [5, 0, 18])],
    "single tokens first": [([1, 1, 7], [12, 40, 3])],
    "single tokens last": [([7, 1, 1], [0, 40, 12])],
}


@check(BATCHED, unless_light(varied(**_SMALL)))
def batch_kinds(draw: Draw) -> Calls:
    """Speculative drafts, prompts alone, and mixed batches that look like decoding by one measure."""
    for label, batches in _BATCH_KINDS.items():
        for queries, cached in batches:
            if sum(queries) <= draw.max_tokens:
                yield draw.batch(queries, [new + old for new, old in zip(queries, cached, strict=True)], label)
    yield draw.call(1)


@check(BATCHED, unless_light(each(rope="half", **_SMALL)))
def same_lengths(draw: Draw) -> Calls:
    """The next step has the same lengths in the same buffers, but other blocks, positions and state slots."""
    draw.steady = True
    for decode in (True, False):
        lengths = draw.lengths(draw.fit(5), decode)
        yield draw.batch(*lengths)
        yield draw.batch(*lengths, "the same lengths and buffers with other indices", reuses_memory=True)


def _neighbourhoods(scope: Scope) -> Variants:
    constants = {name: pair[0] for name, pair in scope.suite.constants.items()}
    for index, options in enumerate(scope.each_value):
        wishes = {**_SMALL, **constants, **options}
        if (spec := scope.solve(wishes)) is None:
            continue
        changes = [(name, pair[1]) for name, pair in scope.suite.constants.items()]
        if index == 0:
            changes += [(name, value) for name, values in scope.space.options.items() for value in values]
        near = {scope.solve({**wishes, name: value}): name for name, value in changes}
        if others := [(name, other) for other, name in near.items() if other not in (None, spec)]:
            yield str(index), spec, {"others": others}


@check(EVERY_OP, if_thorough(_neighbourhoods))
def neighbours(draw: Draw) -> Calls:
    """Ops that differ in one field, on one batch as a model's layers are: a cache's key must have every field."""
    first = draw.call(4)
    yield first
    shaping = draw.suite.shaping_traits(draw.spec)  # limits can make a size change along with an option
    for name, spec in draw.case.extra["others"]:
        other, label = draw.other(spec), f"an op with another {name}, {spec!r}"
        traits = (spec.traits(), draw.spec.traits())
        if draw.batched and all(traits[0].get(trait) == traits[1].get(trait) for trait in shaping):
            yield replace(first, build=other.build, label=f"{label}, {first.label}")
        else:
            yield other.call(4, label)


@check(EVERY_OP, unless_light(each(gated=True, has_shared=True, rope="half")))
def one_strided(draw: Draw) -> Calls:
    """One tensor is strided and the rest are contiguous, so a fast path must look at each."""
    draw.steady = True
    views: list[View] = ["rows", "columns"]
    for source in draw.sample.sources[1:] or draw.sample.sources:
        draw.form = 0  # the form with every optional input
        call = draw.call(5, source=source)
        for name in call.inputs:
            yield from (replace(call, view=view, only=name) for view in views)
    matrices = [name for name, weight in draw.weights.items() if weight.dim() > 1]
    for name in matrices if len(matrices) > 1 else ():
        yield replace(call, build=replace(draw.build, view="transposed", only=name))


@check(EVERY_OP, if_thorough(each(has_shared=True, rope="half")))
def threads(draw: Draw) -> Calls:
    """Another thread keeps calling the same op, with tensors of its own."""
    draw.steady = True
    for tokens in draw.path_counts(6):
        call = draw.call(tokens, "while another thread calls the op", rival=draw.call(tokens))
        yield from (replace(call) for _ in range(4))


def _richest_and_plainest(scope: Scope) -> Variants:
    for name, options in (("richest", scope.each_value[:1]), ("plain", [{}])):
        if options and not scope.claims.composed and (spec := scope.solve(options[0] | _SMALL)) is not None:
            yield name, spec, {}


@check(EVERY_OP, if_thorough(_richest_and_plainest))
def many_launches(draw: Draw) -> Calls:
    """The same few calls again and again, to meet a race that is seldom lost."""
    for _ in range(2):
        if draw.batched:
            yield from (draw.fitted(*lengths, launches=_LAUNCHES) for lengths in (([1, 1], [600, 3]), ([18], [70])))
        else:
            yield from (draw.call(tokens, launches=_LAUNCHES) for tokens in sorted({1, *draw.path_counts(18)}))


@check(BATCHED, unless_light(varied(**_SMALL)))
def unused_memory(draw: Draw) -> Calls:
    """All of the pool that no token of the call uses holds NaN, so it cannot be loaded and multiplied by zero."""
    for queries, keys in (([1, 1, 1, 1], [9, 41, 250, 387]), ([3, 40, 1], [30, 291, 77])):
        call = draw.fitted(queries, keys, "NaN in all that it does not use")
        if draw.claims.finite_slots == "seen":
            draw.suite.poison(draw, call)
        yield call
