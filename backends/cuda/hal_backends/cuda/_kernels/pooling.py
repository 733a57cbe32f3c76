"""Pooling. One launch makes the rows from the new tokens and the tails, and a later one moves the tails on."""

import torch
import triton
import triton.language as tl

from hal import Batch, PoolingSpec

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Block, Pointer, Scalar, dense_last
from .paging import find_token
from .rotation import Rotation, rotate, rotation_arguments


@triton.jit
def _load_either(new: Block, old: Block, is_new: Block, held: Block) -> Block:
    from_new, from_old = tl.load(new, mask=held & is_new, other=0.0), tl.load(old, mask=held & ~is_new, other=0.0)
    return from_new.to(tl.float32) + from_old.to(tl.float32)


@triton.jit(do_not_specialize=["sequences", "slot_count", "position_stride"])
def _pool(
    values: Pointer,
    gates: Pointer,
    tails: Pointer,
    bias: Pointer,
    norm: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    state_slots: Pointer,
    slots: Pointer,
    positions: Pointer,
    out: Pointer,
    out_slots: Pointer,
    sequences: Scalar,
    slot_count: Scalar,
    position_stride: Scalar,
    value_stride: Scalar,
    gate_stride: Scalar,
    eps: Scalar,
    frequencies: Pointer,
    factor: Scalar,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    ROTATES_LAST: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    RING: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEAD * SPAN // RATIO
    TAIL_WIDTH: tl.constexpr = WIDTH if gates is None else 2 * WIDTH
    sequence, length, _ = find_token(tl.program_id(0), query_start, kv_lens, sequences)
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)[None, :]
    slot = tl.load(state_slots + sequence, mask=sequence < sequences, other=-1).to(tl.int64)
    ends_group = (length > 0) & (length % RATIO == 0) & (slot >= 0) & (slot < slot_count)
    tl.store(out_slots + token, tl.where(ends_group, tl.load(slots + token), -1))
    row = tl.zeros((1, DEPTH), tl.float32)
    if ends_group:
        first_token = token if query_start is None else tl.maximum(tl.load(query_start + sequence), 0).to(tl.int64)
        peak, total = tl.full((1, DEPTH), float("-inf"), tl.float32), tl.zeros((1, DEPTH), tl.float32)
        for first in range(0, SPAN, ROWS):
            back = first + tl.arange(0, ROWS)[:, None]  # tokens before this one
            held = (back < SPAN) & (back < length) & (dim < HEAD)
            is_new, source = token - back >= first_token, token - back
            column = dim + tl.where(back < RATIO, WIDTH - HEAD, 0)
            old = tails + (slot * RING + (length - 1 - back) % RING) * TAIL_WIDTH + column
            value = _load_either(values + source * value_stride + column, old, is_new, held)
            if gates is None:
                weights = tl.where(held, 1.0, 0.0)
            else:
                gate = _load_either(gates + source * gate_stride + column, old + WIDTH, is_new, held)
                gate += tl.load(bias + (RATIO - 1 - back % RATIO) * WIDTH + column, mask=held)
                gate = tl.where(held, gate, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(gate, 0, keep_dims=True))
                shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
                weights, decay = tl.exp(gate - shift), tl.exp(peak - shift)
                row, total, peak = row * decay, total * decay, new_peak
            row += tl.sum(weights * value, 0, keep_dims=True)
            total += tl.sum(weights, 0, keep_dims=True)
        row = tl.where(dim < HEAD, row / total, 0.0)
        if norm is not None:
            row *= tl.rsqrt(tl.sum(row * row, 1, keep_dims=True) / HEAD + eps)
            row *= tl.load(norm + dim, mask=dim < HEAD, other=0.0)
        if frequencies is not None:
            FIRST: tl.constexpr = HEAD - 2 * PAIRS if ROTATES_LAST else 0
            position = positions + token * position_stride
            row = rotate(row, position, None, 0, RATIO - 1, frequencies, factor, FIRST, PAIRS, ADJACENT)
    tl.store(out + token * HEAD + dim, row.to(out.dtype.element_ty), mask=dim < HEAD)


