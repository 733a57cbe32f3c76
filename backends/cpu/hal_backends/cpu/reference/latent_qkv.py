"""The front end of latent attention."""

import torch
from torch import Tensor

import hal
from hal.vendor import LatentQKVKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, rms_norm
from hal_backends.cpu.reference.formats import project
from hal_backends.cpu.reference.latent_cache import write


class LatentQKV(LatentQKVKernel):
    @one_launch
    def __call__(
        self, x: Tensor, cache: hal.LatentCache, batch: hal.Batch, kv: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        spec, size = self.spec, self.spec.attention.latent_dim
        check_range("slot", batch.slots, cache.num_blocks * cache.block_size)
        if kv is None:
            q, rows = project(x.double(), self.tensors, "weight", "bias", spec.quant).split(spec.widths, 1)
        else:
            q, rows = x.double(), kv.double()
        if spec.query_rank:
            latent = rms_norm(q, self.tensors["q_norm"], spec.eps, 0)
            q = project(latent, self.tensors, "q_up", "q_up_bias", spec.quant)
        q = q.reshape(len(x), spec.attention.num_heads, -1)
        if spec.query_norm:
            q = rms_norm(q, torch.ones(1), spec.eps, 0)
        rows = torch.cat([rms_norm(rows[:, :size], self.tensors["kv_norm"], spec.eps, 0), rows[:, size:]], 1)
        write(cache, self._rotate(rows[:, None], batch.positions)[:, 0], batch.slots)
        q = self._rotate(q, batch.positions).to(x.dtype).contiguous()
        return (q, latent.to(x.dtype)) if spec.returns_query_latent else q

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Each pair is a complex number."""
        spec, out = self.spec, x.clone()
        if spec.rope is None:
            return out
        start, pairs = x.shape[-1] - spec.rotated_dim, torch.arange(spec.rotated_dim // 2)
        halves = (start + pairs, start + len(pairs) + pairs)
        read = halves if spec.rope.pairing == "half" else (start + 2 * pairs, start + 2 * pairs + 1)
        written = halves if spec.deinterleaved else read
        angles = positions.double()[:, None, None] * spec.rope.frequencies(spec.rotated_dim).double()
        turned = torch.complex(x[..., read[0]], x[..., read[1]]) * (1j * angles).exp() * spec.rope.amplitude
        out[..., written[0]], out[..., written[1]] = turned.real, turned.imag
        return out
