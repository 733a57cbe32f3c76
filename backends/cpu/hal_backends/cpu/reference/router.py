"""Routing."""

import math

import torch
from torch import Tensor

import hal
from hal.vendor import RouterKernel
from hal_backends.cpu.reference._shared import Tensors, one_launch, softplus


class Router(RouterKernel):
    @one_launch
    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        weights, ids = route(self.spec, self.tensors, logits.double(), token_ids)
        return weights.float(), ids


def route(spec: hal.RouterSpec, tensors: Tensors, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    match spec.scoring:
        case "softmax":
            scores = logits.softmax(-1)
        case "sigmoid":
            scores = logits.sigmoid()
        case "sqrt_softplus":
            scores = softplus(logits).sqrt()
    if token_ids is None:
        biased = scores + tensors["selection_bias"].double() if spec.has_selection_bias else scores
        chosen = [choose(spec, row) for row in biased.tolist()]
    else:
        table = tensors["token_table"]
        chosen = [table[token if 0 <= token < len(table) else 0].tolist() for token in token_ids.tolist()]
    ids = torch.tensor(chosen)
    weights = scores.gather(1, ids)
    if spec.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * spec.scale, ids.int()


def choose(spec: hal.RouterSpec, scores: list[float]) -> list[int]:
    """Best first. Python's sort is stable, so ties go to the lower id."""
    scores = [-math.inf if math.isnan(score) else score for score in scores]
    size = spec.num_experts // spec.num_groups

    def rating(group: int) -> float:
        best = sorted(scores[group * size : (group + 1) * size], reverse=True)
        return sum(best[:2]) if spec.has_selection_bias else best[0]

    groups = sorted(range(spec.num_groups), key=lambda group: -rating(group))[: spec.top_groups]
    eligible = [expert for expert in range(spec.num_experts) if expert // size in groups]
    return sorted(eligible, key=lambda expert: -scores[expert])[: spec.top_k]
