"""Rules for choosing experts that one family alone has. They run in plain torch, and the MoE op gets the result."""

import torch
from torch import Tensor


def by_biased_logits(logits: Tensor, bias: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Kolibri's: the selection bias is added to the logits, and not to their sigmoids."""
    ids = (logits + bias).topk(top_k).indices
    weights = logits.gather(1, ids).sigmoid()
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids


def by_sparse_mixer(logits: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """PhiMoE's: each of the best two is weighted by a softmax over the remaining experts within `margin` of it."""
    best, ids = logits.topk(2)
    experts = torch.arange(logits.shape[1], device=logits.device)
    remaining = torch.stack([logits, logits.masked_fill(experts == ids[:, :1], -torch.inf)], 1)
    gaps = best[..., None] - remaining
    is_far = gaps / torch.maximum(logits.abs()[:, None], best[..., None]) > margin
    return 1 / (-gaps).exp().masked_fill(is_far, 0).sum(2), ids
