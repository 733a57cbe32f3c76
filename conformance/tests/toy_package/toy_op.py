"""A whole op that hal does not ship, and a backend with a right and a wrong kernel for it."""

from typing import ClassVar

import torch.nn.functional as F

from hal.core.checks import check
from hal.core.graph.compiling import is_tracing, trace
from hal.core.op import Op
from hal.core.spec import DTYPE, FLAG, Spec, Weight
from hal.core.types import Count, DType
from hal.ops.definition import OpDefinition, portable_offer
from hal.ops.sample import Cost, Sample
from hal.vendor import Kernel, Plugin, Target, one_of
from hal_conformance._suite import Suite, table


class SwiGLUSpec(Spec["SwiGLU"]):
    """silu(gate) * up + bias, where x is [gate, up]."""

    op = "swiglu"
    sizes = ("size", "max_tokens")
    options: ClassVar = {"dtype": DTYPE, "has_bias": FLAG}

    size: Count
    dtype: DType
    has_bias: bool = False

    def tensors(self):
        return {"bias": Weight((self.size,))} if self.has_bias else {}


class SwiGLU(Op):
    def __call__(self, x):
        size = self.spec.size
        if is_tracing():
            return trace(self._handle, [x], ([x.shape[0], size], x.dtype))
        x = check("x", x, (None, 2 * size), (self.spec.dtype,), self.device)
        self._admit(len(x))
        return self._kernel(x) if len(x) else x.new_empty(0, size)


class PortableSwiGLU(Kernel):
    spec_type = SwiGLUSpec

    def __call__(self, x):
        gate, up = x.float().chunk(2, -1)
        return (F.silu(gate) * up + self.tensors.get("bias", 0)).to(x.dtype)


class SwiGLUSample(Sample):
    def inputs(self, tokens, source=""):
        return {"x": self.rows(tokens, 2 * self.spec.size)}

    @staticmethod
    def layer(shape, dtype, quant):
        return SwiGLUSpec(size=shape.intermediate, dtype=dtype)

    def cost(self, weights, arguments):
        return Cost(bytes=arguments[0].nbytes * 3 // 2)


class SwiGLUSuite(Suite):
    awkward = table("size", (48,), (257,), (1,))

    def make_spec(self, pick):
        return SwiGLUSpec(size=pick.size("size", 48), **pick.options("dtype", "has_bias"))

    def build_reference(self, spec, weights):
        def reference(x):
            gate, up = x.double().chunk(2, -1)
            return gate / (1 + (-gate).exp()) * up + weights.get("bias", 0)

        return reference


SWIGLU = OpDefinition(SwiGLU, (portable_offer(PortableSwiGLU),), SwiGLUSample)
SUITE = SwiGLUSuite()


class Right(Kernel):
    spec_type = SwiGLUSpec

    def __call__(self, x):
        gate, up = x.float().chunk(2, -1)
        return (gate * gate.sigmoid() * up).to(x.dtype)


class Wrong(Right):
    def __call__(self, x):
        """Past four tokens, it takes the up for the gate."""
        return super().__call__(x.roll(self.spec.size, 1) if len(x) > 4 else x)


class ToyPlugin(Plugin):
    interface = 1
    priority = None

    def probe(self, device):
        return Target(device="cpu", chip="toy")

    def kernels(self, target):
        limits = {"dtype": one_of("float32", "bfloat16")}
        return [Wrong.declare("wrong", limits, graph="any"), Right.declare("right", limits, graph="any")]
