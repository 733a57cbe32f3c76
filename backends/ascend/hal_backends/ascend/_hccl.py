"""Expert parallelism through HCCL's dispatch and combine ops, for decode-sized batches."""

import os
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from hal import FallbackWarning, MoESpec
from hal.vendor import AllToAllExchange, ExpertsKernel, Target
from hal_backends.ascend._experts import GroupedExperts, RoutingV2Experts
from hal_backends.ascend._hccl_settings import settings_problem

CHIPS = ("a2", "a3")
FUNCTIONS = ("npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2")

# The manual's limits. Older CANN has narrower ones, which the round trip finds.
_MAX_TOKENS, _MAX_EXPERTS = 256, 1024
_MAX_TOP_K = {"a2": 16, "a3": 12}
_HIDDEN_SIZES = {"a2": range(32, 7168 + 1, 32), "a3": range(1024, 8192 + 1)}
_RANKS = {"a2": (*range(2, 9), 16, 32, 64, 128, 256), "a3": range(2, 768 + 1)}
_RUNNING_TOTALS = 0

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]

_own_groups: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()  # by ep_group, then by max_tokens


def fits(target: Target, spec: MoESpec) -> bool:
    """Every rank must give the same answer, so this looks at no weights and no trial verdicts."""
    experts = spec.experts
    return (
        os.environ.get("HAL_ASCEND_HCCL") != "0"
        and set(FUNCTIONS) <= set(target.features)
        and spec.max_tokens is not None
        and spec.max_tokens <= _MAX_TOKENS
        and spec.ep_size in _RANKS[target.chip]
        and experts.dtype in (torch.float16, torch.bfloat16)
        and not experts.weight_input  # combine applies the weights
        and experts.top_k <= _MAX_TOP_K[target.chip]
        and experts.hidden_size in _HIDDEN_SIZES[target.chip]
        and experts.num_experts <= _MAX_EXPERTS
        and experts.num_experts % spec.ep_size == 0
    )


