"""The indexer and sparse latent attention. Both take their lengths as tensors, so a graph needs no update."""

import torch
from torch import Tensor

from hal import Batch, IndexerCache, LatentCache
from hal.vendor import IndexerKernel
from hal_backends.ascend._attention import CAUSAL_BOTTOM_RIGHT
from hal_backends.ascend._latent import AbsorbingKernel

_ABSORBED = 2


class LightningIndexer(IndexerKernel):
    needs = ("npu_lightning_indexer",)

    def __call__(self, q: Tensor, weights: Tensor | None, cache: IndexerCache, batch: Batch) -> Tensor:
        if weights is None:
            weights = q.new_ones(q.shape[:2])
        elif q.dtype is torch.float16:
            # A query's choice does not depend on a factor, and this one keeps its weights in range.
            weights = weights / weights.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        indices, _ = self.plugin.sdk.npu_lightning_indexer(
            q.contiguous(),
            cache.k[:, :, None],
            weights.to(q.dtype).contiguous(),  # 950 takes no float32
            actual_seq_lengths_query=batch.query_start[1:],
            actual_seq_lengths_key=batch.kv_lens,
            block_table=batch.block_table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=self.spec.top_k,
            sparse_mode=CAUSAL_BOTTOM_RIGHT,
        )
        return torch.where(_keys_seen(batch)[:, None] > 0, indices[:, 0], -1)


class SparseAttention(AbsorbingKernel):
    needs = ("npu_sparse_flash_attention",)

    def attend(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor:
        assert indices is not None
        # The op reads only as many indices as the query sees keys, so those that the mask hides must come last.
        # The chip sorts floats fast, and integers slowly.
        visible = torch.where(indices < _keys_seen(batch)[:, None], indices, -1)
        chosen = visible.float().sort(1, descending=True).values.int()
        has_keys = chosen[:, :1, None] >= 0
        chosen[:, 0].clamp_(min=0)  # no source says what a query without keys gives
        query, query_rotary = self.absorb(q)
        latent = cache.latent[:, :, None]
        latents, _, _ = self.plugin.sdk.npu_sparse_flash_attention(
            query,
            latent,
            latent,
            chosen[:, None].contiguous(),
            self.spec.scale,
            block_table=batch.block_table,
            actual_seq_lengths_query=batch.query_start[1:],
            actual_seq_lengths_kv=batch.kv_lens,
            query_rope=query_rotary,
            key_rope=cache.rotary[:, :, None],
            sparse_block_size=1,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=CAUSAL_BOTTOM_RIGHT,
            attention_mode=_ABSORBED,
        )
        return torch.where(has_keys, self.values(latents), 0)


def _keys_seen(batch: Batch) -> Tensor:
    """For each row, its own included. A padding row sees none."""
    rows, ends = torch.arange(batch.num_tokens, dtype=torch.int32, device=batch.device), batch.query_start[1:]
    if batch.decode_only:
        return torch.where(rows < ends[-1], batch.kv_lens, 0)
    sequence = (rows[:, None] >= ends).sum(1).clamp(max=batch.num_sequences - 1)
    return torch.where(rows < ends[-1], (batch.kv_lens - ends)[sequence] + rows + 1, 0)
