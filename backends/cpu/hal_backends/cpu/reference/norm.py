"""RMSNorm."""

from torch import Tensor

from hal.vendor import NormKernel
from hal_backends.cpu.reference._shared import one_launch, rms_norm, silu


class Norm(NormKernel):
    @one_launch
    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        spec = self.spec
        h = x.double() if residual is None else residual.double() + spec.input_scale * x.double()
        out = rms_norm(h, self.tensors["weight"], spec.eps, spec.offset)
        if gate is not None:
            out = out * silu(gate.double())
        return out.to(x.dtype) if residual is None else (out.to(x.dtype), h.to(x.dtype))
