"""The gated delta net."""

from torch import Tensor

import hal
from hal.vendor import DeltaNetKernel
from hal_backends.cpu.reference import _recurrent
from hal_backends.cpu.reference._shared import one_launch, softplus


class DeltaNet(DeltaNetKernel):
    commit = one_launch(_recurrent.commit)

    @one_launch
    def __call__(
        self, qkv: Tensor, a: Tensor, b: Tensor, state: hal.RecurrentState, batch: hal.Batch, **marks: Tensor
    ) -> Tensor:
        spec, heads = self.spec, self.spec.num_value_heads
        rate = self.tensors["a_log"].double().exp()[:, None]
        gate = (a.double() + self.tensors["dt_bias"]).reshape(len(a), heads, -1)
        log_decay = -rate * softplus(gate) if spec.decay_bound is None else spec.decay_bound * (rate * gate).sigmoid()
        beta = b.double().sigmoid()[:, :, None]

        def rule(row: int, convolved: Tensor, memory: Tensor) -> _recurrent.Token:
            q, k, v = convolved.split(spec.widths)
            q, k = self._unit(q) / spec.key_dim**0.5, self._unit(k)
            recalled = _recurrent.read(k, memory * log_decay[row].exp()[:, :, None])
            return _recurrent.Token(k, beta[row] * (v.view(heads, -1) - recalled), log_decay[row], q)

        return _recurrent.walk(self, qkv, rule, state, batch, marks)

    def _unit(self, x: Tensor) -> Tensor:
        """Normalised, as [key heads, key_dim]."""
        x = x.view(-1, self.spec.key_dim)
        return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
