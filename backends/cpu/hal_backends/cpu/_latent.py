"""Latent attention, the store into its cache, and its front end after the projections."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, get_num_threads

import hal
from hal.vendor import LatentAttentionKernel, LatentQKVKernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, LONGEST, address, entry, heads_of, rows_of, stored_code
from hal_backends.cpu._planned import Planned
from hal_backends.cpu._refusals import refuse
from hal_backends.cpu._rows import plan_rope, pool_arguments, store_rows


def _row_cache(spec: hal.LatentAttentionSpec) -> _plans.RowCache:
    stored = stored_code(spec.dtype, spec.cache_dtype)
    form = _plans.RowForm(DTYPE_CODES[spec.dtype], stored, spec.block_size, spec.pool_ratio)
    return _plans.RowCache(form, spec.latent_dim, spec.rotary_dim)


def _pools(cache: hal.LatentCache) -> tuple[Any, ...]:
    """The tensors of a cache, which end a launch's arguments."""
    return cache.latent, cache.latent_scale, cache.rotary, cache.rotary_scale


def _cache_arguments(*pools: Any) -> tuple[int, ...]:
    return *pool_arguments(*pools[:2]), *pool_arguments(*pools[2:]), pools[0].shape[0]


class LatentAttention(LatentAttentionKernel, Planned):
    def make_plan(self) -> None:
        spec, cache = self.spec, _row_cache(self.spec)
        plan = _plans.Latent(
            cache=cache.form,
            up=self.matrix("kv_up"),
            sinks=self.address("sinks"),
            heads=spec.num_heads,
            latent_dim=spec.latent_dim,
            rotary_dim=spec.rotary_dim,
            head_dim=spec.query_dim - spec.rotary_dim,
            value_dim=spec.output_dim,
            window=min(spec.window or 0, LONGEST),
            top_k=spec.top_k or 0,
            scale=spec.scale,
        )
        self._attention = entry("hal_latent_attention", plan, 33)
        self._store = entry("hal_store_rows", cache, 23)
        self._heads, self._block_size = (spec.num_heads, spec.output_dim), cache.form.block_size

    def __call__(
        self, q: Tensor, cache: hal.LatentCache, batch: hal.Batch, indices: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        out = q.new_empty(q.shape[0], *self._heads)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if self.spec.returns_lse else None
        launch(self._attend, q, indices, batch.query_start, batch.kv_lens, batch.block_table, out, lse, *_pools(cache))
        return out if lse is None else (out, lse)

    def store(self, rows: Tensor, cache: hal.LatentCache, slots: Tensor) -> None:
        launch(self._write, rows, slots, *_pools(cache))

    def _attend(
        self,
        q: Tensor,
        indices: Tensor | None,
        starts: Tensor,
        kv_lens: Tensor,
        table: Tensor,
        out: Tensor,
        lse: Tensor | None,
        *pools: Any,
    ) -> None:
        self.follow_weights()
        q, *q_layout = heads_of(q)
        indices, *indices_layout = (None, 0, 0) if indices is None else rows_of(indices)
        tokens, (sequences, width), cache = q.shape[0], table.shape, _cache_arguments(*pools)
        batch = (sequences, starts.data_ptr(), kv_lens.data_ptr(), table.data_ptr(), width)
        results = (out.data_ptr(), address(lse))
        if status := self._attention(tokens, *q_layout, *batch, *indices_layout, *results, *cache, get_num_threads()):
            found = {"query_start": starts, "kv_lens": kv_lens, "block_table": table}
            refuse(status, tokens=tokens, capacity=cache[-1], block_size=self._block_size, **found)

    def _write(self, rows: Tensor, slots: Tensor, *pools: Any) -> None:
        store_rows(self._store, rows, slots, _cache_arguments(*pools), self._block_size)


class LatentQKV(LatentQKVKernel, Planned):
    def make_plan(self) -> None:
        spec, attention = self.spec, self.spec.attention
        plan = _plans.LatentQKV(
            cache=_row_cache(attention),
            kv_norm=self.address("kv_norm"),
            heads=attention.num_heads,
            query_dim=attention.query_dim,
            query_norm=spec.query_norm,
            deinterleaved=spec.deinterleaved,
            eps=spec.eps,
        )
        plan_rope(plan, spec.rope, spec.rotated_dim)
        self._qkv = entry("hal_latent_qkv", plan, 28)
        self._heads, self._block_size = (attention.num_heads, attention.query_dim), plan.cache.form.block_size

    def __call__(self, x: Tensor, cache: hal.LatentCache, batch: hal.Batch, kv: Tensor | None) -> Tensor:
        q = x.new_empty(x.shape[0], *self._heads)
        launch(self._run, x, kv, batch.positions, batch.slots, q, *_pools(cache))
        return q

    def _run(self, x: Tensor, kv: Tensor, positions: Tensor, slots: Tensor, q: Tensor, *pools: Any) -> None:
        self.follow_weights()
        (x, *x_layout), (kv, *kv_layout) = rows_of(x), rows_of(kv)
        tokens, batch, cache = x.shape[0], (positions.data_ptr(), slots.data_ptr()), _cache_arguments(*pools)
        if status := self._qkv(tokens, *x_layout, *kv_layout, *batch, q.data_ptr(), *cache, get_num_threads()):
            refuse(status, tokens=tokens, capacity=cache[-1] * self._block_size, slots=slots)
