"""Attention over the paged cache. A tile's rows are (token, query head) pairs of one sequence and one KV head.

There are three kinds of launch. A "long" one gives each tile of a prompt all of its keys. The others split a tile's
keys among programs, whose results are then merged: "token" has a tile for each token, as in a decode batch or with
indices, and "short" takes the sequences of a mixed batch that have few new tokens, which "long" then leaves out.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from .._cache import Cache
from .._gpu import Gpu
from .._tiles import RESIDENT, Attention, cdiv, power_of_two
from .cache import get, head_scale
from .common import Block, Blocks, Pointer, Scalar, count_tiles, dense_last, dot, find_tile, tanh
from .merge import LN_2, MOST_SPLITS, find_short, merge_splits
from .paging import find_token

_CACHE_CODES = {torch.uint8: "e4m3", torch.int8: "int8"}
_LEAST_STEPS, _USUAL_MOST_STEPS = tl.constexpr(2), tl.constexpr(32)  # per split
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, the hardware's exponential
_SHORT_TOKENS, _SHORT_ROWS = 8, 64  # a short query has no more of either
_FARTHEST = 1 << 30  # a wider window or chunk would overflow


@triton.jit
def _attend_range(
    state: Blocks,
    q: Block,
    cache: Blocks,
    k_scale: Pointer,
    v_scale: Pointer,
    chosen: Pointer,
    start: Scalar,
    stop: Scalar,
    oldest: Block,
    newest: Block,
    scale: Scalar,
    softcap: Scalar,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    IN_ONE_PAGE: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """Online softmax over keys [start, stop). If MASKED, a row sees only those from `oldest`, if given, to `newest`.

    With `chosen`, the range counts the keys that those indices name, and all rows have the same two bounds.
    """
    acc, peak, total = state
    k, v, table, pages, kv_head = cache
    for first in range(start, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        wanted = key < stop
        if chosen is not None:
            index = tl.load(chosen + (key.to(tl.uint32) // SPAN).to(tl.int32), mask=wanted, other=-1)
            key = index * SPAN + (key.to(tl.uint32) % SPAN).to(tl.int32)
            wanted = (index >= 0) & (index <= newest // SPAN) & (key >= oldest) & (key <= newest)
        entry, slot = key.to(tl.uint32) // PAGE, key.to(tl.uint32) % PAGE  # unsigned, these are a shift and a mask
        used = tl.full((KEYS, 1), True, tl.int1)
        if MASKED:  # unused slots may hold NaN, which a zero weight would not remove
            used = wanted[:, None]
            page = tl.load(table + entry.to(tl.int32), mask=wanted, other=0)[:, None]
        elif IN_ONE_PAGE:
            page, slot = tl.load(table + first // PAGE), first % PAGE + tl.arange(0, KEYS)
        else:
            page = tl.load(table + entry.to(tl.int32))[:, None]
        page = tl.minimum(tl.maximum(page, 0), pages - 1)  # a bad table must not fault
        keys = get(k, k_scale, page, slot[:, None], kv_head, used, K_STRIDES, HEAD, q.shape[1], q.dtype)
        scores = dot(q, tl.trans(keys), tl.zeros((q.shape[0], KEYS), tl.float32))
        if softcap is None:
            unit = scale * _LOG2_E  # positive, so it can wait and fuse with the subtraction
        else:
            scores, unit = tanh(scores * (scale / softcap)), softcap * _LOG2_E
        if chosen is not None:
            scores = tl.where(wanted[None, :], scores, float("-inf"))
        elif MASKED:
            visible = key[None, :] <= tl.minimum(newest, stop - 1)[:, None]
            if oldest is not None:
                visible &= key[None, :] >= oldest[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * unit)
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a row that has seen no key yet
        weights = tl.exp2(scores * unit - shift[:, None])
        decay = tl.exp2(peak - shift)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        values = get(v, v_scale, page, slot[:, None], kv_head, used, V_STRIDES, VALUE, acc.shape[1], q.dtype)
        acc = dot(weights.to(values.dtype), values, acc * decay[:, None])
    return acc, peak, total


@triton.jit
def _oldest(position: Block, window: Scalar, chunk: Scalar) -> Block:
    """The first key that the query at each position sees."""
    own = tl.maximum(position, 0)
    oldest = own * 0
    if window is not None:
        oldest = tl.maximum(oldest, own - window + 1)
    if chunk is not None:
        oldest = tl.maximum(oldest, own - own % chunk)
    return oldest


@triton.jit
def _count_chosen(chosen: Pointer, top_k: Scalar, newest: Scalar, SPAN: tl.constexpr) -> Scalar:
    """How many indices there are up to the last that names a key. In a short sequence most are -1."""
    count = tl.full((), 0, tl.int32)
    for first in range(0, top_k, 512):
        place = first + tl.arange(0, 512)
        index = tl.load(chosen + place, mask=place < top_k, other=-1)
        count = tl.maximum(count, tl.max(tl.where((index >= 0) & (index <= newest // SPAN), place + 1, 0), 0))
    return count


@triton.jit(do_not_specialize=["tokens", "sequences", "table_stride", "capacity", "pages", "usual_splits", "short"])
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
    indices: Pointer,
    out: Pointer,
    lse: Pointer,
    tokens: Scalar,
    sequences: Scalar,
    table_stride: Scalar,
    capacity: Scalar,
    pages: Scalar,
    usual_splits: Scalar,
    short: Scalar,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    index_token_stride: Scalar,
    index_head_stride: Scalar,
    top_k: Scalar,
    scale: Scalar,
    window: Scalar,
    chunk: Scalar,
    softcap: Scalar,
    KIND: tl.constexpr,
    IN_PARTS: tl.constexpr,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
) -> None:
    """IN_PARTS, `out` and `lse` are the splits' own results for `merge_splits`, and `lse` is in base 2."""
    kv_head = tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    if KIND == "token":
        tiles_each = (GROUP + ROWS - 1) // ROWS
        own, first_row = tl.program_id(0) // tiles_each, tl.program_id(0) % tiles_each * ROWS
        sequence, seen, _ = find_token(own, query_start, kv_lens, sequences)
        first_token, query_len = own.to(tl.int64), tl.full((), 1, tl.int32)
    elif KIND == "short":
        tiles_each = (short * GROUP + ROWS - 1) // ROWS
        sequence, first_row = tl.program_id(0) // tiles_each, tl.program_id(0) % tiles_each * ROWS
        first_token, query_len = find_short(sequence, query_start, tokens, short)
        if first_row >= query_len * GROUP:
            return
    else:  # backwards, so that the tiles with the most keys start first
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, first_token, query_len, first_row = find_tile(tile, query_start, sequences, tokens, GROUP, ROWS)
        if (first_row >= query_len * GROUP) | ((query_len <= short) & (sequence < sequences)):
            return
    if KIND == "token" and CAUSAL:
        kv_len = tl.minimum(seen, capacity)
    else:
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
        newest, stop, end_common = position, last_position + 1, first_position + 1
    else:
        newest, stop, end_common = tl.zeros_like(position) + kv_len, kv_len, kv_len
    start = _oldest(first_position, window, chunk)
    oldest, chosen = None, None
    if indices is not None:
        chosen = indices + first_token * index_token_stride + kv_head * index_head_stride
        oldest, newest = start, stop - 1
        start, stop = start * 0, _count_chosen(chosen, top_k, newest, SPAN) * SPAN
    elif window is not None or chunk is not None:
        oldest = _oldest(position, window, chunk)

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a key with no value, which the first split alone counts
        peak = tl.load(sinks + head, mask=real & (split == 0), other=float("-inf")) * _LOG2_E
        total = tl.where(peak > float("-inf"), 1.0, 0.0)
    state = tl.zeros((ROWS, VALUE_DEPTH), tl.float32), peak, total
    cache = k, v, table + sequence.to(tl.int64) * table_stride, pages, kv_head
    if k.dtype.element_ty == tl.uint8:
        scale *= head_scale(k_scale, kv_head, kv_head >= 0, K_STRIDES)

    if KIND != "long":
        # Each tile divides its own keys. A long one takes more splits, so that the others do not wait for it.
        steps = (stop - start + KEYS - 1) // KEYS
        share = tl.minimum(tl.maximum((steps + usual_splits - 1) // usual_splits, _LEAST_STEPS), _USUAL_MOST_STEPS)
        share = tl.maximum(share, (steps + splits - 1) // splits) * KEYS
        start += split * share
        stop = tl.minimum(stop, start + share)
    else:
        # Keys that every row sees need no mask. They lie between the window's or the chunk's edge and the diagonal.
        if oldest is not None:
            edge = tl.maximum(_oldest(last_position, window, chunk) - start, 0)
            edge_end = tl.minimum(start + (edge + KEYS - 1) // KEYS * KEYS, stop)
            state = _attend_range(
                state, queries, cache, k_scale, v_scale, None, start, edge_end, oldest, newest, scale, softcap,
                K_STRIDES, V_STRIDES, PAGE, HEAD, VALUE, SPAN, KEYS, True, False,
            )  # fmt: skip
            start = tl.maximum(start, edge_end)
        plain_end = start + tl.maximum(end_common - start, 0) // KEYS * KEYS
        state = _attend_range(
            state, queries, cache, k_scale, v_scale, None, start, plain_end, oldest, newest, scale, softcap,
            K_STRIDES, V_STRIDES, PAGE, HEAD, VALUE, SPAN, KEYS, False, oldest is None and PAGE % KEYS == 0,
        )  # fmt: skip
        start = plain_end
    acc, peak, total = _attend_range(
        state, queries, cache, k_scale, v_scale, chosen, start, stop, oldest, newest, scale, softcap,
        K_STRIDES, V_STRIDES, PAGE, HEAD, VALUE, SPAN, KEYS, True, False,
    )  # fmt: skip

    result = acc * (1.0 / tl.where(total == 0.0, 1.0, total))[:, None]
    if v.dtype.element_ty == tl.uint8:
        result *= head_scale(v_scale, kv_head, kv_head >= 0, V_STRIDES)
    if KIND == "short" and IN_PARTS:  # these are kept by sequence, so that a prompt's tokens need none
        first_token = sequence.to(tl.int64) * short
    # Derived anew from scalars: addresses kept from the prologue would hold registers through the loops.
    heads, lane = tl.num_programs(1) * GROUP, first_row % GROUP + tl.arange(0, ROWS)
    real, dim = lane < (query_len - first_row // GROUP) * GROUP, tl.arange(0, VALUE_DEPTH)[None, :]
    stored = real[:, None] & (dim < VALUE)
    index = ((first_token + first_row // GROUP) * heads + kv_head * GROUP) * splits + split
    index += (lane // GROUP * heads + lane % GROUP) * splits
    if lse is not None:
        log_total = tl.where(total == 0.0, float("-inf"), peak + tl.log2(total))
        tl.store(lse + index, log_total if IN_PARTS else log_total * LN_2, mask=real)
    if IN_PARTS:
        stored &= (total != 0.0)[:, None]
    tl.store(out + index[:, None] * VALUE + dim, result.to(out.dtype.element_ty), mask=stored)


def count_splits(programs: int, most_steps: int, multiprocessors: int) -> tuple[int, int]:
    """How many splits fill the GPU with one wave of programs, and how many a long sequence may use."""
    usual = min(RESIDENT * multiprocessors // programs, most_steps // _LEAST_STEPS.value)
    most = min(cdiv(most_steps, _USUAL_MOST_STEPS.value), 32 * multiprocessors // programs)
    return min(max(usual, 1), MOST_SPLITS), min(max(usual, most, 1), MOST_SPLITS)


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
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    index_span: int = 1,
    returns_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """No `query_start` means a decode batch.

    The two bounds only steer the tiling: a batch that exceeds them is slower, not wrong.
    """
    q, table, indices = dense_last(q), dense_last(table), None if indices is None else dense_last(indices)
    tokens, heads, head_dim = q.shape
    pages, page_size, kv_heads, value_dim = cache.v.shape
    group, sequences, capacity = heads // kv_heads, len(kv_lens), table.shape[1] * page_size
    out = gpu.empty(tokens, heads, value_dim, dtype=q.dtype) if out is None else out
    lse = gpu.empty(tokens, heads, dtype=torch.float32) if returns_lse else None
    most_keys, index_layout = min(max_kv_len, window or max_kv_len, chunk or max_kv_len), (0, 0, 0)
    if indices is not None:
        most_keys, index_layout = indices.shape[2] * index_span, (*indices.stride()[:2], indices.shape[2])

    def run(kind: str, short: int) -> None:
        rows = min(power_of_two(group * (max_query_len if kind == "long" else 1)), 256)
        codes, is_plain = _CACHE_CODES.get(cache.k.dtype), not (window or chunk or softcap)
        tile = gpu.tile(Attention(q.dtype, max(head_dim, value_dim), kind != "long", rows, codes, is_plain))
        owners, tokens_each = (sequences, short) if kind == "short" else (tokens, 1)
        if kind == "long":
            tiles, usual_splits, splits = count_tiles(tokens, sequences, group, tile.rows), 1, 1
        else:
            tiles, programs = owners * cdiv(tokens_each * group, tile.rows), owners * cdiv(group, tile.rows) * kv_heads
            usual_splits, splits = count_splits(programs, cdiv(most_keys, tile.columns), gpu.chip.multiprocessors)
        parts, logs = out, lse
        if splits > 1:
            parts = gpu.empty(owners * tokens_each, heads, splits, value_dim, dtype=torch.float32)
            logs = gpu.empty(*parts.shape[:3], dtype=torch.float32)
        gpu.launch(
            _attend, (tiles, kv_heads, splits),
            q, *cache, sinks, query_start, kv_lens, table, indices, parts, logs,
            tokens, sequences, table.stride(0), capacity, pages, usual_splits, short, *q.stride()[:2], *index_layout,
            float(scale), window and min(window, _FARTHEST), chunk and min(chunk, _FARTHEST), softcap,
            KIND=kind, IN_PARTS=splits > 1, CAUSAL=causal, GROUP=group, **cache.layout(), SPAN=index_span,
            ROWS=tile.rows, KEYS=tile.columns,
            DEPTH=max(16, power_of_two(head_dim)), VALUE_DEPTH=max(16, power_of_two(value_dim)),
            **tile.options(gpu.chip, q.dtype),
        )  # fmt: skip
        if splits > 1:
            merge_splits(gpu, parts, logs, out, lse, query_start if kind == "short" else None, short)

    if query_start is None or indices is not None:
        run("token", 0)
    else:
        short = min(max(_SHORT_ROWS // group, 1), _SHORT_TOKENS)
        if sequences == 1 and tokens > short:  # a prompt alone is spared the launches
            short = 0
        else:
            run("short", short)
        run("long", short)
    return out if lse is None else (out, lse)
