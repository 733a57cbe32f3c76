from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.latent_attention.cache import LatentCache
from hal.ops.latent_attention.spec import LatentAttentionKernel
from hal.ops.portable_math import CHUNK_ELEMENTS, host_lengths, may_sync, tokens_seen, without_autocast

_KEY_TILE = 512
_QUERY_TILE = 64
_LOWEST = torch.finfo(torch.float32).min

# For n block tables with m queries each: row numbers [n, keys], and which queries see them, [n, m, keys].
Tile = tuple[Tensor, Tensor]
Results = tuple[Tensor, Tensor]


class PortableLatentAttention(LatentAttentionKernel):
    """The absorbed form, as a running softmax over tiles of keys, so memory does not grow with queries x keys."""

    def prepare(self) -> None:
        spec = self.spec
        if spec.head_dim:
            by_head = self.tensors["kv_up"].unflatten(0, (spec.num_heads, -1))
            self._key_up, self._value_up = by_head[:, : spec.head_dim], by_head[:, spec.head_dim :]

    @without_autocast
    def __call__(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor | Results:
        if may_sync(self.spec) and not batch.decode_only and indices is None:
            out, lse = self._by_sequence(q, cache, batch)
        else:
            out, lse = self._by_row(q, cache, batch, indices)
        return (out, lse) if self.spec.returns_lse else out

    def _by_sequence(self, q: Tensor, cache: LatentCache, batch: Batch) -> Results:
        """A sequence's queries share each tile of keys."""
        spec = self.spec
        out = q.new_zeros(*q.shape[:2], spec.output_dim)
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
        for sequence, (start, query_len, kv_len) in enumerate(host_lengths(batch)):
            for offset in range(0, query_len, _QUERY_TILE):
                count, position = min(_QUERY_TILE, query_len - offset), kv_len - query_len + offset
                rows = slice(start + offset, start + offset + count)
                ends = torch.arange(position + 1, position + 1 + count, device=q.device)[None] // spec.pool_ratio
                first = max(0, position + 1 - spec.window) if spec.window else 0
                tiles = self._runs(ends.new_full((1,), first), (position + count) // spec.pool_ratio - first, ends)
                out[rows], lse[rows] = self._attend(q[rows], cache, batch.block_table[sequence, None], tiles)
        return out, lse

    def _by_row(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Results:
        """Fixed shapes: every row gathers its own keys."""
        spec = self.spec
        sequence, seen = tokens_seen(batch)
        all_ends = seen[:, None] // spec.pool_ratio
        keys = spec.top_k or min(batch.max_kv_len // spec.pool_ratio, spec.window or batch.max_kv_len)
        width, tile = spec.latent_dim + spec.rotary_dim, min(_KEY_TILE, keys)
        step = max(1, CHUNK_ELEMENTS // (tile * width + spec.num_heads * (tile + width)))
        results = []
        for start in range(0, len(q), step):
            rows = slice(start, start + step)
            ends = all_ends[rows]
            tiles: Iterable[Tile]
            if indices is None:
                tiles = self._runs((ends[:, 0] - (spec.window or keys)).clamp(min=0), keys, ends)
            else:
                chosen = indices[rows].split(_KEY_TILE, 1)
                tiles = [(index, ((index >= 0) & (index < ends))[:, None]) for index in chosen]
            results.append(self._attend(q[rows], cache, batch.block_table[sequence[rows]], tiles))
        return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])

    def _runs(self, first: Tensor, count: int, ends: Tensor) -> Iterator[Tile]:
        """Tiles of the `count` rows from first[i] on. Query (i, j) sees those before ends[i, j]."""
        for start in range(0, count, _KEY_TILE):
            index = first[:, None] + torch.arange(start, min(start + _KEY_TILE, count), device=first.device)
            behind = ends[:, :, None] - index[:, None]
            yield index, (behind > 0) & (behind <= self.spec.window) if self.spec.window else behind > 0

    def _attend(self, q: Tensor, cache: LatentCache, tables: Tensor, tiles: Iterable[Tile]) -> Results:
        """q is [n * m, heads, query_dim]: n block tables with m queries each."""
        spec, size = self.spec, cache.block_size
        stage = torch.float32 if spec.dtype is torch.float16 else spec.dtype  # an absorbed query may pass 65504
        if spec.head_dim:
            absorbed = (q[..., : spec.head_dim].transpose(0, 1).to(stage) @ self._key_up.to(stage)).transpose(0, 1)
            q = torch.cat([absorbed, q[..., spec.head_dim :]], -1)
        queries = q.float().unflatten(0, (len(tables), -1)) * (spec.scale or 1.0)  # [n, m, heads, width]
        total = queries.new_zeros(*queries.shape[:3], spec.latent_dim)
        peak, mass = torch.full_like(total[..., :1], _LOWEST), torch.zeros_like(total[..., :1])
        if spec.has_sinks:
            sinks = self.tensors["sinks"][:, None]
            peak = torch.maximum(peak, sinks)
            mass = (sinks - peak).exp()

        for index, visible in tiles:
            # Unused rows may hold NaN, and read as zeros at slot -1.
            used = visible.any(1)
            token = torch.where(used, (index.long() + 1) * spec.pool_ratio - 1, 0)
            slots = torch.where(used, tables.gather(1, token // size).long() * size + token % size, -1)
            rows = cache._decoded(slots).float()
            scores = (queries.flatten(1, 2) @ rows.mT).unflatten(1, (-1, spec.num_heads))
            scores = torch.where(visible[:, :, None], scores, -torch.inf)
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            kept, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
            total = total * kept + (weights.flatten(1, 2) @ rows[..., : spec.latent_dim]).view(total.shape)
            peak, mass = new_peak, mass * kept + weights.sum(-1, keepdim=True)
        out = (total / mass.clamp(min=1e-30)).flatten(0, 1).to(stage)
        if spec.head_dim:
            out = (out.transpose(0, 1) @ self._value_up.to(stage).mT).transpose(0, 1)
        return out.to(spec.dtype), (peak + mass.log()).flatten(0, 1)[..., 0]
