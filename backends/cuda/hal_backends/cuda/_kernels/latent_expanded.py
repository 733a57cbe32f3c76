"""Latent attention in the expanded form, among a prompt's new tokens. It takes a third of the absorbed arithmetic.

Only new tokens are expanded, so the memory that it needs is known from the batch's shape. It goes on from the result
and the lse that the absorbed form gives for the earlier tokens.
"""

import torch
import triton
import triton.language as tl

from hal import Batch, LatentAttentionSpec, LatentCache

from .._gpu import Gpu
from .._tiles import Chip, Tile, power_of_two
from .common import Block, Blocks, Pointer, Scalar, count_tiles, dot, find_tile
from .dense import cublas
from .latent_absorbed import LOG2_E
from .latent_cache import cache_arguments, get_part
from .paging import find_rows, find_token


@triton.jit(do_not_specialize=["sequences", "table_stride", "capacity", "pages"])
def _gather_rows(
    out: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    table: Pointer,
    sequences: Scalar,
    table_stride: Scalar,
    capacity: Scalar,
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
) -> None:
    """Each new token's row, as the cache holds it."""
    sequence, seen, _ = find_token(tl.program_id(0), query_start, kv_lens, sequences)
    key = seen - 1 + tl.arange(0, 1)
    used = (key >= 0) & (key < capacity)
    page, slot = find_rows(table + sequence.to(tl.int64) * table_stride, key, used, pages, PAGE, 1)
    out += tl.program_id(0).to(tl.int64) * (LATENT + ROTARY)
    _copy_part(out, latent, latent_scale, page, slot, used, LATENT_STRIDES, LATENT, LATENT_DEPTH)
    if rotary is not None:
        _copy_part(out + LATENT, rotary, rotary_scale, page, slot, used, ROTARY_STRIDES, ROTARY, ROTARY_DEPTH)


