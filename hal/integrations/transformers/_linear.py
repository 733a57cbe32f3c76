"""Linears."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

import hal
from hal.integrations.transformers._declining import Declined, call_stateless
from hal.integrations.transformers._replacement import Replacement


class Linear(Replacement):
    op = "linear"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    def identify(self, module: Any) -> None:
        if type(module).forward is not nn.Linear.forward:
            raise Declined("it has a forward of its own")
        self.settings = {}  # its weights say everything, also after pruning
        self.built(module)

    def weights(self, module: Any) -> dict[str, Tensor]:
        own = module._parameters
        if "weight" not in own or "bias" not in own:
            raise Declined("its weights are computed at each call")
        return {"weight": own["weight"]} if own["bias"] is None else {"weight": own["weight"], "bias": own["bias"]}

    def describe(self, module: Any, variant: None) -> hal.LinearSpec:
        rows, columns = module.weight.shape
        has_bias = module.bias is not None
        return hal.LinearSpec(in_features=columns, out_features=rows, dtype=module.weight.dtype, has_bias=has_bias)

    def run(self, module: Any, input: Tensor) -> Tensor:
        return call_stateless(self.built(module), input)

    def traced_width(self, module: Any, x: Tensor) -> int:
        return module.out_features
