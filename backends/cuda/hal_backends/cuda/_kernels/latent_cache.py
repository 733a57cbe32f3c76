"""A latent cache as the kernels take it: the two parts of its rows are the K and V of a cache with one head."""

from typing import Any

import torch
import triton
import triton.language as tl

from hal import LatentCache

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .cache import get, put
from .common import Block, Pointer, Scalar, dense_last
from .paging import row_slot


def cache_arguments(cache: LatentCache) -> dict[str, Any]:
    """By the names that every kernel gives them. `rotary` is None where rows have no such part."""
    sizes = cache.latent.shape[2], cache.rotary.shape[2]
    return {
        "latent": cache.latent,
        "rotary": cache.rotary if sizes[1] else None,
        "latent_scale": cache.latent_scale,
        "rotary_scale": cache.rotary_scale,
        "pages": cache.num_blocks,
        "LATENT_STRIDES": _strides(cache.latent, cache.latent_scale),
        "ROTARY_STRIDES": _strides(cache.rotary, cache.rotary_scale),
        "PAGE": cache.block_size,
        "LATENT": sizes[0],
        "ROTARY": sizes[1],
        "LATENT_DEPTH": max(16, power_of_two(sizes[0])),
        "ROTARY_DEPTH": max(16, power_of_two(sizes[1])),
    }


def _strides(part: torch.Tensor, scale: torch.Tensor | None) -> tuple[int, ...]:
    page, row, element = part.stride()
    return page, row, 0, element, *(() if scale is None else (*scale.stride(), 0))


@triton.jit
def put_part(
    part: Pointer,
    scales: Pointer,
    rows: Block,
    slot: Block,
    pages: Scalar,
    STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """`slot` is [rows, 1], and counts tokens."""
    ROWS: tl.constexpr = (PAGE + RATIO - 1) // RATIO
    row = row_slot(slot, PAGE, RATIO)
    put(part, scales, rows, row, pages.to(tl.int64) * ROWS, tl.zeros_like(slot), slot >= 0, STRIDES, ROWS, SIZE)


@triton.jit
def get_part(
    part: Pointer,
    scales: Pointer,
    page: Block,
    slot: Block,
    used: Block,
    STRIDES: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Block:
    """[rows, DEPTH], with zeros for rows that are not `used`. An fp8 cache's scale is left to the caller."""
    head = tl.full((), 0, tl.int32)
    rows = get(part, scales, page[:, None], slot[:, None], head, used[:, None], STRIDES, SIZE, DEPTH, DTYPE)
    if part.dtype.element_ty != DTYPE:
        # The compiler moves nothing past a sum. It would decode the rows anew for each product, and not prefetch them.
        rows = tl.sum(rows.to(tl.float32)[:, :, None], 2).to(DTYPE)
    return rows


@triton.jit(do_not_specialize=["tokens", "pages"])
def _store_rows(
    new: Pointer,
    slots: Pointer,
    tokens: Scalar,
    new_stride: Scalar,
    latent: Pointer,
    rotary: Pointer,
    latent_scale: Pointer,
    rotary_scale: Pointer,
    pages: Scalar,
    LATENT_STRIDES: tl.constexpr,
    ROTARY_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    LATENT_DEPTH: tl.constexpr,
    ROTARY_DEPTH: tl.constexpr,
    RATIO: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slot = tl.load(slots + token, mask=token < tokens, other=-1)
    dim = tl.arange(0, LATENT_DEPTH)[None, :]
    rows = tl.load(new + token * new_stride + dim, mask=(slot >= 0) & (dim < LATENT))
    put_part(latent, latent_scale, rows, slot, pages, LATENT_STRIDES, PAGE, RATIO, LATENT)
    if rotary is not None:
        dim = tl.arange(0, ROTARY_DEPTH)[None, :]
        rows = tl.load(new + token * new_stride + LATENT + dim, mask=(slot >= 0) & (dim < ROTARY))
        put_part(rotary, rotary_scale, rows, slot, pages, ROTARY_STRIDES, PAGE, RATIO, ROTARY)


def store_rows(gpu: Gpu, new: torch.Tensor, cache: LatentCache, slots: torch.Tensor) -> None:
    new, arguments = dense_last(new), cache_arguments(cache)
    rows = cdiv(2048, arguments["LATENT_DEPTH"])
    gpu.launch(
        _store_rows, (cdiv(len(slots), rows),), new, slots, len(slots), new.stride(0),
        **arguments, RATIO=cache.pool_ratio, ROWS=rows, num_warps=4,
    )  # fmt: skip
