"""Each sequence's latest rows, for the blocks that look a fixed number of tokens back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

import hal
from hal.core.pools import put_rows
from hal.core.speculation import check_marks
from hal.models._runner.loader import Loader
from hal.ops.portable_math import tokens_seen

Marks = Mapping[str, Tensor]


class History:
    """A ring for each state slot, in which token t is row t % length. A rejected draft is simply overwritten."""

    def __init__(self, load: Loader, reach: int, width: int, dtype: torch.dtype) -> None:
        self.max_drafts, self.saves_state = load.max_drafts, load.saves_state
        self.shape, self.dtype, self.device = (max(reach, 1) + self.max_drafts, width), dtype, load.backend.device

    @torch.inference_mode(False)  # or it could be written only in that mode
    def new_ring(self, num_slots: int) -> Tensor:
        return torch.zeros(num_slots, *self.shape, dtype=self.dtype, device=self.device)

    def earlier(
        self, x: Tensor, ring: Tensor, batch: hal.Batch, lags: Sequence[int], filler: int = 0
    ) -> Iterator[Tensor]:
        """For each lag, the row of the token so many before each of x's; `filler` before a sequence's first."""
        sequence, seen = tokens_seen(batch)
        slots = _own_slots(ring, batch)[sequence].clamp(min=0)
        rows, start = torch.arange(len(x), device=x.device), batch.query_start[sequence]
        for lag in lags:
            kept = ring[slots, (seen - 1 - lag) % ring.shape[1]]
            found = torch.where((rows - lag >= start)[:, None], x[(rows - lag).clamp(min=0)], kept)
            yield torch.where((seen > lag)[:, None], found, filler)

    def remember(self, x: Tensor, ring: Tensor, batch: hal.Batch, marks: Marks) -> None:
        own = _own_slots(ring, batch)
        marks = check_marks(self, batch, len(ring), *map(marks.get, ("drafts", "save_lens", "save_slots")))
        if not len(x):
            return
        if "save_lens" in marks:
            slots = torch.where((marks["save_lens"] > 0) & (own >= 0), marks["save_slots"].long(), -1)
            put_rows(ring, (slots,), ring[own.clamp(min=0)], slots >= 0)
            _keep(x, ring, batch, slots, marks["save_lens"])
        _keep(x, ring, batch, own, batch.kv_lens)


class Convolution(History):
    """Causal, of each channel by itself. `weight` is [channels, 1, taps], as it is stored."""

    def __init__(self, load: Loader, weight: Tensor, dilation: int = 1) -> None:
        self.weight = weight[:, 0].T.float().contiguous()
        self.lags = range((len(self.weight) - 1) * dilation, 0, -dilation)
        super().__init__(load, self.lags.start, len(weight), load.dtype)

    def __call__(self, x: Tensor, ring: Tensor, batch: hal.Batch, marks: Marks) -> Tensor:
        total = x * self.weight[-1]
        for tap, rows in zip(self.weight, self.earlier(x, ring, batch, self.lags), strict=False):
            total = total + rows * tap
        self.remember(x, ring, batch, marks)
        return total.to(x.dtype)


def _own_slots(ring: Tensor, batch: hal.Batch) -> Tensor:
    if batch.state_slots is None:
        raise hal.InvalidInput("batch has no state_slots; expected one for each sequence")
    batch._check_below("state slot", len(ring))
    return batch.state_slots.long()


def _keep(x: Tensor, ring: Tensor, batch: hal.Batch, slots: Tensor, lengths: Tensor) -> None:
    """Write each sequence's last rows up to its length, as many as fit, unless its slot is negative."""
    sequence, seen = tokens_seen(batch)
    slots, behind = slots[sequence], lengths[sequence] - seen
    is_kept = (seen > 0) & (slots >= 0) & (behind >= 0) & (behind < ring.shape[1])
    put_rows(ring, (slots, (seen - 1) % ring.shape[1]), x, is_kept)
