"""The front end of attention."""

import math

from torch import Tensor

import hal
from hal.vendor import QKVKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, rms_norm
from hal_backends.cpu.reference.cache import write
from hal_backends.cpu.reference.formats import project
from hal_backends.cpu.reference.rope import rotate


class QKV(QKVKernel):
    @one_launch
    def __call__(self, x: Tensor, cache: hal.KVCache, batch: hal.Batch) -> Tensor | tuple[Tensor, Tensor]:
        spec = self.spec
        check_range("slot", batch.slots, cache.num_blocks * cache.block_size)
        wide = x.double() if spec.projected else project(x.double(), self.tensors, "weight", "bias", spec.quant)
        q, k, v, *gate = wide.split(spec.widths, 1)
        q, k, *gate = (part.reshape(len(x), -1, spec.attention.head_dim) for part in (q, k, *gate))
        v = k if spec.keys_as_values else v.reshape(len(x), -1, spec.attention.value_size)
        if spec.qk_norm and spec.qk_norm.norms_values:
            v = rms_norm(v, v.new_ones(()), spec.qk_norm.eps, 0.0)
        q = self._rotate(self._norm(q, "q_norm"), batch.positions)
        k = self._rotate(self._norm(k, "k_norm"), batch.positions)
        if temperature := spec.temperature:
            for row, position in enumerate(batch.positions.view(-1, len(x))[0].tolist()):
                q[row] *= 1 + temperature.strength * math.log1p((position + temperature.offset) // temperature.period)
        write(cache, k, v, batch.slots)
        q = q.to(x.dtype).contiguous()
        return (q, gate[0].to(x.dtype).contiguous()) if spec.output_gate else q

    def _norm(self, x: Tensor, weight: str) -> Tensor:
        norm = self.spec.qk_norm
        if norm is None:
            return x
        rows = x if norm.kind == "per_head" else x.flatten(1)
        return rms_norm(rows, self.tensors[weight], norm.eps, norm.offset).reshape(x.shape)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotate(x, self.spec.rope, positions) if self.spec.rope else x.clone()
