"""Sizes that are large together, since buffers, grids and counters are bounded by their products."""

import math
from itertools import combinations
from typing import Any

from hal.ops.registry import sample_of
from hal_conformance._checks.registry import EVERY_OP, Calls, Variants, check, if_thorough
from hal_conformance._checks.sizes import USUAL
from hal_conformance._draw import Draw
from hal_conformance._scope import Scope

# What one case may cost, in elements.
_WEIGHTS, _ROW, _ROWS, _POOL = 1 << 22, 1 << 14, 5 << 18, 1 << 20
_MULTIPLICATIONS, _REFERENCE_MULTIPLICATIONS, _STATE_UPDATES = 1 << 30, 1 << 26, 1 << 23
_DISTINCT_ROWS = 37  # divides no chunk size


def _weight_elements(spec: Any) -> int:
    return sum(math.prod(length or 1 for length in weight.shape) for weight in spec.tensors().values())


def _row_elements(spec: Any) -> int:
    """A token's widest input, or the widest row that a matrix makes of it."""
    inputs = [math.prod(value.shape[1:]) for value in sample_of(spec).inputs(0).values()]
    return max(1, *inputs, *(weight.shape[-2] or 1 for weight in spec.tensors().values() if len(weight.shape) > 1))


def _is_affordable(scope: Scope, spec: Any) -> bool:
    if spec is None or _weight_elements(spec) > _WEIGHTS:
        return False
    return _row_elements(spec) <= _ROW and 8 * scope.suite.entry_elements(spec) <= _POOL


def _large_together(scope: Scope) -> list[dict[str, int]]:
    """Few shapes in which every two sizes are the largest of the awkward ones, as far as that is affordable."""
    usual = scope.suite.awkward[0]
    large = {name: max(shape[name] for shape in scope.suite.awkward) for name in usual}
    missing, shapes = list(combinations(large, min(2, len(large)))), []

    def fits(sizes: dict[str, int]) -> bool:
        return _is_affordable(scope, scope.solve({**USUAL, **usual, **sizes}))

    while missing:
        sizes = {name: large[name] for name in missing[0]}
        while not fits(sizes) and max(sizes.values()) > 1:
            widest = max(sizes, key=sizes.__getitem__)
            sizes[widest] = sizes[widest] * 3 // 4
        for name in large:
            if name not in sizes and fits(sizes | {name: large[name]}):
                sizes[name] = large[name]
        shapes.append({**usual, **sizes})
        missing = [pair for pair in missing if not sizes.keys() >= set(pair)]
    return shapes


def _shapes(scope: Scope) -> Variants:
    if scope.claims.composed or not scope.each_value:
        return
    named = {f"together,{index}": shape for index, shape in enumerate(_large_together(scope))}
    named |= {f"lopsided,{index}": dict(shape) for index, shape in enumerate(scope.suite.lopsided)}
    mains = scope.space.options.get(scope.suite.main_option) or [None]
    for index, (name, shape) in enumerate(named.items()):
        spec = scope.solve({**USUAL, scope.suite.main_option: mains[index % len(mains)], **shape}, salt=index)
        if spec is not None and scope.affordable(spec):
            yield name, spec, {}


@check(EVERY_OP, if_thorough(_shapes))
def large_products(draw: Draw) -> Calls:
    """Large sizes beside each other, and beside as many tokens, sequences and keys as the time allows."""
    row = _row_elements(draw.spec)
    tokens = min(_ROWS // row, _MULTIPLICATIONS // max(_weight_elements(draw.spec), 1), draw.max_tokens)
    if draw.batched:
        yield from _large_batches(draw, row, max(tokens, 1))
        return
    rows = draw.fit(_DISTINCT_ROWS)
    copies = max(min(4 * tokens, 66_000, draw.max_tokens) // rows, 1)
    yield draw.call(rows, f"the last rows of {rows * copies}", copies=copies, source=draw.source(-1))


def _large_batches(draw: Draw, row: int, tokens: int) -> Calls:
    entry = max(draw.suite.entry_elements(draw.spec), 1)
    entries, size = max(_POOL // entry, 4), draw.block_size or 1
    tokens = min(tokens, 520 if draw.block_size else min(max(_STATE_UPDATES // entry, 8), 520))
    prompts = [min(tokens, 130)] * min(max(tokens // 130, 1), entries)
    yield draw.batch(prompts, prompts)
    # Many sequences with many keys each, and then many queries on many keys.
    for queries in ([1] * min(tokens, entries // 2, 70), [min(tokens, 70)])[: 2 if draw.block_size else 1]:
        keys = min(entries // len(queries) * size, _REFERENCE_MULTIPLICATIONS // row // sum(queries), draw.effort.keys)
        yield draw.batch(queries, [max(keys - index % 7, query + 1) for index, query in enumerate(queries)])
