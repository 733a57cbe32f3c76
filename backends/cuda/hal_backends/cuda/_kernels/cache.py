"""Reading and writing rows of K or V. Bytes are e4m3 under a scale for each head; int8 has one for each row."""

import triton
import triton.language as tl

from .codes import decode_e4m3, decode_int8, encode_e4m3, encode_int8, magnitude
from .common import Block, Pointer, Scalar


@triton.jit
def _offset(page: Block, slot: Block, head: Block, dim: Block, STRIDES: tl.constexpr) -> Block:
    """Where an element of K or V lies. The strides are constants, so the usual layouts cost a few shifts."""
    row = page.to(tl.int64) * STRIDES[0] + slot.to(tl.int64) * STRIDES[1] + head.to(tl.int64) * STRIDES[2]
    return row + dim.to(tl.int64) * STRIDES[3]


@triton.jit
def _row_scale_offset(page: Block, slot: Block, head: Block, STRIDES: tl.constexpr) -> Block:
    return page.to(tl.int64) * STRIDES[4] + slot.to(tl.int64) * STRIDES[5] + head.to(tl.int64) * STRIDES[6]


@triton.jit
def head_scale(scales: Pointer, head: Block, wanted: Block, STRIDES: tl.constexpr) -> Block:
    return tl.load(scales + head * STRIDES[4], mask=wanted, other=1.0)


@triton.jit
def get(
    cache: Pointer,
    scales: Pointer,
    page: Block,
    slot: Block,
    head: Scalar,
    used: Block,
    STRIDES: tl.constexpr,
    HEAD: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Block:
    """[rows, DEPTH] as DTYPE, with zeros for rows that are not `used`. A head's scale is left to the caller."""
    dim = tl.arange(0, DEPTH)[None, :]
    readable = used
    if DEPTH != HEAD:
        readable &= dim < HEAD
    rows = tl.load(cache + _offset(page, slot, head, dim, STRIDES), mask=readable, other=0.0)
    if cache.dtype.element_ty == tl.uint8:
        rows = decode_e4m3(rows, DTYPE)
    elif cache.dtype.element_ty == tl.int8:
        scale = tl.load(scales + _row_scale_offset(page, slot, head, STRIDES), mask=used, other=0.0)
        rows = (decode_int8(rows) * scale).to(DTYPE)
    return rows


@triton.jit
def put(
    cache: Pointer,
    scales: Pointer,
    rows: Block,
    slot: Block,
    slot_count: Scalar,
    head: Block,
    real: Block,
    STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    """Store the `real` rows whose slot exists."""
    dim = tl.arange(0, rows.shape[1])[None, :]
    page, stored = slot // PAGE, real & (slot >= 0) & (slot < slot_count)
    if cache.dtype.element_ty == tl.uint8:
        rows = encode_e4m3(tl.div_rn(rows.to(tl.float32), head_scale(scales, head, real, STRIDES)))
    elif cache.dtype.element_ty == tl.int8:
        wide = tl.where(dim < HEAD, rows.to(tl.float32), 0.0)
        scale = tl.maximum(tl.div_rn(tl.max(magnitude(wide), 1)[:, None], 127.0), 1e-6)
        tl.store(scales + _row_scale_offset(page, slot % PAGE, head, STRIDES), scale, mask=stored)
        rows = encode_int8(tl.div_rn(wide, scale))
    tl.store(cache + _offset(page, slot % PAGE, head, dim, STRIDES), rows, mask=stored & (dim < HEAD))
