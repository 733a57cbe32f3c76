"""DeepSeek-V4's attention: a window of rows, pooled rows and a sink in one softmax."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_args

import torch
from pydantic import Field
from torch import Tensor

from hal.core.batch import Batch, FirstKey
from hal.core.checks import check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.host_lists import read_count
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, FLAG, Option, Options, Spec, Weight
from hal.core.types import CacheDType, Count, DType, Positive
from hal.ops.latent_attention.cache import LatentCache, allocate, store
from hal.ops.latent_attention.spec import LatentAttentionSpec, check_latent_cache
from hal.ops.merge.spec import MergeSpec
from hal.ops.paged import check_paged_batch

if TYPE_CHECKING:
    from hal.core.capabilities import Capabilities


class PooledAttentionSpec(Spec["PooledAttention"]):
    """One softmax over two sets of rows, each of which is both key and value for every head.

    The query at index t of its sequence sees the last `window` tokens' rows, its own included, and the first
    (t + 1) // pool_ratio pooled rows, or with `top_k` those of them that its `indices` name. A sink is one more score
    per head, with no value. Unused cache rows may hold NaN.
    """

    op = "pooled_attention"
    sizes = ("num_heads", "latent_dim", "window", "pool_ratio", "block_size", "max_tokens")
    options: ClassVar[Options] = {
        "dtype": DTYPE,
        "cache_dtype": Option(None, (None, *get_args(CacheDType))),
        "has_sinks": FLAG,
        "top_k": Option(None),
        "frees_blocks": FLAG,
    }
    free = ("scale",)

    num_heads: Count
    latent_dim: Count
    window: Count
    pool_ratio: Annotated[Count, Field(gt=1)]
    dtype: DType
    top_k: Count | None = None
    has_sinks: bool = False
    block_size: Count | None = None
    scale: Positive | None = None
    """None is latent_dim ** -0.5. A built op's spec has this and the block size filled in."""
    cache_dtype: CacheDType | None = None
    """Of both caches. With "fp8", `build` takes one `latent_scale` for both, which defaults to 1."""
    frees_blocks: bool = False
    """In the window's cache, rows behind the first query's window may hold NaN, and their blocks may be -1."""

    @property
    def window_attention(self) -> LatentAttentionSpec:
        """The window and the sinks alone. A `LatentQKVSpec` of this writes the window's cache."""
        return self._over_rows(window=self.window, has_sinks=self.has_sinks, frees_blocks=self.frees_blocks)

    @property
    def pooled_attention(self) -> LatentAttentionSpec:
        """The pooled rows alone."""
        return self._over_rows(pool_ratio=self.pool_ratio, top_k=self.top_k)

    @property
    def cache_bytes_per_token(self) -> int:
        """Of both caches, where no block behind the window is freed."""
        return self.window_attention.cache_bytes_per_token + self.pooled_attention.cache_bytes_per_token

    def tensors(self) -> dict[str, Weight]:
        return self.window_attention.tensors()

    def parts(self) -> dict[str, Spec[Any]]:
        return {
            "window": self.window_attention.replace(returns_lse=True),
            "pooled": self.pooled_attention.replace(returns_lse=True),
            "merge": MergeSpec(
                num_heads=self.num_heads, value_dim=self.latent_dim, dtype=self.dtype, **self._shared_fields()
            ),
        }

    def _over_rows(self, **fields: Any) -> LatentAttentionSpec:
        same = ("num_heads", "latent_dim", "dtype", "block_size", "scale", "cache_dtype")
        fields |= {name: getattr(self, name) for name in same}
        return LatentAttentionSpec(rotary_dim=0, **fields, **self._shared_fields())

    def _settled(self, capabilities: Capabilities) -> PooledAttentionSpec:
        block_size = self.block_size or capabilities.target.block_size
        return self.replace(block_size=block_size, scale=self.scale or self.latent_dim**-0.5)


class PooledAttentionKernel(Kernel[PooledAttentionSpec]):
    """Both caches are contiguous. The scales of an 8-bit one are the cache's: read them there at each call."""

    spec_type = PooledAttentionSpec

    def __call__(
        self,
        q: Tensor,
        cache: LatentCache,
        pooled: LatentCache,
        batch: Batch,
        pooled_batch: Batch,
        indices: Tensor | None,
    ) -> Tensor:
        """The batches differ at most in their blocks. Padding rows of `indices` and of the result may hold anything."""
        raise NotImplementedError

    def store(self, rows: Tensor, cache: LatentCache, slots: Tensor) -> None:
        """`cache.write` for the caches that this op makes. `slots` is int64; skip a negative one."""
        store(rows, cache, slots)


