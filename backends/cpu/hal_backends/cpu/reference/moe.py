"""The whole MoE layer."""

from torch import Tensor

from hal.vendor import MoEKernel
from hal_backends.cpu.reference._shared import one_launch
from hal_backends.cpu.reference.experts import activate, run_experts
from hal_backends.cpu.reference.formats import project
from hal_backends.cpu.reference.router import route


class MoE(MoEKernel):
    @one_launch
    def __call__(
        self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None, routing: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        spec, tensors, wide = self.spec, self.tensors, x.double()
        if routing is None:
            if logits is None:
                logits = project(wide, tensors, "router_weight", "logit_bias", None)
            routing = route(spec.router, tensors, logits.double(), token_ids)
        out = run_experts(spec.experts, tensors, wide, routing[0].double(), routing[1])
        if spec.shared:
            inner = activate(spec.experts, project(wide, tensors, "shared_w13", "", spec.shared.quant))
            shared = project(inner, tensors, "shared_w2", "", spec.shared.quant)
            if spec.shared.has_gate:
                shared *= (wide @ tensors["shared_gate"].double()[:, None]).sigmoid()
            out += shared
        return out.to(x.dtype)