@triton.jit
def _copy_part(
    out: Pointer,
    part: Pointer,
    scales: Pointer,
    page: Block,
    slot: Block,
    used: Block,
    STRIDES: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, dim = get_part(part, scales, page, slot, used, STRIDES, SIZE, DEPTH, tl.float32), tl.arange(0, DEPTH)[None, :]
    if part.dtype.element_ty == tl.uint8:
        row *= tl.load(scales)
    tl.store(out + dim, row.to(out.dtype.element_ty), mask=dim < SIZE)


@triton.jit
def _load_rows(rows: Block, real: Block, SIZE: tl.constexpr, DEPTH: tl.constexpr) -> Block:
    dim = tl.arange(0, DEPTH)[None, :]
    return tl.load(rows[:, None] + dim, mask=real[:, None] & (dim < SIZE), other=0.0)


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _attend_expanded(
    q: Pointer,
    expanded: Pointer,
    gathered: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    out: Pointer,
    lse: Pointer,
    tokens: Scalar,
    sequences: Scalar,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    scale: Scalar,
    EXPANDED: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    SIZES: tl.constexpr,
    DEPTHS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """SIZES and DEPTHS are those of a head's own key, of the rotary key that all heads share, and of the value."""
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1).to(tl.int64)
    sequence, first_token, query_len, first_row = find_tile(tile, query_start, sequences, tokens, 1, ROWS)
    if (sequence == sequences) | (query_len < EXPANDED) | (first_row >= query_len):
        return
    row = first_row + tl.arange(0, ROWS)
    real = row < query_len
    query_rows = q + (first_token + row) * q_token_stride + head * q_head_stride
    queries = _load_rows(query_rows, real, SIZES[0], DEPTHS[0])
    rotary_queries = _load_rows(query_rows + SIZES[0], real, SIZES[1], DEPTHS[1])

    first_result = (first_token + first_row) * HEADS + head
    lane = tl.arange(0, ROWS) * HEADS
    goes_on = real & (tl.load(kv_lens + sequence) > query_len)
    acc = _load_rows(out + (first_result + lane) * SIZES[2], goes_on, SIZES[2], DEPTHS[2]).to(tl.float32)
    peak = tl.load(lse + first_result + lane, mask=goes_on, other=float("-inf")) * LOG2_E
    state = acc, peak, tl.where(goes_on, 1.0, 0.0)
    own = expanded + (first_token * HEADS + head) * (SIZES[0] + SIZES[2])
    operands = queries, rotary_queries, own, gathered + first_token * (LATENT + SIZES[1]) + LATENT
    diagonal, end_key = first_row // KEYS * KEYS, tl.minimum(first_row + ROWS, query_len)
    state = _attend_range(state, operands, 0, diagonal, row, scale, HEADS, LATENT, SIZES, KEYS, False)
    acc, peak, total = _attend_range(state, operands, diagonal, end_key, row, scale, HEADS, LATENT, SIZES, KEYS, True)

    tl.debug_barrier()
    dim = tl.arange(0, DEPTHS[2])[None, :]
    tl.store(lse + first_result + lane, (peak + tl.log2(total)) / LOG2_E, mask=real)
    targets = out + first_result * SIZES[2] + (lane[:, None] * SIZES[2] + dim)
    tl.store(targets, (acc * (1.0 / total)[:, None]).to(out.dtype.element_ty), mask=real[:, None] & (dim < SIZES[2]))


@triton.jit
def _attend_range(
    state: Blocks,
    operands: Blocks,
    first_key: Scalar,
    end_key: Scalar,
    row: Block,
    scale: Scalar,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    SIZES: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[Block, Block, Block]:
    acc, peak, total = state
    queries, rotary_queries, own, shared = operands
    OWN_STRIDE: tl.constexpr = HEADS * (SIZES[0] + SIZES[2])
    lane, unit = tl.arange(0, KEYS), scale * LOG2_E
    own += (tl.full((), 0, tl.int64) + first_key) * OWN_STRIDE
    for first in range(first_key, end_key, KEYS):
        used = first + lane < end_key if MASKED else lane >= 0
        keys = _load_rows(own + lane * OWN_STRIDE, used, SIZES[0], queries.shape[1])
        scores = dot(queries, tl.trans(keys), tl.zeros((queries.shape[0], KEYS), tl.float32))
        if SIZES[1] > 0:
            turned = shared + (first + lane).to(tl.int64) * (LATENT + SIZES[1])
            scores = dot(rotary_queries, tl.trans(_load_rows(turned, used, SIZES[1], rotary_queries.shape[1])), scores)
        if MASKED:
            scores = tl.where((first + lane)[None, :] <= row[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * unit)
        weights, decay = tl.exp2(scores * unit - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        values = _load_rows(own + SIZES[0] + lane * OWN_STRIDE, used, SIZES[2], acc.shape[1])
        acc = dot(weights.to(values.dtype), values, acc * decay[:, None])
        own += KEYS * OWN_STRIDE
    return acc, peak, total


def _tile(depth: int, chip: Chip) -> Tile:
    if 90 <= chip.capability < 120:
        return Tile(128, 64 if depth <= 128 else 32, depth, 8, 3 if depth <= 128 else 2)
    return Tile(128 if depth <= 128 else 64, 32, depth, 8, 2)


def attend_expanded(
    gpu: Gpu,
    spec: LatentAttentionSpec,
    q: torch.Tensor,
    kv_up: torch.Tensor,
    cache: LatentCache,
    batch: Batch,
    table: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    least_tokens: int,
) -> None:
    """Add the new tokens' keys to `out` and `lse`, for each sequence that has `least_tokens` new ones or more."""
    tokens, sequences = len(q), len(batch.kv_lens)
    rows = gpu.empty(tokens, spec.latent_dim + spec.rotary_dim, dtype=q.dtype)
    gpu.launch(
        _gather_rows, (tokens,), rows, batch.query_start, batch.kv_lens, table,
        sequences, table.stride(0), table.shape[1] * cache.block_size, **cache_arguments(cache), num_warps=1,
    )  # fmt: skip
    expanded = cublas(gpu, rows[:, : spec.latent_dim], kv_up, None)
    sizes = spec.query_dim - spec.rotary_dim, spec.rotary_dim, spec.output_dim
    depths = tuple(max(16, power_of_two(size)) for size in sizes)
    tile = _tile(max(depths), gpu.chip)
    gpu.launch(
        _attend_expanded, (count_tiles(tokens, sequences, 1, tile.rows), spec.num_heads),
        q, expanded, rows, batch.query_start, batch.kv_lens, out, lse, tokens, sequences, *q.stride()[:2],
        float(spec.scale or 0), EXPANDED=least_tokens, HEADS=spec.num_heads, LATENT=spec.latent_dim,
        SIZES=sizes, DEPTHS=depths, ROWS=tile.rows, KEYS=tile.columns, **tile.options(gpu.chip, q.dtype),
    )  # fmt: skip