class PooledAttention(Op[PooledAttentionSpec, PooledAttentionKernel]):
    _writes_pools = False

    def __init__(self, kernel: PooledAttentionKernel, *args: Any) -> None:
        super().__init__(kernel, *args)
        spec = self.spec
        self._claims = kernel.backend._offers[spec.op, self.support.kernel or ""].claims
        self._window_spec, self._pooled_spec = spec.window_attention, spec.pooled_attention
        self._reach = (self._window_spec._first_key,) if spec.frees_blocks else ()

    def __call__(
        self,
        q: Tensor,
        cache: LatentCache,
        pooled: LatentCache,
        batch: Batch,
        *,
        indices: Tensor | None = None,
        pooled_batch: Batch | None = None,
    ) -> Tensor:
        """[T, heads, latent_dim] in and out. The new rows must be in both caches already.

        `indices` is int32 [T, top_k]: for each query, pooled rows that it can see, without repeats, and then -1.
        `pooled_batch` has the same lengths as `batch`, and the blocks of a pooled cache that has its own.
        """
        spec, pooled_batch = self.spec, batch if pooled_batch is None else pooled_batch
        if is_tracing():
            handles = [batch._handle, pooled_batch._handle, cache._handle, pooled._handle]
            return trace(self._handle, [q, indices, *handles, *cache._traced, *pooled._traced], (q.shape, q.dtype))
        self._check_step("cache", cache, batch, 1, *self._reach)
        self._check_step("pooled", pooled, pooled_batch, spec.pool_ratio)
        if pooled_batch is not batch:
            _check_same_lengths(batch, pooled_batch)
        tokens = batch.num_tokens
        q = check("q", q, (tokens, spec.num_heads, spec.latent_dim), (spec.dtype,), self.device)
        if (spec.top_k is None) != (indices is None):
            raise InvalidInput(f"indices is {'missing' if spec.top_k else 'given'}; the spec has top_k={spec.top_k}")
        if indices is not None:
            indices = check("indices", indices, (tokens, spec.top_k), (torch.int32,), self.device)
        self._admit(tokens, batch)
        if tokens and batch.num_sequences:
            return self._kernel(q, cache, pooled, batch, pooled_batch, indices)
        return q.new_zeros(q.shape)

    def new_cache(self, num_blocks: int) -> LatentCache:
        """A zeroed cache for the window's rows."""
        return self._new_cache(self._window_spec, num_blocks)

    def new_pooled_cache(self, num_blocks: int) -> LatentCache:
        """A zeroed cache for the pooled rows."""
        return self._new_cache(self._pooled_spec, num_blocks)

    def _new_cache(self, spec: LatentAttentionSpec, num_blocks: int) -> LatentCache:
        shape = (read_count("num_blocks", num_blocks), spec.rows_per_block)
        pools: dict[str, Any] = allocate("joined", shape, spec._widths, spec._stored_dtype, self.device)
        if spec.cache_dtype == "fp8":
            pools["latent_scale"] = self._small_tensors.get("latent_scale", 1.0)
        cache = LatentCache(**pools, dtype=spec.dtype, block_size=spec.block_size, pool_ratio=spec.pool_ratio)
        cache._store = self._kernel.store
        return cache

    def _check_step(self, name: str, cache: Any, batch: Batch, pool_ratio: int, *reach: FirstKey) -> None:
        spec = self.spec
        form = (self.device, spec.dtype, spec.block_size, pool_ratio, spec.latent_dim, 0, spec.cache_dtype)
        check_latent_cache(name, cache, form)
        if cache.joined is None:
            raise InvalidInput(f"{name} has layout {cache.layouts[0]}; expected contiguous rows")
        check_paged_batch(batch, cache, self.device, self._claims, *reach)

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        q, indices, batch, pooled_batch, cache, pooled, *tensors = inputs
        half = len(tensors) // 2
        caches = find(cache)._over(*tensors[:half]), find(pooled)._over(*tensors[half:])
        return self(q, *caches, find(batch), indices=indices, pooled_batch=find(pooled_batch))


def _check_same_lengths(batch: Batch, other: Batch) -> None:
    sizes = [(each.num_tokens, each.num_sequences) for each in (other, batch)]
    if sizes[0] != sizes[1]:
        raise InvalidInput(f"pooled_batch has (tokens, sequences) {sizes[0]}; expected those of batch, {sizes[1]}")
    if batch.host and other.host and batch.host != other.host:
        raise InvalidInput("pooled_batch has other lengths than batch; expected the same, with other blocks")
