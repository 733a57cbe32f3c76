"""Sample calls of the hyper-connection."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.core.spec import Weight
from hal.ops.hyper_connection.spec import HyperConnectionSpec
from hal.ops.sample import Cost, Run, Sample, Shape, Tensors


class HyperConnectionSample(Sample[HyperConnectionSpec]):
    widths = ("hidden_size",)

    def weight(self, name: str, weight: Weight) -> Tensor:
        values = super().weight(name, weight)
        if name == "weight":
            return values * 4 / values.shape[1] ** 0.5
        return values.exp() if name == "scale" else 4 * values

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        first = self.random.in_turn((False, True), usual=True)
        return self._streams(tokens) | ({} if first else self._update(tokens))

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        return partial(op, inputs["streams"], update=inputs.get("update"), gains=inputs.get("gains"))

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("out", "gains", "streams")[: 1 if self.spec.final else 3 if "update" in inputs else 2]

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        streams = self._streams(tokens)
        updated = run(streams | self._update(tokens))
        return run(streams) | {f"{name} after an update": value for name, value in updated.items()}

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> HyperConnectionSpec:
        return HyperConnectionSpec(hidden_size=shape.hidden, num_streams=4, dtype=dtype)

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        streams, weight = arguments[0], weights["weight"]
        return Cost(streams.nbytes + streams[:, 0].nbytes + weight.nbytes, 2 * len(streams) * weight.numel())

    def comparable(self, result: Any) -> Tensor:
        return result if self.spec.final else result[0]

    def _streams(self, tokens: int) -> Tensors:
        return {"streams": self.rows(tokens, self.spec.num_streams, self.spec.hidden_size)}

    def _update(self, tokens: int) -> Tensors:
        gains = self.random.normal(tokens, self.spec.num_gains).sigmoid()
        return {"update": self.rows(tokens, self.spec.hidden_size), "gains": gains}
