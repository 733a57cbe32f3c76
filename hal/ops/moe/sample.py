"""Sample calls of the whole MoE layer."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.random import Random
from hal.core.spec import Weight
from hal.ops.experts.sample import ExpertsSample
from hal.ops.moe.spec import MoE, MoESpec
from hal.ops.router.sample import RouterSample, softmax_routing
from hal.ops.sample import Baselines, Cost, Run, Sample, Shape, Tensors


class MoESample(Sample[MoESpec]):
    sources = ("x", "logits", "routing")
    widths = ExpertsSample.widths

    def __init__(self, spec: MoESpec, random: Random) -> None:
        super().__init__(spec, random)
        self.router, self.experts = RouterSample(spec.router, random), ExpertsSample(spec.experts, random)

    def weight(self, name: str, weight: Weight) -> Tensor:
        for part in (self.router, self.experts):
            if name in part.spec.tensors():
                return part.weight(name, weight)
        if name == "shared_gate":
            hidden = self.spec.experts.hidden_size
            return self.random.normal(hidden) / math.sqrt(hidden)
        return super().weight(name, weight)

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        if source == "routing":
            return self.experts.inputs(tokens)
        routed = self.router.inputs(tokens) if source == "logits" else self.router.token_ids(tokens)
        return {"x": self.rows(tokens, self.spec.experts.hidden_size), **routed}

    def inputs_of(self, arguments: Mapping[str, Any]) -> Tensors:
        return super().inputs_of(arguments) | dict(
            zip(("weights", "ids"), arguments.get("routing") or (), strict=False)
        )

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        routing = (inputs["weights"], inputs["ids"]) if "ids" in inputs else None
        return partial(op, inputs["x"], token_ids=inputs.get("token_ids"), logits=inputs.get("logits"), routing=routing)

    def trial_spec(self, is_claimed: Callable[[MoESpec], bool]) -> MoESpec:
        return self.spec.replace(tp_size=1, ep_size=1)

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        inputs = self.inputs(tokens)
        results = run(inputs | {"logits": self.router.distinct_logits(tokens)})
        if tokens and op._has_router_weight:
            results["out with its own logits"] = torch.where(_clearly_routed(op, inputs), run(inputs)["out"], 0)
        return results

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> MoESpec:
        return MoESpec(router=RouterSample.layer(shape, dtype, quant), experts=ExpertsSample.layer(shape, dtype, quant))

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        x = arguments[0]
        return self.experts.cost(weights, (x, *self._route(weights["router_weight"].float(), x)))

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        router_weight = weights["router_weight"].float()
        loop = self.experts.baselines(op, weights, arguments)["torch loop"]
        return {"torch loop": lambda x: loop(x, *self._route(router_weight, x))}

    def _route(self, router_weight: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return softmax_routing(F.linear(x.float(), router_weight), self.spec.router.top_k)


def _clearly_routed(op: MoE, inputs: Tensors) -> Tensor:
    """[T, 1]: the rows whose choice of experts survives rounding of the logits."""
    spec, weights = op.spec.router, op.weights()
    router = op._kernel.backend.with_kernel("portable").build(spec, **{name: weights[name] for name in spec.tensors()})
    x, *token_ids = (value.to(op.device) for value in inputs.values())
    logits = x.float() @ weights["router_weight"].float().T + weights.get("logit_bias", 0)
    ids = router(logits, *token_ids)[1].sort(1).values
    experts, clear = torch.arange(spec.num_experts, device=x.device), x.new_ones(len(x), dtype=torch.bool)
    for size in (1, spec.num_experts // spec.num_groups):  # against the chosen experts, then against their groups
        chosen = (ids[:, :, None] // size == experts // size).any(1)
        nudged = logits + torch.where(chosen, -1, 1) * (logits.abs() + 1) / 128
        clear &= (router(nudged, *token_ids)[1].sort(1).values == ids).all(1)
    return clear[:, None].cpu()
