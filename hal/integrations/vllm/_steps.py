"""vLLM's caches and its description of a step, as hal's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

import hal
from hal.vendor import is_capturing


def wrapped(kv_cache: Tensor, wrap: Callable[[Tensor], Any]) -> Any:
    """Kept on the tensor, so that it goes when vLLM frees the cache with which it profiled memory."""
    cache = getattr(kv_cache, "hal_cache", None)
    if cache is None:
        cache = kv_cache.hal_cache = wrap(kv_cache.data)  # type: ignore[attr-defined]
    return cache


def batch_of(metadata: Any, block_size: int, needs_host_lengths: bool) -> hal.Batch:
    """Made by the first layer of a step, for all that share its metadata."""
    # Whatever `from_tensors` copies must be copied inside a graph, so a warm-up's batch will not do for it.
    key = metadata.max_seq_len, is_capturing()
    table, made_for, batch = getattr(metadata, "hal_batch", (None, None, None))
    is_current = table is metadata.block_table and made_for == key
    if batch is not None and is_current and (batch.host or not needs_host_lengths):
        return batch
    starts, kv_lens, tokens = metadata.query_start_loc, metadata.seq_lens, metadata.num_actual_tokens
    batch = hal.Batch.from_tensors(
        query_start=starts,
        kv_lens=kv_lens,
        block_table=metadata.block_table[: len(kv_lens)],
        slots=metadata.slot_mapping[:tokens],
        positions=metadata.slot_mapping[:tokens],  # attention reads neither
        block_size=block_size,
        # Under capture, vLLM gives bounds that hold for every replay.
        decode_only=metadata.max_query_len == 1 and tokens == len(kv_lens),
        max_query_len=metadata.max_query_len,
        max_kv_len=metadata.max_seq_len,
        host=hal.HostLengths(tuple(starts.diff().tolist()), tuple(kv_lens.tolist())) if needs_host_lengths else None,
    )
    metadata.hal_batch = metadata.block_table, key, batch
    return batch
