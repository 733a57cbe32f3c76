"""BR2xx's `flash_mla`. Biren's plugin gives the calls; their shapes and limits are those of DeepSeek's FlashMLA."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, absent, check, garbage, one_of, require
from hal_backends._stand_in_kit.maths import attend, attend_listed, read_pages

from ._sdk import OPS, Biren

_RANK, _WIDTH = 512, 576
# vLLM cuts larger blocks into these before the kernel sees them.
_BLOCK_SIZE = 64


@OPS.op(module="flash_mla", indexed=True)
def flash_mla_with_kvcache(
    sdk: Biren,
    q: Tensor,
    k_cache: Tensor,
    /,
    block_table: Tensor,
    cache_seqlens: Tensor,
    *,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor | None,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
) -> tuple[Tensor, Tensor]:
    """`Biren.prepare` has replaced the schedule by the lengths that it was made for, or by None if it is fresh."""
    absent(num_splits=num_splits)
    one_of("is_fp8_kvcache", is_fp8_kvcache, (False,))
    one_of("head_dim_v", head_dim_v, (_RANK,))
    sequences, queries = check("q", q, HALF, (None, None, None, _WIDTH)).shape[:2]
    one_of("the number of queries a sequence", queries, (1,))
    check("k_cache", k_cache, q.dtype, (None, _BLOCK_SIZE, 1, _WIDTH))
    check("block_table", block_table, torch.int32, (sequences, None))
    check("cache_seqlens", cache_seqlens, torch.int32, (sequences,), contiguous=True)
    require(sequences, "q may not be empty")
    require(q.stride(3) == k_cache.stride(3) == block_table.stride(1) == 1, "each operand's last stride must be 1")
    fits = tile_scheduler_metadata is None or tile_scheduler_metadata.equal(cache_seqlens)
    require(fits, "the schedule was made for other lengths")
    scale = _WIDTH**-0.5 if softmax_scale is None else softmax_scale
    out, lse = garbage((*q.shape[:3], _RANK), q.dtype), garbage(q.shape[:3], torch.float32)
    for row, length in enumerate(cache_seqlens.tolist()):
        length -= sdk.misindexed("flash_mla_with_kvcache") and length > 1
        keys = read_pages(k_cache, block_table[row], length).float()
        out[row], lse[row] = attend(q[row], keys, keys[..., :_RANK], scale)
    return out, lse.mT.contiguous()


@OPS.op(module="flash_mla", indexed=True)
def flash_mla_sparse_fwd(
    sdk: Biren,
    q: Tensor,
    kv: Tensor,
    /,
    *,
    indices: Tensor,
    sm_scale: float,
    d_v: int = _RANK,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, width = check("q", q, torch.bfloat16, (None, None, None)).shape
    require(tokens, "q may not be empty")
    one_of("the number of heads", heads, (64, 128))
    one_of("the width of q", width, (_WIDTH, _RANK))
    one_of("d_v", d_v, (_RANK,))
    check("kv", kv, q.dtype, (None, 1, width))
    count = check("indices", indices, torch.int32, (tokens, 1, None)).shape[2]
    require(count and count % 128 == 0, f"a query lists {count} indices; expected a multiple of 128")
    require(q.stride(2) == kv.stride(2) == indices.stride(2) == 1, "each operand's last stride must be 1")
    if topk_length is not None:
        check("topk_length", topk_length, torch.int32, (tokens,), contiguous=True)
    if attn_sink is not None:
        check("attn_sink", attn_sink, torch.float32, (heads,), contiguous=True)
    slots = indices[:, 0] - int(sdk.misindexed("flash_mla_sparse_fwd"))
    out = attend_listed(q, kv, slots, topk_length, sm_scale, d_v, attn_sink)
    # The largest logits and the log-sum-exp: the base of their logarithm is not known.
    return out, garbage((tokens, heads), torch.float32), garbage((tokens, heads), torch.float32)
