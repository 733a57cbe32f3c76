"""Pooling."""

from __future__ import annotations

from torch import Tensor, contiguous_format, empty_like, get_num_threads

import hal
from hal.vendor import PoolingKernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, address, entry, rows_of
from hal_backends.cpu._refusals import refuse
from hal_backends.cpu._rows import plan_rope


class Pooling(PoolingKernel):
    def prepare(self) -> None:
        spec = self.spec
        # A plan holds addresses, so it points only into copies that no caller can move or free.
        self._copies = {name: tensor.clone(memory_format=contiguous_format) for name, tensor in self.tensors.items()}
        plan = _plans.Pooling(
            bias=address(self._copies.get("bias")),
            norm=address(self._copies.get("norm")),
            dtype=DTYPE_CODES[spec.dtype],
            head_dim=spec.head_dim,
            pool_ratio=spec.pool_ratio,
            overlap=spec.overlap,
            ring=spec.tail_shape[0],
            eps=spec.eps,
        )
        plan_rope(plan, spec.rope, spec.head_dim)
        plan.first_rotated = spec.head_dim - 2 * plan.rope.pairs if spec.rotates_last else 0
        self._pooling = entry("hal_pooling", plan, 18)

    def __call__(
        self, values: Tensor, gates: Tensor | None, state: hal.PoolingState, batch: hal.Batch, **saving: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, slots = values.new_empty(values.shape[0], self.spec.head_dim), empty_like(batch.slots)
        marks = [saving[name].contiguous() if saving else None for name in ("save_lens", "save_slots")]
        lengths = (batch.query_start, batch.kv_lens, batch.state_slots)
        launch(self._run, values, gates, state.tail, *lengths, batch.positions, batch.slots, *marks, rows, slots)
        return rows, slots

    def _run(
        self,
        values: Tensor,
        gates: Tensor | None,
        tail: Tensor,
        starts: Tensor,
        kv_lens: Tensor,
        state_slots: Tensor,
        *others: Tensor | None,
    ) -> None:
        values, *values_layout = rows_of(values)
        gates, *gates_layout = (None, 0, 0) if gates is None else rows_of(gates)
        tokens, capacity = values.shape[0], tail.shape[0]
        inputs = (*values_layout, *gates_layout, tail.data_ptr(), capacity, kv_lens.shape[0])
        addresses = map(address, (starts, kv_lens, state_slots, *others))
        if status := self._pooling(tokens, *inputs, *addresses, get_num_threads()):
            found = {"query_start": starts, "kv_lens": kv_lens, "state_slots": state_slots}
            refuse(status, tokens=tokens, capacity=capacity, block_size=0, **found)
