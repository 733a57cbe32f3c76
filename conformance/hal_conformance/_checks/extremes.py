"""Extremes together: with each other, with each option value and with sizes that cross tiles."""

from functools import cache
from itertools import combinations, product

from hal_conformance._checks.registry import EVERY_OP, Calls, check, unless_light, varied
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call

_SMALL = {"num_kv_heads": 1, "heads_per_kv_head": 4, "num_heads": 4, "num_experts": 8, "top_groups": 2}


@cache
def covering_pairs(counts: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Few rows of one level for each factor, in which any two levels of different factors meet."""
    pairs = {row: set(combinations(enumerate(row), min(2, len(row)))) for row in product(*map(range, counts))}
    missing, rows = set().union(*pairs.values()), []
    while missing:
        rows.append(max(pairs, key=lambda row: len(pairs[row] & missing)))
        missing -= pairs[rows[-1]]
    return rows


def _sized_call(draw: Draw, size: int, label: str) -> Call:
    if not draw.batched:
        tokens = (1, 13, draw.fit(140))[size]
        return draw.call(tokens, label, source=draw.source(-1 - draw.case.index % 2))
    prompt = draw.fit(270 if draw.case.index == 1 else 70)
    lengths = (([1, 1, 1], [448, 3, 130]), ([88], [448]), ([prompt, 1, 3], [prompt, 300, 131]))
    return draw.fitted(*lengths[size], label)


@check(EVERY_OP, unless_light(varied(**_SMALL)))
def crossed_extremes(draw: Draw) -> Calls:
    """For each option value, every two of the op's extremes together, and each in decoding and in prompts."""
    factors = [
        [*((f"{name} {label}", bend) for label, bend in bends.items()), None]
        for name, bends in draw.suite.extremes(draw).items()
    ]
    for size, *levels in covering_pairs((3, *map(len, factors))):
        # Each case shifts the levels, so that other triples meet.
        shifted = [
            factor[(level + draw.case.index * place) % len(factor)]
            for place, (factor, level) in enumerate(zip(factors, levels, strict=True))
        ]
        if chosen := list(filter(None, shifted)):
            call = _sized_call(draw, size, "; ".join(label for label, _ in chosen))
            for _, bend in chosen:
                bend(call)
            yield call
