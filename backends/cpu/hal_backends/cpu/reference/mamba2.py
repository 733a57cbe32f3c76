"""Mamba-2."""

from torch import Tensor

import hal
from hal.vendor import Mamba2Kernel
from hal_backends.cpu.reference import _recurrent
from hal_backends.cpu.reference._shared import one_launch, softplus


class Mamba2(Mamba2Kernel):
    commit = one_launch(_recurrent.commit)

    @one_launch
    def __call__(self, xbc: Tensor, dt: Tensor, state: hal.RecurrentState, batch: hal.Batch, **marks: Tensor) -> Tensor:
        spec = self.spec
        a_log, skip = (self.tensors[name].double()[:, None] for name in ("a_log", "skip"))
        step = softplus(dt.double() + self.tensors["dt_bias"])[:, :, None]
        log_decay = -a_log.exp() * step

        def rule(row: int, convolved: Tensor, memory: Tensor) -> _recurrent.Token:
            x, b, c = convolved.split(spec.widths)
            x, b, c = x.view(spec.num_heads, -1), b.view(spec.num_groups, -1), c.view(spec.num_groups, -1)
            return _recurrent.Token(b, step[row] * x, log_decay[row], c, skip * x)

        return _recurrent.walk(self, xbc, rule, state, batch, marks)