class HcclExchange(AllToAllExchange):
    """A child process cannot try a collective, so the ranks check one round trip together at build.

    If it fails, HCCL's settings do not suit, or the ranks do not hold equal runs of experts in order, all of them use
    all-to-all.
    """

    def __init__(self, spec: MoESpec, group: Any, sdk: Any, chip: str) -> None:
        super().__init__(spec, group)
        self._sdk, self._chip = sdk, chip
        self._per_rank = spec.experts.num_experts // group.size()
        self._first_expert = group.rank() * self._per_rank
        self._usable = False

    def prepare(self, owners: Tensor, kernel: ExpertsKernel) -> None:
        self._kernel = kernel
        if owners.tolist() != [expert // self._per_rank for expert in range(len(owners))]:
            return
        problem = self._first_of_any_rank(settings_problem(self._chip, self.spec))
        problem = problem or self._first_of_any_rank(self._connect(owners.device))
        self._usable = not problem
        if problem:
            warnings.warn(
                f"HCCL dispatch failed its check, so all-to-all runs: {problem}", FallbackWarning, stacklevel=2
            )
        # Rows arrive sorted by global expert, which is of use only if this rank holds its experts in that order.
        self._feed_forward = None
        if isinstance(kernel, GroupedExperts) and kernel.takes_sorted_rows:
            held = kernel.tensors["expert_map"][self._first_expert :][: self._per_rank]
            if held.tolist() == list(range(kernel.count)):
                self._feed_forward = kernel.feed_forward

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, owners: Tensor, experts: Experts) -> Tensor:
        if not self._usable:
            return super().__call__(x, weights, ids, owners, experts)
        tokens = len(x)
        if not tokens:  # the ops refuse an empty batch, and the other ranks are waiting
            x, weights, ids = (part.new_zeros(1, part.shape[1]) for part in (x, weights, ids))
        live = (ids >= 0) & (ids < len(owners))
        weights, ids = _distinct_choices(weights, ids, live, len(owners))
        out = self._there_and_back(x, weights, ids, lambda rows, ends: self._run(rows, ends, experts))
        return torch.where(live.any(1, keepdim=True), out, 0)[:tokens]

    def _first_of_any_rank(self, problem: str | None) -> str | None:
        problems: list[Any] = [None] * self.group.size()
        dist.all_gather_object(problems, problem, group=self.group)
        return next(filter(None, problems), None)

    def _connect(self, device: torch.device) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            group = _own_group(self.group, self.spec.max_tokens or 0)
            self._communicator = group._get_backend(torch.device(device.type)).get_hccl_comm_name(group.rank())
            return self._round_trip(device)
        except (RuntimeError, TypeError) as error:
            return repr(error)

    def _there_and_back(
        self, x: Tensor, weights: Tensor, ids: Tensor, compute: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """`compute` gets the received rows and the running totals of this rank's experts."""
        rank, ranks = self.group.rank(), self.group.size()
        common = {
            "expert_ids": ids,
            "group_ep": self._communicator,
            "ep_world_size": ranks,
            "ep_rank_id": rank,
            "moe_expert_num": self.spec.experts.num_experts,
            "global_bs": (self.spec.max_tokens or 0) * ranks,
        }
        rows, _, assist, ends, received, _, scales = self._sdk.npu_moe_distribute_dispatch_v2(
            x=x.contiguous(),
            expert_scales=weights if self._chip == "a2" else None,  # A3's default algorithm takes none
            expert_token_nums_type=_RUNNING_TOTALS,
            **common,
        )
        return self._sdk.npu_moe_distribute_combine_v2(
            expand_x=compute(rows, ends),
            expert_scales=weights,
            assist_info_for_combine=assist,
            ep_send_counts=received,
            expand_scales=scales,
            **common,
        )

    def _expert_ids(self, rows: Tensor, ends: Tensor) -> Tensor:
        """[rows, 1]: each row's global expert, or -1 for an unused row."""
        local = (torch.arange(len(rows), device=rows.device)[:, None] >= ends).sum(1, keepdim=True)
        return torch.where(local < self._per_rank, local + self._first_expert, -1)

    def _run(self, rows: Tensor, ends: Tensor, experts: Experts) -> Tensor:
        if self._feed_forward:
            return self._feed_forward(rows, ends)
        ids = self._expert_ids(rows, ends)
        if isinstance(self._kernel, RoutingV2Experts):
            return self._kernel(rows, torch.ones_like(ids, dtype=torch.float32), ids)
        ids = torch.cat([ids, ids.new_full((len(ids), self.spec.experts.top_k - 1), -1)], 1)
        return experts(rows, torch.ones_like(ids, dtype=torch.float32), ids)

    def _round_trip(self, device: torch.device) -> str | None:
        """Sends tokens through experts that each multiply by a number of their own. Ranks send different counts."""
        experts, rank = self.spec.experts, self.group.rank()
        random = torch.Generator().manual_seed(rank)
        tokens = min(2 + rank % 2, self.spec.max_tokens or 1)
        x = (torch.rand(tokens, experts.hidden_size, generator=random, device="cpu") + 1).to(experts.dtype)
        scores = torch.rand(tokens, experts.num_experts, generator=random, device="cpu")
        weights, ids = scores.topk(experts.top_k)

        def factor(expert: Tensor) -> Tensor:
            return expert % 7 + 1

        def multiply(rows: Tensor, ends: Tensor) -> Tensor:
            return rows * factor(self._expert_ids(rows, ends))

        found = self._there_and_back(x.to(device), weights.to(device), ids.int().to(device), multiply)
        expected = x * (weights * factor(ids)).sum(1, keepdim=True)
        error = float((found.cpu() / expected - 1).abs().max())
        return None if error < 0.02 else f"a round trip is off by {error:.3g} of its size"


def _own_group(group: Any, max_tokens: int) -> Any:
    """The same ranks again. No other op may run on the pair's communicator, and all its calls must have one bound."""
    groups = _own_groups.setdefault(group, {})
    if max_tokens not in groups:
        # Ranks outside the group need not be building anything.
        groups[max_tokens] = dist.new_group(
            dist.get_process_group_ranks(group),
            backend=dist.get_backend(group),
            use_local_synchronization=group.size() < dist.get_world_size(),
        )
    return groups[max_tokens]


def _distinct_choices(weights: Tensor, ids: Tensor, live: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The ops want k distinct, valid ids a token. Repeats are merged, and spare experts fill up with weight 0."""
    top_k = ids.shape[1]
    same = (ids[:, :, None] == ids[:, None, :]) & live[:, None, :]
    order = torch.arange(top_k, device=ids.device)
    kept = live & ~(same & (order < order[:, None])).any(2)
    merged = torch.where(same & kept[:, :, None], weights[:, None, :], 0).sum(2)
    taken = (ids[:, :, None] == torch.arange(min(num_experts, 2 * top_k), device=ids.device)).any(1)
    spares = taken.float().argsort(1).gather(1, ((~kept).cumsum(1) - 1).clamp(min=0))
    return merged.contiguous(), torch.where(kept, ids, spares).int().contiguous()
