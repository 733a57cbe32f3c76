"""The indexer of sparse attention, and the store into its cache."""

from __future__ import annotations

import torch
from torch import Tensor, get_num_threads

import hal
from hal.vendor import IndexerKernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, entry, heads_of, rows_of
from hal_backends.cpu._refusals import refuse
from hal_backends.cpu._rows import NO_POOL, pool_arguments, store_rows


class Indexer(IndexerKernel):
    def prepare(self) -> None:
        spec, dtype = self.spec, DTYPE_CODES[self.spec.dtype]
        form = _plans.RowForm(dtype, dtype, spec.block_size, spec.pool_ratio)
        plan = _plans.Indexer(
            cache=form,
            heads=spec.num_heads,
            head_dim=spec.head_dim,
            top_k=spec.top_k,
            group_size=spec.group_size,
            local_groups=spec.local_groups,
            per_head=spec.per_head,
            expands=spec.expands,
            num_indices=spec.num_indices,
        )
        self._indexer = entry("hal_indexer", plan, 15)
        self._store = entry("hal_store_rows", _plans.RowCache(form, spec.head_dim, 0), 23)
        self._lists = (spec.num_heads, spec.num_indices) if spec.per_head else (spec.num_indices,)
        self._block_size = form.block_size

    def __call__(self, q: Tensor, weights: Tensor | None, cache: hal.IndexerCache, batch: hal.Batch) -> Tensor:
        out = q.new_empty(q.shape[0], *self._lists, dtype=torch.int32)
        launch(self._choose, q, weights, batch.query_start, batch.kv_lens, batch.block_table, out, cache.k)
        return out

    def store(self, k: Tensor, cache: hal.IndexerCache, slots: Tensor) -> None:
        launch(self._write, k, slots, cache.k)

    def _choose(
        self, q: Tensor, weights: Tensor | None, starts: Tensor, kv_lens: Tensor, table: Tensor, out: Tensor, k: Tensor
    ) -> None:
        q, *q_layout = heads_of(q)
        weights, *weights_layout = (None, 0, 0) if weights is None else rows_of(weights)
        tokens, (sequences, width), cache = q.shape[0], table.shape, (k.data_ptr(), k.shape[0])
        batch = (sequences, starts.data_ptr(), kv_lens.data_ptr(), table.data_ptr(), width)
        if status := self._indexer(
            tokens, *q_layout, *weights_layout, *batch, out.data_ptr(), *cache, get_num_threads()
        ):
            found = {"query_start": starts, "kv_lens": kv_lens, "block_table": table}
            refuse(status, tokens=tokens, capacity=k.shape[0], block_size=self._block_size, **found)

    def _write(self, rows: Tensor, slots: Tensor, k: Tensor) -> None:
        store_rows(self._store, rows, slots, (*pool_arguments(k, None), *NO_POOL, k.shape[0]), self._block_size)
