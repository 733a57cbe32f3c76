"""A whole call of the delta net or of Mamba-2."""

import torch

import hal

from .._gpu import Gpu
from .common import dense_last
from .convolution import commit_inputs, convolve
from .recurrent_chunks import run_chunks
from .recurrent_common import Sequences, Weights
from .recurrent_steps import commit_updates, run_steps


def advance(
    gpu: Gpu,
    x: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor | None,
    state: hal.RecurrentState,
    batch: Sequences,
    weights: Weights,
) -> torch.Tensor:
    """Mamba-2 has its dt as `a`, and no `b`. The state's matrices may have any strides."""
    gates = dense_last(a), None if b is None else dense_last(b)
    x = convolve(gpu, dense_last(x), state, batch, weights)
    _, heads, _, value_dim = state.recurrent.shape
    out = gpu.empty(len(x), heads, value_dim, dtype=x.dtype)
    if batch.query_start is not None:
        run_chunks(gpu, x, *gates, state, batch, weights, out)
    if batch.query_start is None or batch.drafts is not None:
        run_steps(gpu, x, *gates, state, batch, weights, out)
    return out


def commit(gpu: Gpu, state: hal.RecurrentState, batch: Sequences, accepted: torch.Tensor, weights: Weights) -> None:
    commit_inputs(gpu, state, batch, accepted)
    commit_updates(gpu, state, batch, accepted, weights)
