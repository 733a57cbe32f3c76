"""Latent attention, in the expanded form."""

import torch
from torch import Tensor

import hal
from hal.vendor import LatentAttentionKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, sequences
from hal_backends.cpu.reference.latent_cache import read, write


class LatentAttention(LatentAttentionKernel):
    @one_launch
    def __call__(
        self, q: Tensor, cache: hal.LatentCache, batch: hal.Batch, indices: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        spec, ratio = self.spec, self.spec.pool_ratio
        out = q.new_zeros(len(q), spec.num_heads, spec.output_dim)
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
        for sequence, rows, kv_len in sequences(batch):
            first = max(0, kv_len - len(rows) + 1 - spec.window) if spec.window else 0  # earlier blocks may be freed
            last_tokens = torch.arange(first, kv_len)[ratio - 1 :: ratio]
            blocks = batch.block_table[sequence, last_tokens // cache.block_size].long()
            check_range("block", blocks.unique(), cache.num_blocks, lowest=0)
            keys, values = self._expand(read(cache, (blocks, last_tokens % cache.block_size // ratio)))
            for row in rows:
                end = (kv_len - (rows[-1] - row)) // ratio - first
                seen: slice | list[int] = slice(max(0, end - spec.window) if spec.window else 0, end)
                if indices is not None:
                    seen = [index for index in indices[row].tolist() if 0 <= index < end]
                scores = (q[row, :, None].double() @ keys[:, seen].mT)[:, 0] * (spec.scale or spec.query_dim**-0.5)
                sinks = self.tensors["sinks"].double()[:, None] if spec.has_sinks else scores[:, :0]
                with_sinks = torch.cat([scores, sinks], 1)
                weights = with_sinks.softmax(1)[:, None, : scores.shape[1]]
                out[row], lse[row] = (weights @ values[:, seen])[:, 0], with_sinks.logsumexp(1)
        return (out, lse) if spec.returns_lse else out

    @one_launch
    def store(self, rows: Tensor, cache: hal.LatentCache, slots: Tensor) -> None:
        write(cache, rows, slots)

    def _expand(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values as [heads, rows, size]. In the bare form, one head stands for all."""
        spec = self.spec
        latent, rotary = rows[None, :, : spec.latent_dim], rows[None, :, spec.latent_dim :]
        if spec.bare:
            return rows[None], latent
        both = latent @ self.tensors["kv_up"].double().unflatten(0, (spec.num_heads, -1)).mT
        keys = torch.cat([both[..., : spec.head_dim], rotary.expand(spec.num_heads, -1, -1)], 2)
        return keys, both[..., spec.head_dim :]
