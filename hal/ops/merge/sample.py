"""Sample calls of the merge."""

import math
from typing import Any

import torch
from torch import Tensor

from hal.ops.merge.spec import MergeSpec
from hal.ops.sample import Cost, Run, Sample, Shape, Tensors


class MergeSample(Sample[MergeSpec]):
    def inputs(self, tokens: int, source: str = "") -> Tensors:
        inputs = {}
        for part in "12":
            inputs[f"out{part}"] = self.rows(tokens, self.spec.num_heads, self.spec.value_dim)
            inputs[f"lse{part}"] = self.random.normal(tokens, self.spec.num_heads, spread=2.0) + 3
        return inputs

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("out", "lse")

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        inputs = self.inputs(tokens)
        inputs["lse1"].view(-1)[1::3] = inputs["lse2"].view(-1)[2::5] = -math.inf
        return run(inputs)

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> MergeSpec:
        return MergeSpec(num_heads=shape.heads, value_dim=shape.head_dim, dtype=dtype)

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        return Cost(3 * (arguments[0].nbytes + arguments[1].nbytes))

    def comparable(self, result: Any) -> Tensor:
        return result[0]
