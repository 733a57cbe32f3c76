"""What the attention ops share: scores at the ends of their range, and the keys that no query sees."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._suite import Bend
from hal_conformance.ops._cache_codes import put_nan

# As large as float32 can carry through a log-sum-exp within each dtype's tolerance.
EXTREME_SCORES = {torch.float32: 110.0, torch.float16: 2000.0, torch.bfloat16: 60000.0}
_KEY = 8.0  # the largest of its row, so that an 8-bit cache gives every row the same code and scale
_LARGEST_HALF_PRODUCT = 240.0**2

SetKeys = Callable[[Call, float, float], None]  # gives the last dimension of the cached and the new keys a value


def extreme_sinks(draw: Draw) -> None:
    if draw.spec.has_sinks:
        heads = draw.spec.num_heads
        draw.weights["sinks"].copy_(torch.tensor([-300.0, 1.0, 300.0, -1e30]).repeat(heads)[:heads])


def score_bends(draw: Draw, scale: float, set_keys: SetKeys) -> dict[str, Bend]:
    """One non-zero dimension of q makes scores equal however a kernel sums and rounds them."""
    product = EXTREME_SCORES[draw.dtype] / scale
    level = (min(product, _LARGEST_HALF_PRODUCT) if draw.dtype is torch.float16 else product) / _KEY

    def bend(cached: float, new: float, alternate: bool, call: Call) -> None:
        set_keys(call, cached * _KEY, new * _KEY)
        call.inputs["q"].zero_()[..., -1] = level
        call.inputs["q"][::2] *= -1 if alternate else 1
        call.cancels = call.rounds_scores = True

    return {
        "hugely negative": partial(bend, -1, -1, False),
        "huge": partial(bend, 1, 1, False),
        "that leap or plunge at the new keys": partial(bend, 1, -1, True),
    }


def set_last(tensor: Tensor, value: float) -> None:
    """Rows of NaN stay so."""
    tensor[..., -1] = tensor[..., -1] * 0 + value


def _unseen_slots(call: Call, spec: Any, indices: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """For each sequence: the blocks and rows of the cached keys that are behind its window or chunk, or unchosen."""
    batch, start = call.sequences, 0
    assert batch and batch.tables is not None
    ratio, span = getattr(spec, "pool_ratio", 1), getattr(spec, "index_span", 1)
    for table, queries, length in zip(batch.tables, batch.query_lens, batch.kv_lens, strict=True):
        keys = torch.arange((length - queries) // ratio)
        is_unseen = keys < spec._first_key(length - queries)
        if indices is not None:
            is_unseen |= ~torch.isin(keys // span, indices[start : start + queries])
        tokens = keys[is_unseen] * ratio + ratio - 1
        blocks = torch.tensor(table, dtype=torch.int64)[tokens // spec.block_size]
        yield blocks[blocks >= 0], (tokens % spec.block_size // ratio)[blocks >= 0]
        start += queries


def poison_unseen(call: Call, spec: Any, indices: Tensor | None, prefix: str = "") -> None:
    """In the pools whose names have this prefix."""
    for places in _unseen_slots(call, spec, indices):
        for name, pool in call.pools.items():
            if name.startswith(prefix):
                put_nan(pool, places)
