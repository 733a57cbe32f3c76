"""Attention over the paged cache. A tile's rows are (token, query head) pairs of one sequence and one KV head.

Prefill gives each tile all of its keys. Decode splits a sequence's keys among programs and merges their results.
"""

import math

import torch
import triton
import triton.language as tl

from .._cache import Cache
from .._gpu import Gpu
from .._tiles import RESIDENT, Attention, cdiv, power_of_two
from .cache import get, head_scale
from .common import Block, Blocks, Pointer, Scalar, count_tiles, dense_last, dot, find_tile, tanh

_MOST_SPLITS = 64
_CACHE_CODES = {torch.uint8: "e4m3", torch.int8: "int8"}
_LEAST_STEPS, _USUAL_MOST_STEPS = tl.constexpr(2), tl.constexpr(32)  # per split
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, the hardware's exponential


@triton.jit
def _attend_range(
    state: Blocks,
    q: Block,
    cache: Blocks,
    k_scale: Pointer,
    v_scale: Pointer,
    first_key: Scalar,
    end_key: Scalar,
    newest: Block,
    window: Scalar,
    scale: Scalar,
    softcap: Scalar,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """Online softmax over keys [first_key, end_key). If MASKED, a row sees only a window that ends at `newest`."""
    acc, peak, total = state
    k, v, table, pages, kv_head = cache
    for first in range(first_key, end_key, KEYS):
        key = first + tl.arange(0, KEYS)
        entry, slot = key.to(tl.uint32) // PAGE, key.to(tl.uint32) % PAGE  # unsigned, these are a shift and a mask
        used = tl.full((KEYS, 1), True, tl.int1)
        if MASKED:  # unused slots may hold NaN, which a zero weight would not remove
            used = (key < end_key)[:, None]
            page = tl.load(table + entry.to(tl.int32), mask=key < end_key, other=0)
        else:
            page = tl.load(table + entry.to(tl.int32))
        page = tl.minimum(tl.maximum(page, 0), pages - 1)[:, None]  # a bad table must not fault
        keys = get(k, k_scale, page, slot[:, None], kv_head, used, K_STRIDES, HEAD, q.shape[1], q.dtype)
        scores = dot(q, tl.trans(keys), tl.zeros((q.shape[0], KEYS), tl.float32))
        if softcap is None:
            unit = scale * _LOG2_E  # positive, so it can wait and fuse with the subtraction
        else:
            scores, unit = tanh(scores * (scale / softcap)), softcap * _LOG2_E
        if MASKED:
            visible = key[None, :] <= tl.minimum(newest, end_key - 1)[:, None]
            if window is not None:
                visible &= key[None, :] > (newest - window)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * unit)
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a row that has seen no key yet
        weights = tl.exp2(scores * unit - shift[:, None])
        decay = tl.exp2(peak - shift)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        values = get(v, v_scale, page, slot[:, None], kv_head, used, V_STRIDES, HEAD, q.shape[1], q.dtype)
        acc = dot(weights.to(values.dtype), values, acc * decay[:, None])
    return acc, peak, total


