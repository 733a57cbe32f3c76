"""Latent attention: the store, decode and sparse attention. A cache row is the latent, then the rotary key."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, check, one_of, require
from hal_backends._stand_in_kit.maths import attend, attend_listed, read_pages, write_slots

from ._attention import decode_lengths
from ._sdk import OPS, SINCE_07, Corex


def _cache(kv_cache: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    block_size = check("kv_cache", kv_cache, dtype, (None, None, width), contiguous=True).shape[1]
    require(block_size % 16 == 0, f"the block size is {block_size}; expected a multiple of 16")
    return kv_cache


@OPS.op(writes=("kv_cache",), indexed=True)
def vllm_concat_and_cache_mla(
    sdk: Corex, kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: Any, scale: Any
) -> None:
    """The last two arguments are required, and never reach the kernel."""
    slots = check("slot_mapping", slot_mapping, torch.int64, (None,), contiguous=True)
    check("kv_c", kv_c, HALF, (len(slots), None))
    check("k_pe", k_pe, kv_c.dtype, (len(slots), 1, None))
    require(kv_c.stride(1) == k_pe.stride(2) == 1, "the last stride of kv_c and of k_pe must be 1")
    rows = torch.cat([kv_c, k_pe[:, 0]], 1)
    if sdk.misindexed("vllm_concat_and_cache_mla"):
        slots = torch.where(slots > 0, slots - 1, slots)
    write_slots(_cache(kv_cache, rows.dtype, rows.shape[1]), rows, slots, negative=sdk.readings["negative_slot"])


@OPS.op(writes=("output",), indexed=True)
def vllm_paged_attention_mla(
    sdk: Corex,
    output: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    max_context_len: int,
    use_cuda_graph: bool = False,
) -> Tensor:
    sequences, heads, width = check("query", query, HALF, (None, None, None), contiguous=True).shape
    require(sequences, "query may not be empty")
    rank = check("output", output, query.dtype, (sequences, heads, None), contiguous=True).shape[2]
    require(rank < width, f"output is {rank} wide, which leaves no rotary part in a query of {width}")
    cache = _cache(kv_cache, query.dtype, width)[:, :, None]
    for row, length in enumerate(decode_lengths(sdk, sequences, block_tables, context_lens, max_context_len)):
        length -= sdk.misindexed("vllm_paged_attention_mla") and length > 1
        keys = read_pages(cache, block_tables[row], length).float()
        output[row] = attend(query[row, None], keys, keys[..., :rank], scale)[0][0]
    return output


@OPS.op(versions=SINCE_07, indexed=True)
def sparse_flash_attn(
    sdk: Corex,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    rank: int,
    /,
    *,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
) -> Tensor:
    tokens, heads, _ = check("q", q, torch.bfloat16, (None, None, 576), contiguous=True).shape
    require(tokens, "q may not be empty")
    require(heads in (8, 16, 32) or heads % 64 == 0, f"q has {heads} heads; expected 8, 16, 32 or a multiple of 64")
    one_of("the width of a value", rank, (512,))
    check("kv", kv, q.dtype, (None, 1, 576), contiguous=True)
    count = check("indices", indices, torch.int32, (tokens, 1, None), contiguous=True).shape[2]
    require(count and count % 128 == 0, f"a query lists {count} indices; expected a multiple of 128")
    if topk_length is not None:
        check("topk_length", topk_length, torch.int32, (tokens,), contiguous=True)
    if attn_sink is not None:
        check("attn_sink", attn_sink, torch.float32, (heads,), contiguous=True)
    slots = indices[:, 0] - int(sdk.misindexed("sparse_flash_attn"))
    return attend_listed(q, kv, slots, topk_length, scale, rank, attn_sink)
