"""vLLM's readers of quantisation configs, extended to give hal the layers whose format it has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from hal.integrations.vllm._quant_experts import HalQuantMoEMethod
from hal.integrations.vllm._quant_formats import FP8_BLOCK, FP8_ROW, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Stored
from hal.integrations.vllm._quant_linear import HalQuantLinearMethod


class _ChoosesHal:
    online_quantization_config: Any

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = None
        is_ours = isinstance(layer, LinearBase | RoutedExperts) and self.online_quantization_config is None
        if is_ours and (stored := self._stored(layer, prefix)):
            method = (HalQuantLinearMethod if isinstance(layer, LinearBase) else HalQuantMoEMethod).offer(layer, stored)
        return method or super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    def _stored(self, layer: Any, prefix: str) -> Stored | None:
        """None if the layer is not quantised, or in another format."""
        raise NotImplementedError


class HalFp8Config(_ChoosesHal, Fp8Config):
    def _stored(self, layer: Any, prefix: str) -> Stored | None:
        mapping, mode = self.packed_modules_mapping, self.ignored_layers_match_mode
        if is_layer_skipped(prefix=prefix, ignored_layers=self.ignored_layers, fused_mapping=mapping, match_mode=mode):
            return None
        if self.store_dtype == "mxfp4" and isinstance(layer, RoutedExperts):
            return MXFP4
        if self.weight_block_size is None:
            return replace(FP8_TENSOR, input_scale="input_scale" if self.activation_scheme == "static" else None)
        return replace(FP8_BLOCK, scale="weight_scale_inv") if tuple(self.weight_block_size) == (128, 128) else None


class HalMxfp4Config(_ChoosesHal, Mxfp4Config):
    def _stored(self, layer: Any, prefix: str) -> Stored | None:
        return MXFP4 if isinstance(layer, RoutedExperts) else None


class HalGptOssMxfp4Config(_ChoosesHal, GptOssMxfp4Config):
    def _stored(self, layer: Any, prefix: str) -> Stored | None:
        return replace(MXFP4, pads_shards=True) if isinstance(layer, RoutedExperts) else None


class HalCompressedTensorsConfig(_ChoosesHal, CompressedTensorsConfig):
    def _stored(self, layer: Any, prefix: str) -> Stored | None:
        if self.transform_config is not None:
            return None
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            projections = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            names = [f"{prefix}.0.{name}" for name in projections if name]
        first, *others = (self.get_scheme_dict(layer, name) for name in names)
        return _from_scheme(first) if first and all(other == first for other in others) else None


def _from_scheme(scheme: dict[str, Any]) -> Stored | None:
    weights, inputs = scheme.get("weights"), scheme.get("input_activations")
    if weights is None or weights.type != "float" or not weights.symmetric or scheme.get("output_activations"):
        return None
    match weights.num_bits, weights.strategy, weights.group_size:
        case 8, "tensor", _:
            stored = FP8_TENSOR
        case 8, "channel", _:
            stored = FP8_ROW
        case 8, "block", _ if tuple(weights.block_structure) == (128, 128):
            stored = FP8_BLOCK
        case 8, "group", 32 if weights.scale_dtype == torch.uint8:
            stored = MXFP8
        case 4, "group", 32:
            stored = replace(MXFP4, values="weight_packed")
        case 4, "tensor_group", 16:
            return replace(NVFP4, input_scale="input_global_scale" if inputs else None)
        case _:
            return None
    return replace(stored, input_scale="input_scale" if inputs and not inputs.dynamic else None)


CONFIGS = {
    "fp8": HalFp8Config,
    "mxfp4": HalMxfp4Config,
    "gpt_oss_mxfp4": HalGptOssMxfp4Config,
    "compressed-tensors": HalCompressedTensorsConfig,
}
