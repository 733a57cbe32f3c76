"""The four fused ops ahead of attention: projection, QK-norm, RoPE and the KV store."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import absent, check, in_range, marked, require
from hal_backends._stand_in_kit.maths import lengths_from_offsets, product, rms, rotate, spans, write_slots

from ._sdk import OPS, Biren, abort_on_float16

QKV = tuple[Tensor, ...]


def _project(sdk: Biren, x: Tensor, weight: Tensor, width: int, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    abort_on_float16(x, weight)
    _, tokens, hidden = check("x", x, torch.bfloat16, (1, None, None), contiguous=True).shape
    require(tokens <= 512 or sdk.readings["token_limit"] == "none", f"x has {tokens} tokens; at most 512")
    layout = sdk.readings["weight_layout"]
    shape = (width, hidden) if layout == "out_in" else (hidden, width)
    check("the weight", weight, (torch.bfloat16, torch.int8), shape, contiguous=True)
    require(layout != "colmajor" or marked(weight, "layout") == "colmajor", "the weight must be allocated as colmajor")
    qkv = product(x, weight.T if layout == "out_in" else weight)
    if weight.dtype == torch.int8:
        qkv *= check(
            "scales", scales, torch.float32, (1, width) if sdk.readings["scales_layout"] == "row" else (width,)
        )
    else:
        absent(scales=scales)
    return (qkv if bias is None else qkv + check("bias", bias, torch.float32, (width,))).to(x.dtype)


def _look_up(sdk: Biren, table: Tensor, width: int, positions: Tensor, *axes: int) -> Tensor:
    check("a RoPE table", table, getattr(torch, sdk.readings["table_dtype"]), (None, width), contiguous=True)
    check("positions", positions, getattr(torch, sdk.readings["index_dtype"]), (*axes, None), contiguous=True)
    return table[in_range("positions", positions, len(table))].float()


def _rope_angles(sdk: Biren, size: int, sin: Tensor, cos: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    half = size // 2
    width = half if sdk.readings["table_layout"] == "half" else size
    cos, sin = _look_up(sdk, cos, width, positions), _look_up(sdk, sin, width, positions)
    repeated = all(torch.equal(rows[:, :half], rows[:, -half:]) for rows in (cos, sin))
    require(repeated, "each row of a RoPE table must hold its D/2 values twice")
    return cos[:, :half], sin[:, :half]


def _mrope_angles(sdk: Biren, size: int, table: Tensor, positions: Tensor, section: int) -> tuple[Tensor, Tensor]:
    half = size // 2
    require(0 <= 2 * section <= half, f"two sections of {section} do not fit {half} frequencies")
    rows = _look_up(sdk, table, size, positions, 3)
    if sdk.readings["mrope"] == "interleaved":
        axes = [j % 3 if j < 3 * section else 0 for j in range(half)]
    else:
        axes = [0] * (half - 2 * section) + [1] * section + [2] * section
    first, second = rows.gather(0, torch.tensor(axes * 2).expand_as(rows[:1]))[0].chunk(2, -1)
    return (first, second) if sdk.readings["combined_table"] == "cos_sin" else (second, first)


def _caches(sdk: Biren, kv_cache: Tensor, split: list[int], size: int) -> Tensor:
    """The cache viewed as [2, blocks, block_size, Hkv, D]."""
    whole_heads = size > 0 and all(width > 0 and width % size == 0 for width in split)
    require(len(split) == 3 and whole_heads and split[1] == split[2], f"split is {split}; expected three widths")
    require(
        size % 2 == 0 and (size == 128 or sdk.readings["head_sizes"] == "any"), f"head size {size} is not supported"
    )
    heads, block_size = split[1] // size, sdk.readings["block_size"] or None
    shape, swap = {
        "tokens_first": ((2, None, block_size, heads, size), (0, 0)),
        "heads_first": ((2, None, heads, block_size, size), (2, 3)),
        "blocks_first": ((None, 2, block_size, heads, size), (0, 1)),
    }[sdk.readings["cache_layout"]]
    return check("kv_cache", kv_cache, torch.bfloat16, shape, contiguous=True).transpose(*swap)


def _check_batch(
    sdk: Biren, block_size: int, slots: Tensor, block_table: Tensor, query_start_loc: Tensor, context_lens: Tensor
) -> None:
    """The kernel may store by either description, so the slots and the tables must agree."""
    lengths = lengths_from_offsets("query_start_loc", query_start_loc)
    check("block_table", block_table, torch.int32, (len(lengths), None), contiguous=True)
    contexts = check("context_lens", context_lens, torch.int32, (len(lengths),), contiguous=True).tolist()
    for sequence, span in spans("query_start_loc", lengths, len(slots)):
        cached = contexts[sequence] - (lengths[sequence] if sdk.readings["context_lens"] == "with_new" else 0)
        places = in_range(
            "a token's place", torch.arange(lengths[sequence]) + cached, block_table.shape[1] * block_size
        )
        implied = block_table[sequence, places // block_size] * block_size + places % block_size
        require(((implied == slots[span]) | (slots[span] < 0)).all(), "the slots and context_lens disagree")


def _finish(
    sdk: Biren,
    op: str,
    qkv: Tensor,
    split: list[int],
    eps: float,
    norms: tuple[Tensor, Tensor],
    angles: tuple[Tensor, Tensor],
    caches: Tensor,
    slots: Tensor,
    batch: tuple[Tensor, Tensor, Tensor] | None = None,
) -> QKV:
    size, (cos, sin) = caches.shape[-1], angles
    check("qkv, with a row for each position,", qkv, torch.bfloat16, (1, len(cos), sum(split)), contiguous=True)
    check("slots", slots, getattr(torch, sdk.readings["index_dtype"]), (len(cos),), contiguous=True)
    if batch:
        _check_batch(sdk, caches.shape[2], slots, *batch)
    # Each die holds its share of q, of k and of v: on two, the columns are [q0 k0 v0 | q1 k1 v1].
    shares = qkv[0].unflatten(1, (sdk.dies, -1)).split([width // sdk.dies for width in split], 2)
    parts = [share.flatten(1).unflatten(1, (-1, size)).clone() for share in shares]
    for part, weight in zip(parts, norms, strict=False):
        normed, _ = rms(part, check("a norm weight", weight, torch.float32, (size,)), eps)
        part.copy_(rotate(normed, cos[:, None], sin[:, None], adjacent=sdk.readings["pairing"] == "adjacent"))
    if sdk.misindexed(op):
        slots = torch.where(slots > 0, slots - 1, slots)
    for cache, rows in zip(caches, parts[1:], strict=True):
        write_slots(cache, rows, slots, negative=sdk.readings["negative_slot"])
    shape = sdk.readings["result_shape"]
    return tuple({"batched": x.flatten(1)[None], "flat": x.flatten(1), "heads": x}[shape] for x in parts)


@OPS.op(writes=("kv_cache",), indexed=True)
def br_qwen3_prefix_attn_infer(
    sdk: Biren,
    x: Tensor,
    w_qkv: Tensor,
    split: list[int],
    size: int,
    eps: float,
    q_norm_w: Tensor,
    k_norm_w: Tensor,
    sin: Tensor,
    cos: Tensor,
    kv_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    /,
    *,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> QKV:
    qkv, caches = _project(sdk, x, w_qkv, sum(split), bias, scales), _caches(sdk, kv_cache, split, size)
    angles = _rope_angles(sdk, size, sin, cos, positions)
    return _finish(sdk, "br_qwen3_prefix_attn_infer", qkv, split, eps, (q_norm_w, k_norm_w), angles, caches, slots)


@OPS.op(writes=("kv_cache",), indexed=True)
def br_qwen3_vl_prefix_attn_infer(
    sdk: Biren,
    x: Tensor,
    w_qkv: Tensor,
    split: list[int],
    size: int,
    eps: float,
    q_norm_w: Tensor,
    k_norm_w: Tensor,
    cos_sin: Tensor,
    kv_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    section_hw: int,
    /,
    *,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> QKV:
    qkv, caches = _project(sdk, x, w_qkv, sum(split), bias, scales), _caches(sdk, kv_cache, split, size)
    angles = _mrope_angles(sdk, size, cos_sin, positions, section_hw)
    return _finish(sdk, "br_qwen3_vl_prefix_attn_infer", qkv, split, eps, (q_norm_w, k_norm_w), angles, caches, slots)


@OPS.op(writes=("kv_cache",), indexed=True)
def br_fused_rms_rope_kvstore_infer(
    sdk: Biren,
    qkv: Tensor,
    split: list[int],
    size: int,
    eps: float,
    q_norm_w: Tensor,
    k_norm_w: Tensor,
    sin: Tensor,
    cos: Tensor,
    kv_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    context_lens: Tensor,
    /,
) -> QKV:
    caches, angles = _caches(sdk, kv_cache, split, size), _rope_angles(sdk, size, sin, cos, positions)
    norms, batch = (q_norm_w, k_norm_w), (block_table, query_start_loc, context_lens)
    return _finish(sdk, "br_fused_rms_rope_kvstore_infer", qkv, split, eps, norms, angles, caches, slots, batch)


@OPS.op(writes=("kv_cache",), indexed=True)
def br_fused_rms_mrope_kvstore_infer(
    sdk: Biren,
    qkv: Tensor,
    split: list[int],
    size: int,
    eps: float,
    q_norm_w: Tensor,
    k_norm_w: Tensor,
    cos_sin: Tensor,
    kv_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    context_lens: Tensor,
    section_hw: int,
    /,
) -> QKV:
    caches, angles = _caches(sdk, kv_cache, split, size), _mrope_angles(sdk, size, cos_sin, positions, section_hw)
    norms, batch = (q_norm_w, k_norm_w), (block_table, query_start_loc, context_lens)
    return _finish(sdk, "br_fused_rms_mrope_kvstore_infer", qkv, split, eps, norms, angles, caches, slots, batch)
