"""Rows as runs of consecutive columns that share a scale."""

import torch
from torch import Tensor


def split_runs(x: Tensor, size: int) -> Tensor:
    """[..., columns] as [..., runs, size]: a view, unless zeros have to fill a short last run."""
    if missing := -x.shape[-1] % size:
        x = torch.cat([x, x.new_zeros(*x.shape[:-1], missing)], -1)
    return x.unflatten(-1, (-1, size))


def join_runs(runs: Tensor, columns: int) -> Tensor:
    return runs.flatten(-2)[..., :columns]


def largest_magnitudes(runs: Tensor) -> Tensor:
    """[..., runs, 1]."""
    return runs.abs().amax(-1, keepdim=True)


def repeat_each(x: Tensor, times: int, dim: int, length: int) -> Tensor:
    """Each entry along a negative `dim` so many times, up to `length`."""
    expanded = x.unsqueeze(dim)
    sizes = list(expanded.shape)
    sizes[dim] = times
    return expanded.expand(sizes).flatten(dim - 1, dim).narrow(dim, 0, length)