@triton.jit(do_not_specialize=["tokens", "slot_count"])
def _keep_tail(
    values: Pointer,
    gates: Pointer,
    tails: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    state_slots: Pointer,
    save_lens: Pointer,
    save_slots: Pointer,
    tokens: Scalar,
    slot_count: Scalar,
    value_stride: Scalar,
    gate_stride: Scalar,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add the new tokens to a sequence's ring; or with `save_lens`, fill another slot's as of that length."""
    TAIL_WIDTH: tl.constexpr = WIDTH if gates is None else 2 * WIDTH
    sequence = tl.program_id(0).to(tl.int64)
    if query_start is None:
        start, end = sequence, sequence + 1
    else:
        start = tl.maximum(tl.load(query_start + sequence), 0).to(tl.int64)
        end = tl.load(query_start + sequence + 1).to(tl.int64)
    length, slot = tl.load(kv_lens + sequence), tl.load(state_slots + sequence).to(tl.int64)
    if (end <= start) | (end > tokens) | (slot < 0) | (slot >= slot_count):
        return
    context = (length - (end - start)).to(tl.int32)
    target, count = slot, tl.minimum(length, length - context)
    if save_lens is not None:
        target, saved = tl.load(save_slots + sequence).to(tl.int64), tl.load(save_lens + sequence)
        count = tl.where((saved > context) & (saved <= length) & (target >= 0) & (target < slot_count), saved, 0)
        length = saved
    column = tl.arange(0, COLUMNS)
    for back in range(tl.program_id(1), tl.minimum(count, RING), tl.num_programs(1)):
        index = length - 1 - back
        is_new, source = index >= context, start + index - context
        old = tails + (slot * RING + index % RING) * TAIL_WIDTH
        new = tails + (target * RING + index % RING) * TAIL_WIDTH + column
        value = tl.load(tl.where(is_new, values + source * value_stride, old) + column, mask=column < WIDTH)
        tl.store(new, value, mask=column < WIDTH)
        if gates is not None:
            gate = tl.load(tl.where(is_new, gates + source * gate_stride, old + WIDTH) + column, mask=column < WIDTH)
            tl.store(new + WIDTH, gate, mask=column < WIDTH)


def pool(
    gpu: Gpu,
    spec: PoolingSpec,
    values: torch.Tensor,
    gates: torch.Tensor | None,
    tails: torch.Tensor,
    batch: Batch,
    bias: torch.Tensor | None,
    norm: torch.Tensor | None,
    rotation: Rotation | None,
    save_lens: torch.Tensor | None = None,
    save_slots: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    values, gates = dense_last(values), None if gates is None else dense_last(gates)
    tokens, sequences, (slot_count, ring, _) = len(values), len(batch.kv_lens), tails.shape
    lengths = None if batch.decode_only else batch.query_start, batch.kv_lens, batch.state_slots
    strides = values.stride(0), 0 if gates is None else gates.stride(0)
    out, slots = gpu.empty(tokens, spec.head_dim, dtype=spec.dtype), gpu.empty(tokens, dtype=torch.int64)
    depth = power_of_two(spec.head_dim)
    gpu.launch(
        _pool, (tokens,), values, gates, tails, bias, norm, *lengths, batch.slots, batch.positions, out, slots,
        sequences, slot_count, batch.positions.stride(-1), *strides, float(spec.eps), **rotation_arguments(rotation),
        ROTATES_LAST=spec.rotates_last, RATIO=spec.pool_ratio, SPAN=spec.span, RING=ring, HEAD=spec.head_dim,
        ROWS=min(power_of_two(spec.span), cdiv(4096, depth)), DEPTH=depth, num_warps=4, maxnreg=255,
    )  # fmt: skip
    # The save comes first: it reads rows of the ring that the new tokens will replace.
    for saving in [(save_lens, save_slots)] * (save_lens is not None) + [(None, None)]:
        gpu.launch(
            _keep_tail, (sequences, 1 if batch.decode_only else min(cdiv(ring, 4), 16)),
            values, gates, tails, *lengths, *saving, tokens, slot_count, *strides,
            RING=ring, WIDTH=spec.width, COLUMNS=power_of_two(spec.width), num_warps=1 if spec.width <= 256 else 2,
        )  # fmt: skip
    return out, slots
