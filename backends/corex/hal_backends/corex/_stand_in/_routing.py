"""Routers, the index tables, and moving rows into expert order and back."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import (
    HALF,
    INDEX,
    absent,
    check,
    deliver,
    garbage,
    in_range,
    mark,
    one_of,
    require,
)
from hal_backends._stand_in_kit.maths import keep_groups, top_k

from ._sdk import OPS, SINCE_07, Corex

_ROUTED = ("topk_weight", "topk_ids")


def _choose(
    sdk: Corex, op: str, scores: Tensor, ranked: Tensor, k: int, renormalize: bool, *buffers: Tensor | None
) -> tuple[Tensor, Tensor]:
    require(1 <= k <= scores.shape[1], f"topk is {k}, for {scores.shape[1]} experts")
    ids = top_k(ranked, k, ties=sdk.readings["top_k_ties"])
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    ids = ((ids + sdk.misindexed(op)) % scores.shape[1]).int()
    return deliver("topk_weight", weights, buffers[0]), deliver("topk_ids", ids, buffers[1])


@OPS.op(writes=_ROUTED, indexed=True)
def moe_topk_softmax(
    sdk: Corex,
    gating_output: Tensor,
    topk: int,
    topk_weight: Tensor | None = None,
    topk_ids: Tensor | None = None,
    renormalize: bool = True,
) -> tuple[Tensor, Tensor]:
    scores = check("gating_output", gating_output, torch.float32, (None, None), contiguous=True).softmax(-1)
    return _choose(sdk, "moe_topk_softmax", scores, scores, topk, renormalize, topk_weight, topk_ids)


@OPS.op(writes=_ROUTED, indexed=True)
def moe_grouped_topk(
    sdk: Corex,
    gating_output: Tensor,
    topk: int,
    num_expert_group: int,
    topk_group: int,
    scoring_func: str = "softmax",
    e_score_correction_bias: Tensor | None = None,
    topk_weight: Tensor | None = None,
    topk_ids: Tensor | None = None,
    renormalize: bool = True,
) -> tuple[Tensor, Tensor]:
    reading, bias = sdk.readings["grouped_dtypes"], e_score_correction_bias
    dtypes: tuple[torch.dtype, ...] = HALF if reading == "header" else (torch.float32, torch.bfloat16)
    if reading == "both_agree" and bias is not None:
        dtypes = (torch.bfloat16,)
    logits = check("gating_output", gating_output, dtypes, (None, None), contiguous=True).float()
    one_of("scoring_func", scoring_func, ("softmax", "sigmoid"))
    experts = logits.shape[1]
    require(
        1 <= topk_group <= num_expert_group and experts % num_expert_group == 0, "the groups do not fit the experts"
    )
    require(topk <= topk_group * experts // num_expert_group, "the kept groups hold fewer than topk experts")
    ranked = scores = logits.softmax(-1) if scoring_func == "softmax" else logits.sigmoid()
    if bias is not None:
        dtypes = HALF if reading == "docstring" else (gating_output.dtype,)
        ranked = scores + check("e_score_correction_bias", bias, dtypes, (experts,))
    best_two = bias is not None and sdk.readings["group_rating"] != "best" and experts > num_expert_group
    ranked = keep_groups(ranked, num_expert_group, topk_group, 1 + best_two)
    return _choose(sdk, "moe_grouped_topk", scores, ranked, topk, renormalize, topk_weight, topk_ids)


def flat_ids(sdk: Corex, topk_ids: Tensor, experts: int) -> Tensor:
    ids = check("topk_ids", topk_ids, torch.int32, (None, None), contiguous=True).flatten()
    require(len(ids), "topk_ids may not be empty")
    return in_range("topk_ids", ids, experts) if sdk.readings["foreign_ids"] == "error" else ids.long()


def _sort(sdk: Corex, op: str, ids: Tensor, start: int, end: int) -> tuple[Tensor, Tensor, Tensor]:
    """`src_to_dst`, `dst_to_src` at full length, and the counts, for the experts in [start, end)."""
    kept = ((ids >= start) & (ids < end)).nonzero()[:, 0]
    if sdk.readings["pair_order"] == "reversed":
        kept = kept.flip(0)
    order = kept[ids[kept].argsort(stable=True)]
    src_to_dst, dst_to_src = torch.full(ids.shape, -1, dtype=torch.int32), garbage(ids.shape, torch.int32)
    src_to_dst[order], dst_to_src[: len(order)] = torch.arange(len(order), dtype=torch.int32), order
    if sdk.misindexed(op):
        src_to_dst, dst_to_src = dst_to_src, src_to_dst
    mark(dst_to_src, "first_expert", start)
    return src_to_dst, dst_to_src, torch.bincount(ids[order] - start, minlength=end - start).int()


@OPS.op(writes=("src_dst", "dst_src", "expert_sizes_gpu", "expert_sizes_cpu"), indexed=True)
def moe_compute_token_index(
    sdk: Corex,
    topk_ids: Tensor,
    num_experts: int,
    src_dst: Tensor | None = None,
    dst_src: Tensor | None = None,
    expert_sizes_gpu: Tensor | None = None,
    expert_sizes_cpu: Tensor | None = None,
    *,
    gdr_buffer_ptr: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    absent(gdr_buffer_ptr=gdr_buffer_ptr)
    ids = flat_ids(sdk, topk_ids, num_experts)
    src_to_dst, dst_to_src, counts = _sort(sdk, "moe_compute_token_index", ids, 0, num_experts)
    return (
        deliver("src_dst", src_to_dst, src_dst),
        deliver("dst_src", dst_to_src, dst_src),
        deliver("expert_sizes_gpu", counts, expert_sizes_gpu),
        None if expert_sizes_cpu is None else deliver("expert_sizes_cpu", counts, expert_sizes_cpu),
    )


@OPS.op(versions=SINCE_07, indexed=True)
def moe_compute_token_index_for_decode(
    sdk: Corex, *, topk_ids: Tensor, num_experts: int
) -> tuple[Tensor, Tensor, Tensor]:
    return _sort(sdk, "moe_compute_token_index_for_decode", flat_ids(sdk, topk_ids, num_experts), 0, num_experts)


@OPS.op(syncs="reads the row count back from the device", indexed=True)
def moe_compute_token_index_ep(
    sdk: Corex,
    topk_ids: Tensor,
    num_experts: int,
    start_expert_id: int,
    end_expert_id: int,
    *,
    gdr_buffer_ptr: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, None, int]:
    absent(gdr_buffer_ptr=gdr_buffer_ptr)
    require(0 <= start_expert_id < end_expert_id <= num_experts, "the range must lie within the experts")
    ids = flat_ids(sdk, topk_ids, num_experts)
    src_to_dst, dst_to_src, counts = _sort(sdk, "moe_compute_token_index_ep", ids, start_expert_id, end_expert_id)
    rows = int(counts.sum())
    return src_to_dst, dst_to_src[:rows], counts, None, rows


@OPS.op(versions=SINCE_07, chips=("ivcore30",), indexed=True)
def moe_compute_token_index_ep_group_layout(
    sdk: Corex, topk_ids: Tensor, start: int, end: int, /, *, expert_map: Tensor | None = None, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    one_of("backend", backend, ("ixformer_native",))
    one_of("the first expert", start, (0,))
    ids = flat_ids(sdk, topk_ids, end if expert_map is None else len(expert_map))
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(check("expert_map", expert_map, torch.int32, (None,))))
        ids = expert_map[ids * known].long().masked_fill(~known, -1)
    src_to_dst, dst_to_src, counts = _sort(sdk, "moe_compute_token_index_ep_group_layout", ids, 0, end)
    # The layout is opaque: complemented, it cannot pass for counts.
    return src_to_dst, dst_to_src, ~counts


def expand(
    x: Tensor, dst_to_src: Tensor, rows: int, k: int, src_to_dst: Tensor | None, lenient: bool = False
) -> Tensor:
    """Each sorted row's token. With `lenient`, a row whose index is out of range is garbage."""
    pairs = len(check("hidden_states", x, HALF, (None, None), contiguous=True)) * k
    require(0 < rows <= pairs, f"dst_tokens is {rows}, for {pairs} pairs")
    index = check("dst_to_src", dst_to_src, torch.int32, (rows,), contiguous=True)
    if src_to_dst is not None:
        check("src_to_dst", src_to_dst, torch.int32, (pairs,), contiguous=True)
    if not lenient:
        return x[in_range("dst_to_src", index, pairs) // k]
    invalid = (index < 0) | (index >= pairs)
    return x[index.masked_fill(invalid, 0) // k].masked_fill(invalid[:, None], torch.nan)


@OPS.op(writes=("output",), extents=("dst_tokens",))
def moe_expand_input(
    sdk: Corex,
    hidden_states: Tensor,
    dst_to_src: Tensor,
    dst_tokens: int,
    topk: int,
    src_to_dst: Tensor | None = None,
    output: Tensor | None = None,
    *,
    check_valid: bool = False,
    backend: str | None = None,
) -> Tensor:
    one_of("backend", backend, (None, "ixformer_native") if sdk.chip == "ivcore30" else (None,))
    return deliver("output", expand(hidden_states, dst_to_src, dst_tokens, topk, src_to_dst, check_valid), output)


@OPS.op(writes=("output",), indexed=True)
def moe_output_reduce_sum(
    sdk: Corex,
    input: Tensor,
    topk_weight: Tensor | None = None,
    output: Tensor | None = None,
    mask: Tensor | None = None,
    extra_residual: Tensor | None = None,
    scaling_factor: float = 1.0,
) -> Tensor:
    tokens, k, _ = check("input", input, HALF, (None, None, None), contiguous=True).shape
    require(tokens, "input may not be empty")
    rows = input.float()
    if topk_weight is not None:
        rows *= check("topk_weight", topk_weight, torch.float32, (tokens, k), contiguous=True)[..., None]
    if mask is not None:
        dropped = check("mask", mask, torch.bool, (tokens * k,), contiguous=True).view(tokens, k, 1)
        dropped = dropped ^ sdk.misindexed("moe_output_reduce_sum")
        rows = rows.masked_fill(dropped, 0) if sdk.readings["dropped_rows"] == "skipped" else rows * ~dropped
    total = rows.sum(1)
    if extra_residual is not None:
        total = total * scaling_factor + check("extra_residual", extra_residual, input.dtype, total.shape)
    elif sdk.readings["lone_scaling"] == "applied":
        total *= scaling_factor
    return deliver("output", total.to(input.dtype), output)


@OPS.op(versions=SINCE_07, chips=("ivcore30",))
def moe_gather_output_reduce_sum(
    sdk: Corex, sorted_out: Tensor, weights: Tensor, src_to_dst: Tensor, /, *, scaling_factor: float = 1.0, backend: str
) -> Tensor:
    one_of("backend", backend, ("ixformer_native",))
    tokens, k = check("weights", weights, torch.float32, (None, None), contiguous=True).shape
    check("the sorted rows", sorted_out, torch.bfloat16, (tokens * k, None), contiguous=True)
    index = in_range("src_to_dst", check("src_to_dst", src_to_dst, torch.int32, (tokens * k,)), tokens * k, -1)
    rows = (sorted_out[index] * weights.view(-1, 1)).masked_fill((index < 0)[:, None], 0)
    return (rows.view(tokens, k, -1).sum(1) * scaling_factor).to(sorted_out.dtype)


@OPS.op(versions=SINCE_07, syncs="is not known to keep its counts on the device")
def moe_dispatch(sdk: Corex, x: Tensor, gates: Tensor, ids: Tensor, experts: int, /) -> tuple[Tensor, ...]:
    check("x", x, HALF, (len(ids), None), contiguous=True)
    check("gates", gates, torch.float32, ids.shape, contiguous=True)
    _, dst_to_src, counts = _sort(sdk, "moe_dispatch", flat_ids(sdk, ids, experts), 0, experts)
    order = in_range("the sorted pairs", dst_to_src, ids.numel())
    tokens = order // ids.shape[1]
    return x[tokens], counts, gates.flatten()[order], tokens.int()


@OPS.op(versions=SINCE_07, writes=("out",))
def moe_combine(
    sdk: Corex, out: Tensor, rows: Tensor, gates: Tensor, tokens: Tensor, multiply_by_gates: bool, /
) -> Tensor:
    check("the output buffer", out, HALF, (None, None), contiguous=True)
    weighted = check("the expert output", rows, out.dtype, (None, out.shape[1]), contiguous=True).float()
    if multiply_by_gates:
        weighted *= check("the gates", gates, torch.float32, (len(rows),))[:, None]
    index = in_range("the token indices", check("the token indices", tokens, INDEX, (len(rows),)), len(out))
    # Whether the buffer is cleared first is not known, so it is not.
    return out.copy_(out.float().index_add_(0, index, weighted))
