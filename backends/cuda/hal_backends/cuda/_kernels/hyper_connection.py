"""Hyper-connections. One launch updates the streams and projects them in parts, and a second finishes each token."""

import torch
import triton
import triton.language as tl

from hal import HyperConnectionSpec

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Block, Pointer, Scalar, dense_last, dot, sigmoid

_MOST_SPLITS = 64
_ROWS = 16


@triton.jit
def _project(x: Block, weights: Block, acc: Block) -> Block:
    """acc + x @ weights, for float32 weights. Three bfloat16 parts hold those whole, and suit the tensor cores."""
    if x.dtype.is_bf16():
        for _ in tl.static_range(3):
            part = weights.to(tl.bfloat16)
            acc = dot(x, part, acc)
            weights -= part.to(tl.float32)
    else:
        acc = dot(x.to(tl.float32), weights, acc)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _update_streams(
    streams: Pointer,
    update: Pointer,
    gains: Pointer,
    weight: Pointer,
    updated: Pointer,
    parts: Pointer,
    tokens: Scalar,
    size: Scalar,
    token_stride: Scalar,
    stream_stride: Scalar,
    update_stride: Scalar,
    gain_stride: Scalar,
    MIXES: tl.constexpr,
    STREAMS: tl.constexpr,
    STREAM_LANES: tl.constexpr,
    LOGITS: tl.constexpr,
    LOGIT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile has the same few columns of every stream, side by side. `parts` gets its logits, then its squares' sum."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane, logit = tl.arange(0, STREAM_LANES * COLUMNS), tl.arange(0, LOGIT_LANES)[None, :]
    stream = (lane // COLUMNS).to(tl.int64)
    real = (token < tokens) & (stream < STREAMS)[None, :]
    source = streams + token * token_stride
    acc, squares = tl.zeros((ROWS, LOGIT_LANES), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for step in range(tl.program_id(1), (size + COLUMNS - 1) // COLUMNS, tl.num_programs(1)):
        column = step * COLUMNS + lane % COLUMNS
        inside = real & (column < size)[None, :]
        if update is None or not MIXES:
            x = tl.load(source + (stream * stream_stride + column)[None, :], mask=inside, other=0.0)
        if update is not None:
            own_gains = gains + token * gain_stride + stream[None, :]
            y = tl.load(update + token * update_stride + column[None, :], mask=inside, other=0.0).to(tl.float32)
            y *= tl.load(own_gains, mask=real, other=0.0)
            if MIXES:
                other = source + column[None, :]
                for i in tl.static_range(STREAMS):
                    gain = tl.load(own_gains + (1 + i) * STREAMS, mask=real, other=0.0)
                    y += gain * tl.load(other, mask=inside, other=0.0).to(tl.float32)
                    other += stream_stride
            else:
                y += x.to(tl.float32)
            x = y.to(updated.dtype.element_ty)
            tl.store(updated + (token * STREAMS + stream[None, :]) * size + column[None, :], x, mask=inside)
        wanted = ((stream < STREAMS) & (column < size))[:, None] & (logit < LOGITS)
        weights = tl.load(weight + (logit * STREAMS + stream[:, None]) * size + column[:, None], mask=wanted, other=0.0)
        acc = _project(x, weights, acc)
        squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1, keep_dims=True)
    target = parts + (token * tl.num_programs(1) + tl.program_id(1)) * LOGIT_LANES + logit
    tl.store(target, tl.where(logit == LOGITS, squares, acc), mask=token < tokens)


@triton.jit
def _logits(parts: Block, written: Block, index: Block, real: Block, bias: Pointer, scale: Scalar) -> Block:
    sums = tl.sum(tl.load(parts[:, None] + index[None, :], mask=written[:, None] & real[None, :], other=0.0), 0)
    return sums * scale + tl.load(bias + index, mask=real, other=0.0)


@triton.jit
def _sinkhorn(logits: Block, steps: Scalar, eps: Scalar, STREAMS: tl.constexpr) -> Block:
    row, column = tl.arange(0, logits.shape[0])[:, None], tl.arange(0, logits.shape[0])[None, :]
    real = (row < STREAMS) & (column < STREAMS)
    logits = tl.where(column < STREAMS, logits, float("-inf"))
    matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    matrix = tl.where(real, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, 0.0)
    for step in range(steps):
        if step > 0:
            matrix = tl.where(real, matrix / (tl.sum(matrix, 1, keep_dims=True) + eps), 0.0)
        matrix = tl.where(real, matrix / (tl.sum(matrix, 0, keep_dims=True) + eps), 0.0)
    return matrix


@triton.jit(do_not_specialize=["usual_splits", "steps"])
def _mix_streams(
    streams: Pointer,
    parts: Pointer,
    bias: Pointer,
    scale: Pointer,
    out: Pointer,
    gains: Pointer,
    usual_splits: Scalar,
    steps: Scalar,
    size: Scalar,
    token_stride: Scalar,
    stream_stride: Scalar,
    eps: Scalar,
    norm_eps: Scalar,
    post_scale: Scalar,
    post_eps: Scalar,
    MIXES: tl.constexpr,
    STREAMS: tl.constexpr,
    STREAM_LANES: tl.constexpr,
    LOGITS: tl.constexpr,
    LOGIT_LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The gains have a program of their own, past the last columns, so that the output does not wait for them."""
    token, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    own, written = parts + (token * usual_splits + split) * LOGIT_LANES, split < usual_splits
    norm = tl.rsqrt(tl.sum(tl.load(own + LOGITS, mask=written, other=0.0), 0) / (STREAMS * size) + norm_eps)
    stream = tl.arange(0, STREAM_LANES)
    real = stream < STREAMS
    if tl.program_id(1) * COLUMNS < size:
        pre = sigmoid(_logits(own, written, stream, real, bias, norm * tl.load(scale))) + eps
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        rows = streams + token * token_stride + stream.to(tl.int64)[:, None] * stream_stride
        x = tl.load(rows + column[None, :], mask=real[:, None] & (column < size)[None, :], other=0.0)
        mixed = tl.sum(x.to(tl.float32) * pre[:, None], 0)
        tl.store(out + token * size + column, mixed.to(out.dtype.element_ty), mask=column < size)
    elif gains is not None:
        target = gains + token * (LOGITS - STREAMS)
        post = sigmoid(_logits(own, written, STREAMS + stream, real, bias, norm * tl.load(scale + 1)))
        tl.store(target + stream, post_scale * post + post_eps, mask=real)
        if MIXES:
            lane = tl.arange(0, STREAM_LANES * STREAM_LANES)
            entry = lane // STREAM_LANES * STREAMS + lane % STREAM_LANES
            exists = (lane // STREAM_LANES < STREAMS) & (lane % STREAM_LANES < STREAMS)
            logits = _logits(own, written, 2 * STREAMS + entry, exists, bias, norm * tl.load(scale + 2))
            matrix = _sinkhorn(tl.reshape(logits, (STREAM_LANES, STREAM_LANES)), steps, eps, STREAMS)
            tl.store(target + STREAMS + entry, tl.reshape(matrix, lane.shape), mask=exists)


def connect(
    gpu: Gpu,
    spec: HyperConnectionSpec,
    streams: torch.Tensor,
    update: torch.Tensor | None,
    gains: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor,
    scale: torch.Tensor,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    streams = dense_last(streams)
    tokens, count, size = streams.shape
    updated, strides = None, (0, 0)
    if update is not None and gains is not None:
        update, gains = dense_last(update), dense_last(gains)
        updated, strides = gpu.empty(*streams.shape, dtype=spec.dtype), (update.stride(0), gains.stride(0))
    lanes, logit_lanes = power_of_two(count), max(16, power_of_two(len(weight) + 1))
    common = {"STREAMS": count, "STREAM_LANES": lanes, "LOGITS": len(weight), "LOGIT_LANES": logit_lanes}
    tiles, columns = cdiv(tokens, _ROWS), (128 if spec.dtype == torch.bfloat16 else 64) // lanes
    splits = max(1, min(4 * gpu.chip.multiprocessors // tiles, size // (2 * columns), _MOST_SPLITS))
    parts = gpu.empty(tokens, splits, logit_lanes, dtype=torch.float32)
    gpu.launch(
        _update_streams, (tiles, splits), streams, update, gains, weight, updated, parts,
        tokens, size, *streams.stride()[:2], *strides,
        MIXES=spec.mixes, **common, ROWS=_ROWS, COLUMNS=columns, num_warps=4, num_stages=3, maxnreg=255,
    )  # fmt: skip

    streams = streams if updated is None else updated
    out = gpu.empty(tokens, size, dtype=spec.dtype)
    new_gains = None if spec.final else gpu.empty(tokens, spec.num_gains, dtype=torch.float32)
    gpu.launch(
        _mix_streams, (tokens, cdiv(size, 1024) + (not spec.final)), streams, parts, bias, scale, out, new_gains,
        splits, spec.sinkhorn_steps, size, *streams.stride()[:2],
        *map(float, (spec.eps, spec.norm_eps, spec.post_scale, spec.post_eps)),
        MIXES=spec.mixes, **common, SPLITS=_MOST_SPLITS, COLUMNS=1024, num_warps=4, maxnreg=128,
    )  # fmt: skip
    if new_gains is None:
        return out
    return (out, new_gains) if updated is None else (out, new_gains, updated)
