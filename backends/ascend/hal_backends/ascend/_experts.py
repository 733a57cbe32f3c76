"""The experts: sort the (token, choice) pairs by expert, two grouped matmuls, and a weighted gather back."""

from typing import Any

import torch
from torch import Tensor

from hal_backends._adapter_kit.moe import LocalExperts
from hal_backends.ascend._matmul import from_nz, grouped_matmul, to_nz

_MATRICES = {"w13": "b13", "w2": "b2"}  # each with its bias
_COUNTS = 1
_UNQUANTISED = -1


class GroupedExperts(LocalExperts):
    """A weight format overrides `pack`, `unpack` and `project`, each of which gets a matrix's name."""

    takes_sorted_rows = True
    """Whether `feed_forward` may be called on rows that another op has sorted."""

    def prepare(self) -> None:
        super().prepare()
        self.sdk = self.plugin.sdk
        self.operands = {name: self.pack(name) for name in _MATRICES}
        if self.spec.has_bias:
            dtype = torch.float16 if self.spec.dtype is torch.float16 else torch.float32
            for name, bias in _MATRICES.items():
                self.operands[name]["bias"] = self.tensors[bias].to(dtype)

    def weights(self) -> dict[str, Tensor]:
        return self.tensors | self.unpack("w13") | self.unpack("w2")

    def pack(self, name: str) -> dict[str, Any]:
        """The matmul's arguments for this matrix. It takes out of `self.tensors` what `unpack` can give back."""
        return {"weight": self.tensors.pop(name).contiguous().mT}

    def unpack(self, name: str) -> dict[str, Tensor]:
        return {name: self.operands[name]["weight"].mT}

    def project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_matmul(self.sdk, rows, ends=ends, **self.operands[name])

    def feed_forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Rows sorted by local expert, with the experts' running totals."""
        hidden = self.project("w13", rows, ends)
        hidden = self.swiglu(hidden) if self.plain_swiglu else self.activate_in_torch(hidden)
        return self.project("w2", hidden, ends)

    def swiglu(self, hidden: Tensor) -> Tensor:
        return self.sdk.npu_swiglu(hidden)


class TiledExperts(GroupedExperts):
    def pack(self, name: str) -> dict[str, Any]:
        return {"weight": to_nz(self.plugin, self.tensors.pop(name).mT)}

    def unpack(self, name: str) -> dict[str, Tensor]:
        return {name: from_nz(self.plugin, self.operands[name]["weight"]).mT}


class RoutingV2Experts(GroupedExperts):
    """Its index is token-major. It takes any number of tokens and choices, whatever the spec says."""

    needs: tuple[str, ...] = ("npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_swiglu", "npu_moe_token_unpermute")

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        weights, local, live = self.localize(weights, ids)
        rows, index, ends = self.run_pairs(x.contiguous(), local)
        index = _send_dead_pairs_to_zeros(rows, index, live.flatten(), ends)
        return self.sdk.npu_moe_token_unpermute(rows, index, probs=weights.to(rows.dtype))

    def run_pairs(self, x: Tensor, local: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The sorted results, each pair's row among them, and the experts' running totals."""
        rows, index, counts, _ = self.sort(x, local)
        ends = counts.cumsum(0)
        return self.feed_forward(rows, ends), index, ends

    def sort(
        self, x: Tensor, local: Tensor, quant_mode: int = _UNQUANTISED, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        # Dead pairs belong to one more expert, which the range leaves out.
        return self.sdk.npu_moe_init_routing_v2(
            x,
            local,
            active_num=-1,
            expert_num=self.count + 1,
            active_expert_range=[0, self.count],
            expert_tokens_num_flag=True,
            expert_tokens_num_type=_COUNTS,  # older CANN refuses running totals
            row_idx_type=0,
            quant_mode=quant_mode,  # up to 2.9.0, the default is static int8
            scale=scale,
        )


class RoutingV1Experts(GroupedExperts):
    """Its index is choice-major."""

    needs = (
        "npu_moe_init_routing",
        "npu_moe_compute_expert_tokens",
        "npu_grouped_matmul",
        "npu_swiglu",
        "npu_moe_finalize_routing",
    )

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        weights, local, live = self.localize(weights, ids)
        places = torch.arange(ids.numel(), dtype=torch.int32, device=x.device).view(self.spec.top_k, -1).T.contiguous()
        # The op takes min(T, active_num) tokens. Passing T would tie a trace to it.
        rows, index, sorted_ids = self.sdk.npu_moe_init_routing(x.contiguous(), places, local, self.spec.max_tokens)
        ends = self.sdk.npu_moe_compute_expert_tokens(sorted_ids, self.count + 1)[: self.count].long()
        rows = self.feed_forward(rows, ends)
        index = _send_dead_pairs_to_zeros(rows, index, live.T.flatten(), ends)
        return self.sdk.npu_moe_finalize_routing(
            rows, None, None, None, weights.to(rows.dtype), index, local, drop_pad_mode=0
        )


class ArgsortExperts(TiledExperts):
    """310P's path, which needs no routing op."""

    needs: tuple[str, ...] = ("npu_format_cast", "npu_grouped_matmul", "npu_swiglu")

    def prepare(self) -> None:
        super().prepare()
        self._experts = torch.arange(self.count, dtype=torch.int32, device=self.device)[:, None]

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        weights, local, live = self.localize(weights, ids)
        # The chip sorts floats only, perhaps as float16. That holds every expert's number, but not every row's.
        order = local.flatten().float().argsort()
        index = torch.empty_like(order)
        index[order] = torch.arange(len(order), device=x.device)
        ends = (local.flatten() <= self._experts).sum(1)
        pairs = self.feed_forward(x[order // self.spec.top_k], ends)[index].unflatten(0, ids.shape)
        return torch.where(live[:, :, None], pairs * weights[:, :, None], 0).sum(1).to(x.dtype)

    def swiglu(self, hidden: Tensor) -> Tensor:
        return self.sdk.npu_swiglu(hidden.float()).to(hidden.dtype)


def _send_dead_pairs_to_zeros(rows: Tensor, index: Tensor, live: Tensor, ends: Tensor) -> Tensor:
    """Point dead pairs at the last row, which is unused if there are any, and clear it then.

    A zero weight would not do: an unused row may hold NaN, and so may a padding token's row.
    """
    rows[-1].masked_fill_(ends[-1] < len(rows), 0)
    return torch.where(live, index, len(rows) - 1)
