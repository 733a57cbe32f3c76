"""Latent attention in the absorbed form, where a cached row is every head's key and its latent the value.

Keys are the rows of the scores, and (token, head) pairs their columns. So the long axes of both products are the ones
that wgmma and tcgen05 want long, and a rank with 16 heads still gets those instructions. For mma.sync on 16-bit
latents both products are transposed, because there Triton pipelines their loads only if they are the right operand.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hal import Batch, LatentAttentionSpec, LatentCache

from .._gpu import Gpu
from .._tiles import Latent, cdiv, multiplies_from_shared_memory, power_of_two
from .common import Block, Pointer, Scalar, count_tiles, dot, find_tile
from .latent_cache import cache_arguments, get_part
from .merge import LN_2, MOST_SPLITS, find_short, merge_splits
from .paging import find_rows, locate_tokens

LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_WAVES = 8
_LEAST_KEYS_APART = 1024  # for decode rows beside a prompt to get a launch of their own
_MOST_DRAFTS = 8  # new tokens for each sequence, in a batch whose tiles all split their keys
_LEAST_KEYS, _USUAL_MOST_KEYS = tl.constexpr(128), tl.constexpr(2048)  # of a split


@triton.jit
def _count_indices(indices: Pointer, visible: Scalar, TOP_K: tl.constexpr) -> Scalar:
    """Up to the last that names a visible row."""
    count = tl.full((), 0, tl.int32)
    for first in range(0, TOP_K, 2048):
        place = first + tl.arange(0, 2048)
        index = tl.load(indices + place, mask=place < TOP_K, other=-1)
        count = tl.maximum(count, tl.max(tl.where((index >= 0) & (index < visible), place + 1, 0), 0))
    return count


@triton.jit
def _load_queries(rows: Block, real: Block, SIZE: tl.constexpr, DEPTH: tl.constexpr) -> Block:
    dim = tl.arange(0, DEPTH)[:, None]
    return tl.load(rows[None, :] + dim, mask=real[None, :] & (dim < SIZE), other=0.0)


@triton.jit
def _product(a: Block, b: Block, acc: Block, TRANSPOSED: tl.constexpr) -> Block:
    """acc + a @ b."""
    return tl.trans(dot(tl.trans(b), tl.trans(a), tl.trans(acc))) if TRANSPOSED else dot(a, b, acc)


@triton.jit(do_not_specialize=["tokens", "sequences", "table_stride", "capacity", "pages", "usual_splits"])
def _attend_absorbed(
    q: Pointer,
    q_rotary: Pointer,
    sinks: Pointer,
    indices: Pointer,
    owners: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    table: Pointer,
    out: Pointer,
    lse: Pointer,
    tokens: Scalar,
    sequences: Scalar,
    table_stride: Scalar,
    capacity: Scalar,
    usual_splits: Scalar,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    rotary_token_stride: Scalar,
    rotary_head_stride: Scalar,
    index_stride: Scalar,
    scale: Scalar,
    window: Scalar,
    latent: Pointer,
    rotary: Pointer,
    latent_scale: Pointer,
    rotary_scale: Pointer,
    pages: Scalar,
    LATENT_STRIDES: tl.constexpr,
    ROTARY_STRIDES: tl.constexpr,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    LATENT_DEPTH: tl.constexpr,
    ROTARY_DEPTH: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPANDED: tl.constexpr,
    WHICH: tl.constexpr,
    MERGES: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """WHICH is as in `_Pass`. A sequence with EXPANDED new tokens or more attends here only to its earlier ones.

    If it MERGES, `out` and `lse` are the parts that `merge_splits` takes.
    """
    DTYPE: tl.constexpr = q.dtype.element_ty
    split, splits = tl.program_id(1), tl.num_programs(1)
    if WHICH == "tokens" or WHICH == "singles":
        TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
        unit, first_row = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS
        first_token, query_len = unit.to(tl.int64), tl.full((), 1, tl.int32)
        if WHICH == "tokens":
            sequence = unit if owners is None else tl.load(owners + unit)
            kv_len = tl.load(kv_lens + unit, mask=unit < sequences, other=0)
        else:
            sequence, kv_len = unit, tl.load(kv_lens + unit)
            first_token, is_single = find_short(unit, query_start, tokens, 1)
            if is_single != 1:
                return
    else:  # backwards, so that the tiles with the most keys start first
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, first_token, query_len, first_row = find_tile(tile, query_start, sequences, tokens, HEADS, ROWS)
        unit, kv_len = first_token, tl.load(kv_lens + sequence, mask=sequence < sequences, other=0)
        if first_row >= query_len * HEADS:
            return
        if WHICH == "others":  # noqa: SIM102 (the first test is made when compiling)
            if (query_len == 1) & (sequence < sequences):
                return
    context = tl.minimum(kv_len, capacity) - query_len
    row = first_row + tl.arange(0, ROWS)
    real = row < query_len * HEADS
    seen = context + 1 + row // HEADS
    end_key = tl.maximum(context + tl.minimum(1 + (first_row + ROWS - 1) // HEADS, query_len), 0) // RATIO
    first_key = tl.full((), 0, tl.int32)
    if window is not None:
        first_key = tl.maximum(context + 1 + first_row // HEADS - window, 0)
    if EXPANDED is not None:  # noqa: SIM102
        if query_len >= EXPANDED:
            end_key = context
            if context == 0:
                return
    if indices is not None:
        indices += first_token * index_stride
        visible, end_key = end_key, _count_indices(indices, end_key, TOP_K)

    # Each tile divides its own keys. A long one takes more splits, so that the others do not wait for it.
    count = end_key - first_key
    share = tl.minimum(tl.maximum((count + usual_splits - 1) // usual_splits, _LEAST_KEYS), _USUAL_MOST_KEYS)
    share = (tl.maximum(share, (count + splits - 1) // splits) + KEYS - 1) // KEYS * KEYS
    first_key += split * share
    end_key = tl.minimum(end_key, first_key + share)
    first_result = (unit.to(tl.int64) * HEADS + first_row) * splits + split
    if MERGES:  # noqa: SIM102
        if (split > 0) & (first_key >= end_key):
            tl.store(lse + first_result + tl.arange(0, ROWS) * splits, float("-inf"), mask=real)
            return

    token, head = first_token + row // HEADS, (row % HEADS).to(tl.int64)
    queries = _load_queries(q + token * q_token_stride + head * q_head_stride, real, LATENT, LATENT_DEPTH)
    if rotary is not None:
        rotary_rows = q_rotary + token * rotary_token_stride + head * rotary_head_stride
        rotary_queries = _load_queries(rotary_rows, real, ROTARY, ROTARY_DEPTH)
    FP8: tl.constexpr = latent.dtype.element_ty == tl.uint8
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a key with no value, which the first split alone counts
        peak = tl.load(sinks + head, mask=real & (split == 0), other=float("-inf")) * LOG2_E
        total = tl.where(peak > float("-inf"), 1.0, 0.0)
    acc = tl.zeros((LATENT_DEPTH, ROWS), tl.float32)
    table += sequence.to(tl.int64) * table_stride
    for first in range(first_key, end_key, KEYS):
        key = first + tl.arange(0, KEYS)
        used = key < end_key
        if indices is not None:
            key = tl.load(indices + key, mask=used, other=-1)
            used = (key >= 0) & (key < visible)
        page, slot = find_rows(table, key, used, pages, PAGE, RATIO)
        rows = get_part(latent, latent_scale, page, slot, used, LATENT_STRIDES, LATENT, LATENT_DEPTH, DTYPE)
        scores = _product(rows, queries, tl.zeros((KEYS, ROWS), tl.float32), TRANSPOSED)
        if FP8:
            scores *= tl.load(latent_scale)
        if rotary is not None:
            turned = get_part(rotary, rotary_scale, page, slot, used, ROTARY_STRIDES, ROTARY, ROTARY_DEPTH, DTYPE)
            if FP8:
                scores += _product(turned, rotary_queries, tl.zeros_like(scores), TRANSPOSED) * tl.load(rotary_scale)
            else:
                scores = _product(turned, rotary_queries, scores, TRANSPOSED)
        counts = used[:, None]
        if (WHICH == "all" or WHICH == "others") and HEADS % ROWS != 0:  # the tile has several tokens
            counts &= key[:, None] < (seen // RATIO)[None, :]
            if window is not None:
                counts &= key[:, None] >= (seen - window)[None, :]
        scores = tl.where(counts, scores * (scale * LOG2_E), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a query that has seen no key yet
        weights, decay = tl.exp2(scores - shift[None, :]), tl.exp2(peak - shift)
        total, peak = total * decay + tl.sum(weights, 0), new_peak
        acc = _product(tl.trans(rows), weights.to(DTYPE), acc * decay[None, :], TRANSPOSED)

    factor = 1.0 / tl.where(total == 0.0, 1.0, total)
    if FP8:
        factor *= tl.load(latent_scale)
    lane, dim = tl.arange(0, ROWS), tl.arange(0, LATENT_DEPTH)[:, None]
    real = lane < query_len * HEADS - first_row
    if lse is not None:
        logs = tl.where(total == 0.0, float("-inf"), (peak + tl.log2(total)) * (1.0 if MERGES else LN_2))
        tl.store(lse + first_result + lane * splits, logs, mask=real)
    targets = out + first_result * LATENT + ((lane * splits * LATENT)[None, :] + dim)
    tl.store(targets, (acc * factor[None, :]).to(out.dtype.element_ty), mask=real[None, :] & (dim < LATENT))


class _Pass(NamedTuple):
    """One launch: over "tokens" one by one, "all" sequences, the "singles" that have one new token, or the "others"."""

    which: str
    units: int  # tokens, or for singles sequences
    queries: int  # at most, of one tile


def _count_splits(programs: int, most_keys: int, multiprocessors: int) -> tuple[int, int]:
    """How many splits give each multiprocessor a program, and how many a long sequence may use."""
    usual = min(multiprocessors // programs, cdiv(most_keys, _LEAST_KEYS.value))
    most = min(cdiv(most_keys, _USUAL_MOST_KEYS.value), _MOST_WAVES * multiprocessors // programs)
    return min(max(usual, 1), MOST_SPLITS), min(max(usual, most, 1), MOST_SPLITS)


def attend_absorbed(
    gpu: Gpu,
    spec: LatentAttentionSpec,
    q: torch.Tensor,
    q_rotary: torch.Tensor,
    cache: LatentCache,
    batch: Batch,
    table: torch.Tensor,
    indices: torch.Tensor | None,
    sinks: torch.Tensor | None,
    expanded: int | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weighted latents, [T, heads, latent size], and the lse if the spec or the expanded form wants it."""
    tokens, heads, size = q.shape
    sequences, query_start = len(batch.kv_lens), None if batch.decode_only else batch.query_start
    most_keys = min(batch.max_kv_len // spec.pool_ratio, spec.window or spec.top_k or batch.max_kv_len)
    out = gpu.empty(tokens, heads, size, dtype=q.dtype)
    lse = gpu.empty(tokens, heads, dtype=torch.float32) if spec.returns_lse or expanded else None

    owners, kv_lens = None, batch.kv_lens
    if indices is not None and query_start is not None:  # each token is then like a sequence of a decode batch
        owners, kv_lens = locate_tokens(gpu, tokens, query_start, kv_lens)
        sequences, query_start = tokens, None
    passes = [_Pass("all", tokens, batch.max_query_len)]
    if query_start is None:
        passes = [_Pass("tokens", tokens, 1)]
    elif sequences > 1 and most_keys >= _LEAST_KEYS_APART and tokens > _MOST_DRAFTS * sequences:
        # A prompt leaves no room for splits, and would then wait for the decode row with the most keys.
        passes = [_Pass("singles", sequences, 1), _Pass("others", tokens, batch.max_query_len)]
    transposed = q.dtype != torch.float32 and not spec.cache_dtype and not multiplies_from_shared_memory(gpu.chip)
    for which, units, queries in passes:
        rows = min(power_of_two(heads * queries), 64)
        tile = gpu.tile(Latent(q.dtype, size, spec.rotary_dim, rows, indices is not None, spec.cache_dtype))
        tiles = units * cdiv(heads, tile.rows)
        if which in ("all", "others"):
            tiles = count_tiles(tokens, sequences, heads, tile.rows)
        usual_splits, splits = _count_splits(tiles, most_keys, gpu.chip.multiprocessors)
        if which == "others" or (which == "all" and expanded):  # a merge would read the rows that these leave out
            usual_splits = splits = 1
        parts, part_lse = out, lse
        if merges := splits > 1 or which == "singles":
            parts = gpu.empty(units, heads, splits, size, dtype=torch.float32)
            part_lse = gpu.empty(units, heads, splits, dtype=torch.float32)
        gpu.launch(
            _attend_absorbed, (tiles, splits),
            q, q_rotary if spec.rotary_dim else None, sinks, indices, owners, query_start, kv_lens, table,
            parts, part_lse, tokens, sequences, table.stride(0), table.shape[1] * cache.block_size, usual_splits,
            *q.stride()[:2], *q_rotary.stride()[:2], 0 if indices is None else indices.stride(0),
            float(spec.scale or 0), spec.window and min(spec.window, 1 << 30), **cache_arguments(cache),
            RATIO=spec.pool_ratio, TOP_K=spec.top_k, EXPANDED=expanded, WHICH=which, MERGES=merges, HEADS=heads,
            ROWS=tile.rows, KEYS=tile.columns, TRANSPOSED=transposed,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=255,
        )  # fmt: skip
        if merges:
            merge_splits(gpu, parts, part_lse, out, lse, query_start if which == "singles" else None, 1)
    return out, lse
