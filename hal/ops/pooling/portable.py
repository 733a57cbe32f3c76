import math

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.core.pools import put_rows
from hal.ops.pooling.spec import PoolingKernel, PoolingState
from hal.ops.portable_math import locate_rows, may_sync, rms_norm
from hal.ops.rotation import Rotation


class PortablePooling(PoolingKernel):
    def prepare(self) -> None:
        spec = self.spec
        self._rotation = spec.rope and Rotation(spec.rope, spec.head_dim, self.device, last=spec.rotates_last)
        if spec.gated:
            self._bias = self._halves(self.tensors["bias"].repeat(spec.span // spec.pool_ratio, 1))

    def __call__(
        self, values: Tensor, gates: Tensor | None, state: PoolingState, batch: Batch, **saving: Tensor
    ) -> tuple[Tensor, Tensor]:
        spec = self.spec
        step = _Step(values if gates is None else torch.cat([values, gates], 1), state, batch)
        sequence, offset, real = locate_rows(batch)
        real, lengths = real & step.active[sequence], step.before[sequence] + offset + 1
        ends = real & (lengths % spec.pool_ratio == 0)
        if may_sync(spec):
            last = ends.nonzero()[:, 0]
        else:  # as many as can end, those that do among them
            last = ends.float().topk(min(len(ends), len(ends) // spec.pool_ratio + batch.num_sequences)).indices
        out = values.new_zeros(len(values), spec.head_dim)
        if len(last):
            members, index = step.latest(sequence[last], lengths[last], spec.span)
            rows = self._finished(self._pooled(members, index >= 0), batch.positions[..., last])
            out[last] = torch.where(ends[last, None], rows, 0).to(out.dtype)
        if saving:
            step.save(saving["save_lens"], saving["save_slots"])
        ring = spec.tail_shape[0]
        kept = real & (lengths > batch.kv_lens[sequence] - ring)
        put_rows(state.tail, (step.slots[sequence], (lengths - 1) % ring), step.tokens, kept)
        return out, torch.where(ends, batch.slots, -1)

    def _pooled(self, members: Tensor, exists: Tensor) -> Tensor:
        """[groups, span, a token's values and gates] to [groups, head_dim]."""
        values, *gates = (self._halves(part.float()) for part in members.split(self.spec.width, -1))
        logits = gates[0] + self._bias if gates else torch.zeros_like(values)
        exists = exists[..., None]
        return (torch.where(exists, logits, -math.inf).softmax(1) * torch.where(exists, values, 0)).sum(1)

    def _halves(self, x: Tensor) -> Tensor:
        """Of [..., span, width], what each token gives to the row."""
        ratio, size = self.spec.pool_ratio, self.spec.head_dim
        return torch.cat([x[..., :ratio, :size], x[..., ratio:, size:]], -2) if self.spec.overlap else x

    def _finished(self, rows: Tensor, positions: Tensor) -> Tensor:
        if self.spec.normed:
            rows = rms_norm(rows, self.tensors["norm"], self.spec.eps)
        return self._rotation(rows, positions - (self.spec.pool_ratio - 1)) if self._rotation else rows


class _Step:
    """A step's new tokens, and the rings that hold the tokens before them."""

    def __init__(self, tokens: Tensor, state: PoolingState, batch: Batch) -> None:
        assert batch.state_slots is not None
        self.tokens, self.tail, self.batch = tokens, state.tail, batch
        query_lens, slots = batch.query_start.diff(), batch.state_slots
        self.active = (slots >= 0) & (slots < state.num_slots) & (query_lens > 0) & (batch.kv_lens > 0)
        self.slots = torch.where(self.active, slots, 0).long()
        self.before = (batch.kv_lens - query_lens).long()

    def latest(self, sequence: Tensor, lengths: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The last `count` tokens of these sequences at these lengths, and their indices, which may be negative."""
        index = lengths[:, None] + torch.arange(-count, 0, device=lengths.device)
        offset = index - self.before[sequence, None]
        new = self.tokens[(self.batch.query_start[sequence, None] + offset).clamp(0, len(self.tokens) - 1)]
        old = self.tail[self.slots[sequence, None], index % self.tail.shape[1]]
        return torch.where(offset[..., None] >= 0, new, old), index

    def save(self, lengths: Tensor, slots: Tensor) -> None:
        count, ring = self.tail.shape[:2]
        saves = self.active & (lengths > self.before) & (lengths <= self.batch.kv_lens) & (slots >= 0) & (slots < count)
        rows, index = self.latest(torch.arange(len(slots), device=slots.device), lengths.long(), ring)
        places = (slots.long()[:, None].expand_as(index).flatten(), index.flatten() % ring)
        put_rows(self.tail, places, rows.flatten(0, 1), (saves[:, None] & (index >= 0)).flatten())
