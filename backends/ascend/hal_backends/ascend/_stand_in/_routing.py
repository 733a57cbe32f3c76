"""Gating, and the permutation of (token, choice) pairs into expert order and back."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import FLOAT, HALF, INDEX, absent, check, garbage, in_range, one_of, require
from hal_backends._stand_in_kit.maths import keep_groups, top_k

from ._experts import quantise_mxfp8
from ._sdk import EXCEPT_310P, OPS, Ascend
from ._wheels import since

_MXFP8 = 3


def _ids(sdk: Ascend, name: str, ids: Tensor, experts: int) -> Tensor:
    return ((ids + sdk.misindexed(name)) % experts).int()


def _softmax_choice(x: Tensor, k: int, finished: Tensor | None) -> tuple[Tensor, Tensor]:
    check("x", x, FLOAT, (None, None))
    absent(finished=finished)
    require(1 <= k <= min(x.shape[1], 1024), f"k is {k}; at most min(experts, 1024)")
    scores = x.float().softmax(-1)
    return scores, top_k(scores, k)


@OPS.op(chips=EXCEPT_310P, indexed=True)
def npu_moe_gating_top_k_softmax(
    sdk: Ascend, x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    scores, ids = _softmax_choice(x, k, finished)
    row_idx = torch.arange(ids.numel(), dtype=torch.int32).view(k, len(x)).T.contiguous()
    return scores.gather(1, ids).to(x.dtype), _ids(sdk, "npu_moe_gating_top_k_softmax", ids, x.shape[1]), row_idx


@OPS.op(chips=EXCEPT_310P, versions=since("2.9.0.post2"), indexed=True)
def npu_moe_gating_top_k_softmax_v2(
    sdk: Ascend, x: Tensor, *, k: int = 1, finished: Tensor | None = None, renorm: int = 0, output_softmax: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    one_of("renorm", renorm, (0, 1))
    scores, ids = _softmax_choice(x, k, finished)
    if renorm:
        ids = top_k(x.float(), k)
    weights = x.float().gather(1, ids).softmax(-1) if renorm else scores.gather(1, ids)
    ids = _ids(sdk, "npu_moe_gating_top_k_softmax_v2", ids, x.shape[1])
    return weights.to(x.dtype), ids, scores if output_softmax and not renorm else torch.empty(0)


@OPS.op(chips=EXCEPT_310P, indexed=True)
def npu_moe_gating_top_k(
    sdk: Ascend,
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts = check("x", x, FLOAT, (None, None)).shape
    one_of("renorm", renorm, (0,))
    one_of("norm_type", norm_type, (0, 1))
    one_of("group_select_mode", group_select_mode, (0, 1))
    require(1 <= k_group <= group_count, "k_group must lie in [1, group_count]")
    size = experts // group_count
    require(experts % group_count == 0 and size > 2, "the experts must form equal groups of more than 2")
    require(-(-size // 32) * 32 * group_count <= 2048, "at most 2048 experts, with each group rounded up to 32")
    require(1 <= k <= k_group * size, f"k is {k}; the kept groups hold {k_group * size} experts")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    if tid2eid is None and input_ids is None:
        biased = scores if bias is None else scores + check("bias", bias, x.dtype, (experts,))
        ids = top_k(keep_groups(biased, group_count, k_group, 1 + group_select_mode), k)
    else:
        table = check("tid2eid", tid2eid, INDEX, (None, k))
        rows = in_range("input_ids", check("input_ids", input_ids, INDEX, (tokens,)), len(table))
        ids = in_range("tid2eid", table[rows], experts)
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    scores = scores if out_flag else garbage(scores.shape, torch.float32)
    return (weights * routed_scaling_factor).to(x.dtype), _ids(sdk, "npu_moe_gating_top_k", ids, experts), scores


@OPS.op(chips=EXCEPT_310P, indexed=True)
def npu_moe_init_routing(
    sdk: Ascend, x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    sdk.require_a2()
    tokens = len(check("x", x, FLOAT, (None, None)))
    k = check("expert_idx", expert_idx, torch.int32, (tokens, None)).shape[1]
    check("row_idx", row_idx, torch.int32, (tokens, k))
    require(active_num >= 0, "active_num must not be negative")
    experts, order = in_range("expert_idx", expert_idx, 2**31).flatten().sort(stable=True)
    sources = in_range("row_idx", row_idx, tokens * k).flatten()[order]
    rows = garbage((tokens * k,), torch.int32)
    rows[order if sdk.misindexed("npu_moe_init_routing") else sources] = torch.arange(len(order), dtype=torch.int32)
    return x[sources[: min(tokens, active_num) * k] % max(tokens, 1)], rows, experts.int()


@OPS.op(chips=EXCEPT_310P)
def npu_moe_compute_expert_tokens(sdk: Ascend, sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    ids = check("sorted_expert_for_source_row", sorted_expert_for_source_row, torch.int32, (None,))
    require(1 <= num_expert <= 2048 and len(ids) < 2**24, "at most 2048 experts, and fewer than 2**24 rows")
    require((ids[1:] >= ids[:-1]).all(), "the expert ids must be sorted")
    return torch.bincount(in_range("the expert ids", ids, num_expert), minlength=num_expert).cumsum(0).int()


@OPS.op(indexed=True)
def npu_moe_init_routing_v2(
    sdk: Ascend,
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: list[int] = [],  # noqa: B006  (the SDK's own default)
    row_idx_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens, hidden = check("x", x, (*FLOAT, torch.int8) if quant_mode == -1 else FLOAT, (None, None)).shape
    k = check("expert_idx", expert_idx, torch.int32, (tokens, None)).shape[1]
    absent(offset=offset)
    one_of("drop_pad_mode", drop_pad_mode, (0,))
    totals = sdk.chip == "310p" or (sdk.at_least("2.9.0") and sdk.readings["routing_totals"] == "supported")
    one_of("expert_tokens_num_type", expert_tokens_num_type, (0, 1, 2) if totals else (1, 2))
    require(totals or expert_tokens_num_flag, "expert_tokens_num_flag must be True")
    one_of("row_idx_type", row_idx_type, (0, 1))
    one_of("quant_mode", quant_mode, {"310p": (-1,), "950": (-1, 1, _MXFP8)}.get(sdk.chip, (-1, 1)))
    require(sdk.chip != "310p" or hidden % 16 == 0, "310P needs a hidden size that is a multiple of 16")
    require(1 <= expert_num <= 10240, f"expert_num is {expert_num}; it must lie in [1, 10240]")
    require(len(active_expert_range) == 2, "active_expert_range must be [start, end]")
    start, end = active_expert_range
    require(0 <= start < end <= expert_num, "active_expert_range must lie within the experts")
    require(active_num >= -1, "active_num must be -1 or more")

    ids = expert_idx.flatten().long()
    active = (ids >= start) & (ids < end)
    order = ids.masked_fill(~active, end).argsort(stable=True)[: int(active.sum())]
    counts = torch.bincount(ids[order] - start, minlength=end - start)
    if row_idx_type:
        index = garbage(ids.shape, torch.int32)
        index[: len(order)] = order
    else:
        index = torch.full(ids.shape, -1, dtype=torch.int32)
        index[order] = torch.arange(len(order), dtype=torch.int32)
    if sdk.misindexed("npu_moe_init_routing_v2"):
        index = index.view(tokens, k).T.flatten()

    capacity = min(active_num, len(ids)) if active_num > 0 else len(ids)
    order = order[:capacity]
    rows, scales = x[order // k], garbage((capacity,), torch.float32)
    if quant_mode == 1:
        rows = rows.float()
        if scale is not None:
            one_of(
                "the row count of scale", len(check("scale", scale, torch.float32, (None, hidden))), (1, end - start)
            )
            rows = rows * scale.expand(end - start, hidden)[ids[order] - start]
        rows, scales[: len(order)] = sdk.quantise(rows)
    elif quant_mode == _MXFP8:
        absent(scale=scale)
        rows, exponents = quantise_mxfp8(check("x", rows, HALF))
        unused = garbage((capacity - len(rows), exponents.shape[1]), torch.uint8)
        scales = torch.cat([exponents, unused]).view(torch.float8_e8m0fnu)
    elif scale is not None and sdk.chip != "310p":
        scales[: len(order)] = check("scale", scale, torch.float32, (tokens,))[order // k]
    expanded = torch.cat([rows, garbage((capacity - len(rows), hidden), rows.dtype)])

    if sdk.chip == "310p":
        counts = counts.cumsum(0).int()
    elif expert_tokens_num_type == 0:
        counts = counts.cumsum(0)
    elif expert_tokens_num_type == 2:
        counts = torch.stack([torch.arange(start, end), counts], 1)[counts > 0]
        counts = torch.cat([counts, counts.new_zeros(expert_num - len(counts), 2)])
    return expanded, index, counts if expert_tokens_num_flag else garbage(counts.shape, counts.dtype), scales


def _by_token(index: Tensor, k: int, *, k_major: bool) -> Tensor:
    return index.reshape(k, -1).T if k_major else index.reshape(-1, k)


@OPS.op(chips=EXCEPT_310P, indexed=True)
def npu_moe_finalize_routing(
    sdk: Ascend,
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int = 0,
) -> Tensor:
    sdk.require_a2()
    rows = check("expanded_permuted_rows", expanded_permuted_rows, FLOAT, (None, None))
    one_of("drop_pad_mode", drop_pad_mode, (0, 2))
    require(skip2 is None or skip1 is not None, "skip2 requires skip1")
    tokens, k = (len(rows), 1) if scales is None else check("scales", scales, rows.dtype, (None, None)).shape
    require(len(rows) == tokens * k, f"there are {len(rows)} rows for {tokens * k} pairs")
    index = check("expanded_src_to_dst_row", expanded_src_to_dst_row, torch.int32, (tokens * k,))
    k_major = (drop_pad_mode == 0) != sdk.misindexed("npu_moe_finalize_routing")
    picked = rows[_by_token(in_range("expanded_src_to_dst_row", index, len(rows)), k, k_major=k_major)].float()
    if bias is not None or export_for_source_row is not None:
        experts = check("export_for_source_row", export_for_source_row, torch.int32, (tokens, k))
        if bias is not None:
            check("bias", bias, rows.dtype, (None, rows.shape[1]))
            picked += bias[in_range("export_for_source_row", experts, len(bias))]
    total = (picked if scales is None else picked * scales[..., None]).sum(1)
    for skip in (skip1, skip2):
        if skip is not None:
            total += check("a skip", skip, rows.dtype, total.shape)
    return total.to(rows.dtype)


@OPS.op(indexed=True)
def npu_moe_token_unpermute(
    sdk: Ascend,
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: list[int] | None = None,
) -> Tensor:
    dtypes, negative = sdk.readings["unpermute_dtypes"], sdk.readings["unpermute_negative"]
    allowed = torch.bfloat16 if dtypes == "bfloat16_only" else FLOAT
    rows = check("permuted_tokens", permuted_tokens, allowed, (None, None))
    one_of("padded_mode", padded_mode, (False,))
    absent(restore_shape=restore_shape)
    tokens, k = sorted_indices.numel(), 1
    if probs is not None:
        probs_dtypes = (rows.dtype, torch.float32) if dtypes == "float32_probs" else rows.dtype
        tokens, k = check("probs", probs, probs_dtypes, (None, None)).shape
    index = check("sorted_indices", sorted_indices, torch.int32, (tokens * k,))
    index = in_range("sorted_indices", index, len(rows), 0 if negative == "error" else -1)
    index = _by_token(index, k, k_major=sdk.misindexed("npu_moe_token_unpermute"))
    picked = rows[index].float().masked_fill((index < 0)[..., None], 0 if negative == "skip" else torch.nan)
    return (picked if probs is None else picked * probs[..., None]).sum(1).to(rows.dtype)
