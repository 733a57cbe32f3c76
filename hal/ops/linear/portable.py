import torch.nn.functional as F
from torch import Tensor

from hal.formats.matrix import Matrix
from hal.ops.linear.spec import LinearKernel
from hal.ops.portable_math import without_autocast


class PortableLinear(LinearKernel):
    def prepare(self) -> None:
        self._matrix = Matrix.find(self.tensors, "weight", self.spec.quant, bias="bias")

    @without_autocast
    def __call__(self, x: Tensor) -> Tensor:
        if self.spec.quant is None and not self.spec.has_bias and x.dtype is self.spec.dtype:
            return F.linear(x, self._matrix.values)
        return self._matrix.project(x).to(x.dtype)
