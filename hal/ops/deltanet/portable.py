import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.deltanet.spec import DeltaNetKernel, DeltaNetSpec
from hal.ops.portable_math import without_autocast
from hal.ops.recurrent.portable import PortableRecurrent
from hal.ops.recurrent.scan import Tokens
from hal.ops.recurrent.state import RecurrentState


class PortableDeltaNet(DeltaNetKernel, PortableRecurrent[DeltaNetSpec]):
    """The convolution and the gates, then `rule`, which can be overridden. A call with marks does not use it."""

    @without_autocast
    def __call__(
        self, qkv: Tensor, a: Tensor, b: Tensor, state: RecurrentState, batch: Batch, **marks: Tensor
    ) -> Tensor:
        spec = self.spec
        q, k, v = self._convolve(qkv, state, batch, marks).split(spec.widths, 1)
        q, k = (x.unflatten(1, (-1, spec.key_dim)) for x in (q, k))
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        tokens = (q, k, v.unflatten(1, (-1, spec.value_dim)), self._log_decay(a), b.float().sigmoid())
        out = self._scan(self._tokens(*tokens), state, batch, marks) if marks else self.rule(*tokens, state, batch)
        return out.to(qkv.dtype)

    def rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: RecurrentState, batch: Batch
    ) -> Tensor:
        """The delta rule, updating `state.recurrent`. All float32: q and k [T, key heads, key_dim], normalised, with q
        not yet scaled; v [T, value heads, value_dim]; the gates [T, value heads], except that with `decay_per_channel`
        the log decay is [T, value heads, key_dim].
        """
        return self._scan(self._tokens(q, k, v, log_decay, beta), state, batch, {})

    def _log_decay(self, a: Tensor) -> Tensor:
        spec = self.spec
        rate, gate = self.tensors["a_log"].exp(), a.float() + self.tensors["dt_bias"]
        if spec.decay_per_channel:
            rate, gate = rate[:, None], gate.unflatten(1, (-1, spec.key_dim))
        return -rate * F.softplus(gate) if spec.decay_bound is None else spec.decay_bound * (rate * gate).sigmoid()

    def _tokens(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tokens:
        return Tokens(q * self.spec.key_dim**-0.5, k, v, log_decay.reshape(*beta.shape, -1), beta[..., None])
