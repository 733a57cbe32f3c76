import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.indexer.cache import IndexerCache
from hal.ops.indexer.spec import IndexerKernel
from hal.ops.portable_math import CHUNK_ELEMENTS, host_lengths, may_sync, tokens_seen, without_autocast

_KEY_TILE = 1024
_QUERY_TILE = 64
_LOWEST = torch.finfo(torch.float32).min


class PortableIndexer(IndexerKernel):
    """A running top-k over tiles of keys, so memory does not grow with queries x keys."""

    @without_autocast
    def __call__(self, q: Tensor, weights: Tensor | None, cache: IndexerCache, batch: Batch) -> Tensor:
        if weights is None:
            weights = q.new_ones(q.shape[:2], dtype=torch.float32)
        method = self._by_sequence if may_sync(self.spec) and not batch.decode_only else self._by_row
        chosen = method(q, weights, cache, batch)
        return self.expanded(chosen if self.spec.per_head else chosen.squeeze(1), batch)

    @property
    def _choosers(self) -> int:
        return self.spec.num_heads if self.spec.per_head else 1

    def _by_sequence(self, q: Tensor, weights: Tensor, cache: IndexerCache, batch: Batch) -> Tensor:
        chosen = q.new_full((len(q), self._choosers, self.spec.top_k), -1, dtype=torch.int32)
        for sequence, (start, query_len, kv_len) in enumerate(host_lengths(batch)):
            table = batch.block_table[sequence, None]
            for offset in range(0, query_len, _QUERY_TILE):
                count, position = min(_QUERY_TILE, query_len - offset), kv_len - query_len + offset
                rows = slice(start + offset, start + offset + count)
                seen = torch.arange(position + 1, position + 1 + count, device=q.device)[None]
                chosen[rows] = self._choose(q[None, rows], weights[None, rows], cache, table, seen, position + count)[0]
        return chosen

    def _by_row(self, q: Tensor, weights: Tensor, cache: IndexerCache, batch: Batch) -> Tensor:
        """Fixed shapes: every row gathers its own keys."""
        spec, (sequence, seen) = self.spec, tokens_seen(batch)
        keys = min(max(_KEY_TILE, spec.group_size), batch.max_kv_len + 1)
        step = max(1, CHUNK_ELEMENTS // (keys * (spec.head_dim + spec.num_heads)))
        parts = (x.split(step) for x in (q[:, None], weights[:, None], sequence, seen[:, None]))
        chosen = [
            self._choose(rows, row_weights, cache, batch.block_table[owners], limits, batch.max_kv_len)
            for rows, row_weights, owners, limits in zip(*parts, strict=True)
        ]
        return torch.cat(chosen).squeeze(1)

    def _choose(
        self, q: Tensor, weights: Tensor, cache: IndexerCache, tables: Tensor, seen: Tensor, most_seen: int
    ) -> Tensor:
        """q is [n, m, heads, D]: n block tables with m queries each. Query (i, j) sees seen[i, j] tokens."""
        spec, size = self.spec, self.spec.group_size
        keys_seen = seen // spec.pool_ratio
        counts = ((keys_seen + size - 1) // size)[:, :, None, None]
        most_keys = most_seen // spec.pool_ratio
        shape = (*seen.shape, self._choosers, spec.top_k)
        if most_keys <= spec.top_k * size:
            everything = torch.arange(spec.top_k, device=q.device).expand(shape)
            return torch.where(everything < counts, everything, -1).int()

        best, chosen = weights.new_full(shape, -torch.inf), seen.new_full(shape, -1)
        most, tile = -(-most_keys // size), max(1, _KEY_TILE // size)
        for first in range(0, most, tile):
            stop = min(first + tile, most)
            keys = torch.arange(first * size, stop * size, device=q.device)
            scores = self._scores(q, weights, cache, tables, keys, keys_seen).unflatten(-1, (-1, size)).amax(-1)
            candidates = torch.arange(first, stop, device=q.device)
            if spec.local_groups:
                is_local = (candidates < counts) & (candidates >= counts - spec.local_groups)
                scores = torch.where(is_local, torch.inf, scores)
            best, places = torch.cat([best, scores], -1).topk(spec.top_k)
            chosen = torch.cat([chosen, candidates.expand(scores.shape)], -1).gather(-1, places)
        return torch.where(best > -torch.inf, chosen, -1).int()

    def _scores(
        self, q: Tensor, weights: Tensor, cache: IndexerCache, tables: Tensor, keys: Tensor, keys_seen: Tensor
    ) -> Tensor:
        """[n, m, choosers, keys]: finite for the keys that a query sees, and -inf for the others."""
        spec, size = self.spec, cache.block_size
        visible = keys < keys_seen[:, :, None]
        last_tokens = (keys + 1) * spec.pool_ratio - 1
        blocks = tables[:, (last_tokens // size).clamp(max=tables.shape[1] - 1)].long()
        k = cache._keys(torch.where(visible.any(1), blocks * size + last_tokens % size, -1))
        scores = (q.float().flatten(1, 2) @ k.float().mT).unflatten(1, (-1, spec.num_heads))
        if not spec.per_head:
            scores = weights[:, :, None] @ scores.relu_()
        return torch.where(visible[:, :, None], scores.nan_to_num(_LOWEST), -torch.inf)
