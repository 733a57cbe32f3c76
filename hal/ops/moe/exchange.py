"""Carrying tokens to the ranks that hold their experts, and the results back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hal.core.collectives import all_to_all
from hal.core.errors import CaptureError
from hal.core.graph.state import is_capturing

if TYPE_CHECKING:
    from hal.ops.experts.spec import ExpertsKernel
    from hal.ops.moe.spec import MoESpec

LocalExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Exchange:
    """Dispatch, the local experts, and combine. `Plugin.exchange` may return a vendor's own transport."""

    def __init__(self, spec: MoESpec, group: Any) -> None:
        self.spec = spec
        self.group = group

    def prepare(self, owners: Tensor, kernel: ExpertsKernel) -> None:
        """Called once at build, on every rank, with each expert's rank and the kernel of this rank's experts."""

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, owners: Tensor, experts: LocalExperts) -> Tensor:
        """The routed output for this rank's tokens, of which there may be none. Every rank of the group calls it.

        `owners` [E] gives each expert's rank in the group. `experts(x, weights, ids)` runs this rank's experts on any
        number of [*, H] rows with [*, k] weights and global ids, and ignores the ids of other ranks.
        """
        raise NotImplementedError


class AllToAllExchange(Exchange):
    """Sends a token once to each rank that holds any of its experts, so no rank needs more than `max_tokens` places."""

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, owners: Tensor, experts: LocalExperts) -> Tensor:
        known = (ids >= 0) & (ids < len(owners))
        ids = torch.where(known, ids, -1).int()
        ranks = torch.arange(self.group.size(), device=x.device)
        chosen = known & (owners[ids.long()] == ranks[:, None, None])  # [ranks, T, k]
        # Decided by the spec, which all ranks share, since one may replay a graph while another runs eagerly.
        if self.spec.capture and self.spec.max_tokens:
            return self._fixed_capacity(x, weights, torch.where(chosen, ids, -1), experts, self.spec.max_tokens)
        if is_capturing():
            raise CaptureError("all_to_all can be captured only with capture=True and max_tokens in the spec")
        return self._exact(x, weights, ids, chosen.any(2), experts)

    def _exact(self, x: Tensor, weights: Tensor, ids: Tensor, wanted: Tensor, experts: LocalExperts) -> Tensor:
        counts = wanted.sum(1)
        send, receive = counts.tolist(), all_to_all(counts, self.group).tolist()
        tokens = wanted.nonzero()[:, 1]
        results = experts(*self._dispatch(x[tokens], weights[tokens], ids[tokens], send, receive))
        returned = all_to_all(results, self.group, receive, send)
        total = torch.zeros_like(x, dtype=torch.float32)
        for rows, part in zip(tokens.split(send), returned.split(send), strict=True):
            total[rows] += part
        return total.to(x.dtype)

    def _fixed_capacity(self, x: Tensor, weights: Tensor, ids: Tensor, experts: LocalExperts, capacity: int) -> Tensor:
        ranks, tokens = ids.shape[:2]

        def places(rows: Tensor, padding: int) -> Tensor:
            buffer = rows.new_full((ranks, capacity, rows.shape[-1]), padding)
            buffer[:, :tokens] = rows
            return buffer.flatten(0, 1)

        results = experts(*self._dispatch(places(x, 0), places(weights, 0), places(ids, -1), None, None))
        returned = all_to_all(results, self.group).unflatten(0, (ranks, capacity))
        return returned[:, :tokens].sum(0, dtype=torch.float32).to(x.dtype)

    def _dispatch(
        self, x: Tensor, weights: Tensor, ids: Tensor, send: list[int] | None, receive: list[int] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The weights travel with the ids, as their bits.
        routing = all_to_all(torch.cat([weights.view(torch.int32), ids], 1), self.group, send, receive)
        weight_bits, ids = routing.chunk(2, 1)
        return all_to_all(x, self.group, send, receive), weight_bits.view(torch.float32), ids
