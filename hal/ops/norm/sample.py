"""Sample calls of the norm."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.spec import Weight
from hal.ops.norm.spec import NormSpec
from hal.ops.sample import Baselines, Cost, Run, Sample, Shape, Tensors


class NormSample(Sample[NormSpec]):
    def weight(self, name: str, weight: Weight) -> Tensor:
        return super().weight(name, weight).exp()

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        names = ["x"]
        if self.random.in_turn((True, False), usual=not self.spec.gated):
            names.append("residual")
        if self.spec.gated:
            names.append("gate")
        return {name: self.rows(tokens, self.spec.size) for name in names}

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        return partial(op, inputs["x"], residual=inputs.get("residual"), gate=inputs.get("gate"))

    def inputs_of(self, arguments: Mapping[str, Any]) -> Tensors:
        return {name: value.reshape(-1, self.spec.size) for name, value in super().inputs_of(arguments).items()}

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("out", "residual") if "residual" in inputs else ("out",)

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        inputs = self.inputs(tokens)
        inputs.pop("residual", None)
        added = run(inputs | {"residual": self.rows(tokens, self.spec.size)})
        return run(inputs) | {"out with residual": added["out"], "residual": added["residual"]}

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> NormSpec:
        return NormSpec(size=shape.hidden, dtype=dtype)

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        return Cost(2 * arguments[0].nbytes)

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        weight, eps = weights["weight"].to(self.dtype), self.spec.eps
        return {"torch": lambda x: F.rms_norm(x, weight.shape, weight, eps)}
