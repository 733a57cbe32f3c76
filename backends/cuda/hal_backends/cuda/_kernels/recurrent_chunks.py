"""The recurrence in chunks on the tensor cores, for anything longer than a token and its drafts."""

import torch
import triton
import triton.language as tl

import hal

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Block, Pointer, Scalar, count_tiles, dot, find_tile
from .recurrent_common import (
    Sequences,
    Weights,
    beta_gate,
    columns_of,
    decay_gate,
    inverse_length,
    save_of,
    settled_tokens,
    state_of,
)

# Per token and head, for `_scan`: the factors of q S, of k S (for Mamba-2, of v), and of k in the new state, and the
# decay so far.
_FACTORS = tl.constexpr(4)
# With a decay for each channel, `factors` holds only the last, for each channel. The first three are multiplied in.
_SCALED = tl.constexpr(3)


@triton.jit
def _invert(lower: Block, LEVELS: tl.constexpr, OPERAND: tl.constexpr) -> Block:
    """(I + lower)^-1 for a strictly lower triangle, by doubling the size of the inverted diagonal blocks.

    This is block substitution, and as stable. The shorter product (I - L)(I + L^2)... blows up on similar keys.
    """
    row, column = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        blocks, corners = inverse.to(OPERAND), tl.where(((row ^ column) >> level) == 1, -lower, 0.0).to(OPERAND)
        inverse = dot(dot(blocks, corners, tl.zeros_like(lower)).to(OPERAND), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens", "sequences", "slot_count", "key_heads", "a_stride", "b_stride"])
def _prepare(
    x: Pointer,
    a: Pointer,
    b: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    slots: Pointer,
    drafts: Pointer,
    save_lens: Pointer,
    save_slots: Pointer,
    solves: Pointer,
    scores: Pointer,
    factors: Pointer,
    to_save: Pointer,
    tokens: Scalar,
    sequences: Scalar,
    slot_count: Scalar,
    key_heads: Scalar,
    a_stride: Scalar,
    b_stride: Scalar,
    scale: Scalar,
    bound: Scalar,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DRAFTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Everything about a chunk that does not depend on the state, for all chunks at once."""
    CHUNK: tl.constexpr = 1 << LEVELS
    head, heads = tl.program_id(1), tl.num_programs(1)
    sequence, first_token, query_len, first_row = find_tile(tl.program_id(0), query_start, sequences, tokens, 1, CHUNK)
    settled, chunked = settled_tokens(sequence, query_len, drafts, sequences, DRAFTS)
    if first_row >= chunked:
        return
    if save_lens is not None:
        saved, _slot = save_of(sequence, query_len, settled, kv_lens, save_lens, save_slots, sequences, slot_count)
        saved -= first_row
    lane, dim = tl.arange(0, CHUNK), tl.arange(0, DEPTH)[None, :]
    token, real = first_token + first_row + lane, first_row + lane < chunked
    q_at, k_at, _v_at = columns_of(head, heads, key_heads, KEY, VALUE, b is None)
    rows = x + token[:, None] * (2 * key_heads * KEY + heads * VALUE) + dim
    q = tl.load(rows + q_at, mask=real[:, None] & (dim < KEY), other=0.0)
    k = tl.load(rows + k_at, mask=real[:, None] & (dim < KEY), other=0.0)
    g, step = decay_gate(a + token * a_stride + head, a_log + head, tl.load(dt_bias + head), bound, real)
    # The lengths stay outside the products, so that q and k are not rounded again.
    q_unit, k_unit = tl.full((CHUNK,), 1.0, tl.float32), tl.full((CHUNK,), 1.0, tl.float32)
    if b is not None:
        q_unit, k_unit = inverse_length(q, 1) * scale, inverse_length(k, 1)

    # The running total has a high and a low part, or its differences would lose small decays after a large one.
    g = tl.where(g < -128.0, -128.0, g).to(tl.float64)  # exp() is 0 either way
    total = tl.cumsum(g, 0)
    high = total.to(tl.float32)
    low = (total - high.to(tl.float64)).to(tl.float32)
    decay = tl.exp((high[:, None] - high[None, :]) + (low[:, None] - low[None, :])) * k_unit[None, :]
    so_far = tl.exp(high)
    entry = token * heads + head
    tl.store(factors + entry * _FACTORS, so_far * q_unit, mask=real)
    tl.store(factors + entry * _FACTORS + 1, step if b is None else so_far * k_unit, mask=real)
    tl.store(factors + entry * _FACTORS + 2, tl.exp((tl.sum(g, 0) - total).to(tl.float32)) * k_unit, mask=real)
    tl.store(factors + entry * _FACTORS + 3, so_far, mask=real)
    if save_lens is not None:
        until_saved = tl.sum(tl.where(lane <= saved, g, 0.0), 0) - total
        tl.store(to_save + entry, tl.exp(until_saved.to(tl.float32)) * k_unit, mask=real & (lane <= saved))

    zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
    cell = entry[:, None] * CHUNK + lane[None, :]
    attention = tl.where(lane[:, None] >= lane[None, :], dot(q, tl.trans(k), zeros) * decay * q_unit[:, None], 0.0)
    tl.store(scores + cell, attention.to(scores.dtype.element_ty), mask=real[:, None])
    if b is not None:
        overlap = dot(k, tl.trans(k), zeros) * decay * k_unit[:, None]
        _store_solve(solves + cell, overlap, beta_gate(b + token * b_stride + head, real), real, LEVELS)


@triton.jit
def _store_solve(cells: Block, overlap: Block, beta: Block, real: Block, LEVELS: tl.constexpr) -> None:
    """The matrix that turns a chunk's errors against its first state into its updates."""
    lane = tl.arange(0, 1 << LEVELS)
    lower = tl.where(lane[:, None] > lane[None, :], overlap * beta[:, None], 0.0)
    # No entry exceeds 1, so bfloat16 inputs can have the finer float16 here.
    solve = _invert(lower, LEVELS, tl.float32 if cells.dtype.element_ty == tl.float32 else tl.float16) * beta[None, :]
    tl.store(cells, solve.to(cells.dtype.element_ty), mask=real[:, None])


@triton.jit(do_not_specialize=["tokens", "sequences", "slot_count", "key_heads", "a_stride", "b_stride"])
def _prepare_channels(
    x: Pointer,
    a: Pointer,
    b: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    slots: Pointer,
    drafts: Pointer,
    save_lens: Pointer,
    save_slots: Pointer,
    solves: Pointer,
    scores: Pointer,
    factors: Pointer,
    scaled: Pointer,
    to_save: Pointer,
    tokens: Scalar,
    sequences: Scalar,
    slot_count: Scalar,
    key_heads: Scalar,
    a_stride: Scalar,
    b_stride: Scalar,
    scale: Scalar,
    bound: Scalar,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DRAFTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """The same with a decay for each channel, which does not factor out of q . k.

    It walks back through the keys and only ever multiplies decays, so no decay can overflow it.
    """
    CHUNK: tl.constexpr = 1 << LEVELS
    head, heads = tl.program_id(1), tl.num_programs(1)
    sequence, first_token, query_len, first_row = find_tile(tl.program_id(0), query_start, sequences, tokens, 1, CHUNK)
    settled, chunked = settled_tokens(sequence, query_len, drafts, sequences, DRAFTS)
    if first_row >= chunked:
        return
    if save_lens is not None:
        saved, _slot = save_of(sequence, query_len, settled, kv_lens, save_lens, save_slots, sequences, slot_count)
        saved -= first_row
    lane, dim, count = tl.arange(0, CHUNK), tl.arange(0, DEPTH), tl.minimum(chunked - first_row, CHUNK)
    base, real, channels = first_token + first_row, lane < count, 2 * key_heads * KEY + heads * VALUE
    q_at, k_at, _v_at = columns_of(head, heads, key_heads, KEY, VALUE, False)
    rows, inside = x + (base + lane)[:, None] * channels + dim[None, :], real[:, None] & (dim < KEY)[None, :]
    q, k = tl.load(rows + q_at, mask=inside, other=0.0), tl.load(rows + k_at, mask=inside, other=0.0)
    # Each row times the decay since the key in hand.
    queries = q.to(tl.float32) * (inverse_length(q, 1) * scale)[:, None]
    keys = k.to(tl.float32) * inverse_length(k, 1)[:, None]
    attention, overlap = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    until_end, until_saved = tl.full((DEPTH,), 1.0, tl.float32), tl.full((DEPTH,), 1.0, tl.float32)
    bias = tl.load(dt_bias + head * KEY + dim, mask=dim < KEY, other=0.0)
    narrow: tl.constexpr = x.dtype.element_ty
    for back in range(count):
        index = count - 1 - back
        token = base + index
        key = tl.load(x + token * channels + k_at + dim, mask=dim < KEY, other=0.0).to(tl.float32)
        key *= inverse_length(key, 0)
        is_seen = (lane >= index)[:, None] & (lane == index)[None, :]
        attention = tl.where(is_seen, tl.sum(queries * key[None, :], 1)[:, None], attention)
        overlap = tl.where(is_seen, tl.sum(keys * key[None, :], 1)[:, None], overlap)
        g, _step = decay_gate(a + token * a_stride + head * KEY + dim, a_log + head, bias, bound, dim < KEY)
        decay, own = tl.exp(g), token * heads + head
        tl.store(scaled + (own * _SCALED + 2) * KEY + dim, (key * until_end).to(narrow), mask=dim < KEY)
        until_end *= decay
        if save_lens is not None:
            tl.store(to_save + own * KEY + dim, (key * until_saved).to(narrow), mask=(dim < KEY) & (index <= saved))
            until_saved *= tl.where(index <= saved, decay, 1.0)
        since = tl.where((lane >= index)[:, None], decay[None, :], 1.0)
        queries *= since
        keys *= since

    entry = ((base + lane) * heads + head)[:, None]
    tl.store(scaled + entry * _SCALED * KEY + dim[None, :], queries.to(narrow), mask=inside)
    tl.store(scaled + (entry * _SCALED + 1) * KEY + dim[None, :], keys.to(narrow), mask=inside)
    tl.store(factors + ((base + count - 1) * heads + head) * KEY + dim, until_end, mask=dim < KEY)
    if save_lens is not None:
        is_earlier = (saved >= 0) & (saved < count - 1)
        tl.store(factors + ((base + saved) * heads + head) * KEY + dim, until_saved, mask=(dim < KEY) & is_earlier)
    cell = entry * CHUNK + lane[None, :]
    tl.store(scores + cell, attention.to(narrow), mask=real[:, None])
    _store_solve(solves + cell, overlap, beta_gate(b + (base + lane) * b_stride + head, real), real, LEVELS)


@triton.jit(do_not_specialize=["tokens", "sequences", "slot_count", "key_heads"])
def _scan(
    x: Pointer,
    skip: Pointer,
    solves: Pointer,
    scores: Pointer,
    factors: Pointer,
    scaled: Pointer,
    to_save: Pointer,
    state: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    slots: Pointer,
    drafts: Pointer,
    save_lens: Pointer,
    save_slots: Pointer,
    out: Pointer,
    tokens: Scalar,
    sequences: Scalar,
    slot_count: Scalar,
    key_heads: Scalar,
    slot_stride: Scalar,
    head_stride: Scalar,
    key_stride: Scalar,
    value_stride: Scalar,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DRAFTS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Carries some columns of one head's state through a sequence in registers, and writes their outputs."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    start = tl.maximum(tl.load(query_start + sequence), 0)
    # The last program takes the padding rows.
    query_len = tl.minimum(tl.load(query_start + sequence + 1, mask=sequence < sequences, other=tokens), tokens) - start
    settled, chunked = settled_tokens(sequence, query_len, drafts, sequences, DRAFTS)
    if chunked <= 0:
        return
    end = start + chunked
    slot, resumes, keeps = state_of(sequence, query_len, kv_lens, slots, sequences, slot_count)
    if save_lens is not None:
        saved, save_slot = save_of(sequence, query_len, settled, kv_lens, save_lens, save_slots, sequences, slot_count)
    lane, dim = tl.arange(0, CHUNK), tl.arange(0, DEPTH)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (dim < KEY)[:, None] & (column < VALUE)
    head_state = state + slot * slot_stride + head.to(tl.int64) * head_stride
    cells = head_state + dim.to(tl.int64)[:, None] * key_stride + column.to(tl.int64) * value_stride
    memory = tl.load(cells, mask=inside & resumes, other=0.0).to(tl.float32)

    channels = 2 * key_heads * KEY + heads * VALUE
    narrow: tl.constexpr = x.dtype.element_ty
    q_at, k_at, v_at = columns_of(head, heads, key_heads, KEY, VALUE, solves is None)
    zeros = tl.zeros((CHUNK, COLUMNS), tl.float32)
    for first in range(start, end, CHUNK):
        # One 64-bit base per chunk and 32-bit offsets from it, to leave the registers to the state.
        base = tl.cast(first, tl.int64)
        real = lane < end - first
        has_key, has_value = real[:, None] & (dim < KEY)[None, :], real[:, None] & (column < VALUE)
        rows, entry = x + base * channels, base * heads + head
        cell = lane[:, None] * heads * CHUNK + lane[None, :]
        if scaled is None:
            factor, key = factors + entry * _FACTORS + lane * heads * _FACTORS, lane[:, None] * channels + dim[None, :]
            k = tl.load(rows + k_at + key, mask=has_key, other=0.0)
        else:
            own, key = scaled + entry * _SCALED * KEY, lane[:, None] * heads * _SCALED * KEY + dim[None, :]
            k = tl.load(own + KEY + key, mask=has_key, other=0.0)
        v = tl.load(rows + (lane[:, None] * channels + v_at + column), mask=has_value, other=0.0).to(tl.float32)
        rounded = memory.to(narrow)
        if solves is None:
            update = v * tl.load(factor + 1, mask=real, other=0.0)[:, None]
        else:
            recalled = dot(k, rounded, zeros)
            if scaled is None:
                recalled *= tl.load(factor + 1, mask=real, other=0.0)[:, None]
            solve = tl.load(solves + entry * CHUNK + cell, mask=real[:, None], other=0.0)
            update = dot(solve, (v - recalled).to(narrow), zeros)

        if scaled is None:
            y = dot(tl.load(rows + q_at + key, mask=has_key, other=0.0), rounded, zeros)
            y *= tl.load(factor, mask=real, other=0.0)[:, None]
        else:
            y = dot(tl.load(own + key, mask=has_key, other=0.0), rounded, zeros)
        y = dot(tl.load(scores + entry * CHUNK + cell, mask=real[:, None], other=0.0), update.to(narrow), y)
        if skip is not None:
            y += tl.load(skip + head) * v
        tl.store(out + entry * VALUE + (lane[:, None] * heads * VALUE + column), y.to(narrow), mask=has_value)

        if save_lens is not None:
            stop = start + saved - first
            if keeps & (stop >= 0) & (stop < CHUNK):
                if scaled is None:
                    weight = tl.load(to_save + entry + lane * heads, mask=lane <= stop, other=0.0)[:, None]
                    then = memory * tl.load(factors + (entry + stop * heads) * _FACTORS + 3)
                    then = dot(tl.trans(k), (update * weight).to(narrow), then)
                else:
                    earlier = to_save + entry * KEY + (lane[:, None] * heads * KEY + dim[None, :])
                    then = memory * tl.load(factors + (entry + stop * heads) * KEY + dim, dim < KEY, 0.0)[:, None]
                    until = tl.load(earlier, mask=has_key & (lane <= stop)[:, None], other=0.0)
                    then = dot(tl.trans(until), update.to(narrow), then)
                tl.store(cells + (save_slot - slot) * slot_stride, then.to(state.dtype.element_ty), mask=inside)

        last = entry + (tl.minimum(end - first, CHUNK) - 1) * heads
        if scaled is None:
            memory *= tl.load(factors + last * _FACTORS + 3)
            memory = dot(tl.trans(k), (update * tl.load(factor + 2, mask=real, other=0.0)[:, None]).to(narrow), memory)
        else:
            memory *= tl.load(factors + last * KEY + dim, mask=dim < KEY, other=0.0)[:, None]
            memory = dot(tl.trans(tl.load(own + 2 * KEY + key, mask=has_key, other=0.0)), update.to(narrow), memory)
    tl.debug_barrier()  # in a small tile several warps hold the same cell, and one may not have read it yet
    tl.store(cells, memory.to(state.dtype.element_ty), mask=inside & keeps)


def run_chunks(
    gpu: Gpu,
    x: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor | None,
    state: hal.RecurrentState,
    batch: Sequences,
    weights: Weights,
    out: torch.Tensor,
) -> None:
    """Each sequence's tokens before its drafts. With drafts, a single such token is left to `run_steps` too."""
    matrices, tokens, sequences = state.recurrent, len(x), len(batch.kv_lens)
    slot_count, heads, key_dim, value_dim = matrices.shape
    depth, exact, saves = max(16, power_of_two(key_dim)), x.dtype == torch.float32, batch.save_lens is not None
    drafts = 0 if state.draft_updates is None else state.draft_updates.shape[1]
    sizes = {"KEY": key_dim, "VALUE": value_dim, "DRAFTS": drafts, "DEPTH": depth}
    # Only wgmma, which reads its operands from shared memory, leaves the registers for chunks of 64.
    is_wide = gpu.chip.capability == 90 and depth <= 128 and not (weights.per_channel or saves)
    levels = 4 if exact else 6 if is_wide else 5

    def for_each_head(*shape: int, dtype: torch.dtype = x.dtype) -> torch.Tensor:
        return gpu.empty(tokens, heads, *shape, dtype=dtype)

    solves, scores, scaled = None if b is None else for_each_head(1 << levels), for_each_head(1 << levels), None
    if weights.per_channel:
        factors, scaled = for_each_head(key_dim, dtype=torch.float32), for_each_head(_SCALED.value, key_dim)
        to_save = for_each_head(key_dim) if saves else None
        prepare, results = _prepare_channels, [factors, scaled, to_save]
    else:
        factors = for_each_head(_FACTORS.value, dtype=torch.float32)
        to_save = for_each_head(dtype=torch.float32) if saves else None
        prepare, results = _prepare, [factors, to_save]
    gpu.launch(
        prepare, (count_tiles(tokens, sequences, 1, 1 << levels), heads),
        x, a, b, weights.a_log, weights.dt_bias, *batch, solves, scores, *results,
        tokens, sequences, slot_count, weights.key_heads, a.stride(0), 0 if b is None else b.stride(0),
        key_dim**-0.5, weights.bound, **sizes, LEVELS=levels, num_warps=8 if weights.per_channel else 4,
    )  # fmt: skip
    columns, options = 32, {"num_warps": 4, "num_stages": 2}
    if exact:  # FMA units: both operands pass through registers
        columns, options = 16, {"num_warps": 8, "num_stages": 1, "maxnreg": 255}
    gpu.launch(
        _scan, (sequences + 1, heads, cdiv(value_dim, columns)),
        x, weights.skip, solves, scores, factors, scaled, to_save, matrices, *batch, out,
        tokens, sequences, slot_count, weights.key_heads, *matrices.stride(),
        **sizes, COLUMNS=columns, CHUNK=1 << levels, **options,
    )  # fmt: skip
