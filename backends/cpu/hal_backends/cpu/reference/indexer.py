"""The indexer. Of equal scores, it takes the earlier."""

import math

import torch
from torch import Tensor

import hal
from hal.vendor import IndexerKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, sequences


class Indexer(IndexerKernel):
    @one_launch
    def __call__(self, q: Tensor, weights: Tensor | None, cache: hal.IndexerCache, batch: hal.Batch) -> Tensor:
        spec, ratio = self.spec, self.spec.pool_ratio
        out = torch.full((len(q), spec.num_heads if spec.per_head else 1, spec.num_indices), -1, dtype=torch.int32)
        for sequence, rows, kv_len in sequences(batch):
            last_tokens = torch.arange(kv_len)[ratio - 1 :: ratio]
            blocks = batch.block_table[sequence, last_tokens // cache.block_size].long()
            check_range("block", blocks.unique(), cache.num_blocks, lowest=0)
            keys = cache.k[blocks, last_tokens % cache.block_size // ratio].double()
            for row in rows:
                seen = kv_len - (rows[-1] - row)
                scores = q[row].double() @ keys[: seen // ratio].T
                if not spec.per_head:
                    scores = scores.relu() * (1 if weights is None else weights[row, :, None].double())
                    scores = scores.sum(0, keepdim=True)
                for head, of_keys in enumerate(scores.masked_fill(scores.isnan(), -math.inf).tolist()):
                    indices = self._choose(of_keys, seen)
                    out[row, head, : len(indices)] = torch.tensor(indices, dtype=torch.int32)
        return out if spec.per_head else out.squeeze(1)

    def _choose(self, scores: list[float], seen: int) -> list[int]:
        spec, size = self.spec, self.spec.group_size
        if size > 1:
            scores = [max(scores[first : first + size]) for first in range(0, len(scores), size)]
        first_local = max(0, len(scores) - spec.local_groups)
        ranked = [*range(first_local, len(scores)), *sorted(range(first_local), key=scores.__getitem__, reverse=True)]
        chosen = sorted(ranked[: spec.top_k])
        if not spec.expands:
            return chosen
        span = spec.tokens_per_candidate
        tokens = [token for group in chosen for token in range(group * span, min(group * span + span, seen))]
        return [*tokens, *range(seen - seen % spec.pool_ratio, seen)]

    @one_launch
    def store(self, k: Tensor, cache: hal.IndexerCache, slots: Tensor) -> None:
        for row, slot in enumerate(slots.tolist()):
            if 0 <= slot < cache.num_blocks * cache.block_size:
                block, offset = divmod(slot, cache.block_size)
                cache.k[block, offset // cache.pool_ratio] = k[row]
