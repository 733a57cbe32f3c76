"""The unquantised linears and the output head."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.utils import is_weights_pre_processed

import hal
from hal.integrations.vllm._serving import Engine, Served


def project(served: Served, x: Tensor, bias: Tensor | None) -> Tensor:
    # Whether a rank adds the bias is known only here.
    out = served(x)
    return out if bias is None else out.add_(bias)


class _OnHal:
    """Goes before one of vLLM's unquantised methods. The layer keeps its weight, which other code may read."""

    def __init__(self) -> None:
        super().__init__()
        self._engine = Engine()
        self.served: Served | None = None

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.data
        if self.served is None and weight.dim() == 2:  # vLLM also keeps convolutions' weights in linears
            rows, columns = weight.shape
            self.served = self._engine.serve(f"linear of {rows} x {columns}", self._describe(weight), rows)
        if self.served is None or not self.served.load(weight=weight):
            self.served = None
            super().process_weights_after_loading(layer)  # type: ignore[misc]

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.served is None:
            return super().apply(layer, x, bias)  # type: ignore[misc]
        return project(self.served, x, bias)

    def _describe(self, weight: Tensor) -> hal.LinearSpec | str:
        if reason := self._engine.weights_move():
            return reason
        if weight.is_meta or not weight.numel() or is_weights_pre_processed():
            return "its weight is not a plain matrix"
        rows, columns = weight.shape
        return hal.LinearSpec(in_features=columns, out_features=rows, dtype=weight.dtype, capture=self._engine.capture)


class HalLinearMethod(_OnHal, linear.UnquantizedLinearMethod):
    pass


class HalHeadMethod(_OnHal, UnquantizedEmbeddingMethod):
    pass


_METHODS = {linear.UnquantizedLinearMethod: HalLinearMethod, UnquantizedEmbeddingMethod: HalHeadMethod}


class _ChoosesHal:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if ours := _METHODS.get(type(self.quant_method)):  # type: ignore[has-type]
            self.quant_method = ours()


class HalReplicatedLinear(_ChoosesHal, linear.ReplicatedLinear):
    pass


class HalColumnParallelLinear(_ChoosesHal, linear.ColumnParallelLinear):
    pass


class HalMergedColumnParallelLinear(_ChoosesHal, linear.MergedColumnParallelLinear):
    pass


class HalQKVParallelLinear(_ChoosesHal, linear.QKVParallelLinear):
    pass


class HalRowParallelLinear(_ChoosesHal, linear.RowParallelLinear):
    pass


class HalGateLinear(_ChoosesHal, GateLinear):
    pass


class HalParallelLMHead(_ChoosesHal, ParallelLMHead):
    pass


LAYERS = _ChoosesHal.__subclasses__()
