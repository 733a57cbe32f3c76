import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.attention.cache import KVCache
from hal.ops.attention.spec import AttentionKernel
from hal.ops.portable_math import CHUNK_ELEMENTS, host_lengths, locate_rows, may_sync, without_autocast

_KEY_TILE = 512
_QUERY_TILE = 256
_LOWEST = torch.finfo(torch.float32).min


class PortableAttention(AttentionKernel):
    """A running softmax over tiles of keys, so memory does not grow with queries x keys."""

    @without_autocast
    def __call__(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        if may_sync(self.spec) and not batch.decode_only:
            return self._by_sequence(q, cache, batch)
        return self._by_row(q, cache, batch)

    def _by_sequence(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        spec, out = self.spec, q.new_zeros(q.shape)
        for sequence, (start, query_len, kv_len) in enumerate(host_lengths(batch)):
            for offset in range(0, query_len, _QUERY_TILE):
                count, position = min(_QUERY_TILE, query_len - offset), kv_len - query_len + offset
                rows = slice(start + offset, start + offset + count)
                ends = torch.arange(position + 1, position + 1 + count, device=q.device)[None]
                if not spec.causal:
                    ends = torch.full_like(ends, kv_len)
                first = max(0, position + 1 - spec.window) if spec.window else 0
                keys = range(first, position + count if spec.causal else kv_len)
                out[rows] = self._attend(q[None, rows], cache, batch.block_table[sequence, None], ends, keys)[0]
        return out

    def _by_row(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        """Fixed shapes: every row gathers its own keys."""
        sequence, offset, real = locate_rows(batch)
        ends = batch.kv_lens[sequence].long()
        if self.spec.causal:
            ends = ends - batch.query_start.diff()[sequence] + offset + 1
        ends = torch.where(real, ends, 0)
        step = max(1, CHUNK_ELEMENTS // (min(_KEY_TILE, batch.max_kv_len + 1) * cache.k[0, 0].numel()))
        outputs = [
            self._attend(rows[:, None], cache, batch.block_table[owners], limits[:, None], range(batch.max_kv_len))
            for rows, owners, limits in zip(q.split(step), sequence.split(step), ends.split(step), strict=True)
        ]
        return torch.cat(outputs)[:, 0]

    def _attend(self, q: Tensor, cache: KVCache, tables: Tensor, ends: Tensor, keys: range) -> Tensor:
        """q is [n, m, heads, D]: n block tables with m queries each. Query (i, j) sees keys before ends[i, j]."""
        spec, size = self.spec, cache.block_size
        n, m = ends.shape
        grouped = q.float().unflatten(2, (spec.num_kv_heads, -1)).permute(0, 2, 3, 1, 4) * (spec.scale or 1.0)
        total = grouped.new_zeros(grouped.shape)  # [n, kv heads, group, m, D]
        peak, mass = torch.full_like(total[..., :1], _LOWEST), torch.zeros_like(total[..., :1])
        if spec.has_sinks:
            sinks = self.tensors["sinks"].view(spec.num_kv_heads, -1, 1, 1)
            peak = torch.maximum(peak, sinks)
            mass = (sinks - peak).exp()

        for first in keys[::_KEY_TILE]:
            index = torch.arange(first, min(first + _KEY_TILE, keys.stop), device=q.device)
            visible = index < ends[:, :, None]
            if spec.window:
                visible = visible & (index >= ends[:, :, None] - spec.window)
            # Unused slots may hold NaN, and read as zeros at slot -1.
            slots = torch.where(visible.any(1), tables[:, index // size].long() * size + index % size, -1)
            k, v = (x.float().unflatten(0, (n, -1)).transpose(1, 2) for x in cache._decoded(slots.flatten()))
            scores = (grouped.flatten(2, 3) @ k.mT).unflatten(2, (-1, m))
            if spec.softcap:
                scores = spec.softcap * (scores / spec.softcap).tanh()
            scores = torch.where(visible[:, None, None], scores, -torch.inf)
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            kept, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
            total = total * kept + (weights.flatten(2, 3) @ v).unflatten(2, (-1, m))
            peak, mass = new_peak, mass * kept + weights.sum(-1, keepdim=True)
        out = total / mass.clamp(min=1e-30)
        return out.permute(0, 3, 1, 2, 4).flatten(2, 3).to(q.dtype)
