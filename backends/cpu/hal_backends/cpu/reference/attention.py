"""Paged attention."""

import torch
from torch import Tensor

import hal
from hal.vendor import AttentionKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, sequences
from hal_backends.cpu.reference.cache import read, write


class Attention(AttentionKernel):
    @one_launch
    def __call__(self, q: Tensor, cache: hal.KVCache, batch: hal.Batch) -> Tensor:
        spec, out = self.spec, q.new_zeros(q.shape)
        for sequence, rows, kv_len in sequences(batch):
            index = torch.arange(kv_len)
            places = (batch.block_table[sequence, index // cache.block_size].long(), index % cache.block_size)
            check_range("block", places[0].unique(), cache.num_blocks, lowest=0)
            keys, values = (rows.transpose(0, 1) for rows in read(cache, places))
            for row in rows:
                end = kv_len - (rows[-1] - row) if spec.causal else kv_len
                seen = slice(max(0, end - spec.window) if spec.window else 0, end)
                query = q[row].double().view(spec.num_kv_heads, -1, spec.head_dim)
                scores = query @ keys[:, seen].mT * (spec.scale or spec.head_dim**-0.5)
                if spec.softcap:
                    scores = spec.softcap * (scores / spec.softcap).tanh()
                if spec.has_sinks:
                    sinks = self.tensors["sinks"].double().view(spec.num_kv_heads, -1, 1)
                    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
                else:
                    weights = scores.softmax(-1)
                out[row] = (weights @ values[:, seen]).flatten(0, 1)
        return out

    @one_launch
    def store(self, k: Tensor, v: Tensor, cache: hal.KVCache, slots: Tensor) -> None:
        write(cache, k, v, slots)
