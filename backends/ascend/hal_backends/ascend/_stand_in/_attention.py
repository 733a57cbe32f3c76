"""Fused attention, and ATB's paged decode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, SdkError, check, deliver, garbage, mark, marked, one_of, require
from hal_backends._stand_in_kit.maths import attend, band, differences, read_pages, spans

from ._layers import by_token
from ._sdk import EXCEPT_310P, OPS, Ascend

LATENT, ROTARY = 512, 64
LATENT_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
_PLAIN_LAYOUTS = ("TND", "BSH", "BSND", "BNSD")
# After the underscore comes the layout of the result.
_HEAD_MAJOR_RESULTS = ("TND_NTD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD")
_UNBOUNDED = 2147483647
_MASK_DTYPES = (torch.bool, torch.int8, torch.uint8)
_WORKSPACE_BYTES = 512
_TND_HEAD_DIMS = {
    "up_to_256": range(16, 257, 16),
    "128_192": (128, 192),
    "64_128_192": (64, 128, 192),
    "not_128": (192,),
}
_V2_KEYWORDS = {
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "return_softmax_lse": "softmax_lse_flag",
}


def _token_major(name: str, x: Tensor, layout: str, heads: int) -> Tensor:
    """`x` as [..., tokens, heads, D]."""
    if layout == "BSH":
        require(x.dim() == 3 and x.shape[2] % heads == 0, f"{name} must be 3-D, with {heads} heads in its last axis")
        return x.unflatten(2, (heads, -1))
    if layout == "BNSD":
        return check(name, x, x.dtype, (None, heads, None, None)).transpose(1, 2)
    return check(name, x, x.dtype, (None, heads, None) if layout == "TND" else (None, None, heads, None))


def _check_mask(mask: Tensor | None, sparse_mode: int) -> None:
    one_of("sparse_mode", sparse_mode, (0, 1, 2, 3, 4))
    if sparse_mode >= 2:
        mask = check("atten_mask", mask, _MASK_DTYPES, (2048, 2048), contiguous=True)
        # Comparing four million entries at every call would dominate the run time.
        if not marked(mask, "causal"):
            expected = torch.ones(2048, 2048, dtype=torch.bool).triu_(1)
            require(torch.equal(mask.bool(), expected), "atten_mask must be nonzero strictly above the diagonal")
            mark(mask, "causal", True)
    elif mask is not None or sparse_mode == 1:
        check("atten_mask", mask, _MASK_DTYPES, contiguous=True)


def _full_mask(mask: Tensor, sequence: int, queries: int, keys: int) -> Tensor:
    require(mask.dim() >= 2 and mask.shape[-2] >= queries and mask.shape[-1] >= keys, "atten_mask is too small")
    masks = mask.reshape(-1, *mask.shape[-2:])
    return masks[sequence if len(masks) > 1 else 0, :queries, :keys].bool()


def _check_head_sizes(sdk: Ascend, q: Tensor, k: Tensor, v: Tensor, *, packed: bool, paged: bool, rope: bool) -> None:
    size, heads, kv_heads = q.shape[-1], q.shape[-2], k.shape[-2]
    require(k.shape[-1] == size, f"the head size is {size} in query and {k.shape[-1]} in key")
    narrower = packed and not paged and (size, v.shape[-1]) == (192, 128)
    require(k.shape[:-1] == v.shape[:-1] and (v.shape[-1] == size or narrower), "value must have key's shape")
    if rope:
        one_of("the head size, with query_rope,", size, (128, LATENT))
    else:
        sizes = _TND_HEAD_DIMS[sdk.readings["tnd_head_dims"]] if packed else range(16, 513, 16)
        require(size in sizes, f"head size {size} is not supported in this layout (561002)")
    if rope and size == LATENT:
        require(heads in LATENT_HEADS and kv_heads == 1, "a latent needs one KV head, and a power of two up to 128")
    else:
        shared = heads % kv_heads == 0 and heads // kv_heads <= 64
        require(heads <= 256 and shared, "at most 256 heads, and a whole number up to 64 for each KV head")


def _rotary_part(name: str, part: Tensor | None, whole: Tensor, layout: str, heads: int) -> Tensor:
    """`part` as [..., tokens, heads, 64], to go with the token-major `whole`."""
    view = _token_major(name, check(name, part, whole.dtype, contiguous=True), layout, heads)
    return check(name, view, whole.dtype, (*whole.shape[:-1], ROTARY))


def _in_layout(out: Tensor, layout: str) -> Tensor:
    """From [..., tokens, heads, D]."""
    if layout == "BSH":
        return out.flatten(2)
    return out.movedim(-2, {"BNSD": 1, "NBSD": 0, "NTD": 0}.get(layout, -2)).contiguous()


def _fused(
    sdk: Ascend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    misaligned: bool,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: list[int] | None = None,
    actual_seq_lengths_kv: list[int] | None = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _UNBOUNDED,
    next_tokens: int = _UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    one_of("input_layout", input_layout, (*_PLAIN_LAYOUTS, *_HEAD_MAJOR_RESULTS))
    input_layout, _, result_layout = input_layout.partition("_")
    check("query", query, HALF, contiguous=True)
    check("key", key, query.dtype, contiguous=True)
    check("value", value, query.dtype, contiguous=True)
    _check_mask(atten_mask, sparse_mode)
    require(sparse_mode == 4 or pre_tokens == _UNBOUNDED, "pre_tokens needs sparse_mode=4")
    kv_heads, packed, paged = num_key_value_heads or num_heads, input_layout == "TND", block_table is not None
    q = _token_major("query", query, input_layout, num_heads)
    key_layout = ("BSH" if key.dim() == 3 else "BNSD") if paged else input_layout
    require(key_layout != "BNSD" or input_layout in ("BNSD", "TND"), f"with {input_layout}, a paged cache must be 3-D")
    k, v = (_token_major("key", x, key_layout, kv_heads) for x in (key, value))
    rope = query_rope is not None or key_rope is not None
    _check_head_sizes(sdk, q, k, v, packed=packed, paged=paged, rope=rope)
    latent, key_parts = rope and q.shape[-1] == LATENT, [k]
    require(latent or not result_layout, "a head-major result is for latent attention only")
    require(not latent or sparse_mode in (0, 3, 4), "a latent needs sparse_mode 0, 3 or 4")
    if rope:
        key_parts.append(_rotary_part("key_rope", key_rope, k, key_layout, kv_heads))
        q = torch.cat([q, _rotary_part("query_rope", query_rope, q, input_layout, num_heads)], -1)

    if packed:
        if actual_seq_lengths is None or actual_seq_lengths_kv is None:
            raise SdkError("TND needs actual_seq_lengths and actual_seq_lengths_kv")
        q_lens = differences(actual_seq_lengths)
        cumulative = not paged or (not latent and sdk.readings["paged_kv_lengths"] == "cumulative")
        kv_lens = differences(actual_seq_lengths_kv) if cumulative else list(actual_seq_lengths_kv)
        q_rows: dict[int, Any] = dict(spans("actual_seq_lengths", q_lens, len(q), exact=True))
    else:
        require(actual_seq_lengths_kv or not paged, "a block table needs actual_seq_lengths_kv")
        q_lens, kv_lens = actual_seq_lengths or [q.shape[1]] * len(q), actual_seq_lengths_kv or [k.shape[1]] * len(q)
        require(len(q_lens) == len(q) and max(q_lens) <= q.shape[1], "actual_seq_lengths does not fit the query")
        require(paged or (len(k) == len(q) and max(kv_lens) <= k.shape[1]), "the KV lengths do not fit the key")
        q_rows = {sequence: (sequence, slice(length)) for sequence, length in enumerate(q_lens) if length}
    require(0 < len(q_lens) == len(kv_lens) <= 4096, "both length lists need one entry a sequence, for up to 4096")
    require(min(kv_lens) >= 0 and (max(q_lens) > 1 or max(kv_lens) <= 262144), "a KV length is outside [0, 262144]")
    require(sdk.readings["empty_sequence"] == "allowed" or min(*q_lens, *kv_lens) > 0, "a sequence is empty")
    if latent and (result_layout == "NBSD" or not sdk.at_least("2.9.0.post2")):
        require(max(q_lens) <= 16, "at most 16 queries a sequence")
    if paged:
        pages = latent or not packed or sdk.readings["tnd_paging"] == "supported"
        require(pages, "TND does not take a block table (561002)")
        check("block_table", block_table, torch.int32, (len(q_lens), None), contiguous=True)
        require(block_size == k.shape[1], f"block_size is {block_size}; the cache's is {k.shape[1]}")
        fine = latent or (sdk.readings["block_sizes"] == "multiples_of_16" if packed else q.shape[1] == 1)
        step, most = (16, 1024 if packed or latent else 512) if fine else (128, 512)
        require(block_size % step == 0 and block_size <= most, f"block_size must be a multiple of {step} up to {most}")
    elif packed:
        kv_rows = dict(spans("actual_seq_lengths_kv", kv_lens, len(k), exact=True))

    out, lse = garbage((*q.shape[:-1], v.shape[-1]), query.dtype), garbage((*q.shape[:-1], 1), torch.float32)
    for sequence, rows in q_rows.items():
        queries, length = q_lens[sequence], kv_lens[sequence]
        if block_table is not None:
            *parts, values = (read_pages(x, block_table[sequence], length) for x in (*key_parts, v))
        else:
            where = kv_rows.get(sequence, slice(0)) if packed else (sequence, slice(length))
            *parts, values = (x[where] for x in (*key_parts, v))
        hidden = None
        if sparse_mode >= 2:
            left = pre_tokens - (sdk.readings["window_band"] == "exclusive") if sparse_mode == 4 else None
            right = next_tokens if sparse_mode == 4 else 0
            hidden = band(queries, length, left, right, top_left=(sparse_mode == 2) != misaligned)
        elif atten_mask is not None:
            hidden = _full_mask(atten_mask, sequence, queries, length)
        out[rows], lse[..., 0][rows] = attend(q[rows], torch.cat(parts, -1), values, scale, hidden, sinks=sinks)
    result = _in_layout(out, result_layout or input_layout)
    if not softmax_lse_flag:
        return result, garbage((0,), torch.float32)
    return result, lse if packed else lse.transpose(1, 2).contiguous()


@OPS.op(chips=EXCEPT_310P, indexed=True)
def npu_fused_infer_attention_score(
    sdk: Ascend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: list[int] | None = None,
    actual_seq_lengths_kv: list[int] | None = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _UNBOUNDED,
    next_tokens: int = _UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    options = {name: given for name, given in locals().items() if name in (_fused.__kwdefaults__ or ())}
    latent = query_rope is not None and query.shape[-1] * ROTARY == query_rope.shape[-1] * LATENT
    require(not (latent and softmax_lse_flag), "for a latent, only the v2 op returns the log-sum-exp")
    return _fused(sdk, query, key, value, None, sdk.misindexed("npu_fused_infer_attention_score"), **options)


@OPS.op("npu_fused_infer_attention_score.out", chips=EXCEPT_310P, writes=("out",))
def _fused_into(
    sdk: Ascend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    workspace: Tensor | None = None,
    out: list[Tensor],
    **options: Any,
) -> tuple[Tensor, Tensor]:
    require(len(out) == 2, "out must be [out, lse]")
    require(workspace is None or workspace.nbytes >= _WORKSPACE_BYTES, "the workspace is too small")
    result, lse = npu_fused_infer_attention_score(sdk, query, key, value, **options)
    return deliver("out", result, out[0]), deliver("lse", lse, out[1]) if options.get("softmax_lse_flag") else out[1]


@OPS.op(chips=EXCEPT_310P)
def _npu_fused_infer_attention_score_get_max_workspace(
    sdk: Ascend, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    for name in options:
        one_of("a keyword", name, list(_fused.__kwdefaults__ or ()))
    return garbage((_WORKSPACE_BYTES,), torch.uint8)


@OPS.op(chips=EXCEPT_310P, indexed=True)
def npu_fused_infer_attention_score_v2(
    sdk: Ascend, query: Tensor, key: Tensor, value: Tensor, *, learnable_sink: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    for name in options:
        if name in _V2_KEYWORDS.values():
            raise TypeError(f"npu_fused_infer_attention_score_v2(): got an unexpected keyword argument {name!r}")
    options = {_V2_KEYWORDS.get(name, name): given for name, given in options.items()}
    if learnable_sink is not None:
        check("learnable_sink", learnable_sink, query.dtype, (options.get("num_heads", 1),))
        require(options.get("input_layout") == "TND" and query.shape[-1] <= 128, "sinks need TND, and heads up to 128")
    misaligned = sdk.misindexed("npu_fused_infer_attention_score_v2")
    return _fused(sdk, query, key, value, learnable_sink, misaligned, **options)


@OPS.op(writes=("out",))
def _npu_paged_attention(
    sdk: Ascend,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,
) -> None:
    sequences, _, size = check("query", query, HALF, (None, num_heads, None)).shape
    require(num_heads % num_kv_heads == 0, "num_heads must be a multiple of num_kv_heads")
    caches = [by_token(sdk, "a cache", cache, query.dtype, num_kv_heads, size) for cache in (key_cache, value_cache)]
    check("block_table", block_table, torch.int32, (sequences, None))
    check("out", out, query.dtype, query.shape)
    for row, length in enumerate(check("context_lens", context_lens, torch.int32, (sequences,)).tolist()):
        require(length or sdk.readings["empty_sequence"] == "allowed", "a sequence is empty")
        keys, values = (read_pages(x, block_table[row], length).reshape(length, num_kv_heads, size) for x in caches)
        out[row] = attend(query[row, None], keys, values, scale_value)[0][0]
