from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.attention.cache import KVCache
from hal.ops.attention.cache_codes import decode
from hal.ops.attention.spec import AttentionKernel
from hal.ops.portable_math import CHUNK_ELEMENTS, host_lengths, locate_rows, may_sync, without_autocast

_KEY_TILE = 512
_QUERY_TILE = 256
_LOWEST = torch.finfo(torch.float32).min

# For n sequences of m queries: float32 keys and values [n, kv heads, keys, dim], and which of them each query sees,
# [n, kv heads or 1, m, keys].
Tile = tuple[Tensor, Tensor, Tensor]


class PortableAttention(AttentionKernel):
    """A running softmax over tiles of keys, so memory does not grow with queries x keys."""

    @without_autocast
    def __call__(self, q: Tensor, cache: KVCache, batch: Batch, indices: Tensor | None = None) -> Any:
        if may_sync(self.spec) and not batch.decode_only and indices is None:
            out, lse = self._by_sequence(q, cache, batch)
        else:
            out, lse = self._by_row(q, cache, batch, indices)
        return (out, lse) if self.spec.returns_lse else out

    def _by_sequence(self, q: Tensor, cache: KVCache, batch: Batch) -> tuple[Tensor, Tensor]:
        spec = self.spec
        out, lse = q.new_zeros(*q.shape[:2], spec.value_size), q.new_zeros(q.shape[:2], dtype=torch.float32)
        for sequence, (start, query_len, kv_len) in enumerate(host_lengths(batch)):
            for offset in range(0, query_len, _QUERY_TILE):
                count, position = min(_QUERY_TILE, query_len - offset), kv_len - query_len + offset
                rows = slice(start + offset, start + offset + count)
                ends = torch.arange(position + 1, position + 1 + count, device=q.device)[None]
                if not spec.causal:
                    ends = torch.full_like(ends, kv_len)
                keys = (position + count if spec.causal else kv_len) - spec._first_key(position)
                tiles = self._ranges(cache, batch.block_table[sequence, None], ends, keys)
                out[rows], lse[rows] = self._attend(q[None, rows], tiles)
        return out, lse

    def _by_row(self, q: Tensor, cache: KVCache, batch: Batch, indices: Tensor | None) -> tuple[Tensor, Tensor]:
        """Fixed shapes: every row gathers its own keys."""
        spec = self.spec
        sequence, offset, real = locate_rows(batch)
        ends = batch.kv_lens[sequence].long()
        if spec.causal:
            ends = ends - batch.query_start.diff()[sequence] + offset + 1
        ends = torch.where(real, ends, 0)[:, None]
        keys = min(batch.max_kv_len, spec.window or batch.max_kv_len, spec.chunk or batch.max_kv_len)
        if spec.top_k:
            keys = spec.top_k * min(spec.index_span, batch.max_kv_len)
        key_elements = spec.num_kv_heads * max(spec.head_dim, spec.value_size)
        step = max(1, CHUNK_ELEMENTS // (min(_KEY_TILE, keys + 1) * key_elements))
        parts = []
        for first in range(0, len(q), step):
            rows = slice(first, first + step)
            tables = batch.block_table[sequence[rows]]
            if indices is None:
                tiles = self._ranges(cache, tables, ends[rows], keys)
            else:
                tiles = self._chosen(cache, tables, ends[rows], keys, indices[rows])
            parts.append(self._attend(q[rows, None], tiles))
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])

    def _firsts(self, ends: Tensor) -> Tensor:
        """The first key that each query sees, given where its keys end."""
        spec, firsts = self.spec, torch.zeros_like(ends)
        if spec.window:
            firsts = torch.maximum(firsts, ends - spec.window)
        if spec.chunk:
            firsts = torch.maximum(firsts, (ends - 1) // spec.chunk * spec.chunk)
        return firsts

    def _ranges(self, cache: KVCache, tables: Tensor, ends: Tensor, keys: int) -> Iterator[Tile]:
        """`keys` keys from the first that a sequence sees. Query (i, j) sees none from ends[i, j] on."""
        firsts, size = self._firsts(ends), cache.block_size
        for done in range(0, keys, _KEY_TILE):
            index = firsts[:, :1] + torch.arange(done, min(done + _KEY_TILE, keys), device=ends.device)
            visible = (index[:, None] >= firsts[:, :, None]) & (index[:, None] < ends[:, :, None])
            # Keys that no query sees may hold NaN, and read as zeros at slot -1.
            seen = visible.any(1)
            blocks = tables.gather(1, torch.where(seen, index // size, 0)).long()
            slots = torch.where(seen, blocks * size + index % size, -1)
            k, v = (x.float().unflatten(0, slots.shape).transpose(1, 2) for x in cache._decoded(slots.flatten()))
            yield k, v, visible[:, None]

    def _chosen(self, cache: KVCache, tables: Tensor, ends: Tensor, keys: int, indices: Tensor) -> Iterator[Tile]:
        """The keys that `indices` name, for one query in each sequence."""
        spec, size = self.spec, cache.block_size
        firsts, ends, each = self._firsts(ends)[..., None], ends[..., None], keys // indices.shape[2]
        heads = torch.arange(spec.num_kv_heads, device=ends.device)[:, None]
        for done in range(0, keys, _KEY_TILE):
            column = torch.arange(done, min(done + _KEY_TILE, keys), device=ends.device)
            index = indices[:, :, column // each].long() * spec.index_span + column % each
            visible = (index >= firsts) & (index < ends)
            index = torch.where(visible, index, 0)
            blocks = tables.gather(1, index.flatten(1) // size).view(index.shape).long()
            visible = visible & (blocks >= 0) & (blocks < cache.num_blocks)
            places = (torch.where(visible, blocks, 0), index % size, heads)
            rows = []
            for pool, scales in ((cache.k, cache.k_scale), (cache.v, cache.v_scale)):
                if scales is not None:
                    scales = scales[places] if cache.cache_dtype == "int8" else scales[:, None]
                rows.append(torch.where(visible[..., None], decode(pool[places], scales), 0).float())
            yield rows[0], rows[1], visible[:, :, None]

    def _attend(self, q: Tensor, tiles: Iterable[Tile]) -> tuple[Tensor, Tensor]:
        """q is [n, m, heads, D]. The result and its log-sum-exp have n * m rows."""
        spec, m = self.spec, q.shape[1]
        grouped = q.float().unflatten(2, (spec.num_kv_heads, -1)).permute(0, 2, 3, 1, 4) * (spec.scale or 1.0)
        total = grouped.new_zeros(*grouped.shape[:-1], spec.value_size)  # [n, kv heads, group, m, value size]
        peak, mass = torch.full_like(total[..., :1], _LOWEST), torch.zeros_like(total[..., :1])
        if spec.has_sinks:
            sinks = self.tensors["sinks"].view(spec.num_kv_heads, -1, 1, 1)
            peak = torch.maximum(peak, sinks)
            mass = (sinks - peak).exp()

        for k, v, visible in tiles:
            scores = (grouped.flatten(2, 3) @ k.mT).unflatten(2, (-1, m))
            if spec.softcap:
                scores = spec.softcap * (scores / spec.softcap).tanh()
            scores = torch.where(visible[:, :, None], scores, -torch.inf)
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            kept, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
            total = total * kept + (weights.flatten(2, 3) @ v).unflatten(2, (-1, m))
            peak, mass = new_peak, mass * kept + weights.sum(-1, keepdim=True)
        out, lse = (
            x.permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)
            for x in (total / mass.clamp(min=1e-30), peak + mass.log())
        )
        return out.to(q.dtype), lse[..., 0]
