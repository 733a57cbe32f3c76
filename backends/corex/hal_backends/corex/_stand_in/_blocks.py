"""16-bit experts in vLLM's manner, the only kind that 0.6.0 has: pairs are sorted into blocks of one expert each."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, absent, check, in_range, one_of, require
from hal_backends._stand_in_kit.maths import product

from ._routing import flat_ids
from ._sdk import OPS, Corex

# The sizes that the SDK's own caller uses.
_BLOCK_SIZES = (32, 64, 256)


def _check_tables(pairs: int, experts: int, block_size: int, order: Tensor, owners: Tensor, total: Tensor) -> None:
    one_of("the block size", block_size, _BLOCK_SIZES)
    check("the sorted ids", order, torch.int32, (pairs + experts * (block_size - 1),), contiguous=True)
    check("expert_ids", owners, torch.int32, (pairs + experts,), contiguous=True)
    check("the padded total", total, torch.int32, (1,))


@OPS.op(writes=("sorted_ids", "expert_ids", "num_tokens_post_pad"), indexed=True)
def vllm_moe_align_block_size(
    sdk: Corex,
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """Padding is left as it was: the caller fills `sorted_ids` with the number of pairs first."""
    ids = flat_ids(sdk, topk_ids, num_experts)
    _check_tables(len(ids), num_experts, block_size, sorted_ids, expert_ids, num_tokens_post_pad)
    used = 0
    for expert in range(num_experts):
        pairs = (ids == expert).nonzero()[:, 0]
        blocks, start = -(-len(pairs) // block_size), used * block_size
        sorted_ids[start : start + len(pairs)] = pairs.flip(0) if sdk.readings["pair_order"] == "reversed" else pairs
        expert_ids[used : used + blocks] = (expert + sdk.misindexed("vllm_moe_align_block_size")) % num_experts
        used += blocks
    num_tokens_post_pad.fill_(used * block_size)


@OPS.op(writes=("C",), syncs="hands the padded total to its kernel as a host integer", indexed=True)
def vllm_invoke_fused_moe_kernel(
    sdk: Corex,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    mul_routed_weight: bool,
    top_k: int,
    block_size_m: int,
    persistent: bool = False,
    w_scale: Tensor | None = None,
    a_scale: Tensor | None = None,
) -> None:
    absent(w_scale=w_scale, a_scale=a_scale)
    one_of("persistent", persistent, (False,))
    rows, depth = check("A", A, HALF, (None, None), contiguous=True).shape
    experts, width, _ = check("B", B, A.dtype, (None, None, depth), contiguous=True).shape
    choices = check("topk_ids", topk_ids, torch.int32, (None, None), contiguous=True).shape
    weights = check("topk_weight", topk_weight, torch.float32, choices, contiguous=True).view(-1, 1)
    out = check("C", C, A.dtype, (*choices, width), contiguous=True).view(-1, width)
    pairs = len(out)
    require(rows * top_k == pairs, f"A has {rows} rows and top_k is {top_k}, for {pairs} pairs")
    _check_tables(pairs, experts, block_size_m, sorted_token_ids, expert_ids, num_tokens_post_padded)
    total = int(in_range("the padded total", num_tokens_post_padded, len(sorted_token_ids) + 1))
    order = in_range("sorted_token_ids", sorted_token_ids[:total], pairs + 1)
    owners = in_range("expert_ids", expert_ids[: -(-total // block_size_m)], experts).repeat_interleave(block_size_m)
    order, owners = order[order < pairs], owners[:total][order < pairs]
    require(
        len(order.unique()) == len(order), "sorted_token_ids lists a pair twice; its padding must be the pair count"
    )
    sources = (order // top_k + sdk.misindexed("vllm_invoke_fused_moe_kernel")) % rows
    for expert in owners.unique().tolist():
        owned = owners == expert
        y = product(A[sources[owned]], B[expert].T)
        out[order[owned]] = (y * weights[order[owned]] if mul_routed_weight else y).to(A.dtype)
