"""QK-norm, RoPE or M-RoPE, and the KV store in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hal import QueryTemperature

from .._cache import Cache
from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .cache import put
from .common import Pointer, Scalar, dense_last
from .rotation import Rotation, rotate


class HeadNorm(NamedTuple):
    q_weight: torch.Tensor
    k_weight: torch.Tensor
    eps: float
    offset: float = 0.0
    across_heads: bool = False
    norms_values: bool = False


@triton.jit(
    do_not_specialize=[
        "q_heads",
        "kv_heads",
        "slot_count",
        "position_stride",
        "axis_stride",
        "period",
        "position_offset",
    ]
)
def _rotate_and_store(
    qkv: Pointer,
    q_out: Pointer,
    k: Pointer,
    v: Pointer,
    k_scale: Pointer,
    v_scale: Pointer,
    slots: Pointer,
    positions: Pointer,
    frequencies: Pointer,
    axes: Pointer,
    q_weight: Pointer,
    k_weight: Pointer,
    q_heads: Scalar,
    kv_heads: Scalar,
    slot_count: Scalar,
    position_stride: Scalar,
    axis_stride: Scalar,
    qkv_stride: Scalar,
    factor: Scalar,
    eps: Scalar,
    offset: Scalar,
    strength: Scalar,
    period: Scalar,
    position_offset: Scalar,
    ACROSS_HEADS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    ADJACENT: tl.constexpr,
    PAIRS: tl.constexpr,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    q_tiles = (q_heads + ROWS - 1) // ROWS
    is_q = tl.program_id(1) < q_tiles
    heads = tl.where(is_q, q_heads, kv_heads)
    head = (tl.program_id(1) - tl.where(is_q, 0, q_tiles)) * ROWS + tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, DEPTH)
    inside = (head < heads) & (dim < HEAD)[None, :]
    element = head * HEAD + dim[None, :]
    source = qkv + token * qkv_stride + tl.where(is_q, 0, q_heads) * HEAD
    x = tl.load(source + element, mask=inside, other=0.0).to(tl.float32)

    if q_weight is not None:
        weight = tl.where(is_q, q_weight, k_weight)
        if ACROSS_HEADS:
            squares = tl.zeros((ROWS * DEPTH,), tl.float32)
            for first in range(0, heads * HEAD, ROWS * DEPTH):
                index = first + tl.arange(0, ROWS * DEPTH)
                part = tl.load(source + index, mask=index < heads * HEAD, other=0.0).to(tl.float32)
                squares += part * part
            x *= tl.rsqrt(tl.sum(squares, 0) / (heads * HEAD) + eps)
            x *= offset + tl.load(weight + element, mask=inside, other=0.0)
        else:
            x *= tl.rsqrt(tl.sum(x * x, 1) / HEAD + eps)[:, None]
            x *= offset + tl.load(weight + dim, mask=dim < HEAD, other=0.0)[None, :]

    if frequencies is not None:
        where = positions + token * position_stride
        x = rotate(x, where, axes, axis_stride, 0, frequencies, factor, 0, PAIRS, ADJACENT)

    if strength is not None:
        steps = (tl.load(positions + token * position_stride) + position_offset) // period
        x *= tl.where(is_q, 1.0 + strength * tl.log(1.0 + steps.to(tl.float32)), 1.0)

    result = x.to(q_out.dtype.element_ty)
    if is_q:
        tl.store(q_out + token * q_heads * HEAD + element, result, mask=inside)
    else:
        slot = tl.load(slots + token)
        value_dim = tl.arange(0, VALUE_DEPTH)[None, :]
        first_value = source if KEYS_AS_VALUES else source + kv_heads * HEAD
        values = tl.load(first_value + head * VALUE + value_dim, mask=(head < heads) & (value_dim < VALUE), other=0.0)
        if NORMS_VALUES:
            wide = values.to(tl.float32)
            values = (wide * tl.rsqrt(tl.sum(wide * wide, 1) / VALUE + eps)[:, None]).to(values.dtype)
        put(k, k_scale, result, slot, slot_count, head, head < heads, K_STRIDES, PAGE, HEAD)
        put(v, v_scale, values, slot, slot_count, head, head < heads, V_STRIDES, PAGE, VALUE)


def rotate_and_store(
    gpu: Gpu,
    qkv: torch.Tensor,
    cache: Cache,
    slots: torch.Tensor,
    positions: torch.Tensor,
    rotation: Rotation | None,
    norm: HeadNorm | None,
    temperature: QueryTemperature | None = None,
    keys_as_values: bool = False,
) -> torch.Tensor:
    """Writes the keys and values to the cache and returns the queries, [T, heads, D]."""
    qkv = dense_last(qkv)
    pages, page_size, kv_heads, head_dim = cache.k.shape
    value_width = 0 if keys_as_values else kv_heads * cache.v.shape[3]
    tokens, q_heads = len(qkv), (qkv.shape[1] - value_width) // head_dim - kv_heads
    q = gpu.empty(tokens, q_heads, head_dim, dtype=qkv.dtype)
    frequencies, axes, factor, adjacent = rotation or (None, None, 1.0, False)
    q_weight, k_weight, eps, offset, across_heads, norms_values = norm or (None, None, 0.0, 0.0, False, False)
    tempering = (temperature.strength, temperature.period, temperature.offset) if temperature else (None,) * 3
    depth, value_depth = power_of_two(head_dim), power_of_two(cache.v.shape[3])
    # Every thread evaluates the sines for its own columns. Two warps with many rows each share that work best.
    rows = max(1, min(2048 // max(depth, value_depth), 16))
    gpu.launch(
        _rotate_and_store, (tokens, cdiv(q_heads, rows) + cdiv(kv_heads, rows)),
        qkv, q, *cache, slots, positions, frequencies, axes if positions.dim() == 2 else None,
        q_weight, k_weight, q_heads, kv_heads, pages * page_size, positions.stride(-1), positions.stride(0),
        qkv.stride(0), float(factor), float(eps), float(offset), *tempering,
        ACROSS_HEADS=across_heads, NORMS_VALUES=norms_values, KEYS_AS_VALUES=keys_as_values,
        ADJACENT=adjacent, PAIRS=0 if frequencies is None else len(frequencies),
        **cache.layout(), ROWS=rows, DEPTH=depth, VALUE_DEPTH=value_depth, num_warps=2,
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["tokens", "heads", "slot_count"])
def _store(
    new_k: Pointer,
    new_v: Pointer,
    k: Pointer,
    v: Pointer,
    k_scale: Pointer,
    v_scale: Pointer,
    slots: Pointer,
    tokens: Scalar,
    heads: Scalar,
    slot_count: Scalar,
    k_token_stride: Scalar,
    k_head_stride: Scalar,
    v_token_stride: Scalar,
    v_head_stride: Scalar,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
) -> None:
    row, dim = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    token, head = row // heads, row % heads
    inside = (token < tokens) & (dim < HEAD)
    slot = tl.load(slots + token, mask=token < tokens, other=-1)
    keys = tl.load(new_k + token * k_token_stride + head * k_head_stride + dim, mask=inside)
    dim = tl.arange(0, VALUE_DEPTH)[None, :]
    values = tl.load(new_v + token * v_token_stride + head * v_head_stride + dim, mask=(token < tokens) & (dim < VALUE))
    put(k, k_scale, keys, slot, slot_count, head, token < tokens, K_STRIDES, PAGE, HEAD)
    put(v, v_scale, values, slot, slot_count, head, token < tokens, V_STRIDES, PAGE, VALUE)


def store(gpu: Gpu, new_k: torch.Tensor, new_v: torch.Tensor, cache: Cache, slots: torch.Tensor) -> None:
    """The KV store alone, for keys and values of [T, KV heads, D]."""
    new_k, new_v = dense_last(new_k), dense_last(new_v)
    pages, page_size, heads, head_dim = cache.k.shape
    depth, value_depth = power_of_two(head_dim), power_of_two(cache.v.shape[3])
    rows = min(2048 // max(depth, value_depth), 128)
    gpu.launch(
        _store, (cdiv(len(slots) * heads, rows),), new_k, new_v, *cache, slots, len(slots), heads, pages * page_size,
        *new_k.stride()[:2], *new_v.stride()[:2],
        **cache.layout(), ROWS=rows, DEPTH=depth, VALUE_DEPTH=value_depth, num_warps=4,
    )  # fmt: skip
