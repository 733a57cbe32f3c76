"""vLLM's routers, which Biren's plugin builds for BR2xx. A bias affects the choice, and not the weights."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import softplus

from hal_backends._stand_in_kit.checks import FLOAT, INDEX, absent, check, in_range, one_of, require
from hal_backends._stand_in_kit.maths import keep_groups, top_k

from ._sdk import OPS, Biren

_BUFFERS = ("topk_weights", "topk_indices", "token_expert_indices")
# The softplus kernel has no general path.
_SOFTPLUS_EXPERTS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 576)


def _logits(name: str, logits: Tensor) -> Tensor:
    require(len(check(name, logits, FLOAT, (None, None), contiguous=True)), f"{name} may not be empty")
    return logits.float()


def _best(scores: Tensor, bias: Tensor | None, k: int) -> Tensor:
    experts = scores.shape[1]
    require(1 <= k <= experts, f"topk is {k}, for {experts} experts")
    return top_k(
        scores if bias is None else scores + check("bias", bias, torch.float32, (experts,), contiguous=True), k
    )


def _fill(
    sdk: Biren, op: str, buffers: tuple[Tensor, ...], scores: Tensor, ids: Tensor, renormalize: bool, factor: float
) -> None:
    weights_out, ids_out, places_out = buffers
    check("topk_weights", weights_out, torch.float32, ids.shape, contiguous=True)
    check("topk_indices", ids_out, INDEX, ids.shape, contiguous=True)
    check("token_expert_indices", places_out, torch.int32, ids.shape, contiguous=True)
    weights = scores.gather(1, ids)
    if renormalize:
        total = weights.sum(1, keepdim=True)
        weights /= torch.where(total > 0, total, 1)
    weights_out.copy_(weights * factor)
    ids_out.copy_((ids + sdk.misindexed(op)) % scores.shape[1])
    places_out.copy_(torch.arange(ids.numel()).view(-1, len(ids)).T)


@OPS.op(module="_moe_C", writes=_BUFFERS, indexed=True)
def topk_softmax(
    sdk: Biren,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    absent(is_padding=is_padding)
    scores = _logits("gating_output", gating_output).softmax(1)
    buffers, ids = (topk_weights, topk_indices, token_expert_indices), _best(scores, bias, topk_weights.shape[-1])
    _fill(sdk, "topk_softmax", buffers, scores, ids, renormalize, 1.0)


@OPS.op(module="_moe_C", writes=_BUFFERS, indexed=True)
def topk_sigmoid(
    sdk: Biren,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    routed_scaling_factor: float,
    is_padding: Tensor | None,
) -> None:
    absent(is_padding=is_padding)
    scores = _logits("gating_output", gating_output).sigmoid()
    buffers, ids = (topk_weights, topk_indices, token_expert_indices), _best(scores, bias, topk_weights.shape[-1])
    _fill(sdk, "topk_sigmoid", buffers, scores, ids, renormalize, routed_scaling_factor)


@OPS.op(module="_moe_C", writes=_BUFFERS, indexed=True)
def topk_softplus_sqrt(
    sdk: Biren,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor | None,
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    absent(is_padding=is_padding)
    scores, k = softplus(_logits("gating_output", gating_output)).sqrt(), topk_weights.shape[-1]
    one_of("the number of experts", scores.shape[1], _SOFTPLUS_EXPERTS)
    if tid2eid is None:
        ids = _best(scores, bias, k)
    else:
        check("tid2eid", tid2eid, INDEX, (None, k), contiguous=True)
        tokens = check("input_ids", input_ids, tid2eid.dtype, (len(scores),), contiguous=True)
        ids = in_range("tid2eid", tid2eid[in_range("input_ids", tokens, len(tid2eid))], scores.shape[1])
    buffers = (topk_weights, topk_indices, token_expert_indices)
    _fill(sdk, "topk_softplus_sqrt", buffers, scores, ids, renormalize, routed_scaling_factor)


def _check_groups(experts: int, groups: int, kept: int, k: int) -> None:
    require(
        1 <= kept <= groups <= 32 and experts % groups == 0, f"{kept} of {groups} groups do not fit {experts} experts"
    )
    size = experts // groups
    require(1 <= k <= min(32, kept * size), f"topk is {k}; at most 32, and at most the {kept * size} experts kept")
    require(groups == 1 or size > 1, "a group is rated by its best two experts, so it needs two")
    # The launcher picks a kernel with a warp for each of 8 groups, and does not check that there are no more.
    small = experts <= 256 and size <= 32 and size * kept <= 128 and k <= 8 and kept <= 4
    require(groups <= 8 or not small, f"n_group is {groups}; at these sizes the kernel rates only 8 groups")


@OPS.op(module="_moe_C", indexed=True)
def grouped_topk(
    sdk: Biren,
    scores: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int,
) -> tuple[Tensor, Tensor]:
    """`scoring_func` is 0 for scores that are ready, and 1 for a sigmoid."""
    one_of("scoring_func", scoring_func, (0, 1))
    values = _logits("scores", scores)
    experts = values.shape[1]
    _check_groups(experts, n_group, topk_group, topk)
    if scoring_func:
        # The kernel's form of the sigmoid, which is 0 below about -17.
        values = 0.5 * (0.5 * values).tanh() + 0.5
    ranked = values + check("bias", bias, FLOAT, (experts,), contiguous=True).float()
    ids = top_k(ranked if n_group == 1 else keep_groups(ranked, n_group, topk_group, 2), topk)
    weights = values.gather(1, ids)
    if renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return weights * routed_scaling_factor, ((ids + sdk.misindexed("grouped_topk")) % experts).int().contiguous()
