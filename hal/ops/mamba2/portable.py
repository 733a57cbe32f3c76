import torch.nn.functional as F
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.mamba2.spec import Mamba2Kernel, Mamba2Spec
from hal.ops.portable_math import without_autocast
from hal.ops.recurrent.portable import PortableRecurrent
from hal.ops.recurrent.scan import Tokens
from hal.ops.recurrent.state import RecurrentState


class PortableMamba2(Mamba2Kernel, PortableRecurrent[Mamba2Spec]):
    @without_autocast
    def __call__(self, xbc: Tensor, dt: Tensor, state: RecurrentState, batch: Batch, **marks: Tensor) -> Tensor:
        spec = self.spec
        x, b, c = self._convolve(xbc, state, batch, marks).split(spec.widths, 1)
        x = x.unflatten(1, (-1, spec.head_dim))
        b, c = (each.unflatten(1, (-1, spec.state_size)) for each in (b, c))
        step = F.softplus(dt.float() + self.tensors["dt_bias"])[..., None]
        log_decay = -self.tensors["a_log"].exp()[:, None] * step
        out = self._scan(Tokens(c, b, step * x, log_decay, None), state, batch, marks)
        return (out + self.tensors["skip"][:, None] * x).to(xbc.dtype)
