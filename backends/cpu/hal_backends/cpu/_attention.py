"""Paged attention, its merge, the KV store, and the QKV front end."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, contiguous_format, empty_like, get_num_threads

import hal
from hal.vendor import AttentionKernel, MergeKernel, QKVKernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, LONGEST, address, entry, heads_of, rows_of, stored_code
from hal_backends.cpu._planned import Planned
from hal_backends.cpu._refusals import refuse


def _cache_form(spec: hal.AttentionSpec) -> _plans.CacheForm:
    dtype, stored = DTYPE_CODES[spec.dtype], stored_code(spec.dtype, spec.cache_dtype)
    return _plans.CacheForm(dtype, stored, spec.block_size, spec.num_kv_heads, spec.head_dim, spec.value_size)


def _pools(cache: hal.KVCache) -> tuple[Any, ...]:
    """The tensors of a cache, which end a launch's arguments."""
    return cache.k, cache.v, cache.k_scale, cache.v_scale


def _cache_arguments(k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[int, ...]:
    return k.data_ptr(), *k.stride(), *_scales(k_scale), v.data_ptr(), *v.stride(), *_scales(v_scale), k.shape[0]


def _scales(scales: Tensor | None) -> tuple[int, ...]:
    """An address, and strides for [block, token, head]."""
    if scales is None:
        return 0, 0, 0, 0
    return scales.data_ptr(), *(0, 0, *scales.stride())[-3:]


class Attention(AttentionKernel):
    def prepare(self) -> None:
        spec = self.spec
        # A plan holds addresses, so it points only into copies that no caller can move or free.
        self._sinks = self.tensors["sinks"].clone() if spec.has_sinks else None
        plan = _plans.Attention(
            cache=_cache_form(spec),
            sinks=address(self._sinks),
            heads=spec.num_heads,
            causal=spec.causal,
            window=min(spec.window or 0, LONGEST),
            chunk=spec.chunk or 0,
            top_k=spec.top_k or 0,
            index_span=spec.index_span,
            scale=spec.scale,
            softcap=spec.softcap or 0.0,
        )
        self._attention = entry("hal_attention", plan, 34)
        self._store = entry("hal_store", _cache_form(spec), 28)
        self._result, self._returns_lse = (spec.num_heads, spec.value_size), spec.returns_lse

    def __call__(self, q: Tensor, cache: hal.KVCache, batch: hal.Batch, indices: Tensor | None = None) -> Any:
        return self.attend_into(q.new_empty(batch.num_tokens, *self._result), q, cache, batch, indices)

    def attend_into(
        self, out: Tensor, q: Tensor, cache: hal.KVCache, batch: hal.Batch, indices: Tensor | None = None
    ) -> Any:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if self._returns_lse else None
        launch(self._attend, q, batch.query_start, batch.kv_lens, batch.block_table, indices, out, lse, *_pools(cache))
        return out if lse is None else (out, lse)

    def store(self, k: Tensor, v: Tensor, cache: hal.KVCache, slots: Tensor) -> None:
        launch(self._write, k, v, slots, *_pools(cache))

    def _attend(
        self,
        q: Tensor,
        starts: Tensor,
        kv_lens: Tensor,
        table: Tensor,
        indices: Tensor | None,
        out: Tensor,
        lse: Tensor | None,
        *pools: Any,
    ) -> None:
        q, q_at, token_stride, head_stride = heads_of(q)
        indices, *chosen = (None, 0, 0, 0) if indices is None else heads_of(indices)
        tokens, (sequences, width) = q.shape[0], table.shape
        batch = (sequences, starts.data_ptr(), kv_lens.data_ptr(), table.data_ptr(), width)
        keys, cache = pools[0], _cache_arguments(*pools)
        status = self._attention(
            tokens,
            q_at,
            token_stride,
            head_stride,
            *batch,
            *chosen,
            out.data_ptr(),
            address(lse),
            *cache,
            get_num_threads(),
        )
        if status:
            found = {"query_start": starts, "kv_lens": kv_lens, "block_table": table}
            refuse(status, tokens=tokens, capacity=keys.shape[0], block_size=keys.shape[1], **found)

    def _write(self, k: Tensor, v: Tensor, slots: Tensor, *pools: Any) -> None:
        (k, *k_layout), (v, *v_layout), tokens = heads_of(k), heads_of(v), slots.shape[0]
        keys, cache = pools[0], _cache_arguments(*pools)
        if status := self._store(tokens, *k_layout, *v_layout, slots.data_ptr(), *cache, get_num_threads()):
            refuse(status, tokens=tokens, capacity=keys.shape[0] * keys.shape[1], slots=slots)


class Merge(MergeKernel):
    def prepare(self) -> None:
        spec = self.spec
        self._merge = entry("hal_merge", _plans.Merge(DTYPE_CODES[spec.dtype], spec.num_heads, spec.value_dim), 14)

    def __call__(self, out1: Tensor, lse1: Tensor, out2: Tensor, lse2: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = empty_like(out1, memory_format=contiguous_format), empty_like(lse1, memory_format=contiguous_format)
        launch(self._run, out1, lse1, out2, lse2, out, lse)
        return out, lse

    def _run(self, out1: Tensor, lse1: Tensor, out2: Tensor, lse2: Tensor, out: Tensor, lse: Tensor) -> None:
        parts = (heads_of(out1), rows_of(lse1), heads_of(out2), rows_of(lse2))
        layouts = [number for part in parts for number in part[1:]]
        if status := self._merge(len(out), *layouts, out.data_ptr(), lse.data_ptr(), get_num_threads()):
            refuse(status, tokens=len(out), capacity=0)


class QKV(QKVKernel, Planned):
    def make_plan(self) -> None:
        attention, norm, rope = self.spec.attention, self.spec.qk_norm, self.spec.rope
        projection = self.matrix("weight", bias="bias", quant=self.spec.quant)
        plan = _plans.QKV(projection=projection, cache=_cache_form(attention), heads=attention.num_heads)
        tables: dict[str, Tensor] = {}
        if norm:
            tables |= {name: self.tensors[name] + norm.offset for name in ("q_norm", "k_norm")}
            plan.across_heads, plan.eps = norm.kind == "across_heads", norm.eps
            plan.norms_values = norm.norms_values
        plan.keys_as_values = self.spec.keys_as_values
        if temperature := self.spec.temperature:
            plan.temperature_period, plan.temperature_offset = temperature.period, temperature.offset
            plan.temperature_strength = temperature.strength
        if rope:
            axes = torch.tensor(rope.axes(attention.head_dim), dtype=torch.int32, device="cpu")
            tables |= {"frequencies": rope.frequencies(attention.head_dim), "axes": axes}
            plan.pairs, plan.adjacent, plan.amplitude = len(axes), rope.pairing == "adjacent", rope.amplitude
        for name, table in tables.items():
            setattr(plan, name, table.data_ptr())
        plan.tables = tables  # they live as long as the plan that points into them
        self._qkv = entry("hal_qkv", plan, 28)
        self._heads, self._has_gate = (attention.num_heads, attention.head_dim), self.spec.output_gate

    def __call__(self, x: Tensor, cache: hal.KVCache, batch: hal.Batch) -> Tensor | tuple[Tensor, Tensor]:
        q = x.new_empty(batch.num_tokens, *self._heads)
        gate = empty_like(q) if self._has_gate else None
        launch(self._run, x, batch.positions, batch.slots, q, gate, *_pools(cache))
        return q if gate is None else (q, gate)

    def _run(self, x: Tensor, positions: Tensor, slots: Tensor, q: Tensor, gate: Tensor | None, *pools: Any) -> None:
        self.follow_weights()
        x, x_at, x_stride = rows_of(x)
        tokens = x.shape[0]
        batch = (positions.data_ptr(), tokens if positions.ndim == 2 else 0, slots.data_ptr())
        keys, cache = pools[0], _cache_arguments(*pools)
        if status := self._qkv(tokens, x_at, x_stride, *batch, q.data_ptr(), address(gate), *cache, get_num_threads()):
            refuse(status, tokens=tokens, capacity=keys.shape[0] * keys.shape[1], slots=slots)
