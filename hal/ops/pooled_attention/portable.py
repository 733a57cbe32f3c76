from torch import Tensor

from hal.core.batch import Batch
from hal.ops.latent_attention.cache import LatentCache
from hal.ops.pooled_attention.spec import PooledAttentionKernel


class ComposedPooledAttention(PooledAttentionKernel):
    composed = True

    def prepare(self) -> None:
        self._window, self._pooled, self._merge = map(self._build_part, ("window", "pooled", "merge"))

    def __call__(
        self,
        q: Tensor,
        cache: LatentCache,
        pooled: LatentCache,
        batch: Batch,
        pooled_batch: Batch,
        indices: Tensor | None,
    ) -> Tensor:
        near, far = self._window(q, cache, batch), self._pooled(q, pooled, pooled_batch, indices=indices)
        return self._merge(*near, *far)[0]

    def store(self, rows: Tensor, cache: LatentCache, slots: Tensor) -> None:
        (self._window if cache.pool_ratio == 1 else self._pooled)._kernel.store(rows, cache, slots)
