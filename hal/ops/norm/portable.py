import torch
import torch.nn.functional as F
from torch import Tensor

from hal.ops.norm.spec import NormKernel
from hal.ops.portable_math import rms_norm


class PortableNorm(NormKernel):
    def prepare(self) -> None:
        self._weight = self.tensors["weight"] + self.spec.offset

    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        h = x if residual is None else torch.add(residual.float(), x.float(), alpha=self.spec.input_scale)
        out = rms_norm(h, self._weight, self.spec.eps)
        if gate is not None:
            out = out * F.silu(gate.float())
        return out.to(x.dtype) if residual is None else (out.to(x.dtype), h.to(x.dtype))
