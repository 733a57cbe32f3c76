"""RMSNorm."""

from torch import Tensor

from hal.vendor import NormKernel
from hal_backends.cpu.reference._shared import one_launch, rms_norm, silu


class Norm(NormKernel):
    @one_launch
    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        spec = self.spec
        h = x.double() if residual is None else residual.double() + spec.input_scale * x.double()
        factor: Tensor | float = 1.0
        if gate is not None:
            factor = silu(gate.double()) if spec.gate_activation == "silu" else gate.double().sigmoid()
        before, after = (factor, 1.0) if spec.gate_first else (1.0, factor)
        groups = (h * before).reshape(len(h), spec.num_groups, -1)
        weight = self.tensors["weight"].view(spec.num_groups, -1)
        out = rms_norm(groups, weight, spec.eps, spec.offset).reshape(h.shape) * after
        return out.to(x.dtype) if residual is None else (out.to(x.dtype), h.to(x.dtype))
