"""Sample calls of the router."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.core.spec import Weight
from hal.ops.router.spec import RouterSpec
from hal.ops.sample import VOCABULARY, Baselines, Cost, Run, Sample, Shape, Tensors


class RouterSample(Sample[RouterSpec]):
    def weight(self, name: str, weight: Weight) -> Tensor:
        if name == "token_table":
            return self.random.choices(VOCABULARY, self.spec.num_experts, self.spec.top_k)
        return super().weight(name, weight) / 4  # the selection bias, which should not drown the scores

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        dtype = self.random.in_turn(self.random.dtypes, usual=torch.float32)
        logits = self.random.normal(tokens, self.spec.num_experts, dtype=dtype, spread=1.5)
        return {"logits": logits, **self.token_ids(tokens)}

    def token_ids(self, tokens: int) -> Tensors:
        return {"token_ids": self.random.as_index(self.random.integers(VOCABULARY, tokens))} if self.spec.hashed else {}

    def distinct_logits(self, tokens: int) -> Tensor:
        """Exact in bfloat16 for up to 256 experts, so that a kernel which rounds them meets no tie."""
        count = self.spec.num_experts
        ranks = self.random.choices(tokens, count, count)
        return (ranks - count // 2) * 4 / 2 ** count.bit_length()

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("weights", "ids")

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        routing = run({"logits": self.distinct_logits(tokens), **self.token_ids(tokens)})
        return {"weights by expert": self.comparable((routing["weights"], routing["ids"]))}

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> RouterSpec:
        return RouterSpec(num_experts=shape.experts, top_k=shape.top_k)

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        return Cost(arguments[0].nbytes)

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        return {"torch": partial(softmax_routing, top_k=self.spec.top_k)}

    def comparable(self, result: Any) -> Tensor:
        """The weights by expert, as choices may come in any order."""
        weights, ids = (value.cpu() for value in result)
        places = (torch.arange(len(ids))[:, None], ids.long())
        return torch.zeros(len(ids), self.spec.num_experts).index_put_(places, weights, accumulate=True)


def softmax_routing(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights, ids = logits.float().softmax(-1).topk(top_k)
    return weights / weights.sum(-1, keepdim=True), ids
