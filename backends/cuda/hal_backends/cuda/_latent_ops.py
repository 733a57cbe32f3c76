"""The kernel classes of latent, sparse and pooled attention, and of the hyper-connections around them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import hal
from hal import vendor

from ._ops import Calls, _OnGpu, _query_start

if TYPE_CHECKING:
    from ._kernels.rotation import Rotation


class LatentAttention(_OnGpu, vendor.LatentAttentionKernel):
    @classmethod
    def large_calls(cls, spec: hal.LatentAttentionSpec) -> Calls:
        """Many splits, and a prompt that is expanded."""
        return [(1, True, 1200), (640, False, 0)]

    def prepare(self) -> None:
        from ._kernels.latent_attention import attend_latent
        from ._kernels.latent_cache import store_rows

        if not self.spec.bare:
            self.tensors["kv_up"] = self.tensors["kv_up"].contiguous()
        kv_up, sinks = self.tensors.get("kv_up"), self.tensors.get("sinks")
        self._run = partial(attend_latent, self.gpu, self.spec, kv_up=kv_up, sinks=sinks)
        self._store = store_rows

    def __call__(self, q: Tensor, cache: hal.LatentCache, batch: hal.Batch, indices: Tensor | None) -> Any:
        out, lse = self._run(q, cache, batch, indices)
        return (out, lse) if self.spec.returns_lse else out

    def store(self, rows: Tensor, cache: hal.LatentCache, slots: Tensor) -> None:
        self._store(self.gpu, rows, cache, slots)


class LatentQKV(_OnGpu, vendor.LatentQKVKernel):
    def prepare(self) -> None:
        from ._kernels.latent_qkv import rotate_and_store_latent

        rotation = _rotation(self.spec.rope, self.spec.rotated_dim, self.device)
        self._run = partial(
            rotate_and_store_latent, self.gpu, self.spec, norm=self.tensors["kv_norm"], rotation=rotation
        )

    def __call__(self, x: Tensor, cache: hal.LatentCache, batch: hal.Batch, kv: Tensor | None) -> Tensor:
        assert kv is not None
        return self._run(x, kv, cache, batch.slots, batch.positions)


class Indexer(_OnGpu, vendor.IndexerKernel):
    @classmethod
    def large_calls(cls, spec: hal.IndexerSpec) -> Calls:
        """More scores than the choice reads at once."""
        return [(2, True, 5000)]

    def prepare(self) -> None:
        from ._kernels.indexer import choose, store_keys

        self._run, self._store = partial(choose, self.gpu, self.spec), store_keys

    def __call__(self, q: Tensor, weights: Tensor | None, cache: hal.IndexerCache, batch: hal.Batch) -> Tensor:
        chosen = self._run(q, weights, cache.k, _query_start(batch), batch.kv_lens, batch.block_table, batch.max_kv_len)
        return chosen if self.spec.per_head else chosen.squeeze(1)

    def store(self, k: Tensor, cache: hal.IndexerCache, slots: Tensor) -> None:
        self._store(self.gpu, k, cache.k, slots, cache.block_size, cache.pool_ratio)


class Pooling(_OnGpu, vendor.PoolingKernel):
    def prepare(self) -> None:
        from ._kernels.pooling import pool

        bias, norm = self.tensors.get("bias"), self.tensors.get("norm")
        rotation = _rotation(self.spec.rope, self.spec.head_dim, self.device)
        self._run = partial(pool, self.gpu, self.spec, bias=bias, norm=norm, rotation=rotation)

    def __call__(
        self, values: Tensor, gates: Tensor | None, state: hal.PoolingState, batch: hal.Batch, **saving: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._run(values, gates, state.tail, batch, **saving)


class HyperConnection(_OnGpu, vendor.HyperConnectionKernel):
    def prepare(self) -> None:
        from ._kernels.hyper_connection import connect

        self._run = partial(connect, self.gpu, self.spec, **self.tensors)

    def __call__(self, streams: Tensor, update: Tensor | None, gains: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        return self._run(streams, update, gains)


def _rotation(rope: hal.RopeSpec | None, size: int, device: torch.device) -> Rotation | None:
    from ._kernels.rotation import Rotation

    return rope and Rotation(rope.frequencies(size).to(device), None, rope.amplitude, rope.pairing == "adjacent")
