"""Sample calls of the dense projection."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.ops.linear.spec import LinearSpec
from hal.ops.sample import Baselines, Cost, Sample, Shape, Tensors


class LinearSample(Sample[LinearSpec]):
    widths = ("in_features", "out_features")

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        return {"x": self.rows(tokens, self.spec.in_features)}

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> LinearSpec:
        """The fused projection to queries, keys and values."""
        width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        return LinearSpec(in_features=shape.hidden, out_features=width, dtype=dtype, quant=quant)

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        products = len(arguments[0]) * self.spec.in_features * self.spec.out_features
        return Cost(weights["weight"].nbytes, 2 * products)

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        return {"torch": lambda x: F.linear(x, decoded(weights, "weight", x.dtype))}


def decoded(weights: Tensors, name: str, dtype: torch.dtype, expert: Any = ...) -> Tensor:
    """A matrix as a model without kernels for its format gets it: decoded for each use."""
    matrix, scale = weights[name][expert], weights.get(f"{name}_scale")
    return matrix if scale is None else matrix.to(dtype) * scale[expert, :, None].to(dtype)
