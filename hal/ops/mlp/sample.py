"""Sample calls of the dense feed-forward network."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.formats.matrix import Matrix
from hal.ops.linear.sample import plain_product
from hal.ops.mlp.spec import MLPSpec
from hal.ops.sample import Baselines, Cost, Sample, Shape, Tensors


class MLPSample(Sample[MLPSpec]):
    widths = ("hidden_size", "intermediate_size")

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        return {"x": self.rows(tokens, self.spec.hidden_size)}

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> MLPSpec:
        """As wide as the experts that a token goes through, like the dense layers of most MoE models."""
        size = shape.top_k * shape.intermediate
        return MLPSpec(hidden_size=shape.hidden, intermediate_size=size, dtype=dtype, quant=quant)

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        spec = self.spec
        products = (3 if spec.gated else 2) * spec.hidden_size * spec.intermediate_size
        return Cost(sum(matrix.nbytes for matrix in self._matrices(weights)), 2 * len(arguments[0]) * products)

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        w13, w2 = self._matrices(weights)

        def swiglu(x: Tensor) -> Tensor:
            gate, up = plain_product(x, w13).chunk(2, -1)
            return plain_product(F.silu(gate) * up, w2)

        return {"torch": swiglu}

    def _matrices(self, weights: Tensors) -> list[Matrix]:
        return [Matrix.find(weights, name, self.spec.quant) for name in ("w13", "w2")]
