"""Paged attention over vLLM's cache. It extends one of vLLM's backends, which runs any layer that hal declines."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import hal
from hal.integrations.vllm._serving import Engine, Served
from hal.integrations.vllm._steps import batch_of, wrapped

_ON_CPU = current_platform.is_cpu()
_Stock: Any = resolve_obj_by_qualname(AttentionBackendEnum["CPU_ATTN" if _ON_CPU else "TRITON_ATTN"].value)
_StockImpl: Any = _Stock.get_impl_cls()
_StockBuilder: Any = _Stock.get_builder_cls()
_UNDERSTOOD = {
    *("self", "num_heads", "head_size", "scale", "num_kv_heads", "sliding_window", "kv_cache_dtype"),
    *("logits_soft_cap", "attn_type", "kv_sharing_target_layer_name", "sinks"),
}
_UNSET = (None, False, -1)
# Below both of these, attention on the CPU is mostly the cost of the call, and vLLM's is lower.
_FEW_KEYS = 1536  # of all sequences
_FEW_SCORES = (256 if torch.cpu._is_avx512_supported() else 64) ** 2  # of one head


class HalAttentionBackend(_Stock):
    """It keeps its parent's name, by which vLLM decides what a layer may ask for."""

    @staticmethod
    def get_impl_cls() -> type[HalAttentionImpl]:
        return HalAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[HalAttentionBuilder]:
        return HalAttentionBuilder


class HalAttentionBuilder(_StockBuilder):
    # A graph keeps the kernel that its bounds chose, so a decode step must not replay a graph for mixed steps.
    _cudagraph_support = AttentionCGSupport.NEVER if _ON_CPU else AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # vLLM settles the block size after the weights are loaded, and tells only the builder.
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context.get(name)
            if isinstance(impl := getattr(layer, "impl", None), HalAttentionImpl):
                impl.use_block_size(kv_cache_spec.block_size)
                impl.compare_layouts(layer)


