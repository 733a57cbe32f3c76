"""Sample calls of the experts."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.spec import Weight
from hal.formats.matrix import Matrix
from hal.ops.experts.spec import ExpertsSpec
from hal.ops.linear.sample import plain_product
from hal.ops.sample import Baselines, Cost, Run, Sample, Shape, Tensors


class ExpertsSample(Sample[ExpertsSpec]):
    widths = ("hidden_size", "intermediate_size")
    graph_tokens = 64  # some SDKs capture experts with an op meant for a few rows, so try a full decode batch

    def weight(self, name: str, weight: Weight) -> Tensor:
        if name != "expert_map":
            return super().weight(name, weight)
        count = self.spec.num_experts
        places = self.random.choices(1, count, count)[0]
        return torch.where(places < (self.spec.num_local_experts or count), places, -1)

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        spec, random = self.spec, self.random
        x = self.rows(tokens, spec.hidden_size)
        is_skewed = random.form is not None and random.rng.choice((False, True))
        popularity = random.uniform(spec.num_experts) * is_skewed
        ids = (random.uniform(tokens, spec.num_experts) + popularity).topk(spec.top_k).indices
        return {"x": x, "weights": 0.2 + random.uniform(tokens, spec.top_k), "ids": random.as_index(ids)}

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        inputs = self.inputs(tokens)
        ids = inputs["ids"] = inputs["ids"].int()
        ids[2:3, 0], ids[4:5, -1] = -1, self.spec.num_experts
        return run(inputs)

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> ExpertsSpec:
        return ExpertsSpec(
            num_experts=shape.experts,
            top_k=shape.top_k,
            hidden_size=shape.hidden,
            intermediate_size=shape.intermediate,
            dtype=dtype,
            quant=quant,
        )

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        """Each chosen expert is read once."""
        spec, ids = self.spec, arguments[2]
        products = (3 if spec.gated else 2) * spec.hidden_size * spec.intermediate_size
        size = sum(Matrix.find(weights, name, spec.quant).expert(0).nbytes for name in ("w13", "w2"))
        return Cost(len(ids.unique()) * size, 2 * ids.numel() * products)

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        stacks = [Matrix.find(weights, name, self.spec.quant) for name in ("w13", "w2")]
        networks = [[stack.expert(index) for stack in stacks] for index in range(self.spec.num_experts)]
        return {"torch loop": partial(_loop, networks)}


def _loop(networks: list[list[Matrix]], x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        w13, w2 = networks[expert]
        gate, up = plain_product(x[tokens], w13).chunk(2, -1)
        y = plain_product(F.silu(gate) * up, w2)
        out.index_add_(0, tokens, y * shares[tokens, choices, None].to(x.dtype))
    return out
