"""Pooled attention, as one softmax."""

import torch
from torch import Tensor

import hal
from hal.vendor import PooledAttentionKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, sequences
from hal_backends.cpu.reference.latent_cache import read, write


class PooledAttention(PooledAttentionKernel):
    @one_launch
    def __call__(
        self,
        q: Tensor,
        cache: hal.LatentCache,
        pooled: hal.LatentCache,
        batch: hal.Batch,
        pooled_batch: hal.Batch,
        indices: Tensor | None,
    ) -> Tensor:
        spec, out = self.spec, q.new_zeros(q.shape)
        sinks = self.tensors["sinks"].double()[:, None] if spec.has_sinks else q.new_zeros(spec.num_heads, 0).double()
        for sequence, rows, kv_len in sequences(batch):
            first = max(kv_len - len(rows) + 1 - spec.window, 0)
            near = _rows(cache, batch.block_table[sequence], torch.arange(first, kv_len))
            last_tokens = torch.arange(kv_len)[spec.pool_ratio - 1 :: spec.pool_ratio]
            far = _rows(pooled, pooled_batch.block_table[sequence], last_tokens)
            for length, row in enumerate(rows, kv_len - len(rows) + 1):
                seen = far[: length // spec.pool_ratio]
                if indices is not None:
                    seen = seen[[index for index in indices[row].tolist() if 0 <= index < len(seen)]]
                keys = torch.cat([near[: length - first][-spec.window :], seen])
                scores = q[row].double() @ keys.T * (spec.scale or spec.latent_dim**-0.5)
                out[row] = torch.cat([scores, sinks], 1).softmax(1)[:, : len(keys)] @ keys
        return out

    @one_launch
    def store(self, rows: Tensor, cache: hal.LatentCache, slots: Tensor) -> None:
        write(cache, rows, slots)


def _rows(cache: hal.LatentCache, table: Tensor, tokens: Tensor) -> Tensor:
    blocks = table[tokens // cache.block_size].long()
    check_range("block", blocks.unique(), cache.num_blocks, lowest=0)
    return read(cache, (blocks, tokens % cache.block_size // cache.pool_ratio))
