"""Hyper-connections."""

from __future__ import annotations

import torch
from torch import Tensor, get_num_threads

from hal.vendor import HyperConnectionKernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, address, check, entry, packed, rows_of
from hal_backends.cpu._planned import Planned


class HyperConnection(HyperConnectionKernel, Planned):
    def make_plan(self) -> None:
        spec = self.spec
        plan = _plans.HyperConnection(
            weight=self.matrix("weight"),
            bias=self.address("bias"),
            scale=self.address("scale"),
            dtype=DTYPE_CODES[spec.dtype],
            hidden_size=spec.hidden_size,
            streams=spec.num_streams,
            mixes=spec.mixes,
            sinkhorn_steps=spec.sinkhorn_steps,
            eps=spec.eps,
            norm_eps=spec.norm_eps,
            post_scale=spec.post_scale,
            post_eps=spec.post_eps,
        )
        self._connect = entry("hal_hyper_connection", plan, 10)

    def __call__(self, streams: Tensor, update: Tensor | None, gains: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        spec, tokens = self.spec, streams.shape[0]
        out = streams.new_empty(tokens, spec.hidden_size)
        new_gains = None if spec.final else streams.new_empty(tokens, spec.num_gains, dtype=torch.float32)
        new_streams = None if update is None else streams.new_empty(streams.shape)
        launch(self._run, streams, update, gains, out, new_gains, new_streams)
        if new_gains is None:
            return out
        return (out, new_gains) if new_streams is None else (out, new_gains, new_streams)

    def _run(self, streams: Tensor, update: Tensor | None, gains: Tensor | None, *results: Tensor | None) -> None:
        self.follow_weights()
        streams, streams_at = packed(streams)
        update, *update_layout = (None, 0, 0) if update is None else rows_of(update)
        gains, *gains_layout = (None, 0, 0) if gains is None else rows_of(gains)
        inputs = (streams_at, *update_layout, *gains_layout)
        check(self._connect(streams.shape[0], *inputs, *map(address, results), get_num_threads()))
