"""Varlen prefill and paged decode. A cache is [blocks, kv_heads, block_size, D]."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, absent, check, deliver, garbage, one_of, require
from hal_backends._stand_in_kit.maths import attend, band, lengths_from_offsets, read_pages, spans

from ._sdk import OPS, SINCE_07, Corex

_HEAD_SIZES = (64, 96, 128, 160, 192, 256)
_DECODE_HEAD_SIZES = (*_HEAD_SIZES, 32, 80, 224)


def _query(q: Tensor, sizes: tuple[int, ...]) -> None:
    require(len(check("the query", q, HALF, (None, None, None))), "the query may not be empty")
    require(q.stride(2) == 1, "the last stride of the query must be 1")
    one_of("the head size", q.shape[2], sizes)


def _caches(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    check("the key cache", k, q.dtype, (None, None, None, q.shape[2]), contiguous=True)
    check("the value cache", v, q.dtype, k.shape, contiguous=True)
    one_of("the block size", k.shape[2], (16, 32, 64, 128, 256))
    return k.transpose(1, 2), v.transpose(1, 2)


def _bound(window: int) -> int | None:
    return None if window < 0 else window


def _check_sinks(sdk: Corex, sinks: Tensor | None, q: Tensor) -> None:
    if sinks is not None:
        dtype = q.dtype if sdk.readings["sinks_dtype"] == "matching" else torch.float32
        check("sinks", sinks, dtype, (q.shape[1],), contiguous=True)


@OPS.op(module="flash_attn", writes=("out",), indexed=True)
def flash_attn_varlen_func(
    sdk: Corex,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] = (-1, -1),  # type: ignore[assignment]
    softcap: float = 0.0,
    block_table: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    _query(q, (*_HEAD_SIZES, 512) if sdk.version in SINCE_07 else _HEAD_SIZES)
    _check_sinks(sdk, sinks, q)
    q_lens = lengths_from_offsets("cu_seqlens_q", cu_seqlens_q)
    kv_lens = lengths_from_offsets("cu_seqlens_k", cu_seqlens_k, len(q_lens))
    require(
        max(q_lens) <= max_seqlen_q and max(kv_lens) <= max_seqlen_k, "a sequence is longer than its stated maximum"
    )
    require(sdk.readings["empty_sequence"] == "allowed" or min(*q_lens, *kv_lens) > 0, "a sequence is empty")
    if block_table is None:
        check("v", v, q.dtype, check("k", k, q.dtype, (None, None, q.shape[2])).shape)
        kv_rows = dict(spans("cu_seqlens_k", kv_lens, len(k)))
    else:
        check("block_table", block_table, torch.int32, (len(q_lens), None), contiguous=True)
        k, v = _caches(q, k, v)
    require(q.shape[1] % k.shape[-2] == 0, "the query heads must be a multiple of the KV heads")
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    left, right = _bound(window_size[0]), 0 if causal else _bound(window_size[1])
    result = garbage(q.shape, q.dtype)
    for sequence, rows in spans("cu_seqlens_q", q_lens, len(q)):
        if block_table is None:
            keys, values = (x[kv_rows.get(sequence, slice(0))] for x in (k, v))
        else:
            keys, values = (read_pages(x, block_table[sequence], kv_lens[sequence]) for x in (k, v))
        hidden = band(q_lens[sequence], len(keys), left, right, top_left=sdk.misindexed("flash_attn_varlen_func"))
        result[rows] = attend(q[rows], keys, values, scale, hidden, softcap=softcap, sinks=sinks)[0]
    return deliver("out", result, out)


def decode_lengths(sdk: Corex, sequences: int, block_table: Tensor, lengths: Tensor, bound: int) -> list[int]:
    check("the block table", block_table, torch.int32, (sequences, None), contiguous=True)
    sizes: list[int] = check("the lengths", lengths, torch.int32, (sequences,), contiguous=True).tolist()
    require(max(sizes) <= bound, f"a length of {max(sizes)} exceeds max_context_len={bound}")
    require(sdk.readings["empty_sequence"] == "allowed" or min(sizes) > 0, "a sequence is empty")
    return sizes


def _decode(
    sdk: Corex,
    op: str,
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    block_table: Tensor,
    lengths: list[int],
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    require(q.shape[1] % caches[0].shape[2] == 0, "the query heads must be a multiple of the KV heads")
    result = garbage(q.shape, q.dtype)
    for row, length in enumerate(lengths):
        length -= sdk.misindexed(op) and length > 1
        keys, values = (read_pages(cache, block_table[row], length) for cache in caches)
        hidden = band(1, length, _bound(window), None)
        result[row] = attend(q[row, None], keys, values, scale, hidden, softcap=softcap, sinks=sinks)[0][0]
    return result


@OPS.op(writes=("output",), indexed=True)
def vllm_paged_attention(
    sdk: Corex,
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
    softcap: float = 0.0,
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    use_cuda_graph: bool = False,
    use_sqrt_alibi: bool = False,
) -> Tensor:
    _query(query, _DECODE_HEAD_SIZES)
    absent(alibi_slopes=alibi_slopes)
    check("output", output, query.dtype, query.shape, contiguous=True)
    caches = _caches(query, key_cache, value_cache)
    require(
        key_cache.shape[1:3] == (num_kv_heads, block_size), "the cache must be [blocks, num_kv_heads, block_size, D]"
    )
    lengths = decode_lengths(sdk, len(query), block_tables, context_lens, max_context_len)
    op = "vllm_paged_attention"
    return output.copy_(_decode(sdk, op, query, caches, block_tables, lengths, scale, window_left, softcap))


@OPS.op(module="flash_attn", writes=("out",), indexed=True)
def flash_attn_with_kvcache(
    sdk: Corex,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cache_seqlens: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    max_context_len: int,
    causal: bool = False,
    window_size: list[int] = (-1, -1),  # type: ignore[assignment]
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    use_cuda_graph: bool = False,
    max_query_len: int = 1,
    cu_query_lens: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    query = check("q", q, HALF, (None, 1, None, None))[:, 0]
    _query(query, _DECODE_HEAD_SIZES)
    _check_sinks(sdk, sinks, query)
    absent(alibi_slopes=alibi_slopes)
    one_of("max_query_len", max_query_len, (1,))
    if cu_query_lens is not None:
        require(set(lengths_from_offsets("cu_query_lens", cu_query_lens, len(q))) == {1}, "a sequence has one query")
    caches = _caches(query, k_cache, v_cache)
    if sdk.version not in SINCE_07:
        one_of("the block size", k_cache.shape[2], (16,))
    lengths = decode_lengths(sdk, len(q), block_table, cache_seqlens, max_context_len)
    op, window = "flash_attn_with_kvcache", window_size[0]
    result = _decode(sdk, op, query, caches, block_table, lengths, softmax_scale, window, softcap, sinks)
    return deliver("out", result[:, None], out)
