"""Putting a call's batch, cache and state on the device, between guards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.ops.registry import sample_of
from hal_conformance._jobs import Call
from hal_conformance._suite import suite_of
from hal_conformance._worker.memory import Guarded, place, span_of

_BATCH_TENSORS = ("query_start", "kv_lens", "block_table", "slots", "positions", "state_slots")


@dataclass
class Pool:
    """A cache or a state. `tensors` are the parts of it that the call's pools fill."""

    holder: Any
    tensors: dict[str, Tensor]
    guards: list[Guarded]

    def fill(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.tensors[name].copy_(value)
        for guard in self.guards:
            guard.remember()


def stage_pool(call: Call, op: Any) -> Pool:
    sample: Any = sample_of(op.spec)
    tensors, guards = suite_of(op.spec.op).lay_out_pool(call, op.device) or _apart(call, op, sample)
    used = {name: tensor[call.first_block :] for name, tensor in tensors.items()}
    return Pool(sample.wrap(op, tensors), used, guards)


def _apart(call: Call, op: Any, sample: Any) -> tuple[dict[str, Tensor], list[Guarded]]:
    model, tensors, guards = sample.new_pool(op, 2), {}, []
    for name, value in call.pools.items():
        shape, strides = (call.first_block + len(value), *value.shape[1:]), getattr(model, name).stride()
        guards.append(Guarded(f"{sample.pool_name}.{name}", value.dtype, op.device, span_of(shape, strides)))
        tensors[name] = guards[-1].view(shape, strides)
    return tensors, guards


def stage_batch(
    call: Call, device: torch.device, needs_host: bool, buffers: Sequence[Guarded] = ()
) -> tuple[hal.Batch, list[Guarded]]:
    """Each of the batch's tensors goes into the one of `buffers` that has its name and shape, or a new one."""
    sequences = call.sequences
    assert sequences
    batch = sequences.shifted(call.first_block).create()
    spare = sequences.spare_block
    if spare is not None:
        batch = _as_an_engine_would(batch, spare, needs_host)
    # Whatever reads past the end of an index finds a live one.
    fillers = {"slots": max([0, *batch.slots[:1].tolist()]), "block_table": spare or 0}
    reusable, guards = {(guard.name, guard.views[0].shape): guard for guard in buffers}, {}
    for name in _BATCH_TENSORS:
        if (value := getattr(batch, name)) is not None:
            old = reusable.get((title := f"batch.{name}", value.shape))
            guards[name] = old.overwrite(value) if old else place(title, value, device, filler=fillers.get(name, 1))
    changes: dict[str, Any] = {name: guard.views[0] for name, guard in guards.items()}
    if sequences.query_bound and not batch.decode_only:
        changes["max_query_len"] = sequences.query_bound
    staged = replace(batch, **changes)
    return staged, list(guards.values())


def _as_an_engine_would(batch: hal.Batch, spare: int, needs_host: bool) -> hal.Batch:
    """Bounds as loose as they may be, no host lengths, and tables that run on into a block of no sequence."""
    size = batch.block_size or 1
    table = torch.cat([batch.block_table, batch.block_table.new_zeros(batch.num_sequences, 2)], 1)
    used = torch.arange(table.shape[1]) * size < batch.kv_lens[:, None]
    fields: dict[str, Any] = {name: getattr(batch, name) for name in _BATCH_TENSORS}
    fields["block_table"] = table.where(used, spare)
    return hal.Batch.from_tensors(**fields, block_size=size, host=batch.host if needs_host else None)
