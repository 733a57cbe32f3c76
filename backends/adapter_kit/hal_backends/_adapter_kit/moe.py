"""Keeping from an SDK the routing values that hal allows and it does not."""

import torch
from torch import Tensor

from hal import RouterSpec
from hal.portable import activate
from hal.vendor import ExpertsKernel


class LocalExperts(ExpertsKernel):
    """Numbers this rank's experts from 0 to `count` - 1, and calls every other id `count`."""

    def prepare(self) -> None:
        spec = self.spec
        self.count = len(self.tensors["w13"])
        local = self.tensors.get("expert_map", torch.arange(spec.num_experts, dtype=torch.int32, device=self.device))
        outside = local.new_full((1,), self.count)
        self._local_ids = torch.cat([outside, torch.where(local < 0, outside, local), outside])
        self.plain_swiglu = spec.gated and spec.activation.kind == "silu" and spec.activation.limit is None

    def localize(self, weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Contiguous [T, k] each: the weights with 0 for a dead pair, int32 local ids, and which pairs are live."""
        local = self._local_ids[ids.long().clamp(-1, self.spec.num_experts) + 1].contiguous()
        live = local < self.count
        return torch.where(live, weights, 0).contiguous(), local, live

    def activate_in_torch(self, rows: Tensor) -> Tensor:
        return activate(rows.float(), self.spec.activation, self.spec.gated).to(rows.dtype)


def finite_logits(logits: Tensor) -> Tensor:
    """Contiguous float32. NaN in a padding row would let a top-k kernel pick one expert k times."""
    return logits.float().nan_to_num().contiguous()


def finish_weights(weights: Tensor, spec: RouterSpec, *, renormalized: bool) -> Tensor:
    if spec.renormalize and not renormalized:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights if spec.scale == 1 else weights * spec.scale


def zero_row_scales(scales: Tensor) -> Tensor:
    """No SDK says what scale an all-zero row gets. If it is 0 / 0, 0 is meant."""
    return scales.nan_to_num(nan=0.0, posinf=torch.inf)
