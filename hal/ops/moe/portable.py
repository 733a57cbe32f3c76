"""The MoE layer as a composition of finer ops, each with the backend's best kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.collectives import gather_objects
from hal.core.errors import InvalidInput
from hal.ops.moe.spec import MoEKernel, Reduced, Routing
from hal.ops.portable_math import stays_wide, without_autocast


class ComposedMoE(MoEKernel):
    """Router, experts and shared expert as three ops. Override `combine` to overlap the last two."""

    composed = True

    def prepare(self) -> None:
        spec = self.spec
        if spec.ep_size > 1:
            group = self.groups["ep_group"]
            self._owners = self._find_owners(group)
            self._exchange = self.plugin.exchange(self.backend.capabilities.target, spec, group)
        self.router, self.experts = self._build_part("router"), self._build_part("experts")
        if spec.ep_size > 1:
            self._exchange.prepare(self._owners, self.experts._kernel)
        self.shared = self._build_part("shared", "shared_") if spec.shared else None
        self._stays_wide = stays_wide(spec.experts.dtype, self.experts, self.shared)
        if (weight := self.tensors.get("router_weight")) is not None:
            dtype = torch.promote_types(weight.dtype, spec.experts.dtype)
            dtype = torch.promote_types(dtype, spec.router_dtype or dtype)
            # Rounding the product before a bias is added could move a choice by more than a near-tie, and
            # float16 logits could overflow.
            self._router_weight = weight.to(torch.float32 if spec.has_logit_bias or dtype is torch.float16 else dtype)

    def __call__(
        self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None, routing: Routing | None
    ) -> Tensor | Reduced:
        routing = routing or self.route(x, token_ids, logits)
        if self.spec.ep_size == 1:
            return self.combine(x, routing) if self.shared else self.experts(x, *routing)
        out = self.experts(x, *routing)
        if self.shared:
            # Every rank holds the shared expert, so each takes some of the tokens and the sum counts it once.
            rows = slice(self.groups["ep_group"].rank(), None, self.spec.ep_size)
            out[rows] += self.shared_expert(x[rows])
        return out

    def all_to_all(self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None, routing: Routing | None) -> Tensor:
        weights, ids = routing or self.route(x, token_ids, logits)
        out = self._exchange(x, weights, ids, self._owners, self._local_experts)
        return out + self.shared_expert(x) if self.shared else out

    @without_autocast
    def route(self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None) -> Routing:
        if logits is None:
            logits = F.linear(x.to(self._router_weight.dtype), self._router_weight, self.tensors.get("logit_bias"))
        return self.router(logits, token_ids)

    def combine(self, x: Tensor, routing: Routing) -> Tensor:
        """The routed and the shared output, summed. Called only when there is a shared expert."""
        if self._stays_wide and self.shared:
            wide = x.float()
            return (self.experts._kernel(wide, *routing) + self.shared._kernel(wide, *self._to_shared(x))).to(x.dtype)
        return self.experts(x, *routing) + self.shared_expert(x)

    def shared_expert(self, x: Tensor) -> Tensor:
        assert self.shared is not None
        return self.shared(x, *self._to_shared(x))

    @without_autocast
    def _to_shared(self, x: Tensor) -> Routing:
        ids = x.new_zeros(len(x), 1, dtype=torch.int32)
        if "shared_gate" in self.tensors:
            return F.linear(x.float(), self.tensors["shared_gate"][None]).sigmoid(), ids
        return torch.ones_like(ids, dtype=torch.float32), ids

    def weights(self) -> dict[str, Tensor]:
        shared = self.shared.weights() if self.shared else {}
        return self.tensors | self.experts.weights() | {f"shared_{name}": value[0] for name, value in shared.items()}

    def _local_experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Other ranks can send more rows than `max_tokens`, which bounds each call of the experts."""
        step = self.spec.max_tokens or max(len(x), 1)
        pieces = zip(x.split(step), weights.split(step), ids.split(step), strict=True)
        return torch.cat([self.experts(*piece) for piece in pieces])

    def _find_owners(self, group: Any) -> Tensor:
        held = torch.tensor(gather_objects((self.tensors["expert_map"] >= 0).tolist(), group, self.device))
        for expert, holders in enumerate(held.sum(0).tolist()):
            if holders != 1:
                raise InvalidInput(
                    f"expert_map puts expert {expert} on {holders} ranks of ep_group; expected exactly one"
                )
        return held.int().argmax(0).to(self.device)
