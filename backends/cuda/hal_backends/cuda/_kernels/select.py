"""The best of a row of scores, by radix selection: a few passes find the threshold, and one more gathers."""

import triton
import triton.language as tl

from .common import Block, Pointer, Scalar


@triton.jit
def rank_of(scores: Block) -> Block:
    """int32s in the order of these floats, with NaN lowest."""
    bits = tl.where(scores == scores, scores, float("-inf")).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _load(ranks: Pointer, index: Block, count: Scalar) -> Block:
    """In whole fours, which makes the loads wide. A row has room for that."""
    return tl.load(ranks + index, mask=index < (count + 3) // 4 * 4, other=0)


@triton.jit
def _find_threshold(
    ranks: Pointer, count: Scalar, wanted: Scalar, BLOCK: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """(shift, threshold, ties): the best are those whose rank >> shift is above the threshold, and `ties` equal to it.

    A digit has 5 bits, since a warp counts 32 bins at the cost of one.
    """
    digits = tl.arange(0, 32)
    shift, threshold, in_bin = tl.full((), 32, tl.int32), tl.full((), 0, tl.int32), count
    while (shift > 0) & (in_bin > wanted):
        bits = tl.minimum(shift, 5)
        lowest = tl.where(shift == 32, -16, threshold << bits)
        shift -= bits
        found = tl.zeros((32,), tl.int32)
        for first in range(0, count, BLOCK):
            index = first + tl.arange(0, BLOCK)
            digit = (_load(ranks, index, count) >> shift) - lowest
            found += tl.histogram(digit & 31, 32, mask=(index < count) & ((digit >> bits) == 0))
        best = tl.max(tl.where(tl.cumsum(found, 0, reverse=True) >= wanted, digits, 0), 0)
        in_bin = tl.sum(tl.where(digits == best, found, 0), 0)
        wanted -= tl.sum(tl.where(digits > best, found, 0), 0)
        threshold = lowest + best
    return shift, threshold, wanted


@triton.jit
def select(ranks: Pointer, count: Scalar, wanted: Scalar, out: Pointer, BLOCK: tl.constexpr) -> None:
    """Store the places of the `wanted` highest of `count` ranks, in ascending order. 0 < wanted < count."""
    shift, threshold, ties = _find_threshold(ranks, count, wanted, BLOCK)
    above, equal = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        rank = _load(ranks, index, count) >> shift
        is_above, is_equal = (index < count) & (rank > threshold), (index < count) & (rank == threshold)
        flags = is_above.to(tl.int32) + (is_equal.to(tl.int32) << 16)  # one scan counts both
        running, total = tl.cumsum(flags, 0), tl.sum(flags, 0)
        equal_so_far = equal + (running >> 16)
        place = above + (running & 0xFFFF) + tl.minimum(equal_so_far, ties) - 1
        tl.store(out + place, index, mask=is_above | (is_equal & (equal_so_far <= ties)))
        above += total & 0xFFFF
        equal += total >> 16
