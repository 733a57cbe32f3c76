"""Judging a choice of experts soundly: among near-ties, any choice is right."""

from typing import Any

import torch
from torch import Tensor

import hal
from hal_conformance._jobs import Tensors
from hal_conformance._oracle.compare import reference
from hal_conformance._tolerances import tolerance

_SMALLEST_SCORE = 1e-18  # the root of a softplus that may have flushed to zero


def scores_of(spec: hal.RouterSpec, logits: Tensor) -> Tensor:
    """The reference's score for every expert."""
    every = hal.RouterSpec(
        num_experts=spec.num_experts, top_k=spec.num_experts, scoring=spec.scoring, renormalize=False
    )
    weights, ids = reference().build(every)(logits.float())
    return torch.empty_like(weights).scatter_(1, ids.long(), weights).double()


def weights_for(spec: hal.RouterSpec, scores: Tensor, ids: Tensor) -> Tensor:
    chosen = scores.gather(1, ids.long())
    return spec.scale * (chosen / (chosen.sum(1, keepdim=True) + 1e-20) if spec.renormalize else chosen)


def allowed_choices(spec: hal.RouterSpec, tensors: Tensors, scores: Tensor, ids: Tensor) -> Tensor:
    """By row: whether some scores within the near-tie margin would make `ids` the best."""
    low, high = _biased(tensors, scores, scores)
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, ids.long(), True)
    worst = high.masked_fill(~chosen, torch.inf).amin(1, keepdim=True)
    # A group that holds an expert which surely beats a chosen one cannot have been eligible.
    barred = _by_group(spec, ~chosen & (low > worst)).any(2)
    certain, possible = _best(_ratings(spec, low), _ratings(spec, high), spec.top_groups)
    needed, usable = certain | _by_group(spec, chosen).any(2), possible & ~barred
    return (usable | ~needed).all(1) & (needed.sum(1) <= spec.top_groups) & (usable.sum(1) >= spec.top_groups)


def clear_rows(spec: Any, tensors: Tensors, inputs: Tensors) -> Tensor:
    """By row of a MoE layer's call: whether every allowed rounding of the logits picks the same experts."""
    router = spec.router
    if "ids" in inputs or router.hashed or not len(inputs["x"]):
        return torch.ones(len(inputs["x"]), dtype=torch.bool)
    if "logits" in inputs:
        least = most = scores_of(router, inputs["logits"])
    else:
        least, most = _score_range(router, *_logits(spec, tensors, inputs["x"]))
    low, high = _biased(tensors, least, most)
    groups, _ = _best(_ratings(router, low), _ratings(router, high), router.top_groups)
    dropped = ~groups.repeat_interleave(router.num_experts // router.num_groups, 1)
    experts, _ = _best(low.masked_fill(dropped, -torch.inf), high.masked_fill(dropped, -torch.inf), router.top_k)
    return (groups.sum(1) == router.top_groups) & ((experts & ~dropped).sum(1) == router.top_k)


def _logits(spec: Any, tensors: Tensors, x: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and how far float32 sums and rounding before and after the bias can move them."""
    x, weight = x.double(), tensors["router_weight"].double()
    product, bias = x @ weight.T, tensors.get("logit_bias", torch.zeros(())).double()
    rounding = torch.finfo(spec.router_dtype or spec.experts.dtype).eps
    summing = tolerance("float32") * (x.square() @ weight.square().T).sqrt()
    return product + bias, rounding * (product.abs() + bias.abs()) + summing


def _score_range(spec: hal.RouterSpec, logits: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    if spec.scoring != "softmax":
        return scores_of(spec, logits - error), scores_of(spec, logits + error)
    # The denominator is common to a row, so it matters only against a bias.
    reach = error + error.amax(1, keepdim=True) if spec.has_selection_bias else error
    scores = scores_of(spec, logits)
    return scores * (-reach).exp(), scores * reach.exp()


def _biased(tensors: Tensors, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    bias = tensors.get("selection_bias", torch.zeros(())).double()
    margin = tolerance("near-tie") * (most + bias.abs()) + _SMALLEST_SCORE
    return least + bias - margin, most + bias + margin


def _by_group(spec: hal.RouterSpec, values: Tensor) -> Tensor:
    return values.unflatten(1, (spec.num_groups, -1))


def _ratings(spec: hal.RouterSpec, scores: Tensor) -> Tensor:
    grouped = _by_group(spec, scores)
    return grouped.topk(min(2 if spec.has_selection_bias else 1, grouped.shape[2])).values.sum(2)


def _best(low: Tensor, high: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Which entries are among the best `count` for all values within their bounds, and which for some."""
    if count == low.shape[1]:
        return (torch.ones_like(low, dtype=torch.bool),) * 2
    return low > high.topk(count + 1).values[:, -1:], high >= low.topk(count).values[:, -1:]