@triton.jit(do_not_specialize=["tokens", "sequences", "table_stride", "capacity", "pages", "usual_splits"])
def _attend(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    k_scale: Pointer,
    v_scale: Pointer,
    sinks: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    table: Pointer,
    out: Pointer,
    log_totals: Pointer,
    tokens: Scalar,
    sequences: Scalar,
    table_stride: Scalar,
    capacity: Scalar,
    pages: Scalar,
    usual_splits: Scalar,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    scale: Scalar,
    window: Scalar,
    softcap: Scalar,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    kv_head = tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    if query_start is None:  # decode: row i is sequence i
        tiles_per_token = (GROUP + ROWS - 1) // ROWS
        sequence = tl.program_id(0) // tiles_per_token
        first_token = sequence.to(tl.int64)
        query_len = tl.full((), 1, tl.int32)
        first_row = tl.program_id(0) % tiles_per_token * ROWS
    else:  # backwards, so that the tiles with the most keys start first
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, first_token, query_len, first_row = find_tile(tile, query_start, sequences, tokens, GROUP, ROWS)
        if first_row >= query_len * GROUP:
            return
    kv_len = tl.minimum(tl.load(kv_lens + sequence, mask=sequence < sequences, other=0), capacity)

    row = first_row + tl.arange(0, ROWS)
    real = row < query_len * GROUP
    token, head = first_token + row // GROUP, kv_head * GROUP + row % GROUP
    dim = tl.arange(0, DEPTH)[None, :]
    query_rows = q + token[:, None] * q_token_stride + head[:, None] * q_head_stride
    queries = tl.load(query_rows + dim, mask=real[:, None] & (dim < HEAD), other=0.0)

    position = kv_len - query_len + row // GROUP
    first_position = kv_len - query_len + first_row // GROUP
    last_position = tl.minimum(kv_len - query_len + (first_row + ROWS - 1) // GROUP, kv_len - 1)
    if CAUSAL:
        newest, end_key, end_common = position, last_position + 1, first_position + 1
    else:
        newest, end_key, end_common = tl.zeros_like(position) + kv_len, kv_len, kv_len
    first_key = tl.full((), 0, tl.int32) if window is None else tl.maximum(first_position - window + 1, 0)

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a key with no value, which the first split alone counts
        peak = tl.load(sinks + head, mask=real & (split == 0), other=float("-inf")) * _LOG2_E
        total = tl.where(peak > float("-inf"), 1.0, 0.0)
    state = tl.zeros((ROWS, DEPTH), tl.float32), peak, total
    cache = k, v, table + sequence.to(tl.int64) * table_stride, pages, kv_head
    if k.dtype.element_ty == tl.uint8:
        scale *= head_scale(k_scale, kv_head, kv_head >= 0, K_STRIDES)

    if query_start is None:
        # Each sequence divides its own length. A long one takes more splits, so that the others do not wait for it.
        steps = (end_key - first_key + KEYS - 1) // KEYS
        share = tl.minimum(tl.maximum((steps + usual_splits - 1) // usual_splits, _LEAST_STEPS), _USUAL_MOST_STEPS)
        share = tl.maximum(share, (steps + splits - 1) // splits) * KEYS
        first_key += split * share
        end_key = tl.minimum(end_key, first_key + share)
    else:
        # Keys that every row sees need no mask. They lie between the window's edge and the diagonal.
        if window is not None:
            edge = tl.maximum(last_position - window + 1 - first_key, 0)
            edge_end = tl.minimum(first_key + (edge + KEYS - 1) // KEYS * KEYS, end_key)
            state = _attend_range(
                state, queries, cache, k_scale, v_scale, first_key, edge_end, newest, window, scale, softcap,
                K_STRIDES, V_STRIDES, PAGE, HEAD, KEYS, True,
            )  # fmt: skip
            first_key = tl.maximum(first_key, edge_end)
        plain_end = first_key + tl.maximum(end_common - first_key, 0) // KEYS * KEYS
        state = _attend_range(
            state, queries, cache, k_scale, v_scale, first_key, plain_end, newest, window, scale, softcap,
            K_STRIDES, V_STRIDES, PAGE, HEAD, KEYS, False,
        )  # fmt: skip
        first_key = plain_end
    acc, peak, total = _attend_range(
        state, queries, cache, k_scale, v_scale, first_key, end_key, newest, window, scale, softcap,
        K_STRIDES, V_STRIDES, PAGE, HEAD, KEYS, True,
    )  # fmt: skip

    result = acc * (1.0 / tl.where(total == 0.0, 1.0, total))[:, None]
    if v.dtype.element_ty == tl.uint8:
        result *= head_scale(v_scale, kv_head, kv_head >= 0, V_STRIDES)
    # Derived anew from scalars: addresses kept from the prologue would hold registers through the loops.
    heads, lane = tl.num_programs(1) * GROUP, first_row % GROUP + tl.arange(0, ROWS)
    real = lane < (query_len - first_row // GROUP) * GROUP
    stored = real[:, None] & (dim < HEAD)
    index = ((first_token + first_row // GROUP) * heads + kv_head * GROUP) * splits + split
    index += (lane // GROUP * heads + lane % GROUP) * splits
    if log_totals is not None:
        tl.store(log_totals + index, tl.where(total == 0.0, float("-inf"), peak + tl.log2(total)), mask=real)
        stored &= (total != 0.0)[:, None]
    tl.store(out + index[:, None] * HEAD + dim, result.to(out.dtype.element_ty), mask=stored)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: Pointer,
    log_totals: Pointer,
    out: Pointer,
    splits: Scalar,
    HEAD: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.arange(0, SPLITS)
    logs = tl.load(log_totals + row * splits + split, mask=split < splits, other=float("-inf"))
    written = logs != float("-inf")
    weights = tl.where(written, tl.exp2(logs - tl.max(logs, 0)), 0.0)
    values = tl.load(
        parts + (row * splits + split)[:, None] * HEAD + dim[None, :],
        mask=written[:, None] & (dim < HEAD)[None, :],
        other=0.0,
    )
    total = tl.sum(weights, 0)
    result = tl.sum(values * weights[:, None], 0) / tl.where(total == 0.0, 1.0, total)
    tl.store(out + row * HEAD + dim, result.to(out.dtype.element_ty), mask=dim < HEAD)


def count_splits(programs: int, most_steps: int, multiprocessors: int) -> tuple[int, int]:
    """How many splits fill the GPU with one wave of programs, and how many a long sequence may use."""
    usual = min(RESIDENT * multiprocessors // programs, most_steps // _LEAST_STEPS.value)
    most = min(cdiv(most_steps, _USUAL_MOST_STEPS.value), 32 * multiprocessors // programs)
    return min(max(usual, 1), _MOST_SPLITS), min(max(usual, most, 1), _MOST_SPLITS)


def attend(
    gpu: Gpu,
    q: torch.Tensor,
    cache: Cache,
    query_start: torch.Tensor | None,
    kv_lens: torch.Tensor,
    table: torch.Tensor,
    *,
    max_query_len: int,
    max_kv_len: int,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """No `query_start` means a decode batch.

    The two bounds only steer the tiling: a batch that exceeds them is slower, not wrong.
    """
    q, table = dense_last(q), dense_last(table)
    tokens, heads, head_dim = q.shape
    pages, page_size, kv_heads, _ = cache.k.shape
    group, sequences, capacity = heads // kv_heads, len(kv_lens), table.shape[1] * page_size
    rows = min(power_of_two(group * (1 if query_start is None else max_query_len)), 256)
    tile = gpu.tile(Attention(q.dtype, head_dim, query_start is None, rows, _CACHE_CODES.get(cache.k.dtype)))
    if query_start is None:
        tiles = tokens * cdiv(group, tile.rows)
        most_steps = cdiv(min(max_kv_len, window or max_kv_len), tile.columns)
        usual_splits, splits = count_splits(tiles * kv_heads, most_steps, gpu.chip.multiprocessors)
    else:
        tiles, usual_splits, splits = count_tiles(tokens, sequences, group, tile.rows), 1, 1

    out = gpu.empty(tokens, heads, head_dim, dtype=q.dtype)
    parts, log_totals = out, None
    if splits > 1:
        parts = gpu.empty(tokens, heads, splits, head_dim, dtype=torch.float32)
        log_totals = gpu.empty(tokens, heads, splits, dtype=torch.float32)
    gpu.launch(
        _attend, (tiles, kv_heads, splits),
        q, *cache, sinks, query_start, kv_lens, table, parts, log_totals,
        tokens, sequences, table.stride(0), capacity, pages, usual_splits,
        *q.stride()[:2], float(scale), window and min(window, 1 << 30), softcap,
        CAUSAL=causal, GROUP=group, **cache.layout(),
        ROWS=tile.rows, KEYS=tile.columns, DEPTH=max(16, power_of_two(head_dim)),
        **tile.options(gpu.chip, q.dtype),
    )  # fmt: skip
    if splits > 1:
        gpu.launch(
            _merge, (tokens * heads, cdiv(head_dim, 128)), parts, log_totals, out, splits,
            HEAD=head_dim, SPLITS=8 if splits <= 8 else _MOST_SPLITS, COLUMNS=128, num_warps=1 if splits <= 8 else 4,
        )  # fmt: skip
    return out
