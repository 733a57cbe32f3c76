"""Paged attention."""

from typing import Any

import torch
from torch import Tensor

import hal
from hal.vendor import AttentionKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, sequences
from hal_backends.cpu.reference.cache import read, write


class Attention(AttentionKernel):
    @one_launch
    def __call__(self, q: Tensor, cache: hal.KVCache, batch: hal.Batch, indices: Tensor | None = None) -> Any:
        spec = self.spec
        out, lse = q.new_zeros(*q.shape[:2], spec.value_size), q.new_zeros(q.shape[:2], dtype=torch.float32)
        for sequence, rows, kv_len in sequences(batch):
            oldest = self._visible(kv_len - len(rows), kv_len).start  # nothing before it is read
            index = torch.arange(oldest, kv_len)
            places = (batch.block_table[sequence, index // cache.block_size].long(), index % cache.block_size)
            check_range("block", places[0].unique(), cache.num_blocks, lowest=0)
            keys, values = (rows.transpose(0, 1) for rows in read(cache, places))
            for row in rows:
                visible = self._visible(kv_len - 1 - (rows[-1] - row), kv_len)
                seen = slice(visible.start - oldest, visible.stop - oldest)
                query = q[row].double().view(spec.num_kv_heads, -1, spec.head_dim)
                scores = query @ keys[:, seen].mT * (spec.scale or spec.head_dim**-0.5)
                if spec.softcap:
                    scores = spec.softcap * (scores / spec.softcap).tanh()
                used = values[:, seen]
                if indices is not None:
                    is_chosen = torch.stack([torch.isin(index[seen] // spec.index_span, own) for own in indices[row]])
                    scores, used = scores.where(is_chosen[:, None], -torch.inf), used.where(is_chosen[..., None], 0)
                terms = scores
                if spec.has_sinks:
                    terms = torch.cat([scores, self.tensors["sinks"].double().view(spec.num_kv_heads, -1, 1)], -1)
                weights = terms.softmax(-1)[..., : scores.shape[-1]].masked_fill(scores == -torch.inf, 0)
                out[row] = (weights @ used).flatten(0, 1)
                if spec.returns_lse:
                    lse[row] = terms.logsumexp(-1).flatten()
        return (out, lse) if spec.returns_lse else out

    def _visible(self, own: int, kv_len: int) -> range:
        """The keys that the query at index `own` of its sequence may see."""
        spec, first = self.spec, 0
        if spec.window:
            first = max(first, own + 1 - spec.window)
        if spec.chunk:
            first = max(first, own - own % spec.chunk)
        return range(first, own + 1 if spec.causal else kv_len)

    @one_launch
    def store(self, k: Tensor, v: Tensor, cache: hal.KVCache, slots: Tensor) -> None:
        write(cache, k, v, slots)
