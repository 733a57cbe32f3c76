"""QK-norm, RoPE, the KV store, varlen prefill and paged decode, over head-major caches."""

from typing import Any

import torch
from torch import Tensor

from hal import Batch, KVCache
from hal.portable import PortableQKV
from hal.vendor import ActiveSequences, AttentionKernel, decode_table, is_capturing, rope_table


class TorchRopeQKV(PortableQKV):
    """Rotates in torch, so it takes partial rotary and M-RoPE."""

    needs: tuple[str, ...] = ("rms_norm", "vllm_reshape_and_cache")

    def prepare(self) -> None:
        super().prepare()
        if self.spec.qk_norm:
            self.norm_weights = [weight.to(self.spec.attention.dtype) for weight in self.norm_weights]

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.plugin.sdk.rms_norm(input=x.contiguous(), weight=weight, eps=eps)

    def store(self, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
        _store(self.plugin.sdk, k, v, cache, slots)


class RopeQKV(TorchRopeQKV):
    needs = (*TorchRopeQKV.needs, "vllm_rotary_embedding")

    def prepare(self) -> None:
        super().prepare()
        self._table = rope_table(self.spec, self.spec.attention.dtype, self.device)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        assert self.spec.rope
        if not self.spec.qk_norm:  # the op works in place, and these are still views of the caller's tensor
            q, k = (x.clone(memory_format=torch.contiguous_format) for x in (q, k))
        q, k = q.contiguous(), k.contiguous()
        self.plugin.sdk.vllm_rotary_embedding(
            positions=positions.clamp(0, len(self._table) - 1),  # a padding row's may be anything
            query=q.flatten(1),
            key=k.flatten(1),
            head_size=self.spec.attention.head_dim,
            cos_sin_cache=self._table,
            is_neox_style=self.spec.rope.pairing == "half",
        )
        return q, k


class PairedNormQKV(RopeQKV):
    """Norms q and k in one launch, straight from the projection's buffer."""

    needs = ("rms_norm_qk", "vllm_rotary_embedding", "vllm_reshape_and_cache")

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        spec = self.spec
        assert spec.qk_norm
        q, k, v = (part.unflatten(1, (-1, spec.attention.head_dim)) for part in x.contiguous().split(spec.widths, 1))
        q, k = self.plugin.sdk.rms_norm_qk(q, k, *self.norm_weights, eps=spec.qk_norm.eps, norm_type="general")
        q, k = self.rotate(q, k, batch.positions)
        self.store(k, v, cache, batch.slots)
        return q


class PagedAttention(AttentionKernel):
    needs: tuple[str, ...] = ("flash_attn_varlen_func", "vllm_paged_attention", "vllm_reshape_and_cache")

    def prepare(self) -> None:
        # The SDK counts the keys before the query's own.
        self._window = (self.spec.window - 1, 0) if self.spec.window else (-1, -1)
        self._sinks = {"sinks": self.tensors["sinks"].to(self.spec.dtype)} if self.spec.has_sinks else {}

    def __call__(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        q, out = q.contiguous(), q.new_empty(q.shape)
        run = self._decode if batch.decode_only else self._prefill
        run(q, *_head_major(cache), batch, out)
        return out

    def store(self, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
        _store(self.plugin.sdk, k, v, cache, slots)

    def _decode(self, q: Tensor, keys: Tensor, values: Tensor, batch: Batch, out: Tensor) -> None:
        spec = self.spec
        self.plugin.sdk.vllm_paged_attention(
            output=out,
            query=q,
            key_cache=keys,
            value_cache=values,
            num_kv_heads=spec.num_kv_heads,
            scale=spec.scale,
            block_tables=decode_table(batch),
            context_lens=batch.kv_lens.clamp(min=1),
            block_size=spec.block_size,
            max_context_len=max(batch.max_kv_len, 1),  # a bound that holds for every replay
            softcap=spec.softcap or 0.0,
            window_left=self._window[0],
            window_right=self._window[1],
            use_cuda_graph=is_capturing(),
        )

    def _prefill(self, q: Tensor, keys: Tensor, values: Tensor, batch: Batch, out: Tensor) -> None:
        real = ActiveSequences.of(batch)
        out[real.tokens :] = 0
        if real.tokens:
            self._varlen(
                q=q[: real.tokens],
                k=keys,
                v=values,
                cu_seqlens_q=real.query_start(batch),
                cu_seqlens_k=_running_totals(batch.kv_lens[real.select]),
                max_seqlen_q=max(real.query_lens),
                max_seqlen_k=max(real.kv_lens),
                block_table=batch.block_table[real.select],
                out=out[: real.tokens],
            )

    def _varlen(self, **call: Any) -> None:
        spec = self.spec
        masks = {"causal": spec.causal, "window_size": self._window}
        self.plugin.sdk.flash_attn_varlen_func(
            softmax_scale=spec.scale, softcap=spec.softcap or 0.0, **masks, **self._sinks, **call
        )


class SinkAttention(PagedAttention):
    needs = (
        "flash_attn_varlen_func",
        "flash_attn_with_kvcache",
        "flash_attn_with_kvcache(sinks=)",
        "vllm_reshape_and_cache",
    )

    def _decode(self, q: Tensor, keys: Tensor, values: Tensor, batch: Batch, out: Tensor) -> None:
        self.plugin.sdk.flash_attn_with_kvcache(
            q=q[:, None],
            k_cache=keys,
            v_cache=values,
            block_table=decode_table(batch),
            cache_seqlens=batch.kv_lens.clamp(min=1),
            max_query_len=1,
            cu_query_lens=_one_query_each(q),
            softmax_scale=self.spec.scale,
            causal=True,
            window_size=self._window,
            softcap=self.spec.softcap or 0.0,
            out=out[:, None],
            use_cuda_graph=is_capturing(),
            max_context_len=max(batch.max_kv_len, 1),
            **self._sinks,
        )


class VarlenAttention(PagedAttention):
    """Decodes with the prefill op too, which alone takes heads of 512."""

    # Only releases that have sinks are known to take that size.
    needs = ("flash_attn_varlen_func", "flash_attn_with_kvcache(sinks=)", "vllm_reshape_and_cache")

    def _decode(self, q: Tensor, keys: Tensor, values: Tensor, batch: Batch, out: Tensor) -> None:
        self._varlen(
            q=q,
            k=keys,
            v=values,
            cu_seqlens_q=_one_query_each(q),
            cu_seqlens_k=_running_totals(batch.kv_lens.clamp(min=1)),
            max_seqlen_q=1,
            max_seqlen_k=max(batch.max_kv_len, 1),
            block_table=decode_table(batch),
            out=out,
        )


def _one_query_each(q: Tensor) -> Tensor:
    return torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)


def _head_major(cache: KVCache) -> tuple[Tensor, Tensor]:
    return cache.k.transpose(1, 2), cache.v.transpose(1, 2)


def _store(sdk: Any, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
    # The op takes any token stride, but no gaps within a token. It is assumed to skip a negative slot.
    k, v = (x if x[0].is_contiguous() and x.stride(0) >= x[0].numel() else x.contiguous() for x in (k, v))
    keys, values = _head_major(cache)
    sdk.vllm_reshape_and_cache(key=k, value=v, key_cache=keys, value_cache=values, slot_mapping=slots)


def _running_totals(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)])
