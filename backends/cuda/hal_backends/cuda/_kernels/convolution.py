"""The recurrent mixers' causal depthwise convolution and SiLU, with its state of earlier inputs."""

import torch
import triton
import triton.language as tl

import hal

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Block, Pointer, Scalar, count_tiles, find_tile, sigmoid
from .recurrent_common import Sequences, Weights, save_of, settled_tokens, state_of

_ROWS = 16  # at least conv_size - 1, so that only a sequence's first tile reads its state


@triton.jit
def _inputs_at(
    index: Block, wanted: Block, x: Block, x_stride: Scalar, state: Block, state_stride: Scalar, resumes: Scalar
) -> Block:
    """A sequence's inputs at `index`. Negative ones precede this call, and `state` points just past the last."""
    index = index.to(tl.int64)
    new = tl.load(x + index * x_stride, mask=wanted & (index >= 0), other=0.0)
    old = tl.load(state + index * state_stride, mask=wanted & (index < 0) & resumes, other=0.0)
    return tl.where(index >= 0, new.to(tl.float32), old.to(tl.float32))


@triton.jit(do_not_specialize=["tokens", "sequences", "slot_count"])
def _convolve(
    x: Pointer,
    taps: Pointer,
    bias: Pointer,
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
    channels: Scalar,
    x_stride: Scalar,
    slot_stride: Scalar,
    step_stride: Scalar,
    channel_stride: Scalar,
    SIZE: tl.constexpr,
    DRAFTS: tl.constexpr,
    HISTORY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if query_start is None:  # decode: row i is sequence i
        sequence = tl.program_id(0)
        first_token, query_len, first_row = sequence.to(tl.int64), tl.full((), 1, tl.int32), tl.full((), 0, tl.int32)
    else:
        sequence, first_token, query_len, first_row = find_tile(
            tl.program_id(0), query_start, sequences, tokens, 1, ROWS
        )
        if first_row >= query_len:
            return
    slot, resumes, keeps = state_of(sequence, query_len, kv_lens, slots, sequences, slot_count)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = first_row + tl.arange(0, ROWS)[:, None]
    inside = (row < query_len) & (channel < channels)
    inputs = x + first_token * x_stride + channel
    past = (
        state
        + slot * slot_stride
        + tl.full((), SIZE - 1, tl.int64) * step_stride
        + channel.to(tl.int64) * channel_stride
    )

    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias is not None:
        y += tl.load(bias + channel, mask=channel < channels, other=0.0)
    for tap in tl.static_range(SIZE):
        weight = tl.load(taps + tap * channels + channel, mask=channel < channels, other=0.0)
        y += weight * _inputs_at(row + (tap + 1 - SIZE), inside, inputs, x_stride, past, step_stride, resumes)
    tl.store(out + (first_token + row) * channels + channel, (y * sigmoid(y)).to(out.dtype.element_ty), mask=inside)

    settled, _ = settled_tokens(sequence, query_len, drafts, sequences, DRAFTS)
    if drafts is not None:
        is_draft = inside & keeps & (row >= settled)
        values = tl.load(inputs + row.to(tl.int64) * x_stride, mask=is_draft)
        tl.store(kept + (slot * DRAFTS + row - settled) * channels + channel, values, mask=is_draft)
    if SIZE > 1:  # noqa: SIM102 (the first test is made at compile time)
        if keeps & (first_row == 0):
            back = tl.arange(0, HISTORY)[:, None] + (1 - SIZE)
            held, cells = (back < 0) & (channel < channels), past + back.to(tl.int64) * step_stride
            if save_lens is not None:
                saved, to = save_of(sequence, query_len, settled, kv_lens, save_lens, save_slots, sequences, slot_count)
                then = _inputs_at(saved + 1 + back, held, inputs, x_stride, past, step_stride, resumes)
                tl.store(cells + (to - slot) * slot_stride, then.to(state.dtype.element_ty), mask=held & (saved >= 0))
            latest = _inputs_at(settled + back, held, inputs, x_stride, past, step_stride, resumes)
            tl.debug_barrier()  # other threads may still be reading the state that this overwrites
            tl.store(cells, latest.to(state.dtype.element_ty), mask=held)


@triton.jit(do_not_specialize=["sequences", "slot_count"])
def _commit_inputs(
    state: Pointer,
    kept: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    slots: Pointer,
    accepted: Pointer,
    sequences: Scalar,
    slot_count: Scalar,
    channels: Scalar,
    REACH: tl.constexpr,
    DRAFTS: tl.constexpr,
    HISTORY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    query_len = tl.load(query_start + sequence + 1) - tl.load(query_start + sequence)
    slot, _, keeps = state_of(sequence, query_len, kv_lens, slots, sequences, slot_count)
    count = tl.where(keeps, tl.minimum(tl.load(accepted + sequence), DRAFTS), 0)
    if count <= 0:
        return
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    back = tl.arange(0, HISTORY)[:, None] - REACH
    held, past = (back < 0) & (channel < channels), state + (slot + 1) * REACH * channels + channel
    latest = _inputs_at(count + back, held, kept + slot * DRAFTS * channels + channel, channels, past, channels, keeps)
    tl.debug_barrier()  # as in `_convolve`
    tl.store(past + back.to(tl.int64) * channels, latest.to(state.dtype.element_ty), mask=held)


def convolve(gpu: Gpu, x: torch.Tensor, state: hal.RecurrentState, batch: Sequences, weights: Weights) -> torch.Tensor:
    """Updates the state's inputs, and keeps those of drafts."""
    (tokens, channels), size, sequences, kept = x.shape, len(weights.taps), len(batch.kv_lens), state.draft_inputs
    out = gpu.empty(tokens, channels, dtype=x.dtype)
    rows, columns = (1, 512) if batch.query_start is None else (_ROWS, 128)
    tiles = tokens if batch.query_start is None else count_tiles(tokens, sequences, 1, rows)
    gpu.launch(
        _convolve, (tiles, cdiv(channels, columns)), x, weights.taps, weights.conv_bias, state.conv, kept, *batch, out,
        tokens, sequences, state.num_slots, channels, x.stride(0), *state.conv.stride(),
        SIZE=size, DRAFTS=0 if kept is None else kept.shape[1], HISTORY=power_of_two(size - 1),
        ROWS=rows, COLUMNS=columns, num_warps=2 if rows == 1 else 4,
    )  # fmt: skip
    return out


def commit_inputs(gpu: Gpu, state: hal.RecurrentState, batch: Sequences, accepted: torch.Tensor) -> None:
    assert state.draft_inputs is not None
    slot_count, reach, channels = state.conv.shape
    if reach:
        gpu.launch(
            _commit_inputs, (len(accepted), cdiv(channels, 512)), state.conv, state.draft_inputs, *batch[:3], accepted,
            len(accepted), slot_count, channels,
            REACH=reach, DRAFTS=state.draft_inputs.shape[1], HISTORY=power_of_two(reach), COLUMNS=512, num_warps=2,
        )  # fmt: skip
