"""The dense projection."""

from torch import Tensor

from hal.vendor import LinearKernel
from hal_backends.cpu.reference._shared import one_launch
from hal_backends.cpu.reference.formats import project


class Linear(LinearKernel):
    @one_launch
    def __call__(self, x: Tensor) -> Tensor:
        return project(x.double(), self.tensors, "weight", "bias", self.spec.quant).to(x.dtype)
