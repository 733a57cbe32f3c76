"""BR2xx's paged attention."""

import torch
from torch import Tensor

from hal import Batch, KVCache
from hal.vendor import ActiveSequences, AttentionKernel, decode_table


class PagedAttention(AttentionKernel):
    needs = ("flash_attn_with_kvcache",)

    def __call__(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        spec, out = self.spec, q.new_empty(q.shape)
        if batch.decode_only:
            tokens, longest, table, kv_lens = len(q), 1, decode_table(batch), batch.kv_lens.clamp(min=1)
            starts = torch.arange(tokens + 1, dtype=torch.int32, device=q.device)
        else:
            real = ActiveSequences.of(batch)
            tokens, longest, starts = real.tokens, max(real.query_lens, default=0), real.query_start(batch)
            table, kv_lens = batch.block_table[real.select], batch.kv_lens[real.select]
            out[tokens:] = 0
        if tokens:
            self.plugin.sdk.flash_attn_with_kvcache(
                q[:tokens].contiguous(),
                cache.k,
                cache.v,
                cu_seqlens_q=starts,
                max_seqlen_q=longest,
                cache_seqlens=kv_lens,
                softmax_scale=spec.scale,
                causal=spec.causal and longest > 1,  # as the vendor's plugin calls it
                window_size=(spec.window - 1, 0) if spec.window else (-1, -1),
                page_table=table,
                return_softmax_lse=True,
                out=out[:tokens],
            )
        return out
