"""Sample calls of the gated delta net."""

from typing import Any

import torch

from hal.ops.deltanet.spec import DeltaNetSpec
from hal.ops.recurrent.sample import RecurrentSample
from hal.ops.sample import Cost, Shape, Tensors

# Key heads, value heads and the size of each. Any real model gets those of Qwen3.5-35B-A3B.
_SIZES, _REAL_SIZES = {"tiny": (1, 2, 64), "smallest": (1, 1, 16)}, (16, 32, 128)


class DeltaNetSample(RecurrentSample[DeltaNetSpec]):
    def inputs(self, tokens: int, source: str = "") -> Tensors:
        sizes = self.spec.state_sizes
        a, b = self.gate(tokens, sizes.heads * sizes.decays), self.gate(tokens, sizes.heads, every=2)
        return {"qkv": self.rows(tokens, sizes.channels), "a": a - 2, "b": b} | self.marks(tokens)

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> DeltaNetSpec:
        keys, values, size = _SIZES.get(shape.name, _REAL_SIZES)
        return DeltaNetSpec(num_key_heads=keys, num_value_heads=values, key_dim=size, value_dim=size, dtype=dtype)

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        """Each token also reads the state with its key."""
        cost = super().cost(weights, arguments)
        return cost._replace(flops=cost.flops * 3 // 2)
