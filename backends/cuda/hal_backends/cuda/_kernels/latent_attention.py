"""Latent attention: which form takes which keys, and the per-head products around the absorbed one."""

import torch
import triton
import triton.language as tl

from hal import Batch, LatentAttentionSpec, LatentCache

from .._gpu import Gpu
from .._tiles import cdiv, power_of_two
from .common import Pointer, Scalar, dense_last, dot
from .latent_absorbed import attend_absorbed
from .latent_expanded import attend_expanded
from .paging import find_token

LEAST_EXPANDED = 256  # new tokens of a sequence; about here, expanding them saves as much arithmetic as it costs


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _project_heads(
    x: Pointer,
    weight: Pointer,
    out: Pointer,
    query_start: Pointer,
    kv_lens: Pointer,
    tokens: Scalar,
    sequences: Scalar,
    token_stride: Scalar,
    head_stride: Scalar,
    EXPANDED: tl.constexpr,
    STRIDES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    first_token, head = tl.program_id(0) // TILES * ROWS, tl.program_id(1).to(tl.int64)
    if EXPANDED is not None:  # a whole prompt that is expanded has no absorbed part
        sequence, seen, end = find_token(first_token, query_start, kv_lens, sequences)
        start = tl.load(query_start + sequence)
        if (seen == first_token + 1 - start) & (end - start >= EXPANDED) & (end >= first_token + ROWS):
            return
    token = first_token.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    column, step = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    left = x + token * token_stride + head * head_stride + step[None, :]
    right = weight + head * STRIDES[0] + step[:, None] * STRIDES[1] + column * STRIDES[2]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inside = first + step < INPUTS
        inputs = tl.load(left + first, mask=(token < tokens) & inside[None, :], other=0.0)
        weights = tl.load(right + first * STRIDES[1], mask=inside[:, None] & (column < OUTPUTS), other=0.0)
        acc = dot(inputs, weights, acc)
    targets = out + (token * tl.num_programs(1) + head) * OUTPUTS + column
    tl.store(targets, acc.to(out.dtype.element_ty), mask=(token < tokens) & (column < OUTPUTS))


def _project(gpu: Gpu, x: torch.Tensor, weight: torch.Tensor, batch: Batch, expanded: int | None) -> torch.Tensor:
    """[T, heads, in] by [heads, in, out]."""
    tokens, (heads, inputs, outputs) = len(x), weight.shape
    out = gpu.empty(tokens, heads, outputs, dtype=x.dtype)
    narrow = x.dtype == torch.float32
    rows, columns = (16, 64) if tokens <= 32 or narrow else (64, 128)
    gpu.launch(
        _project_heads, (cdiv(tokens, rows) * cdiv(outputs, columns), heads),
        x, weight, out, batch.query_start, batch.kv_lens, tokens, len(batch.kv_lens), *x.stride()[:2],
        EXPANDED=expanded, STRIDES=weight.stride(), INPUTS=inputs, OUTPUTS=outputs, ROWS=rows, COLUMNS=columns,
        DEPTH=min(max(16, power_of_two(inputs)), 32 if narrow else 64), num_warps=4, num_stages=3, maxnreg=255,
    )  # fmt: skip
    return out


def attend_latent(
    gpu: Gpu,
    spec: LatentAttentionSpec,
    q: torch.Tensor,
    cache: LatentCache,
    batch: Batch,
    indices: torch.Tensor | None,
    kv_up: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The result, and an lse if the spec asks for one. `kv_up` is contiguous."""
    q, table = dense_last(q), dense_last(batch.block_table)
    indices = None if indices is None else dense_last(indices)
    own, rotary = q.split([spec.query_dim - spec.rotary_dim, spec.rotary_dim], 2)
    if kv_up is None:
        return attend_absorbed(gpu, spec, own, rotary, cache, batch, table, indices, sinks, None)

    is_dense = not (spec.top_k or spec.window or spec.has_sinks or spec.pool_ratio > 1)
    pays = q.dtype != torch.float32 and min(batch.max_query_len, len(q)) >= LEAST_EXPANDED
    expanded = LEAST_EXPANDED if is_dense and pays else None
    keys_up, values_up = kv_up.view(spec.num_heads, -1, spec.latent_dim).split([own.shape[2], spec.output_dim], 1)
    own = _project(gpu, own, keys_up, batch, expanded)
    out, lse = attend_absorbed(gpu, spec, own, rotary, cache, batch, table, indices, sinks, expanded)
    del own
    out = _project(gpu, out, values_up.mT, batch, expanded)
    if expanded and lse is not None:
        attend_expanded(gpu, spec, q, kv_up, cache, batch, table, out, lse, expanded)
    return out, lse
