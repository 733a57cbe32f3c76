"""Latent attention over vLLM's cache. vLLM keeps the projections, the norms and the rotation."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, MLACommonBackend
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.v1.attention.backend import AttentionMetadataBuilder, MLAAttentionImpl

import hal
from hal.integrations.vllm._serving import Engine, Served
from hal.integrations.vllm._steps import batch_of, wrapped

_SIZES = ("num_heads", "scale", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank")


@dataclass
class LatentMetadata:
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor


class HalLatentBuilder(AttentionMetadataBuilder):
    """hal takes a step whole, so this does not sort it into decodes and prefills as vLLM's does."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        for name in layer_names:
            vllm_config.compilation_config.static_forward_context[name].use_block_size(kv_cache_spec.block_size)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> LatentMetadata:
        step = common_attn_metadata
        sizes = step.num_actual_tokens, step.max_query_len, step.max_seq_len
        return LatentMetadata(*sizes, step.query_start_loc, step.seq_lens, step.block_table_tensor, step.slot_mapping)


class HalLatentBackend(MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "HAL_MLA"

    @staticmethod
    def get_builder_cls() -> type[HalLatentBuilder]:
        return HalLatentBuilder

    @staticmethod
    def get_impl_cls() -> type:
        return MLAAttentionImpl  # vLLM reads only its defaults: the layer does the work

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []


class HalLatentAttention(MLAAttention):
    """It stays vLLM's own layer, on vLLM's own backend, if the kernel fails its trial."""

    served: Served | None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self.served is not None and self._load(self.served):
            self.attn_backend = HalLatentBackend
        else:
            self.served = None
            super().process_weights_after_loading(act_dtype)

    def use_block_size(self, size: int) -> None:
        old = self.served
        if old is not None and size != old.op.spec.block_size:
            self.served = old.engine.serve(old.what, old.spec.replace(block_size=size))
            if self.served is None or not self._load(self.served):
                raise old.failure("latent")

    def update_kv_cache(self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slots: Any, *others: Any) -> None:
        if self.served is None:
            super().update_kv_cache(kv_c_normed, k_pe, kv_cache, slots, *others)
        elif slots is not None and kv_cache.numel():  # the memory profiling run has no cache
            rows = torch.cat([kv_c_normed, k_pe.flatten(1)], 1)
            wrapped(kv_cache, self.served.op.wrap_cache).write(rows, slots[: len(rows)])

    def forward_impl(
        self, q: Tensor, kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, metadata: Any, output: Tensor, **others: Any
    ) -> Tensor:
        if self.served is None:
            return super().forward_impl(q, kv_c, k_pe, kv_cache, metadata, output=output, **others)
        if metadata is None:
            return output.zero_()
        cache = wrapped(kv_cache, self.served.op.wrap_cache)
        batch = batch_of(metadata, cache.block_size, self._needs_host_lengths)
        tokens = batch.num_tokens
        self.served.op(q[:tokens], cache, batch, out=output[:tokens].unflatten(1, (self.num_heads, -1)))
        return output

    def _load(self, served: Served) -> bool:
        spec: Any = served.spec
        if not served.load(kv_up=get_and_maybe_dequant_weights(self.kv_b_proj, spec.dtype).detach().contiguous()):
            return False
        self._needs_host_lengths = served.engine.claims(served.op.support).host_lengths
        return True


class HalLatentWrapper(MultiHeadLatentAttentionWrapper):
    mla_attn: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        engine, stock = Engine(), self.mla_attn
        what = f"latent attention of {stock.num_heads} heads, size {stock.kv_lora_rank} + {stock.qk_rope_head_dim}"
        if served := engine.serve(what, _describe(engine, stock)):
            # vLLM's wrapper takes no class for this layer, so it is made again under the same name.
            given = inspect.signature(MultiHeadLatentAttentionWrapper.__init__).bind(self, *args, **kwargs).arguments
            del engine.config.compilation_config.static_forward_context[stock.layer_name]
            self.mla_attn = HalLatentAttention(
                **{name: getattr(stock, name) for name in (*_SIZES, "kv_b_proj", "quant_config")},
                cache_config=given.get("cache_config"),
                prefix=stock.layer_name,
            )
            self.mla_attn.served = served


def _describe(engine: Engine, layer: Any) -> hal.LatentAttentionSpec | str:
    config = engine.config
    if reason := engine.weights_move():
        return reason
    if layer.use_sparse or layer.indexer is not None:
        return "it chooses its keys with an indexer"
    if layer.kv_cache_dtype != "auto":
        return f"its cache holds {layer.kv_cache_dtype}"
    if layer.non_causal_multi_token_decode or config.attention_config.use_non_causal:
        return "some of its tokens see later ones"
    if layer.use_pcp or config.parallel_config.decode_context_parallel_size > 1:
        return "its keys are spread over ranks"
    if config.speculative_config is not None:
        return "speculative decoding expects vLLM's own description of a step"
    return hal.LatentAttentionSpec(
        num_heads=layer.num_heads,
        latent_dim=layer.kv_lora_rank,
        rotary_dim=layer.qk_rope_head_dim,
        head_dim=layer.qk_nope_head_dim,
        value_dim=layer.v_head_dim,
        dtype=config.model_config.dtype,
        block_size=config.cache_config.block_size,
        scale=layer.scale,
        cache_layout="strided",
        max_tokens=engine.max_tokens,
    )
