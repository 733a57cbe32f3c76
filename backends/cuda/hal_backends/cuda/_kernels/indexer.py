"""The indexer: scores into a scratch of bounded size, as many queries at a time as it holds, and then the choice."""

import torch
import triton
import triton.language as tl

from hal import IndexerSpec

from .._gpu import Gpu
from .._tiles import Chip, Tile, cdiv, power_of_two
from .common import Block, Pointer, Scalar, dense_last, dot
from .paging import find_rows, find_token, row_slot
from .select import rank_of, select

SCRATCH_BYTES = 1 << 27
_MOST_STEPS = 64  # of one program


@triton.jit(do_not_specialize=["first_row", "rows", "sequences", "table_stride", "capacity", "pages"])
def _score(
    q: Pointer,
    weights: Pointer,
    k: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    table: Pointer,
    ranks: Pointer,
    first_row: Scalar,
    rows: Scalar,
    sequences: Scalar,
    table_stride: Scalar,
    capacity: Scalar,
    pages: Scalar,
    width: Scalar,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    weight_stride: Scalar,
    TOP_K: tl.constexpr,
    PER_HEAD: tl.constexpr,
    RATIO: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Keys are the product's rows and (token, head) pairs its columns, so that a sum over heads stays in a warp."""
    TOKENS: tl.constexpr = ROWS // HEAD_LANES
    CANDIDATES: tl.constexpr = KEYS // GROUP_LANES
    tile_start = first_row + tl.program_id(0) * TOKENS
    tile_end = tl.minimum(tile_start + TOKENS, first_row + rows)
    token, head = tile_start + tl.arange(0, ROWS) // HEAD_LANES, tl.arange(0, ROWS) % HEAD_LANES
    real = (token < tile_end) & (head < HEADS)
    dim, lane = tl.arange(0, DEPTH), tl.arange(0, KEYS)
    query_rows = q + token.to(tl.int64) * q_token_stride + head.to(tl.int64) * q_head_stride
    queries = tl.load(query_rows[None, :] + dim[:, None], mask=real[None, :] & (dim < HEAD)[:, None], other=0.0)
    if weights is not None:
        weight = tl.load(weights + token.to(tl.int64) * weight_stride + head, mask=real, other=0.0)
    if PER_HEAD:
        chooser, exists = token, real
        targets = ranks + ((token - first_row) * HEADS + head).to(tl.int64) * width
    else:
        chooser = tile_start + tl.arange(0, TOKENS)
        exists, targets = chooser < tile_end, ranks + (chooser - first_row).to(tl.int64) * width

    start = tile_start
    while start < tile_end:  # once for each sequence that has tokens in the tile
        sequence, seen, end = find_token(start, query_start, kv_lens, sequences)
        end = tl.minimum(end, tile_end)
        mine = exists & (chooser >= start) & (chooser < end)
        most_keys = tl.where(seen > 0, tl.minimum(seen + end - 1 - start, capacity) // RATIO, 0)
        count = (most_keys + GROUP - 1) // GROUP
        count = tl.where(count > TOP_K, count, 0)  # or all are chosen, whatever their scores
        blocks = table + sequence.to(tl.int64) * table_stride
        for first in range(tl.program_id(1) * CANDIDATES, count, tl.num_programs(1) * CANDIDATES):
            key = (first + lane // GROUP_LANES) * GROUP + lane % GROUP_LANES
            used = (key < most_keys) & (lane % GROUP_LANES < GROUP)
            page, slot = find_rows(blocks, key, used, pages, PAGE, RATIO)
            key_rows = k + (page.to(tl.int64) * ((PAGE + RATIO - 1) // RATIO) + slot.to(tl.int64)) * HEAD
            keys = tl.load(key_rows[:, None] + dim[None, :], mask=used[:, None] & (dim < HEAD)[None, :], other=0.0)
            scores = dot(keys, queries, tl.zeros((KEYS, ROWS), tl.float32))
            if not PER_HEAD:
                scores = tl.where(scores < 0.0, 0.0, scores)
                if weights is not None:
                    scores *= weight[None, :]
                if HEADS != HEAD_LANES:  # 0 times an infinite key
                    scores = tl.where((head < HEADS)[None, :], scores, 0.0)
                scores = tl.sum(tl.reshape(scores, (KEYS, TOKENS, HEAD_LANES)), 2)
            if GROUP > 1:
                visible = used[:, None] & (key[:, None] < (seen + chooser - start)[None, :]) & (scores == scores)
                scores = _best_of_groups(tl.where(visible, scores, float("-inf")), GROUP_LANES)
            candidate = first + tl.arange(0, CANDIDATES)[:, None]
            tl.store(targets[None, :] + candidate, rank_of(scores), mask=mine[None, :] & (candidate < count))
        start = end


@triton.jit
def _best_of_groups(scores: Block, SIZE: tl.constexpr) -> Block:
    return tl.max(tl.reshape(scores, (scores.shape[0] // SIZE, SIZE, scores.shape[1])), 1)


@triton.jit(do_not_specialize=["first_row", "sequences", "capacity"])
def _choose(
    ranks: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    chosen: Pointer,
    expanded: Pointer,
    first_row: Scalar,
    sequences: Scalar,
    capacity: Scalar,
    width: Scalar,
    TOP_K: tl.constexpr,
    LOCAL: tl.constexpr,
    RATIO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _, seen, _ = find_token(first_row + tl.program_id(0), query_start, kv_lens, sequences)
    seen = tl.minimum(seen, capacity)
    count = (seen // RATIO + GROUP - 1) // GROUP
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    chosen += row * TOP_K
    # Those that need no score are the last ones: the local groups, or all if there are few.
    ranked = tl.where(count > TOP_K, TOP_K - LOCAL, 0)
    if ranked > 0:
        select(ranks + row * width, count - LOCAL, ranked, chosen, BLOCK)
    for first in range(ranked, TOP_K, BLOCK):
        place = first + tl.arange(0, BLOCK)
        tl.store(chosen + place, tl.where(place < count, place + tl.maximum(count - TOP_K, 0), -1), mask=place < TOP_K)

    if expanded is not None:
        SPAN: tl.constexpr = RATIO * GROUP
        LENGTH: tl.constexpr = TOP_K * SPAN + RATIO - 1
        tl.debug_barrier()
        kept = tl.minimum(count, TOP_K)
        for first in range(0, LENGTH, BLOCK):
            place = first + tl.arange(0, BLOCK)
            # After the chosen groups comes the unfinished one, if it is no candidate.
            token = tl.load(chosen + place // SPAN, mask=place // SPAN < kept, other=0) * SPAN + place % SPAN
            token += tl.where(place // SPAN == kept, count * SPAN, 0)
            token = tl.where((place // SPAN <= kept) & (token < seen), token, -1)
            tl.store(expanded + row * LENGTH + place, token, mask=place < LENGTH)


def _score_tile(spec: IndexerSpec, decode: bool, chip: Chip) -> Tile:
    depth = max(16, power_of_two(spec.head_dim))
    narrow = spec.dtype == torch.float32
    rows = max(power_of_two(spec.num_heads), 16 if decode or narrow else 64 if spec.per_head or depth > 128 else 128)
    keys = max(power_of_two(spec.group_size), 16 if narrow else 64 if chip.capability >= 90 else 32)
    key_bytes = keys * depth * spec.dtype.itemsize
    return Tile(rows, keys, depth, 8 if narrow or keys > 64 else 4, 5 if key_bytes <= 1 << 14 else 3)


def choose(
    gpu: Gpu,
    spec: IndexerSpec,
    q: torch.Tensor,
    weights: torch.Tensor | None,
    k: torch.Tensor,
    query_start: torch.Tensor | None,
    kv_lens: torch.Tensor,
    table: torch.Tensor,
    max_kv_len: int,
) -> torch.Tensor:
    """[T, heads or 1, indices]. No `query_start` means a decode batch."""
    q, table = dense_last(q), dense_last(table)
    weights = None if weights is None else dense_last(weights)
    tokens, sequences, choosers = len(q), len(kv_lens), spec.num_heads if spec.per_head else 1
    candidates = cdiv(max_kv_len // spec.pool_ratio, spec.group_size)
    width = cdiv(candidates + 1, 16) * 16
    chunk = min(tokens, max(1, SCRATCH_BYTES // (4 * choosers * width)))
    ranks = gpu.empty(chunk, choosers, width, dtype=torch.int32)
    chosen = gpu.empty(tokens, choosers, spec.top_k, dtype=torch.int32)
    expanded = gpu.empty(tokens, choosers, spec.num_indices, dtype=torch.int32) if spec.expands else None

    tile = _score_tile(spec, query_start is None, gpu.chip)
    head_lanes, group_lanes = power_of_two(spec.num_heads), power_of_two(spec.group_size)
    steps = cdiv(candidates, tile.columns // group_lanes)
    common = {"TOP_K": spec.top_k, "RATIO": spec.pool_ratio, "GROUP": spec.group_size}
    for first in range(0, tokens, chunk):
        rows = min(chunk, tokens - first)
        if candidates > spec.top_k:
            tiles = cdiv(rows, tile.rows // head_lanes)
            splits = max(min(4 * gpu.chip.multiprocessors // tiles, steps // 2), min(cdiv(steps, _MOST_STEPS), 1024))
            gpu.launch(
                _score, (tiles, splits), q, weights, k, query_start, kv_lens, table, ranks,
                first, rows, sequences, table.stride(0), max_kv_len, len(k), width,
                *q.stride()[:2], 0 if weights is None else weights.stride(0),
                **common, PER_HEAD=spec.per_head, GROUP_LANES=group_lanes, HEADS=spec.num_heads, HEAD_LANES=head_lanes,
                PAGE=spec.block_size, HEAD=spec.head_dim, ROWS=tile.rows, KEYS=tile.columns, DEPTH=tile.depth,
                **tile.options(gpu.chip, spec.dtype),
            )  # fmt: skip
        block = 512 if spec.top_k <= 64 else 4096
        gpu.launch(
            _choose, (rows, choosers), ranks, query_start, kv_lens, chosen[first:],
            None if expanded is None else expanded[first:], first, sequences, max_kv_len, width,
            **common, LOCAL=spec.local_groups, BLOCK=block, num_warps=max(4, block // 256), maxnreg=128,
        )  # fmt: skip
    return chosen if expanded is None else expanded


@triton.jit(do_not_specialize=["tokens", "slot_count"])
def _store_keys(
    new: Pointer,
    k: Pointer,
    slots: Pointer,
    tokens: Scalar,
    slot_count: Scalar,
    new_stride: Scalar,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token, dim = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    slot = tl.load(slots + token, mask=token < tokens, other=-1)
    stored = (slot >= 0) & (slot < slot_count) & (dim < HEAD)
    keys = tl.load(new + token * new_stride + dim, mask=stored)
    tl.store(k + row_slot(slot, PAGE, RATIO) * HEAD + dim, keys, mask=stored)


def store_keys(gpu: Gpu, new: torch.Tensor, k: torch.Tensor, slots: torch.Tensor, block_size: int, ratio: int) -> None:
    new, depth = dense_last(new), power_of_two(k.shape[2])
    rows = min(2048 // depth, 128)
    gpu.launch(
        _store_keys, (cdiv(len(new), rows),), new, k, slots, len(new), len(k) * block_size, new.stride(0),
        PAGE=block_size, RATIO=ratio, HEAD=k.shape[2], ROWS=rows, DEPTH=depth, num_warps=4,
    )  # fmt: skip
