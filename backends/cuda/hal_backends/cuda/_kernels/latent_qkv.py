"""The norms, RoPE and the store of latent attention's front end, in one launch."""

import torch
import triton
import triton.language as tl

from hal import LatentCache, LatentQKVSpec

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Pointer, Scalar, dense_last
from .latent_cache import cache_arguments, put_part
from .rotation import Rotation, rotate, rotation_arguments


@triton.jit(do_not_specialize=["heads", "position_stride", "pages"])
def _rotate_and_store_latent(
    q: Pointer,
    kv: Pointer,
    norm: Pointer,
    slots: Pointer,
    positions: Pointer,
    q_out: Pointer,
    heads: Scalar,
    position_stride: Scalar,
    q_stride: Scalar,
    kv_stride: Scalar,
    eps: Scalar,
    frequencies: Pointer,
    factor: Scalar,
    latent: Pointer,
    rotary: Pointer,
    latent_scale: Pointer,
    rotary_scale: Pointer,
    pages: Scalar,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    LATENT_STRIDES: tl.constexpr,
    ROTARY_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    LATENT_DEPTH: tl.constexpr,
    ROTARY_DEPTH: tl.constexpr,
    QUERY_NORM: tl.constexpr,
    KEPT: tl.constexpr,
    KEPT_DEPTH: tl.constexpr,
    TURNED_DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A token's last program stores its row. Of a query, KEPT elements stay and the other 2 * PAIRS turn."""
    DTYPE: tl.constexpr = q_out.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    position = positions + token * position_stride
    if tl.program_id(1) * ROWS < heads:
        HEAD: tl.constexpr = KEPT + 2 * PAIRS
        head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        source, target = q + token * q_stride + head * HEAD, q_out + (token * heads + head) * HEAD
        first, second = tl.arange(0, KEPT_DEPTH)[None, :], KEPT + tl.arange(0, TURNED_DEPTH)[None, :]
        kept = tl.load(source + first, mask=(head < heads) & (first < KEPT), other=0.0).to(tl.float32)
        turned = tl.load(source + second, mask=(head < heads) & (second < HEAD), other=0.0).to(tl.float32)
        if QUERY_NORM:
            scale = tl.rsqrt((tl.sum(kept * kept, 1) + tl.sum(turned * turned, 1)) / HEAD + eps)[:, None]
            kept, turned = kept * scale, turned * scale
        tl.store(target + first, kept.to(DTYPE), mask=(head < heads) & (first < KEPT))
        if frequencies is not None:
            turned = rotate(turned, position, None, 0, 0, frequencies, factor, 0, PAIRS, ADJACENT)
            tl.store(target + second, turned.to(DTYPE), mask=(head < heads) & (second < HEAD))
    else:
        slot = tl.load(slots + token + tl.zeros((1, 1), tl.int32))
        dim = tl.arange(0, LATENT_DEPTH)[None, :]
        row = tl.load(kv + token * kv_stride + dim, mask=dim < LATENT, other=0.0).to(tl.float32)
        row *= tl.rsqrt(tl.sum(row * row, 1) / LATENT + eps)[:, None]
        row *= tl.load(norm + dim, mask=dim < LATENT, other=0.0)
        if frequencies is not None and rotary is None:
            row = rotate(row, position, None, 0, 0, frequencies, factor, LATENT - 2 * PAIRS, PAIRS, ADJACENT)
        put_part(latent, latent_scale, row.to(DTYPE), slot, pages, LATENT_STRIDES, PAGE, 1, LATENT)
        if rotary is not None:
            dim = tl.arange(0, ROTARY_DEPTH)[None, :]
            row = tl.load(kv + token * kv_stride + LATENT + dim, mask=dim < ROTARY, other=0.0).to(tl.float32)
            if frequencies is not None:
                row = rotate(row, position, None, 0, 0, frequencies, factor, 0, PAIRS, ADJACENT)
            put_part(rotary, rotary_scale, row.to(DTYPE), slot, pages, ROTARY_STRIDES, PAGE, 1, ROTARY)


def rotate_and_store_latent(
    gpu: Gpu,
    spec: LatentQKVSpec,
    q: torch.Tensor,
    kv: torch.Tensor,
    cache: LatentCache,
    slots: torch.Tensor,
    positions: torch.Tensor,
    norm: torch.Tensor,
    rotation: Rotation | None,
) -> torch.Tensor:
    """Writes the rows to the cache and returns the queries, [T, heads, query size]."""
    q, kv, heads, size = dense_last(q), dense_last(kv), spec.attention.num_heads, spec.attention.query_dim
    out = gpu.empty(len(q), heads, size, dtype=q.dtype)
    kept = size - spec.rotated_dim
    rows = min(cdiv(2048, power_of_two(max(kept, spec.rotated_dim))), 16)
    gpu.launch(
        _rotate_and_store_latent, (len(q), cdiv(heads, rows) + 1), q, kv, norm, slots, positions, out,
        heads, positions.stride(-1), q.stride(0), kv.stride(0), float(spec.eps),
        **rotation_arguments(rotation), **cache_arguments(cache), QUERY_NORM=spec.query_norm,
        KEPT=kept, KEPT_DEPTH=power_of_two(kept), TURNED_DEPTH=power_of_two(spec.rotated_dim), ROWS=rows,
        num_warps=2, maxnreg=168,
    )  # fmt: skip
    return out
