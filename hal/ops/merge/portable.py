import torch
from torch import Tensor

from hal.ops.merge.spec import MergeKernel

_LOWEST = torch.finfo(torch.float32).min


class PortableMerge(MergeKernel):
    def __call__(self, out1: Tensor, lse1: Tensor, out2: Tensor, lse2: Tensor) -> tuple[Tensor, Tensor]:
        peak = torch.maximum(lse1, lse2).clamp(min=_LOWEST)
        weight1, weight2 = (lse1 - peak).exp(), (lse2 - peak).exp()
        mass = weight1 + weight2
        first, second = (
            torch.where((lse == -torch.inf)[..., None], 0, out.float() * (weight / mass)[..., None])
            for out, lse, weight in ((out1, lse1, weight1), (out2, lse2, weight2))
        )
        return (first + second).to(out1.dtype).contiguous(), (peak + mass.log()).contiguous()
