"""Quantised linears. vLLM's own loaders fill the parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.utils.fp8_utils import validate_fp8_block_shape
from vllm.model_executor.utils import is_weights_pre_processed

import hal
from hal.integrations.vllm._linear import project
from hal.integrations.vllm._quant_formats import Stored
from hal.integrations.vllm._serving import Engine, Served


@register_weight_loader_v2_supported_method
class HalQuantLinearMethod(LinearMethodBase):
    served: Served

    def __init__(self, engine: Engine, stored: Stored) -> None:
        self._engine, self._stored = engine, stored

    @classmethod
    def offer(cls, layer: Any, stored: Stored) -> HalQuantLinearMethod | None:
        """The layer does not know its shard yet, so the whole matrix stands for it."""
        method = cls(Engine(), stored)
        what, spec = method._describe(layer.output_size, layer.input_size, layer.params_dtype)
        return method if method._engine.accepts(what, spec) else None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        stored, rows, columns = self._stored, sum(output_partition_sizes), input_size_per_partition
        layer.logical_widths, layer.orig_dtype = output_partition_sizes, params_dtype
        layer.input_size_per_partition, layer.output_size_per_partition = columns, rows
        block = [stored.block_rows, stored.block_columns]
        validate_fp8_block_shape(layer, input_size, output_size, columns, output_partition_sizes, block)
        what, spec = self._describe(rows, columns, params_dtype)
        if (served := self._engine.serve(what, spec, rows)) is None:
            raise hal.Unsupported(f"{what} cannot be served, as logged above; leave quant out of HAL_VLLM")
        self.served = served

        def add(name: str, kind: Any, shape: tuple[int, ...], dtype: torch.dtype, **dims: int) -> None:
            data = torch.empty(shape, dtype=dtype)
            if dtype is torch.float32:
                data.fill_(torch.nan)  # vLLM does not check that a quantised layer's tensors were all loaded
            layer.register_parameter(name, kind(data=data, weight_loader=attributes["weight_loader"], **dims))

        both = {"output_dim": 0, "input_dim": 1}
        shape = (rows, columns // stored.values_per_byte)
        add(stored.values, parameter.ModelWeightParameter, shape, stored.values_dtype, **both)
        for name in filter(None, [stored.global_scale, stored.input_scale, None if stored.block else stored.scale]):
            add(name, parameter.PerTensorScaleParameter, (len(output_partition_sizes),), torch.float32)
        if stored.block is None:
            return
        shape = stored.scale_shape(rows, columns)
        if stored.block[1] is None:
            add(stored.scale, parameter.ChannelQuantScaleParameter, shape, stored.scale_dtype, output_dim=0)
        elif stored.block_rows == 1:
            add(stored.scale, parameter.GroupQuantScaleParameter, shape, stored.scale_dtype, **both)
        else:
            layer.weight_block_size = block
            add(stored.scale, parameter.BlockQuantScaleParameter, shape, stored.scale_dtype, **both)

    def process_weights_after_loading(self, layer: Any) -> None:
        scale = getattr(layer, self._stored.scale)
        if scale.dtype is torch.float32 and scale.isnan().any():
            raise hal.InvalidInput(
                f"the checkpoint has no {self._stored.scale} for {layer.prefix}; "
                "expected its quantization_config to list each layer that is not quantised"
            )
        weights = self._stored.tensors("weight", lambda name: getattr(layer, name).data, layer.logical_widths)
        if not self.served.load(**weights):
            raise self.served.failure("quant")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return project(self.served, x, bias)

    def _describe(self, rows: int, columns: int, dtype: torch.dtype) -> tuple[str, hal.LinearSpec | str]:
        quant: Any = self._stored.quant
        what = f"linear of {rows} x {columns}, {quant}"
        if reason := self._engine.weights_move():
            return what, reason
        if is_weights_pre_processed():
            return what, "its weights come packed for vLLM's kernels"
        capture = self._engine.capture
        return what, hal.LinearSpec(in_features=columns, out_features=rows, dtype=dtype, quant=quant, capture=capture)
