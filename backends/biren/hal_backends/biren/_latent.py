"""BR2xx's latent attention, through Biren's port of FlashMLA."""

import torch
from torch import Tensor

from hal_backends._adapter_kit.mla import DenseLatentAttention, SparseLatentAttention

PAGE = 64  # the block size of FlashMLA's dense decode


class FlashMla(DenseLatentAttention):
    needs = ("flash_mla_with_kvcache", "FlashMLASchedMeta", "flash_attn_varlen_func")

    def decode(self, q: Tensor, rows: Tensor, tables: Tensor, lengths: Tensor, longest: int) -> Tensor:
        sdk, pages = self.plugin.sdk, rows.shape[1] // PAGE
        offsets = torch.arange(pages, dtype=torch.int32, device=q.device)
        out, _ = sdk.flash_mla_with_kvcache(
            q[:, None],
            rows.view(-1, PAGE, 1, rows.shape[2]),
            head_dim_v=self.spec.latent_dim,
            cache_seqlens=lengths,
            block_table=(tables[:, :, None] * pages + offsets).flatten(1),
            softmax_scale=self.spec.scale,
            causal=True,
            tile_scheduler_metadata=sdk.FlashMLASchedMeta(),  # a new one, since a schedule holds for one set of lengths
            num_splits=None,
            is_fp8_kvcache=False,
        )
        return out[:, 0]

    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_start: Tensor, key_start: Tensor) -> Tensor:
        out, _ = self.plugin.sdk.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_q=query_start,
            cu_seqlens_k=key_start,
            max_seqlen_q=len(q),
            max_seqlen_k=len(k),
            softmax_scale=self.spec.scale,
            window_size=(-1, -1),
            causal=True,
            return_attn_probs=True,
        )
        return out


class SparseFlashMla(SparseLatentAttention):
    needs = ("flash_mla_sparse_fwd",)

    def attend(self, q: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
        spec = self.spec
        out, _, _ = self.plugin.sdk.flash_mla_sparse_fwd(
            q, rows, indices=slots, sm_scale=spec.scale, d_v=spec.latent_dim, attn_sink=self.sinks, topk_length=None
        )
        return out
