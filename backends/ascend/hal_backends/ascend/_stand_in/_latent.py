"""What comes before and after latent attention: its rotation, its cache stores, and the merge of partial results."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import FLOAT, HALF, check, garbage, one_of, require
from hal_backends._stand_in_kit.maths import product, rms, rotate_widened

from ._attention import LATENT, LATENT_HEADS, ROTARY
from ._formats import is_nz, retile
from ._layers import store_rows
from ._sdk import EXCEPT_310P, OPS, Ascend
from ._wheels import since

_PROLOG_HIDDEN_SIZES = (*range(1024, 8193, 1024), 7680)


def _regroup_and_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Even channels move to the front and odd ones behind, where they stay. The two halves are then turned."""
    return rotate_widened(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin, adjacent=False).to(x.dtype)


def _paged_caches(dtype: torch.dtype, latent: tuple[str, Tensor], rotary: tuple[str, Tensor]) -> int:
    """Checks both, and returns the block size."""
    blocks, size = check(*latent, dtype, (None, None, 1, LATENT), contiguous=True).shape[:2]
    check(*rotary, dtype, (blocks, size, 1, ROTARY), contiguous=True)
    return size


@OPS.op(chips=EXCEPT_310P)
def npu_interleave_rope(sdk: Ascend, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    batch, _, tokens, _ = check("x", x, HALF, (None, None, None, ROTARY), contiguous=True).shape
    check("cos", cos, x.dtype, (batch, 1, None, ROTARY), contiguous=True)
    check("sin", sin, x.dtype, cos.shape, contiguous=True)
    one_of("the third axis of cos", cos.shape[2], (1, tokens))
    return _regroup_and_rotate(x, cos, sin)


@OPS.op(chips=EXCEPT_310P, writes=("k_cache", "ckv_cache"), indexed=True)
def npu_kv_rmsnorm_rope_cache(
    sdk: Ascend,
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, _, tokens, _ = check("kv", kv, HALF, (None, 1, None, LATENT + ROTARY)).shape
    check("gamma", gamma, kv.dtype, (LATENT,))
    check("cos", cos, kv.dtype, (batch, 1, tokens, ROTARY))
    check("sin", sin, kv.dtype, cos.shape)
    one_of("cache_mode, for a paged cache,", cache_mode, ("PA", "PA_BNSD"))
    check("index", index, torch.int64, (batch * tokens,))
    _paged_caches(kv.dtype, ("ckv_cache", ckv_cache), ("k_cache", k_cache))
    latent = rms(kv[..., :LATENT], gamma, epsilon)[0].to(kv.dtype)
    rotary = _regroup_and_rotate(kv[..., LATENT:], cos, sin)
    for cache, rows in ((ckv_cache, latent), (k_cache, rotary)):
        store_rows(sdk, "npu_kv_rmsnorm_rope_cache", cache, rows.flatten(0, 2)[:, None], index)
    if not is_output_kv:
        rotary, latent = garbage(rotary.shape, kv.dtype), garbage(latent.shape, kv.dtype)
    return k_cache, ckv_cache, rotary, latent


def _project(x: Tensor, name: str, weight: Tensor, width: int) -> Tensor:
    check(name, weight, x.dtype, (x.shape[-1], width), contiguous=True)
    require(is_nz(weight), f"{name} must be NZ")
    return product(x, retile(weight)).to(x.dtype)


@OPS.op(chips=EXCEPT_310P, versions=since("2.9.0"), writes=("kv_cache", "kr_cache"), indexed=True)
def npu_mla_prolog_v3(
    sdk: Ascend,
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    dtype = torch.bfloat16
    tokens, hidden = check("token_x", token_x, dtype, (None, None), contiguous=True).shape
    heads, size, _ = check("weight_uk", weight_uk, dtype, (None, None, LATENT), contiguous=True).shape
    rank = len(check("rmsnorm_gamma_cq", rmsnorm_gamma_cq, dtype, (None,), contiguous=True))
    one_of("the hidden size", hidden, _PROLOG_HIDDEN_SIZES)
    one_of("the query's rank", rank, (1536, 2048))
    one_of("the head count", heads, LATENT_HEADS)
    one_of("the head size", size, (128, 192))
    one_of("cache_mode", cache_mode, ("PA_BSND",))
    check("rmsnorm_gamma_ckv", rmsnorm_gamma_ckv, dtype, (LATENT,), contiguous=True)
    sin = check("rope_sin", rope_sin, dtype, (tokens, ROTARY), contiguous=True)[:, None]
    cos = check("rope_cos", rope_cos, dtype, (tokens, ROTARY), contiguous=True)[:, None]
    slots = check("cache_index", cache_index, torch.int64, (tokens,), contiguous=True)
    block_size = _paged_caches(dtype, ("kv_cache", kv_cache), ("kr_cache", kr_cache))
    require(block_size % 16 == 0 and block_size <= 1024, "the block size must be a multiple of 16 up to 1024")

    compressed = rms(_project(token_x, "weight_dq", weight_dq, rank), rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0].to(dtype)
    query = _project(compressed, "weight_uq_qr", weight_uq_qr, heads * (size + ROTARY)).unflatten(1, (heads, -1))
    absorbed = torch.einsum("tnd,ndl->tnl", query[..., :size].float(), weight_uk.float()).to(dtype).contiguous()
    kv = _project(token_x, "weight_dkv_kr", weight_dkv_kr, LATENT + ROTARY)[:, None]
    latent = rms(kv[..., :LATENT], rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)[0].to(dtype)
    for cache, rows in ((kv_cache, latent), (kr_cache, _regroup_and_rotate(kv[..., LATENT:], cos, sin))):
        store_rows(sdk, "npu_mla_prolog_v3", cache, rows, slots)
    return (
        absorbed,
        _regroup_and_rotate(query[..., size:], cos, sin),
        torch.empty(0),
        compressed if query_norm_flag else torch.empty(0, dtype=dtype),
        torch.empty(0),
    )


@OPS.op(chips=EXCEPT_310P)
def npu_attention_update(
    sdk: Ascend, lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    require(1 <= len(lse) == len(local_out) <= 16, "lse and local_out need one entry a part, for up to 16")
    one_of("update_type", update_type, (0, 1))
    first = check("local_out", local_out[0], FLOAT, (None, None))
    require(first.shape[1] % 8 == 0 and 8 <= first.shape[1] <= 512, "the head size must be a multiple of 8 up to 512")
    totals = torch.stack([check("lse", each, torch.float32, first.shape[:1]) for each in lse])
    parts = torch.stack([check("local_out", each, first.dtype, first.shape) for each in local_out])
    merged = (parts * totals.softmax(0)[..., None]).sum(0).to(first.dtype)
    return merged, totals.logsumexp(0) if update_type else garbage(first.shape[:1], torch.float32)
