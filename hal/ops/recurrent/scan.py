"""The recurrence in plain torch: a token at a time for every sequence, or a chunk of one sequence at once."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.portable_math import host_lengths, locate_rows

_CHUNK = 64
_CHUNK_PER_CHANNEL = 16  # such a chunk holds a decay for each pair of tokens and each channel


class Tokens(NamedTuple):
    """S = exp(log_decay) * S + outer(k, update), and out = q @ S. Each is float32 [T, heads, *].

    The update is beta * (v - k @ S) on the decayed S, or with no beta, v.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor | None


class Scanned(NamedTuple):
    out: Tensor
    updates: Tensor
    states: list[Tensor]  # for each of the stops, the state of every sequence


def in_lockstep(memory: Tensor, tokens: Tokens, batch: Batch, stops: list[Tensor]) -> Scanned:
    """Fixed shapes: step i advances every sequence. Each stop is a count of new tokens for each sequence."""
    sequence, offset, real = locate_rows(batch)
    rows, states = batch.query_start[:-1].long(), [memory] * len(stops)
    out = updates = torch.zeros_like(tokens.v)
    for step in range(batch.max_query_len):
        row = (rows + step).clamp(max=batch.num_tokens - 1)
        q, k, update, log_decay = (x[row].unsqueeze(2) for x in tokens[:4])
        memory = memory * log_decay.mT.exp()
        if tokens.beta is not None:
            update = tokens.beta[row].unsqueeze(2) * (update - k @ memory)
        memory = memory + k.mT * update  # past a sequence's end, nothing reads it
        states = [
            torch.where((step < stop)[:, None, None, None], memory, x) for stop, x in zip(stops, states, strict=True)
        ]
        is_current = (real & (offset == step))[:, None, None]
        out = torch.where(is_current, (q @ memory)[sequence, :, 0], out)
        updates = torch.where(is_current, update[sequence, :, 0], updates)
    return Scanned(out, updates, states)


def in_chunks(memory: Tensor, tokens: Tokens, batch: Batch, stops: list[Tensor]) -> Scanned:
    """The same, from lengths on the host. A chunk ends at each stop."""
    size = _CHUNK if tokens.log_decay.shape[2] == 1 else _CHUNK_PER_CHANNEL
    out, updates = tokens.v.new_zeros(tokens.v.shape), tokens.v.new_zeros(tokens.v.shape)
    states, counts = [memory.clone() for _ in stops], [stop.tolist() for stop in stops]
    for sequence, (start, query_len, _) in enumerate(host_lengths(batch)):
        current, ends = memory[sequence], [count[sequence] for count in counts]
        for first, end in pairwise(sorted({*range(0, query_len, size), *ends, query_len})):
            rows = slice(start + first, start + end)
            q, k, v, log_decay = (x[rows].transpose(0, 1) for x in tokens[:4])
            beta = None if tokens.beta is None else tokens.beta[rows].transpose(0, 1)
            result, update, current = _chunk(current, Tokens(q, k, v, log_decay, beta))
            out[rows], updates[rows] = result.transpose(0, 1), update.transpose(0, 1)
            for state, stop in zip(states, ends, strict=True):
                if stop == end:
                    state[sequence] = current
    return Scanned(out, updates, states)


def _chunk(memory: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the updates and the last state of [heads, n, *] tokens, as matmuls."""
    q, k, updates, log_decay, beta = tokens
    index = torch.arange(q.shape[1], device=q.device)
    later = index[:, None] > index
    # Summed per pair: a difference of running sums would lose small decays that follow a large one, and no exponent is
    # positive, so nothing overflows.
    between = torch.where(later[..., None], log_decay[:, :, None], 0).cumsum(1).exp()
    since_start = log_decay.cumsum(1).exp()

    def with_earlier_keys(x: Tensor) -> Tensor:
        if log_decay.shape[2] == 1:
            return between[..., 0] * (x @ k.mT)
        return (between * k[:, None] * x[:, :, None]).sum(3)

    if beta is not None:
        solve = _unit_lower_inverse(torch.where(later, beta * with_earlier_keys(k), 0), index)
        updates = solve @ (beta * (updates - (since_start * k) @ memory))
    out = (since_start * q) @ memory + torch.where(later.T, 0, with_earlier_keys(q)) @ updates
    return out, updates, since_start[:, -1:].mT * memory + (between[:, -1] * k).mT @ updates


def _unit_lower_inverse(lower: Tensor, index: Tensor) -> Tensor:
    """(I + lower)^-1, by inverting diagonal blocks of doubling size."""
    inverse, size = (index[:, None] == index).float().expand_as(lower), 1
    while size < len(index):
        block = index // size
        corner = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ torch.where(corner, lower, 0) @ inverse
        size *= 2
    return inverse
