"""The dense feed-forward network."""

from torch import Tensor

from hal.vendor import MLPKernel
from hal_backends.cpu.reference._shared import one_launch
from hal_backends.cpu.reference.experts import activate
from hal_backends.cpu.reference.formats import project


class MLP(MLPKernel):
    @one_launch
    def __call__(self, x: Tensor) -> Tensor:
        hidden = activate(self.spec, project(x.double(), self.tensors, "w13", "b13", self.spec.quant))
        return project(hidden, self.tensors, "w2", "b2", self.spec.quant).to(x.dtype)
