"""Latent attention, dense and sparse."""

from torch import Tensor

from hal import LatentCache
from hal.vendor import LatentAttentionKernel, is_capturing
from hal_backends._adapter_kit.mla import DenseLatentAttention, SparseLatentAttention


class _NativeStore(LatentAttentionKernel):
    def store(self, rows: Tensor, cache: LatentCache, slots: Tensor) -> None:
        latent, rotary = rows.contiguous().split([self.spec.latent_dim, self.spec.rotary_dim], 1)
        # The op takes any token stride, ignores its last two arguments, and is assumed to skip a negative slot.
        self.plugin.sdk.vllm_concat_and_cache_mla(latent, rotary[:, None], cache.joined, slots, "auto", None)


class PagedLatent(_NativeStore, DenseLatentAttention):
    needs = ("vllm_paged_attention_mla", "flash_attn_varlen_func", "vllm_concat_and_cache_mla")

    def decode(self, q: Tensor, rows: Tensor, tables: Tensor, lengths: Tensor, longest: int) -> Tensor:
        out = q.new_empty(*q.shape[:2], self.spec.latent_dim)
        self.plugin.sdk.vllm_paged_attention_mla(
            output=out,
            query=q,
            kv_cache=rows,
            scale=self.spec.scale,
            block_tables=tables,
            context_lens=lengths,
            max_context_len=longest,
            use_cuda_graph=is_capturing(),
        )
        return out

    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_start: Tensor, key_start: Tensor) -> Tensor:
        return self.plugin.sdk.flash_attn_varlen_func(
            q=q,
            k=k,
            v=v,
            cu_seqlens_q=query_start,
            cu_seqlens_k=key_start,
            max_seqlen_q=len(q),
            max_seqlen_k=len(k),
            softmax_scale=self.spec.scale,
            causal=True,
        )


class SparseLatent(_NativeStore, SparseLatentAttention):
    needs = ("sparse_flash_attn", "vllm_concat_and_cache_mla")

    def attend(self, q: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
        sinks = {} if self.sinks is None else {"attn_sink": self.sinks}  # the keyword may be newer than the op
        return self.plugin.sdk.sparse_flash_attn(q, rows, slots, self.spec.scale, self.spec.latent_dim, **sinks)
