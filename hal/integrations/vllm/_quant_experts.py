"""Quantised routed experts. vLLM's own loaders fill the parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.utils import set_weight_attrs
from vllm.utils.math_utils import round_up

from hal.integrations.vllm._moe import ServedExperts
from hal.integrations.vllm._quant_formats import Stored
from hal.integrations.vllm._serving import Engine, log_kept


class HalQuantMoEMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, stored: Stored, experts: ServedExperts, intermediate: int) -> None:
        super().__init__(moe)
        self._stored, self.experts, self._intermediate = stored, experts, intermediate
        self.weight_dtype = stored.quant  # GPT-OSS's loader asks

    @classmethod
    def offer(cls, layer: Any, stored: Stored) -> HalQuantMoEMethod | None:
        moe, block = layer.moe_config, stored.block_columns
        size = moe.intermediate_size_per_partition
        if stored.pads_shards:
            size = round_up(size, block)
        if size % block:
            log_kept(f"MoE in {stored.quant}", f"its intermediate size on a rank, {size}, cuts a block of {block}")
            return None
        experts = ServedExperts.offer(Engine(), layer, size, stored.quant)
        return cls(moe, stored, experts, size) if experts else None

    def maybe_roundup_sizes(self, hidden_size: int, *others: Any) -> tuple[int, int]:
        return hidden_size, self._intermediate

    def create_weights(
        self, layer: Any, *, num_experts: int, hidden_size: int, params_dtype: torch.dtype, weight_loader: Any, **_: Any
    ) -> None:
        stored, shards = self._stored, self.moe.w13_num_shards

        def add(
            name: str, shape: tuple[int, ...], dtype: torch.dtype, loader: Any = weight_loader, **more: str
        ) -> None:
            tensor = torch.nn.Parameter(torch.empty(num_experts, *shape, dtype=dtype), requires_grad=False)
            layer.register_parameter(name, tensor)
            set_weight_attrs(tensor, {"weight_loader": loader, **more})

        # Some checkpoints hold e8m0 scales as floats, which a plain copy to bytes would round.
        is_e8m0 = stored.scale_dtype is torch.uint8
        scale_loader = Mxfp4MoEMethod.get_scale_weight_loader(weight_loader) if is_e8m0 else weight_loader
        shapes = {"w13": (shards * self._intermediate, hidden_size), "w2": (hidden_size, self._intermediate)}
        for matrix, (rows, columns) in shapes.items():
            add(f"{matrix}_{stored.values}", (rows, columns // stored.values_per_byte), stored.values_dtype)
            for name in filter(None, [stored.global_scale, None if stored.block else stored.scale]):
                add(f"{matrix}_{name}", (shards,) if matrix == "w13" else (), torch.float32, quant_method="tensor")
            if stored.block:
                kind = "channel" if stored.block[1] is None else "block"
                shape = stored.scale_shape(rows, columns)
                add(f"{matrix}_{stored.scale}", shape, stored.scale_dtype, scale_loader, quant_method=kind)
            if stored.input_scale:
                shape_of_inputs = (shards,) if matrix == "w13" and stored.global_scale else ()
                add(f"{matrix}_{stored.input_scale}", shape_of_inputs, torch.float32, quant_method="tensor")
            if self.moe.has_bias:
                add(f"{matrix}_bias", (rows,), params_dtype)
                getattr(layer, f"{matrix}_bias").data.zero_()

    def process_weights_after_loading(self, layer: Any) -> None:
        stored = self._stored
        if stored.pads_shards:
            self._zero_padding(layer)
        rows = [self._intermediate] * self.moe.w13_num_shards
        weights = stored.tensors("w13", lambda name: getattr(layer, f"w13_{name}").data, rows)
        weights |= stored.tensors("w2", lambda name: getattr(layer, f"w2_{name}").data, [self.moe.hidden_dim])
        large = [stored.values, stored.scale] if stored.block else [stored.values]
        if not self.experts.load(layer, weights, [f"{matrix}_{name}" for matrix in ("w13", "w2") for name in large]):
            raise self.experts.served.failure("quant")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.experts.served(x, topk_weights, topk_ids)

    def _zero_padding(self, layer: Any) -> None:
        """Gate and up rows still alternate here, so all of it lies at the ends."""
        stored = self._stored
        loaded = max(0, self.moe.intermediate_size - self.moe.tp_rank * self._intermediate)
        for name in [stored.values, stored.scale, *["bias"] * self.moe.has_bias]:
            getattr(layer, f"w13_{name}").data[:, 2 * loaded :] = 0
        getattr(layer, f"w2_{stored.values}").data[..., loaded // stored.values_per_byte :] = 0
        getattr(layer, f"w2_{stored.scale}").data[..., loaded // stored.block_columns :] = 0
