import torch.nn.functional as F
from torch import Tensor

from hal.ops.linear.spec import LinearKernel
from hal.ops.portable_math import project, without_autocast


class PortableLinear(LinearKernel):
    @without_autocast
    def __call__(self, x: Tensor) -> Tensor:
        get = self.tensors.get
        if self.spec.quant is None and not self.spec.has_bias:
            return F.linear(x, self.tensors["weight"])
        return project(x, self.tensors["weight"], self.spec.quant, get("weight_scale"), get("smooth"), get("bias")).to(
            x.dtype
        )