class StockLatentWrapper(MultiHeadLatentAttentionWrapper):
    """Lets vLLM choose a backend for latent attention, which it would refuse to give to CUSTOM."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = get_current_vllm_config().attention_config
        chosen = settings.backend
        settings.backend = None if chosen is AttentionBackendEnum.CUSTOM else chosen
        try:
            super().__init__(*args, **kwargs)
        finally:
            settings.backend = chosen


class HalAttentionImpl(_StockImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = inspect.signature(_StockImpl.__init__).bind(self, *args, **kwargs).arguments
        self._engine, self._sinks = Engine(), given.get("sinks")
        self._what = "attention of {num_heads} heads over {num_kv_heads}, size {head_size}".format(**given)
        self._spec = self._describe(given)
        self._shares_with = given.get("kv_sharing_target_layer_name")
        self._has_loaded = self._has_stock_layout = False
        self.served: Served | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        super().process_weights_after_loading(act_dtype)
        if self.served is not None:
            self.served.load(**self._weights())
        elif not self._has_loaded:  # after a reload, the cache keeps its layout
            self._serve()
        self._has_loaded = True

    def use_block_size(self, size: int) -> None:
        if self.served is not None and not isinstance(self._spec, str) and size != self._spec.block_size:
            self._spec = self._spec.replace(block_size=size)
            self._serve()

    def compare_layouts(self, layer: Any) -> None:
        """See whether hal reads back what vLLM writes. If so, either can take any step."""
        self._has_stock_layout = False
        if self.served is None or not _ON_CPU or envs.VLLM_BATCH_INVARIANT:
            return
        spec = self.served.op.spec
        shape, slots = (spec.block_size, spec.num_kv_heads, spec.head_dim), torch.arange(spec.block_size)
        written = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0), dtype=spec.dtype)
        block = written.new_zeros(1, spec.num_kv_heads, spec.block_size, 2 * spec.head_dim)
        super().do_kv_cache_update(layer, written[0], written[1], block, slots)
        self._has_stock_layout = torch.equal(torch.stack(self._wrap(block).read(slots)), written)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.served is None or (self._has_stock_layout and kv_cache.numel()):
            return super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        if kv_cache.numel():  # the memory profiling run has no cache
            if key.shape[0] != slot_mapping.shape[0]:  # either may be padded
                count = min(len(key), len(slot_mapping))
                key, value, slot_mapping = key[:count], value[:count], slot_mapping[:count]
            wrapped(kv_cache, self._wrap).write(key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        if self.served is None or attn_metadata is None or self._stock_is_faster(attn_metadata):
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, output, **kwargs)
        if getattr(attn_metadata, "causal", True) is not True:
            raise hal.Unsupported(
                "vLLM asked a decoder layer for non-causal attention; leave attention out of HAL_VLLM"
            )
        cache = wrapped(kv_cache, self._wrap)
        batch = batch_of(attn_metadata, cache.block_size, self._needs_host_lengths)
        if query.shape[0] == batch.num_tokens:
            self.served.op(query, cache, batch, out=output)
        else:
            self.served.op(query[: batch.num_tokens], cache, batch, out=output[: batch.num_tokens])
        return output

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def fused_rope_kvcache_supported(self) -> bool:
        return False

    def _stock_is_faster(self, step: Any) -> bool:
        longest, tokens = step.max_seq_len, step.num_actual_tokens
        sequences = tokens if step.max_query_len == 1 else step.seq_lens.shape[0]
        return self._has_stock_layout and longest * sequences < _FEW_KEYS and longest * tokens < _FEW_SCORES

    def _serve(self) -> None:
        spec = self._spec
        # Layers that share a cache must agree on its layout.
        owner = self._shares_with and self._engine.config.compilation_config.static_forward_context[self._shares_with]
        owner_on_hal = getattr(owner and owner.impl, "served", None) is not None
        if owner and not owner_on_hal:
            spec = "it shares its cache with a layer that hal does not serve"
        served = self._engine.serve(self._what, spec)
        self.served = served if served and served.load(**self._weights()) else None
        if self.served is not None:
            self._needs_host_lengths = self._engine.claims(self.served.op.support).host_lengths
        elif owner_on_hal:
            raise hal.Unsupported(f"{self._what} shares the cache of a layer on hal; leave attention out of HAL_VLLM")

    def _weights(self) -> dict[str, Tensor]:
        return {} if self._sinks is None else {"sinks": self._sinks.data}

    def _describe(self, given: dict[str, Any]) -> hal.AttentionSpec | str:
        config = self._engine.config
        if other := [name for name, value in given.items() if name not in _UNDERSTOOD and value not in _UNSET]:
            return f"it takes {', '.join(other)}"
        if given.get("attn_type", AttentionType.DECODER) != AttentionType.DECODER:
            return f"it is of type {given['attn_type']}, and hal serves decoders"
        if given["kv_cache_dtype"] != "auto":
            return f"its cache holds {given['kv_cache_dtype']}"
        if config.attention_config.use_non_causal or config.model_config.is_mm_prefix_lm:
            return "some of its tokens see later ones"
        if config.model_config.rswa_window is not None:
            return "it sees its prompt and a window of later tokens (R-SWA)"
        if config.kv_transfer_config is not None:
            return "its cache is sent to other engines, which expect vLLM's layout"
        return hal.AttentionSpec(
            num_heads=given["num_heads"],
            num_kv_heads=given["num_kv_heads"],
            head_dim=given["head_size"],
            dtype=config.model_config.dtype,
            block_size=config.cache_config.block_size,
            scale=given["scale"],
            window=given["sliding_window"],
            softcap=given.get("logits_soft_cap") or None,
            has_sinks=self._sinks is not None,
            cache_layout="strided",
            max_tokens=self._engine.max_tokens,
            capture=self._engine.capture,
        )

    def _wrap(self, kv_cache: Tensor) -> hal.KVCache:
        """vLLM's cache is [blocks, kv_heads, block_size, 2 * D]. It copies whole blocks and never looks inside one."""
        assert self.served is not None
        blocks, heads, size, _ = kv_cache.shape
        op, target = self.served.op, self._engine.backend.capabilities.target
        head_dim = op.spec.head_dim
        if target.cache_layout == "key_transposed" and kv_cache[0, 0].is_contiguous():
            k, v = kv_cache.view(blocks, heads, 2, -1).unbind(2)
            k, v = k.unflatten(2, (head_dim, size)).mT, v.unflatten(2, (size, head_dim))
        else:
            k, v = kv_cache.chunk(2, -1)
        return op.wrap_cache(k.transpose(1, 2), v.transpose(1, 2))
