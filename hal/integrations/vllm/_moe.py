"""The routed experts. vLLM keeps the routing, the shared experts and the sum over ranks, so all their forms work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.utils import is_weights_pre_processed, replace_parameter

import hal
from hal.integrations.vllm._serving import Engine, Served

_PLAIN_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")


class HalFusedMoEMethod(UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        self._no_stock_kernel: Exception | None = None
        try:
            super().__init__(moe)
        except (NotImplementedError, ValueError) as error:  # it matters only if hal has no kernel either
            self._no_stock_kernel = error
            self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.OOT, None
        self._engine = Engine()
        self._drops_padding = False
        self.experts: ServedExperts | None = None

    @property
    def is_monolithic(self) -> bool:
        return self.experts is None and super().is_monolithic

    def create_weights(self, layer: Any, *, intermediate_size_per_partition: int, **others: Any) -> None:
        size = self.moe.intermediate_size_per_partition_unpadded
        self.experts = ServedExperts.offer(self._engine, layer, size)
        if self.experts is None:
            if self._no_stock_kernel:
                raise self._no_stock_kernel
            size = intermediate_size_per_partition
        # vLLM pads for some of its kernels, and only their own conversion initialises the padding.
        self._drops_padding = size != intermediate_size_per_partition
        layer.intermediate_size_per_partition = self.moe.intermediate_size_per_partition = size
        super().create_weights(layer, intermediate_size_per_partition=size, **others)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.experts is not None:
            weights = {"w13": layer.w13_weight.data, "w2": layer.w2_weight.data}
            if self.experts.load(layer, weights, ["w13_weight", "w2_weight"]):
                return
            if self._drops_padding:
                raise self.experts.served.failure("moe")
            self.experts = None
        if self._no_stock_kernel:
            raise self._no_stock_kernel
        super().process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.experts is None:
            return super().apply(layer, x, topk_weights, topk_ids, *args, **kwargs)
        return self.experts.served(x, topk_weights, topk_ids)


class ServedExperts:
    """A `RoutedExperts` layer on hal, in any format."""

    def __init__(self, served: Served) -> None:
        self.served = served
        self._copied: list[str] | None = None

    @classmethod
    def offer(cls, engine: Engine, layer: Any, intermediate: int, quant: str | None = None) -> ServedExperts | None:
        hidden = layer.moe_config.hidden_dim
        form = [f"{hidden} x {intermediate}", f"top {layer.top_k}", layer.activation.value, *filter(None, [quant])]
        what = f"MoE of {layer.local_num_experts} experts, {', '.join(form)}"
        served = engine.serve(what, _describe(engine, layer, intermediate, quant), hidden)
        return cls(served) if served else None

    def load(self, layer: Any, weights: dict[str, Tensor], parameters: Sequence[str]) -> bool:
        """`parameters` are the layer's large tensors, each of which is freed if the op has a copy."""
        if layer.moe_config.has_bias:
            weights |= {"b13": layer.w13_bias.data, "b2": layer.w2_bias.data}
        if layer.activation.value == "swigluoai":  # gate and up rows alternate
            for name in [name for name in weights if "13" in name]:
                weights[name] = torch.cat([weights[name][:, 0::2], weights[name][:, 1::2]], 1)
        if (expert_map := layer.expert_map_manager.expert_map) is not None:
            weights["expert_map"] = expert_map.to(weights["w2"].device)
        if not self.served.load(**weights):
            return False
        if self._copied is None:
            self._copied = [name for name in parameters if not self.served.reads(getattr(layer, name))]
        for name in self._copied:
            replace_parameter(layer, name, getattr(layer, name).data.new_empty(0))
        return True


def _describe(engine: Engine, layer: Any, intermediate: int, quant: Any) -> hal.ExpertsSpec | str:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if reason := engine.weights_move():
        return reason
    if is_weights_pre_processed():
        return "its weights come packed for vLLM's kernels"
    if parallel.enable_eplb:
        return "expert load balancing moves weights between ranks"
    if parallel.use_all2all_kernels:
        return "vLLM's all-to-all kernels are fused with its own experts"
    if (activation := _activation(layer)) is None:
        constants = f"limit {layer.swiglu_limit}, alpha {layer.swiglu_alpha}, beta {layer.swiglu_beta}"
        return f"hal has no activation {layer.activation.value} with {constants}"
    has_map = layer.expert_map_manager.expert_map is not None
    if layer.expert_map_manager.num_fused_shared_experts:
        return "its shared experts are fused with the routed ones"
    return hal.ExpertsSpec(
        num_experts=layer.global_num_experts,
        num_local_experts=layer.local_num_experts if has_map else None,
        top_k=layer.top_k,
        hidden_size=moe.hidden_dim,
        intermediate_size=intermediate,
        dtype=layer.params_dtype,
        quant=quant,
        activation=activation,
        gated=layer.activation.is_gated,
        weight_input=layer.apply_router_weight_on_input,
        has_bias=moe.has_bias,
        # Without all-to-all kernels, vLLM gathers the tokens of these ranks.
        max_tokens=engine.max_tokens * parallel.dp_size * parallel.pcp_size,
        capture=engine.capture,
    )


def _activation(layer: Any) -> hal.ActivationSpec | None:
    name, limit, alpha, beta = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if name == "swigluoai" and beta in (None, 1):
        return hal.ActivationSpec(kind="gpt_oss", limit=limit or 7.0, alpha=alpha or 1.702)
    if name == "swigluoai_uninterleave" and beta == 1:
        return hal.ActivationSpec(kind="gpt_oss", limit=limit, alpha=alpha or 1.0)
    kind: Any = "silu" if name == "swigluoai_uninterleave" else name.removesuffix("_no_mul")
    if (
        kind not in _PLAIN_ACTIVATIONS
        or alpha not in (None, 1)
        or beta
        or (limit and name != "silu" and "oai" not in name)
    ):
        return None
    return hal.ActivationSpec(kind=kind, limit=limit or None)
