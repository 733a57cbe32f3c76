"""The recurrence one token at a time, with the state in registers: for decode, for drafts, and to commit them."""

import torch
import triton
import triton.language as tl

import hal

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Pointer, Scalar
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

_COLUMNS = 32


@triton.jit(do_not_specialize=["tokens", "sequences", "slot_count", "key_heads", "a_stride", "b_stride"])
def _step(
    x: Pointer,
    a: Pointer,
    b: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    skip: Pointer,
    state: Pointer,
    kept: Pointer,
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
    a_stride: Scalar,
    b_stride: Scalar,
    slot_stride: Scalar,
    head_stride: Scalar,
    key_stride: Scalar,
    value_stride: Scalar,
    scale: Scalar,
    bound: Scalar,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DECAYS: tl.constexpr,
    DRAFTS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if query_start is None:
        start, query_len = sequence, tl.full((), 1, tl.int32)
    else:
        start = tl.maximum(tl.load(query_start + sequence), 0)
        query_len = tl.minimum(tl.load(query_start + sequence + 1), tokens) - start
    settled, first = settled_tokens(sequence, query_len, drafts, sequences, DRAFTS)
    if query_start is None:
        first = 0
    slot, resumes, keeps = state_of(sequence, query_len - first, kv_lens, slots, sequences, slot_count)
    if save_lens is not None:
        saved, save_slot = save_of(sequence, query_len, settled, kv_lens, save_lens, save_slots, sequences, slot_count)
    dim, column = tl.arange(0, DEPTH), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (column < VALUE)[:, None] & (dim < KEY)[None, :]
    cells = state + slot * slot_stride + head.to(tl.int64) * head_stride
    cells += column.to(tl.int64)[:, None] * value_stride + dim.to(tl.int64)[None, :] * key_stride
    memory = tl.load(cells, mask=inside & resumes, other=0.0).to(tl.float32)
    if drafts is not None:  # a new sequence of nothing but drafts leaves zeros for its commit
        tl.store(cells, memory.to(state.dtype.element_ty), mask=inside & (keeps & (settled == 0) & (resumes == 0)))

    q_at, k_at, v_at = columns_of(head, heads, key_heads, KEY, VALUE, b is None)
    channel = tl.arange(0, 1 if DECAYS == 1 else DEPTH)
    bias = tl.load(dt_bias + head * DECAYS + channel, mask=channel < DECAYS, other=0.0)
    for index in range(first, query_len):
        token = start.to(tl.int64) + index
        row = x + token * (2 * key_heads * KEY + heads * VALUE)
        q = tl.load(row + q_at + dim, mask=dim < KEY, other=0.0).to(tl.float32)
        k = tl.load(row + k_at + dim, mask=dim < KEY, other=0.0).to(tl.float32)
        v = tl.load(row + v_at + column, mask=column < VALUE, other=0.0).to(tl.float32)
        g, step = decay_gate(
            a + token * a_stride + head * DECAYS + channel, a_log + head, bias, bound, channel < DECAYS
        )
        memory *= tl.exp(g)[None, :]
        if b is None:
            update = step * v
        else:
            q *= inverse_length(q, 0) * scale
            k *= inverse_length(k, 0)
            update = beta_gate(b + token * b_stride + head, head >= 0) * (v - tl.sum(memory * k[None, :], 1))
        memory += update[:, None] * k[None, :]
        y = tl.sum(memory * q[None, :], 1)
        if skip is not None:
            y += tl.load(skip + head) * v
        tl.store(out + (token * heads + head) * VALUE + column, y.to(out.dtype.element_ty), mask=column < VALUE)

        if index + 1 == settled:
            tl.debug_barrier()  # in a small tile several warps hold the same cell, and one may not have read it yet
            tl.store(cells, memory.to(state.dtype.element_ty), mask=inside & keeps)
        if save_lens is not None:  # noqa: SIM102 (the first test is made at compile time)
            if keeps & (index == saved):
                tl.store(cells + (save_slot - slot) * slot_stride, memory.to(state.dtype.element_ty), mask=inside)
        if drafts is not None:  # noqa: SIM102
            if keeps & (index >= settled):
                keys, group, is_first = key_heads * KEY, heads // key_heads, tl.program_id(2) == 0
                draft = kept + (slot * DRAFTS + index - settled) * (keys + heads * (VALUE + DECAYS))
                tl.store(draft + head // group * KEY + dim, k, mask=(dim < KEY) & (is_first & (head % group == 0)))
                tl.store(draft + keys + head * VALUE + column, update, mask=column < VALUE)
                tl.store(draft + keys + heads * VALUE + head * DECAYS + channel, g, mask=(channel < DECAYS) & is_first)


@triton.jit(do_not_specialize=["sequences", "slot_count", "key_heads"])
def _commit(
    state: Pointer,
    kept: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    slots: Pointer,
    accepted: Pointer,
    sequences: Scalar,
    slot_count: Scalar,
    key_heads: Scalar,
    slot_stride: Scalar,
    head_stride: Scalar,
    key_stride: Scalar,
    value_stride: Scalar,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DECAYS: tl.constexpr,
    DRAFTS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    query_len = tl.load(query_start + sequence + 1) - tl.load(query_start + sequence)
    slot, _, keeps = state_of(sequence, query_len, kv_lens, slots, sequences, slot_count)
    count = tl.where(keeps, tl.minimum(tl.load(accepted + sequence), DRAFTS), 0)
    if count <= 0:
        return
    dim, column = tl.arange(0, DEPTH), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (column < VALUE)[:, None] & (dim < KEY)[None, :]
    cells = state + slot * slot_stride + head.to(tl.int64) * head_stride
    cells += column.to(tl.int64)[:, None] * value_stride + dim.to(tl.int64)[None, :] * key_stride
    memory = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    keys, channel = key_heads * KEY, tl.arange(0, 1 if DECAYS == 1 else DEPTH)
    for index in range(count):
        draft = kept + (slot * DRAFTS + index) * (keys + heads * (VALUE + DECAYS))
        k = tl.load(draft + head // (heads // key_heads) * KEY + dim, mask=dim < KEY, other=0.0)
        update = tl.load(draft + keys + head * VALUE + column, mask=column < VALUE, other=0.0)
        g = tl.load(draft + keys + heads * VALUE + head * DECAYS + channel, mask=channel < DECAYS, other=0.0)
        memory *= tl.exp(g)[None, :]
        memory += update[:, None] * k[None, :]
    tl.debug_barrier()  # as in `_step`
    tl.store(cells, memory.to(state.dtype.element_ty), mask=inside)


def run_steps(
    gpu: Gpu,
    x: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor | None,
    state: hal.RecurrentState,
    batch: Sequences,
    weights: Weights,
    out: torch.Tensor,
) -> None:
    """A decode step, or the tokens that `run_chunks` leaves."""
    matrices, sequences = state.recurrent, len(batch.kv_lens)
    slot_count, heads, key_dim, value_dim = matrices.shape
    gpu.launch(
        _step, (sequences, heads, cdiv(value_dim, _COLUMNS)),
        x, a, b, weights.a_log, weights.dt_bias, weights.skip, matrices, state.draft_updates, *batch, out,
        len(x), sequences, slot_count, weights.key_heads, a.stride(0), 0 if b is None else b.stride(0),
        *matrices.stride(), key_dim**-0.5, weights.bound, **_sizes(state, weights), num_warps=4,
    )  # fmt: skip


def commit_updates(
    gpu: Gpu, state: hal.RecurrentState, batch: Sequences, accepted: torch.Tensor, weights: Weights
) -> None:
    matrices, sequences = state.recurrent, len(accepted)
    slot_count, heads, _, value_dim = matrices.shape
    gpu.launch(
        _commit, (sequences, heads, cdiv(value_dim, _COLUMNS)), matrices, state.draft_updates, *batch[:3], accepted,
        sequences, slot_count, weights.key_heads, *matrices.stride(), **_sizes(state, weights), num_warps=4,
    )  # fmt: skip


def _sizes(state: hal.RecurrentState, weights: Weights) -> dict[str, int]:
    key_dim, value_dim = state.recurrent.shape[2:]
    return {
        "KEY": key_dim,
        "VALUE": value_dim,
        "DECAYS": key_dim if weights.per_channel else 1,
        "DRAFTS": 0 if state.draft_updates is None else state.draft_updates.shape[1],
        "DEPTH": max(16, power_of_two(key_dim)),
        "COLUMNS": _COLUMNS,
    }
