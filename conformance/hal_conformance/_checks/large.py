"""Indices past 2^16 and offsets past 2^31. Most of this memory is reserved and never touched."""

from dataclasses import replace
from typing import Any

from hal_conformance._checks.registry import BATCHED, EVERY_OP, Calls, check, each, if_thorough, if_thorough_or_full
from hal_conformance._draw import Draw

PAST_INT32 = 2**31 + 2**20
_TINY: dict[str, Any] = {
    "num_kv_heads": 1,
    "heads_per_kv_head": 2,
    "head_dim": 16,
    "key_dim": 8,
    "value_dim": 8,
    "num_key_heads": 1,
}


@check(BATCHED, if_thorough(each(num_value_heads=1, **_TINY)))
def high_blocks(draw: Draw) -> Calls:
    """Block and state numbers that 16 bits cannot hold."""
    for call in draw.calls(5):
        fits = next(iter(call.pools.values()))[0].nbytes <= 8192
        yield replace(call, label=f"after 66,000 others, {call.label}", first_block=66_000) if fits else call


@check(BATCHED, if_thorough_or_full(each("cache_layout", head_dim=128, key_dim=128, value_dim=128)))
def far_blocks(draw: Draw) -> Calls:
    """A cache or state whose live part lies past element 2^31."""
    for call in draw.calls(5, "past element 2^31"):
        yield replace(call, first_block=PAST_INT32 // max(pool[0].numel() for pool in call.pools.values()))


@check(EVERY_OP, if_thorough_or_full(each()))
def far_rows(draw: Draw) -> Calls:
    """Each input, and then each matrix, with its last row past element 2^31."""
    draw.steady, draw.form = True, 0  # the form with every optional input
    call = draw.call(3, source=draw.source(-1))
    for name in call.inputs:
        yield replace(call, view="far", only=name)
    for name, weight in draw.spec.tensors().items():
        if weight.kind == "matrix":
            yield replace(draw.call(draw.fit(9)), build=replace(draw.build, view="far", only=name))
