from typing import Any

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.latent_attention.cache import LatentCache
from hal.ops.latent_qkv.spec import LatentQKVKernel
from hal.ops.portable_math import rms_norm, stays_wide
from hal.ops.rotation import Rotation


class PortableLatentQKV(LatentQKVKernel):
    """The norms, RoPE and the store, for `projected` specs."""

    def prepare(self) -> None:
        spec = self.spec
        self._one = torch.ones(1, device=self.device)
        if spec.rope:
            rope = spec.rope.model_copy(update={"rotary_dim": spec.rotated_dim})
            widths = (spec.attention.query_dim, spec.widths[1])
            self._rotations = [Rotation(rope, width, self.device, last=True) for width in widths]

    def __call__(self, x: Tensor, cache: LatentCache, batch: Batch, kv: Tensor | None) -> Tensor:
        assert kv is not None
        spec, size = self.spec, self.spec.attention.latent_dim
        q = x.unflatten(1, (spec.attention.num_heads, -1))
        if spec.query_norm:
            q = rms_norm(q, self._one, spec.eps)
        rows = torch.cat([rms_norm(kv[:, :size], self.tensors["kv_norm"], spec.eps), kv[:, size:].float()], 1)
        if spec.rope:
            q, rows = (turn(each, batch.positions) for turn, each in zip(self._rotations, (q, rows), strict=True))
        if spec.deinterleaved:
            q, rows = self._deinterleave(q), self._deinterleave(rows)
        cache.write(rows.to(cache.dtype), batch.slots)
        return q.to(x.dtype, copy=not (spec.query_norm or spec.rope)).contiguous()

    def _deinterleave(self, x: Tensor) -> Tensor:
        start = x.shape[-1] - self.spec.rotated_dim
        return torch.cat([x[..., :start], x[..., start::2], x[..., start + 1 :: 2]], -1)


class ComposedLatentQKV(LatentQKVKernel):
    composed = True

    def prepare(self) -> None:
        self._widths = self.spec.widths
        self._projection = self._build_part("projection")
        if self.spec.query_rank:
            self._q_norm, self._q_up = self._build_named("q_norm"), self._build_named("q_up")
        self._rest = self._build_part("rope_store")
        queries = (self._q_norm, self._q_up) if self.spec.query_rank else ()
        self._stays_wide = stays_wide(self.spec.attention.dtype, self._projection, self._rest, *queries)

    def __call__(
        self, x: Tensor, cache: LatentCache, batch: Batch, kv: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        if self._stays_wide:
            return self._in_float32(x, cache, batch)
        projected, width = self._projection(x), self._widths[0]
        q, kv = projected[:, :width], projected[:, width:]
        if not self.spec.query_rank:
            return self._rest(q, cache, batch, kv=kv)
        latent = self._q_norm(q)
        q = self._rest(self._q_up(latent), cache, batch, kv=kv)
        return (q, latent) if self.spec.returns_query_latent else q

    def _in_float32(self, x: Tensor, cache: LatentCache, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        latent, kv = self._projection._kernel(x.float()).tensor_split([self._widths[0]], 1)
        if self.spec.query_rank:
            latent = self._q_norm._kernel(latent, None, None)
        q = self._q_up._kernel(latent) if self.spec.query_rank else latent
        q = self._rest._kernel(q, cache, batch, kv).to(x.dtype)
        return (q, latent.to(x.dtype)) if self.spec.returns_query_latent else q

    def weights(self) -> dict[str, Tensor]:
        up = self._q_up.weights() if self.spec.query_rank else {}
        return self._projection.weights() | {name.replace("weight", "q_up"): value for name, value in up.items()}

    def _build_named(self, role: str) -> Any:
        """Build a part whose `weight` this op knows by the part's role."""
        spec = self.spec.parts()[role]
        names = {
            name: f"{role}_smooth" if name == "smooth" else name.replace("weight", role) for name in spec.tensors()
        }
        tensors = {name: self.tensors.pop(own) for name, own in names.items() if own in self.tensors}
        return self.backend.build(spec, **tensors)
