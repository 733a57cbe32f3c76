"""Sample calls of the dense projection."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.formats.activations import ROUNDINGS
from hal.formats.format import FLOAT
from hal.formats.int8 import Int8
from hal.formats.matrix import Matrix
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
        return Cost(Matrix.find(weights, "weight", self.spec.quant).nbytes, 2 * products)

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        matrix = Matrix.find(weights, "weight", self.spec.quant)
        return {"torch": lambda x: plain_product(x, matrix)}


def plain_product(x: Tensor, matrix: Matrix) -> Tensor:
    """What a model does without kernels for a format: it decodes the matrix for each use."""
    if matrix.format.activations == "fp8":  # too coarse for the result to agree otherwise
        x = ROUNDINGS["fp8"](x.float()).to(x.dtype)
    return F.linear(x, _decoded(matrix, x.dtype))


def _decoded(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if matrix.format is FLOAT:
        return matrix.values
    if isinstance(matrix.format, Int8):  # with no pass in float32, which would slow the baseline
        return matrix.values.to(dtype) * matrix.parts["scale"][:, None].to(dtype)
    return matrix.decode().to(dtype)
