"""The gated delta net and Mamba-2, which are one native kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, contiguous_format, get_num_threads

import hal
from hal.vendor import DeltaNetKernel, Extent, Kernel, Mamba2Kernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, address, entry, rows_of
from hal_backends.cpu._refusals import refuse


class _Recurrent(Kernel[Any]):
    def _bind(self, **fields: float) -> None:
        spec, sizes, tensors = self.spec, self.spec.state_sizes, self.tensors
        # A plan holds addresses, so it points only into copies that no caller can move or free.
        self._tables: dict[str, Tensor] = {
            "taps": tensors["conv_weight"].T.clone(memory_format=contiguous_format),
            "rates": -tensors["a_log"].exp(),
            **{name: tensors[name].clone() for name in ("conv_bias", "dt_bias", "skip") if name in tensors},
        }
        plan = _plans.Recurrent(
            **{name: table.data_ptr() for name, table in self._tables.items()},
            dtype=DTYPE_CODES[spec.dtype],
            state_dtype=DTYPE_CODES[spec.state_dtype or torch.float32],
            key_heads=sizes.key_heads,
            value_heads=sizes.heads,
            key_dim=sizes.key_dim,
            value_dim=sizes.value_dim,
            conv_size=spec.conv_size,
            max_drafts=spec.max_drafts,
            decays=sizes.decays,
            **fields,
        )
        self._recurrent, self._commit = entry("hal_recurrent", plan, 23), entry("hal_commit_drafts", plan, 12)
        self._heads = (sizes.heads, sizes.value_dim)

    def commit(self, state: hal.RecurrentState, batch: hal.Batch, accepted: Tensor) -> None:
        launch(self._run_commit, *_tensors_of(state, batch), accepted, Extent(batch.num_tokens))

    def _advance(
        self, x: Tensor, a: Tensor, b: Tensor, state: hal.RecurrentState, batch: hal.Batch, marks: dict[str, Tensor]
    ) -> Tensor:
        out = x.new_empty(batch.num_tokens, *self._heads)
        given = (marks.get("drafts"), marks.get("save_lens"), marks.get("save_slots"))
        launch(self._run, x, a, b, out, *_tensors_of(state, batch), *given)
        return out

    def _run(self, x: Tensor, a: Tensor, b: Tensor, out: Tensor, *others: Any) -> None:
        x, x_at, x_stride = rows_of(x)
        a, a_at, a_stride = rows_of(a)
        b, b_at, b_stride = rows_of(b)
        inputs = (x_at, x_stride, a_at, DTYPE_CODES[a.dtype], a_stride, b_at, DTYPE_CODES[b.dtype], b_stride)
        tokens = x.shape[0]
        if status := self._recurrent(tokens, *inputs, *_arguments(*others), out.data_ptr(), get_num_threads()):
            _refuse(status, tokens, *others)

    def _run_commit(self, *arguments: Any) -> None:
        *tensors, tokens = arguments
        if status := self._commit(tokens, *_arguments(*tensors), get_num_threads()):
            _refuse(status, tokens, *tensors)


class DeltaNet(_Recurrent, DeltaNetKernel):
    def prepare(self) -> None:
        keys = self.spec.widths[0]
        self._bind(query_channel=0, key_channel=keys, value_channel=2 * keys, decay_bound=self.spec.decay_bound or 0)

    def __call__(
        self, qkv: Tensor, a: Tensor, b: Tensor, state: hal.RecurrentState, batch: hal.Batch, **marks: Tensor
    ) -> Tensor:
        return self._advance(qkv, a, b, state, batch, marks)


class Mamba2(_Recurrent, Mamba2Kernel):
    def prepare(self) -> None:
        values, keys, _ = self.spec.widths
        self._bind(value_channel=0, key_channel=values, query_channel=values + keys)

    def __call__(self, xbc: Tensor, dt: Tensor, state: hal.RecurrentState, batch: hal.Batch, **marks: Tensor) -> Tensor:
        return self._advance(xbc, dt, dt, state, batch, marks)


def _tensors_of(state: hal.RecurrentState, batch: hal.Batch) -> tuple[Tensor | None, ...]:
    pools = (state.conv, state.recurrent, state.draft_inputs, state.draft_updates)
    return *pools, batch.query_start, batch.kv_lens, batch.state_slots


def _arguments(*tensors: Any) -> tuple[int, ...]:
    """From `_tensors_of` and the marks: the pools, the counts of slots and sequences, and the rest."""
    addresses = list(map(address, tensors))
    return *addresses[:4], tensors[1].shape[0], tensors[5].shape[0], *addresses[4:]


def _refuse(status: int, tokens: int, *tensors: Any) -> None:
    _, recurrent, _, _, starts, kv_lens, slots, *_ = tensors
    refuse(status, tokens=tokens, capacity=len(recurrent), query_start=starts, kv_lens=kv_lens, state_slots=slots)
