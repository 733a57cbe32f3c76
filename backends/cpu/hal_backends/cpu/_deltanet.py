"""The gated delta net."""

from __future__ import annotations

import torch
from torch import Tensor, contiguous_format, get_num_threads

import hal
from hal.vendor import DeltaNetKernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, entry, rows_of
from hal_backends.cpu._refusals import refuse


class DeltaNet(DeltaNetKernel):
    def prepare(self) -> None:
        spec, tensors = self.spec, self.tensors
        # A plan holds addresses, so it points only into copies that no caller can move or free.
        self._tables = {
            "taps": tensors["conv_weight"].T.clone(memory_format=contiguous_format),
            "rates": -tensors["a_log"].exp(),
            "dt_bias": tensors["dt_bias"].clone(),
        }
        plan = _plans.DeltaNet(
            **{name: table.data_ptr() for name, table in self._tables.items()},
            dtype=DTYPE_CODES[spec.dtype],
            state_dtype=DTYPE_CODES[spec.state_dtype or torch.float32],
            key_heads=spec.num_key_heads,
            value_heads=spec.num_value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            conv_size=spec.conv_size,
        )
        self._deltanet = entry("hal_deltanet", plan, 18)
        self._heads = (spec.num_value_heads, spec.value_dim)

    def __call__(
        self, qkv: Tensor, a: Tensor, b: Tensor, state: hal.RecurrentState, batch: hal.Batch, **marks: Tensor
    ) -> Tensor:
        slots = batch.state_slots
        assert slots is not None
        out = qkv.new_empty(batch.num_tokens, *self._heads)
        launch(self._run, qkv, a, b, state.conv, state.recurrent, batch.query_start, batch.kv_lens, slots, out)
        return out

    def _run(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        conv: Tensor,
        recurrent: Tensor,
        starts: Tensor,
        kv_lens: Tensor,
        slots: Tensor,
        out: Tensor,
    ) -> None:
        qkv, qkv_at, qkv_stride = rows_of(qkv)
        a, a_at, a_stride = rows_of(a)
        b, b_at, b_stride = rows_of(b)
        tokens, capacity = qkv.shape[0], recurrent.shape[0]
        status = self._deltanet(
            tokens,
            qkv_at,
            qkv_stride,
            a_at,
            DTYPE_CODES[a.dtype],
            a_stride,
            b_at,
            DTYPE_CODES[b.dtype],
            b_stride,
            conv.data_ptr(),
            recurrent.data_ptr(),
            capacity,
            slots.numel(),
            starts.data_ptr(),
            kv_lens.data_ptr(),
            slots.data_ptr(),
            out.data_ptr(),
            get_num_threads(),
        )
        if status:
            refuse(status, tokens=tokens, capacity=capacity, query_start=starts, kv_lens=kv_lens, state_slots=slots)
