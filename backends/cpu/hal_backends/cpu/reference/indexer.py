"""The indexer. Of equal scores, it takes the earlier."""

import math

import torch
import torch.nn.functional as F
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
                chosen = self._choose(scores.masked_fill(scores.isnan(), -math.inf))
                for head, indices in enumerate(chosen):
                    tokens = self._tokens(indices, seen) if spec.expands else indices
                    out[row, head, : len(tokens)] = tokens
        return out if spec.per_head else out.squeeze(1)

    def _choose(self, scores: Tensor) -> Tensor:
        """From [heads, keys] to each head's candidates, in ascending order."""
        spec = self.spec
        if spec.group_size > 1:
            whole = F.pad(scores, (0, -scores.shape[1] % spec.group_size), value=-math.inf)
            scores = whole.view(len(scores), -1, spec.group_size).amax(2)
        count = scores.shape[1]
        first_local = max(0, count - spec.local_groups)
        others = scores[:, :first_local].argsort(dim=1, descending=True, stable=True)
        ranked = torch.cat([torch.arange(first_local, count).expand(len(scores), -1), others], 1)
        return ranked[:, : spec.top_k].sort().values

    def _tokens(self, chosen: Tensor, seen: int) -> Tensor:
        tokens = torch.arange(seen)
        is_unfinished = tokens >= seen - seen % self.spec.pool_ratio
        return tokens[torch.isin(tokens // self.spec.tokens_per_candidate, chosen) | is_unfinished]

    @one_launch
    def store(self, k: Tensor, cache: hal.IndexerCache, slots: Tensor) -> None:
        for row, slot in enumerate(slots.tolist()):
            if 0 <= slot < cache.num_blocks * cache.block_size:
                block, offset = divmod(slot, cache.block_size)
                cache.k[block, offset // cache.pool_ratio] = k[row]
