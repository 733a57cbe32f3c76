"""One size at a time as large as serving makes it, where kernels split, chunk or run out of a fixed buffer."""

from typing import Any

from hal_conformance._checks.registry import (
    BATCHED,
    EVERY_OP,
    UNBATCHED,
    Calls,
    Variants,
    check,
    each,
    if_thorough,
    varied,
)
from hal_conformance._draw import Draw
from hal_conformance._scope import Scope

THIN: dict[str, Any] = {
    **dict.fromkeys(("num_kv_heads", "num_key_heads", "num_value_heads"), 1),
    **dict.fromkeys(("key_dim", "value_dim", "intermediate_size"), 8),
    **dict.fromkeys(("head_dim", "block_size", "size", "hidden_size", "in_features"), 16),
    "heads_per_kv_head": 2,
}
_TILES: dict[str, Any] = {**THIN, "in_features": 136, "out_features": 264, "size": 136, "hidden_size": 136}
USUAL: dict[str, Any] = {
    **dict.fromkeys(("has_bias", "has_shared", "has_shared_gate", "grouped", "has_selection_bias", "has_sinks"), True),
    "rope": "half",
    "qk_norm": "per_head",
}


def lopsided(scope: Scope) -> Variants:
    for index, shape in enumerate(scope.suite.lopsided):
        for name, spec in scope.combinations([scope.suite.main_option], {**USUAL, **shape}, {}):
            if scope.affordable(spec):
                yield ",".join(filter(None, (str(index), name))), spec, {}


@check(EVERY_OP, if_thorough(lopsided))
def one_large_size(draw: Draw) -> Calls:
    """A width, or a number of heads or experts, as large as real models have it, with the other sizes small."""
    yield draw.call(2, decode=True)
    yield draw.call(13)


@check(EVERY_OP, if_thorough(varied(**_TILES)))
def many_tokens(draw: Draw) -> Calls:
    """Each option value at a prompt's length, where rows and columns both span several tiles."""
    if not draw.batched:
        yield draw.call(600 - draw.case.index)
        return
    tokens = draw.fit(2100 if draw.case.index == 0 else 300)
    yield draw.batch([tokens], [tokens + 70 * (draw.case.index % 2)])


def _unbounded(scope: Scope) -> Variants:
    if (spec := scope.solve(THIN | {"has_shared": True, "max_tokens": 1 << 17})) is not None:
        yield "", spec, {}


@check(UNBATCHED, if_thorough(_unbounded))
def very_many_tokens(draw: Draw) -> Calls:
    """More rows than a grid's second axis or a chunk holds, of which the last are checked."""
    rows = draw.fit(13)  # divides no chunk size
    copies = min(66_000, draw.max_tokens) // rows
    yield draw.call(rows, f"the last rows of {rows * copies}", copies=copies)


@check(BATCHED, if_thorough(each(rope="half", **THIN)))
def many_sequences(draw: Draw) -> Calls:
    """More sequences than one block of threads can scan."""
    for queries in ([1] * draw.fit(1030), [2, 1] * (draw.fit(400) // 3)):
        yield draw.batch(queries, [query + draw.rng.randrange(8) for query in queries])
