"""The expert layer: which launches it makes, for how many tokens, on which stream."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from hal.vendor import Matrix

from .._gpu import Gpu, Recorder
from .._tiles import FP8_RUN, cdiv
from .combine import MOST_FUSED_CHOICES, combine, project_and_combine
from .common import dense_last
from .dense import row_products
from .gemm import Activation, Pairs, gemm, operand, problem
from .sort import sort_pairs

SCRATCH_BYTES = 1 << 30
_MOST_PAIRS = 1 << 16  # every program of the sort reads every program's counts


class Experts(NamedTuple):
    up: Matrix
    down: Matrix
    activation: Activation
    num_experts: int  # on all ranks
    expert_map: torch.Tensor | None = None
    weight_input: bool = False


class Shared(NamedTuple):
    up: Matrix
    down: Matrix
    activation: Activation
    gate: torch.Tensor | None = None


def most_unsorted_tokens(num_experts: int, top_k: int) -> int:
    """Up to here tokens seldom share an expert (a tenth of the reads, if routing is even), so sorting would not pay."""
    if top_k > MOST_FUSED_CHOICES:
        return 0
    return 4 if num_experts >= 16 * top_k else 1


def chunk_tokens(experts: Experts, shared: Shared | None, top_k: int, dtype: torch.dtype) -> int:
    """How many tokens fit the scratch bound. A multiple of 16, which keeps every chunk aligned."""
    per_token = top_k * _scratch_per_row(experts.down, dtype) + (_scratch_per_row(shared.down, dtype) if shared else 0)
    return max(16, min(SCRATCH_BYTES // per_token, _MOST_PAIRS // top_k) // 16 * 16)


def _scratch_per_row(down: Matrix, dtype: torch.dtype) -> int:
    values = sum(down.shape[1:])
    quantised = values + 4 * cdiv(values, FP8_RUN) if down.format.quantizes_inputs else 0
    return values * dtype.itemsize + quantised + 32


def run_experts(
    gpu: Gpu, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, experts: Experts, shared: Shared | None = None
) -> torch.Tensor:
    x, weights, ids = dense_last(x), weights.contiguous(), ids.contiguous()
    out = gpu.empty(*x.shape, dtype=x.dtype)
    most = chunk_tokens(experts, shared, ids.shape[1], x.dtype)
    if len(x) <= most:
        _run_chunk(gpu, x, weights, ids, experts, shared, out)
        return out
    size = cdiv(cdiv(len(x), cdiv(len(x), most)), 16) * 16  # even chunks: a short one would still read every weight
    for first in range(0, len(x), size):
        rows = slice(first, first + size)
        _run_chunk(gpu, x[rows], weights[rows], ids[rows], experts, shared, out[rows])
    return out


def _run_chunk(
    gpu: Gpu,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    experts: Experts,
    shared: Shared | None,
    out: torch.Tensor,
) -> None:
    tokens, top_k = ids.shape
    up, down = experts.up, experts.down
    pairs = Pairs(ids, experts.expert_map, experts.num_experts)
    weigh_input, weigh_output = (weights, None) if experts.weight_input else (None, weights)
    unsorted = tokens <= most_unsorted_tokens(experts.num_experts, top_k)
    rows_per_expert = 0 if unsorted else cdiv(tokens * top_k, experts.num_experts)
    up_tile = gpu.tile(problem(up, x.dtype, rows_per_expert))
    down_tile = gpu.tile(problem(down, x.dtype, rows_per_expert))

    overlap: AbstractContextManager[None] = nullcontext()
    shared_out = None
    if shared is not None:
        side = Recorder(gpu)  # holds the side stream's buffers until this function returns, which is after the join
        shared_out = _run_shared(side, x, shared)
        overlap = gpu.alongside(side.launches)

    with overlap:
        groups = pairs if unsorted else sort_pairs(gpu, *pairs, len(up.values), up_tile.rows)
        a = operand(gpu, x, up, pairs, top_k)
        hidden = gemm(gpu, a, up, up_tile, x.dtype, groups, activation=experts.activation, weigh_input=weigh_input)
        a = operand(gpu, hidden, down, pairs)
        if not unsorted:
            if down_tile.rows != up_tile.rows:
                groups = sort_pairs(gpu, *pairs, len(up.values), down_tile.rows)
            parts = gemm(gpu, a, down, down_tile, x.dtype, groups, weigh_output=weigh_output)
    if unsorted:
        project_and_combine(gpu, a, down, down_tile, weigh_output, shared_out, pairs, out)
    else:
        combine(gpu, parts, shared_out, pairs, out)


def _run_shared(gpu: Gpu, x: torch.Tensor, shared: Shared) -> torch.Tensor:
    up, down = shared.up, shared.down
    gate = None if shared.gate is None else row_products(gpu, x, shared.gate[None], squash=True)
    up_tile, down_tile = gpu.tile(problem(up, x.dtype, len(x))), gpu.tile(problem(down, x.dtype, len(x)))
    hidden = gemm(gpu, operand(gpu, x, up), up, up_tile, x.dtype, activation=shared.activation)
    return gemm(gpu, operand(gpu, hidden, down), down, down_tile, x.dtype, weigh_output=gate)
