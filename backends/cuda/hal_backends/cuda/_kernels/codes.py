"""Floats of 8 and 4 bits, and int4, converted with integer operations: sm_80 has no instruction for them.

A narrow float's bits, moved to the low end of a wider float's exponent, are its value times a power of two. That
holds for subnormals too. One multiplication undoes it, and is exact, so it may be done in 16 bits.
"""

import triton
import triton.language as tl

from .common import Block

E4M3_LARGEST = tl.constexpr(448.0)


@triton.jit
def decode_e4m3(codes: Block, DTYPE: tl.constexpr) -> Block:
    """Bytes as DTYPE. The NaN codes give 480."""
    signed = codes.to(tl.int8, bitcast=True).to(tl.int16)
    if DTYPE.is_bf16():
        values = ((signed << 4) & -0x7810).to(DTYPE, bitcast=True) * tl.full((), 2.0**120, DTYPE)
    else:
        values = ((signed << 7) & -0x4080).to(tl.float16, bitcast=True) * tl.full((), 2.0**8, tl.float16)
    return values.to(DTYPE)


@triton.jit
def decode_e8m0(codes: Block) -> Block:
    """Bytes as float32. Code 0 is 2^-127, a subnormal."""
    return tl.maximum(codes.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def decode_e2m1(packed: Block, DTYPE: tl.constexpr) -> Block:
    """[rows, n] bytes as [rows, 2n] DTYPE."""
    pairs = _spread(packed)
    signs = (pairs & 0x80008) << 12
    if DTYPE.is_bf16():
        values = _halves(signs | (pairs & 0x70007) << 6, DTYPE) * tl.full((), 2.0**126, DTYPE)
    else:
        values = _halves(signs | (pairs & 0x70007) << 9, tl.float16) * tl.full((), 2.0**14, tl.float16)
    return values.to(DTYPE)


@triton.jit
def decode_int4(packed: Block, zeros: Block, DTYPE: tl.constexpr) -> Block:
    """[rows, n] bytes as [rows, 2n] DTYPE, less their zero points, which are uint8."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    # The float whose last bit is worth 1: 128, or 1024.
    BASE: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
    offsets = (zeros.to(tl.int16) | BASE).to(HALF, bitcast=True)
    return (_halves(_spread(packed) & 0xF000F | BASE * 0x10001, HALF) - offsets).to(DTYPE)


@triton.jit
def decode_int8(codes: Block) -> Block:
    """As float32, through the low bits of 1.5 * 2^23. The cast instruction is several times slower."""
    return (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def _spread(packed: Block) -> Block:
    """A byte's nibbles at the low ends of a word's halves, so that each later instruction serves both."""
    return packed.to(tl.int32) * 0x1001


@triton.jit
def _halves(words: Block, DTYPE: tl.constexpr) -> Block:
    return tl.interleave(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def encode_e4m3(x: Block) -> Block:
    """float32 as bytes: clamped, and rounded to nearest even. NaN stays NaN."""
    size = tl.minimum(tl.abs(x), E4M3_LARGEST)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)  # below 2^-6 the step stays the same
    # Adding a float whose last bit is worth one step rounds to a whole number of steps, which the low bits then hold.
    anchor = (exponent + 20) << 23
    steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = tl.where(x == x, (exponent - (127 - 6)) * 8 + steps, 0x7F)
    return (code | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def encode_int8(x: Block) -> Block:
    """float32, clamped to 127 and rounded to nearest even."""
    # Adding 1.5 * 2^23 rounds to an integer, which the low byte then holds.
    return (tl.minimum(tl.maximum(x, -127.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def magnitude(x: Block) -> Block:
    """For finding a scale. NaN counts as infinite, since a maximum would drop it and the codes would hide it."""
    return tl.where(x == x, tl.abs(x), float("inf"))
