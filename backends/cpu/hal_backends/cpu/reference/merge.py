"""The merge of two parts of an attention."""

import torch
from torch import Tensor

from hal.vendor import MergeKernel
from hal_backends.cpu.reference._shared import one_launch


class Merge(MergeKernel):
    @one_launch
    def __call__(self, out1: Tensor, lse1: Tensor, out2: Tensor, lse2: Tensor) -> tuple[Tensor, Tensor]:
        lse, out = torch.logaddexp(lse1.double(), lse2.double()), torch.zeros(out1.shape, dtype=torch.float64)
        for part, part_lse in ((out1, lse1), (out2, lse2)):
            live = part_lse != -torch.inf
            out[live] += (part_lse.double() - lse)[live].exp()[:, None] * part[live].double()
        return out.to(out1.dtype), lse.float().contiguous()
