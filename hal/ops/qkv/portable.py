import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.attention.cache import KVCache
from hal.ops.portable_math import rms_norm, stays_wide
from hal.ops.qkv.spec import QKVKernel


class PortableQKV(QKVKernel):
    """QK-norm, RoPE and the store, for `projected` specs. `norm`, `rotate` and `store` can each be overridden."""

    def prepare(self) -> None:
        spec, head_dim = self.spec, self.spec.attention.head_dim
        if spec.qk_norm:
            self.norm_weights = [self.tensors[name] + spec.qk_norm.offset for name in ("q_norm", "k_norm")]
            self._ones = torch.ones(spec.attention.value_size, dtype=torch.float32, device=self.device)
        if spec.rope:
            self._frequencies = spec.rope.frequencies(head_dim).to(self.device)
            self._axes = torch.tensor(spec.rope.axes(head_dim), device=self.device)

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        spec = self.spec
        q, k, v = x.split(spec.widths, 1)
        q, k = (part.unflatten(1, (-1, spec.attention.head_dim)) for part in (q, k))
        v = k if spec.keys_as_values else v.unflatten(1, (-1, spec.attention.value_size))
        if spec.qk_norm and spec.qk_norm.norms_values:
            v = self.norm(v, self._ones, spec.qk_norm.eps).to(x.dtype)
        if spec.qk_norm:
            q, k = (
                self.norm(part.reshape(len(x), -1, len(weight)), weight, spec.qk_norm.eps).reshape(part.shape)
                for part, weight in zip((q, k), self.norm_weights, strict=True)
            )
        if spec.rope:
            q, k = self.rotate(q, k, batch.positions)
        if spec.temperature:
            q = q * spec.temperature.factors(batch.positions)[:, None, None]
        self.store(k.to(cache.dtype), v.to(cache.dtype), cache, batch.slots)
        return q.to(x.dtype, copy=not (spec.qk_norm or spec.rope)).contiguous()

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm of [T, n, size] by a float32 weight that includes the offset. The result has any float dtype."""
        return rms_norm(x, weight, eps)

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 [T, rotary_dim / 2] each, with scaling and M-RoPE sections applied."""
        assert self.spec.rope
        angles = (positions[:, None] if positions.dim() == 1 else positions[self._axes].T) * self._frequencies
        return angles.cos() * self.spec.rope.amplitude, angles.sin() * self.spec.rope.amplitude

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[T, heads, D] each, in and out, of any float dtype."""
        assert self.spec.rope
        cos, sin = (table[:, None] for table in self.cos_sin(positions))
        size = 2 * cos.shape[-1]
        shape, axis = ((2, -1), -2) if self.spec.rope.pairing == "half" else ((-1, 2), -1)

        def turn(x: Tensor) -> Tensor:
            first, second = x[..., :size].float().unflatten(-1, shape).unbind(axis)
            turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
            return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:].float()], -1)

        return turn(q), turn(k)

    def store(self, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
        cache.write(k, v, slots)


class ComposedQKV(QKVKernel):
    composed = True

    def prepare(self) -> None:
        self._projection = None if self.spec.projected else self._build_part("projection")
        self._rest = self._build_part("rope_store")
        self._width = sum(self.spec.widths[:3])
        self._stays_wide = stays_wide(self.spec.attention.dtype, self._projection, self._rest)

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        if self._projection and self._stays_wide:
            projected = self._projection._kernel(x.float())
            q = self._rest._kernel(projected[:, : self._width], cache, batch).to(x.dtype)
        else:
            projected = self._projection(x) if self._projection else x
            q = self._rest(projected[:, : self._width] if self.spec.output_gate else projected, cache, batch)
        if not self.spec.output_gate:
            return q
        gate = projected[:, self._width :].unflatten(1, q.shape[1:])
        return q, gate.to(x.dtype, copy=True, memory_format=torch.contiguous_format)

    def weights(self) -> dict[str, Tensor]:
        return self._projection.weights() if self._projection else {}
