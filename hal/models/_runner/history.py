"""Each sequence's latest rows, for the blocks that look a fixed number of tokens back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import hal
from hal.core.pools import put_rows
from hal.ops.portable_math import tokens_seen


@torch.inference_mode(False)  # or it could be written only in that mode
def new_history(num_slots: int, length: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A ring for each state slot, in which token t is row t % length."""
    return torch.zeros(num_slots, max(length, 1), width, dtype=dtype, device=device)


def earlier_rows(x: Tensor, ring: Tensor, batch: hal.Batch, lags: Sequence[int], filler: int = 0) -> Iterator[Tensor]:
    """For each lag, the row of the token so many before each of x's; `filler` before a sequence's first."""
    sequence, seen, slots = _locate(ring, batch)
    rows, start = torch.arange(len(x), device=x.device), batch.query_start[sequence]
    for lag in lags:
        kept = ring[slots.clamp(min=0), (seen - 1 - lag) % ring.shape[1]]
        found = torch.where((rows - lag >= start)[:, None], x[(rows - lag).clamp(min=0)], kept)
        yield torch.where((seen > lag)[:, None], found, filler)


def remember(x: Tensor, ring: Tensor, batch: hal.Batch) -> None:
    """Keep as many of each sequence's last rows as fit."""
    sequence, seen, slots = _locate(ring, batch)
    is_kept = (seen > 0) & (slots >= 0) & (seen > batch.kv_lens[sequence] - ring.shape[1])
    put_rows(ring, (slots, (seen - 1) % ring.shape[1]), x, is_kept)


def convolved(x: Tensor, weight: Tensor, ring: Tensor, batch: hal.Batch, dilation: int = 1) -> Tensor:
    """The causal convolution of each channel by a float32 weight [taps, channels]. It updates the ring."""
    lags = range((len(weight) - 1) * dilation, 0, -dilation)
    total = x * weight[-1]
    for tap, rows in zip(weight, earlier_rows(x, ring, batch, lags), strict=False):
        total = total + rows * tap
    remember(x, ring, batch)
    return total.to(x.dtype)


def _locate(ring: Tensor, batch: hal.Batch) -> tuple[Tensor, Tensor, Tensor]:
    if batch.state_slots is None:
        raise hal.InvalidInput("batch has no state_slots; expected one for each sequence")
    batch._check_below("state slot", len(ring))
    sequence, seen = tokens_seen(batch)
    return sequence, seen, batch.state_slots[sequence].long()
