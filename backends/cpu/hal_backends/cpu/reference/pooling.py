"""Pooling."""

import torch
from torch import Tensor

import hal
from hal.vendor import PoolingKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, rms_norm, sequences
from hal_backends.cpu.reference.rope import rotate


class Pooling(PoolingKernel):
    def __call__(
        self, values: Tensor, gates: Tensor | None, state: hal.PoolingState, batch: hal.Batch, **saving: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._run(values, gates, state, batch, saving.get("save_lens"), saving.get("save_slots"))

    @one_launch
    def _run(
        self,
        values: Tensor,
        gates: Tensor | None,
        state: hal.PoolingState,
        batch: hal.Batch,
        save_lens: Tensor | None,
        save_slots: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        spec, ring = self.spec, self.spec.tail_shape[0]
        assert batch.state_slots is not None
        check_range("state slot", batch.state_slots[batch.kv_lens > 0], state.num_slots)
        tokens = values if gates is None else torch.cat([values, gates], 1)
        out, ends = values.new_zeros(len(values), spec.head_dim, dtype=torch.float64), []
        for sequence, rows, kv_len in sequences(batch):
            if (slot := int(batch.state_slots[sequence])) < 0:
                continue
            tail, save_len = state.tail[slot], 0 if save_lens is None else int(save_lens[sequence])
            for length, row in enumerate(rows, kv_len - len(rows) + 1):
                tail[(length - 1) % ring] = tokens[row]
                if length % spec.pool_ratio == 0:
                    out[row] = self._pool(tail, length)
                    ends.append(row)
                if length == save_len and save_slots is not None:
                    held = [token % ring for token in range(max(length - ring, 0), length)]
                    state.tail[int(save_slots[sequence]), held] = tail[held]
        if spec.normed:
            out[ends] = rms_norm(out[ends], self.tensors["norm"], spec.eps, 0.0)
        if spec.rope:
            firsts = batch.positions[..., ends] - spec.pool_ratio + 1
            out[ends] = rotate(out[ends][:, None], spec.rope, firsts, last=spec.rotates_last)[:, 0]
        slots = torch.full_like(batch.slots, -1)
        slots[ends] = batch.slots[ends]
        return out.to(values.dtype), slots

    def _pool(self, tail: Tensor, length: int) -> Tensor:
        """The row of the group that ends at this length."""
        spec = self.spec
        tokens = torch.arange(max(length - spec.span, 0), length)
        takes_second_half = (tokens >= length - spec.pool_ratio) & spec.overlap
        columns = takes_second_half[:, None] * spec.head_dim + torch.arange(spec.head_dim)
        held = tail[tokens % len(tail)].double()
        values = held.gather(1, columns)
        if not spec.gated:
            return values.mean(0)
        logits = (held[:, spec.width :] + self.tensors["bias"][tokens % spec.pool_ratio]).gather(1, columns)
        return ((logits - logits.logsumexp(0)).exp() * values).sum(0)
