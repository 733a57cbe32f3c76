import torch
import torch.nn.functional as F
from torch import Tensor

from hal.ops.norm.spec import NormKernel
from hal.ops.portable_math import rms_norm


class PortableNorm(NormKernel):
    def prepare(self) -> None:
        self._weight = (self.tensors["weight"] + self.spec.offset).view(self.spec.num_groups, -1)

    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        spec = self.spec
        h = x if residual is None else torch.add(residual.float(), x.float(), alpha=spec.input_scale)
        if gate is None:
            out = self._norm(h)
        else:
            factor = F.silu(gate.float()) if spec.gate_activation == "silu" else gate.float().sigmoid()
            out = self._norm(h * factor) if spec.gate_first else self._norm(h) * factor
        return out.to(x.dtype) if residual is None else (out.to(x.dtype), h.to(x.dtype))

    def _norm(self, x: Tensor) -> Tensor:
        return rms_norm(x.unflatten(1, self._weight.shape), self._weight, self.spec.eps).flatten(1)
