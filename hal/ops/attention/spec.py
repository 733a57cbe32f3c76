"""Paged attention for prefill, decode and mixed batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, get_args

import torch
from pydantic import model_validator
from torch import Tensor

from hal.core.batch import Batch, check_batch
from hal.core.checks import check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.host_lists import read_count
from hal.core.kernel import Kernel
from hal.core.op import KernelT, Op
from hal.core.pools import check_no_overlap
from hal.core.spec import DTYPE, FLAG, Option, Options, Spec, SpecT, Weight
from hal.core.types import CacheDType, CacheLayout, Count, DType, Positive, Scalar
from hal.ops.attention.cache import SCALES, KVCache, allocate, store
from hal.ops.attention.cache_codes import CODE_DTYPES

if TYPE_CHECKING:
    from hal.core.capabilities import Capabilities

CACHE_SIZES = ("num_heads", "num_kv_heads", "heads_per_kv_head", "head_dim", "block_size", "max_tokens")
CACHE_OPTIONS = {
    "dtype": DTYPE,
    "cache_layout": Option("token_major", get_args(CacheLayout), superset="strided"),
    "cache_dtype": Option(None, (None, *get_args(CacheDType)), revision=2),
}


class AttentionSpec(Spec["Attention"]):
    """softmax(scale * q @ k.T) @ v over each sequence's cached keys, the new ones included.

    The causal mask aligns the last query with the last key. `window` counts the visible keys, the query's own
    included. `softcap` turns a scaled score s into softcap * tanh(s / softcap). A sink is one more score per head,
    with no value. Consecutive query heads share a KV head. Unused cache slots may hold NaN.

    With `chunk`, the query at index t sees no key before t // chunk * chunk. With `top_k`, it sees only the keys that
    the call's `indices` name, and that these masks leave. A query with no key gives zeros.
    """

    op = "attention"
    sizes = (*CACHE_SIZES, "value_size")
    options: ClassVar[Options] = {
        **CACHE_OPTIONS,
        "causal": Option(True, (True, False)),
        "window": Option(None),
        "softcap": Option(None),
        "has_sinks": FLAG,
        "value_dim": Option(None, revision=2),
        "chunk": Option(None, revision=2),
        "frees_blocks": Option(False, (False, True), revision=2),
        "returns_lse": Option(False, (False, True), revision=2),
        "top_k": Option(None, revision=2),
        "index_span": Option(1, revision=2),
    }
    free = ("scale",)

    num_heads: Count
    num_kv_heads: Count
    head_dim: Count
    dtype: DType
    block_size: Count | None = None
    scale: Positive | None = None
    """None is head_dim ** -0.5. A built op's spec has this, the block size and the layout filled in."""
    causal: bool = True
    window: Count | None = None
    softcap: Positive | None = None
    has_sinks: bool = False
    cache_layout: CacheLayout | None = None
    cache_dtype: CacheDType | None = None
    """None keeps keys and values in `dtype`. With "fp8", `build` takes `k_scale` and `v_scale`, which default to 1."""
    value_dim: Count | None = None
    """The size of a head's values and of its result. None is `head_dim`."""
    chunk: Count | None = None
    frees_blocks: bool = False
    """Keys behind the window or chunk of a sequence's first query may hold anything, and blocks of them may be -1."""
    returns_lse: bool = False
    """Also return each softmax's log-sum-exp, sink included: natural, float32 [T, heads], and -inf with no key."""
    top_k: Count | None = None
    index_span: Count = 1
    """Index j names the keys from j * index_span up to (j + 1) * index_span of the query's own sequence."""

    @model_validator(mode="after")
    def _check(self) -> AttentionSpec:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"num_heads is {self.num_heads}; expected a multiple of num_kv_heads, {self.num_kv_heads}")
        if self.window and not self.causal:
            raise ValueError("window counts keys back from the query's own, so it needs causal=True")
        if self.chunk and not self.causal:
            raise ValueError("chunk hides the keys before the query's own chunk, so it needs causal=True")
        if self.frees_blocks and not (self.window or self.chunk):
            raise ValueError("frees_blocks is True; expected a window or a chunk, behind which blocks can be freed")
        if self.cache_layout == "stacked" and self.value_size != self.head_dim:
            raise ValueError(f"value_dim is {self.value_dim}; a stacked cache needs head_dim, {self.head_dim}")
        if self.index_span > 1 and not self.top_k:
            raise ValueError(f"index_span is {self.index_span}; expected top_k with it")
        return self

    @property
    def value_size(self) -> int:
        """`value_dim`, or its default."""
        return self.value_dim or self.head_dim

    @property
    def cache_bytes_per_token(self) -> int:
        """Of one layer's keys and values, with their scales."""
        scale_bytes = torch.float32.itemsize if self.cache_dtype == "int8" else 0
        return self.num_kv_heads * ((self.head_dim + self.value_size) * self._stored_dtype.itemsize + 2 * scale_bytes)

    @property
    def _stored_dtype(self) -> torch.dtype:
        return CODE_DTYPES[self.cache_dtype] if self.cache_dtype else self.dtype

    def _first_key(self, index: int) -> int:
        """The first key that the query at this index of its sequence may see."""
        return max(0, index + 1 - (self.window or index + 1), index // self.chunk * self.chunk if self.chunk else 0)

    def traits(self) -> dict[str, Scalar]:
        return super().traits() | {
            "heads_per_kv_head": self.num_heads // self.num_kv_heads,
            "value_dim": None if self.value_dim == self.head_dim else self.value_dim,
            "value_size": self.value_size,
        }

    def tensors(self) -> dict[str, Weight]:
        tensors = {"sinks": Weight((self.num_heads,))} if self.has_sinks else {}
        if self.cache_dtype == "fp8":
            tensors |= dict.fromkeys(SCALES, Weight((self.num_kv_heads,), required=False, is_divisor=True))
        return tensors

    def _settled(self, capabilities: Capabilities) -> AttentionSpec:
        layout = capabilities.target.cache_layout
        if layout == "stacked" and self.value_size != self.head_dim:
            layout = "token_major"
        block_size = self.block_size or capabilities.target.block_size
        if layout == "key_transposed" and self.top_k and self.index_span % block_size:
            layout = "head_major"  # or reading one key would fetch its whole block
        return self.replace(
            block_size=block_size,
            cache_layout=self.cache_layout or layout,
            scale=self.scale or self.head_dim**-0.5,
        )


class AttentionKernel(Kernel[AttentionSpec]):
    """The scales of an 8-bit cache are the cache's: read them there at each call, not from `self.tensors`."""

    spec_type = AttentionSpec

    def __call__(self, q: Tensor, cache: KVCache, batch: Batch) -> Any:
        """[T, heads, D] to [T, heads, value_size], or with `returns_lse` to (out, lse). Padding rows may hold anything.

        A kernel that claims `top_k` gets a fourth argument for such a spec: int32 indices [T, kv_heads, top_k].
        """
        raise NotImplementedError

    def attend_into(self, out: Tensor, q: Tensor, cache: KVCache, batch: Batch, indices: Tensor | None = None) -> Any:
        """The call, with `out` as its result. That is contiguous and apart from q. Override this to save the copy."""
        chosen: Any = () if indices is None else (indices,)
        return _copied(out, self(q, cache, batch, *chosen))

    def store(self, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
        """`cache.write` for the caches that this op makes or wraps. `slots` is int64; skip a negative one."""
        store(k, v, cache, slots)


class CacheOp(Op[SpecT, KernelT]):
    """An op that is called with a cache and a batch."""

    def __init__(self, kernel: KernelT, *args: Any) -> None:
        super().__init__(kernel, *args)
        attention: Any = getattr(self.spec, "attention", self.spec)
        claims = kernel.backend._offers[self.spec.op, self.support.kernel or ""].claims
        limit = claims.limits.get("cache_layout")
        self._layouts = frozenset(limit.one_of or () if limit else ["token_major"])
        self._needs_host = claims.host_lengths
        self._reach = (attention._first_key,) if attention.frees_blocks else ()
        sizes = (attention.block_size, attention.num_kv_heads, attention.head_dim, attention.value_size)
        self._cache_form = (self.device, attention.dtype, *sizes, attention.cache_dtype)

    def _check_cache(self, cache: Any) -> None:
        if not isinstance(cache, KVCache):
            raise InvalidInput(f"cache is {type(cache).__name__}; expected a hal.KVCache")
        if cache._form != self._cache_form:
            names = ("device", "dtype", "block_size", "num_kv_heads", "head_dim", "value head_dim", "cache_dtype")
            pairs = zip(names, cache._form, self._cache_form, strict=True)
            raise InvalidInput(
                "; ".join(f"cache has {n} {got}; expected {want}" for n, got, want in pairs if got != want)
            )
        if self._layouts.isdisjoint(cache.layouts):
            raise InvalidInput(
                f"cache has layout {cache.layouts[0]}, which kernel {self.support.kernel} does not take; "
                f"build it with cache_layout={cache.layouts[0]!r} in the attention spec"
            )

    def _check_step(self, cache: KVCache, batch: Batch) -> None:
        self._check_cache(cache)
        check_batch(batch, self.device)
        if batch.block_size != cache.block_size:
            found = f"block_size {batch.block_size}" if batch.block_size else "no block_tables"
            raise InvalidInput(f"batch has {found}; expected the cache's block_size, {cache.block_size}")
        batch._check_below("block", cache.num_blocks, *self._reach)
        if self._needs_host and batch.host is None:
            raise InvalidInput(
                f"kernel {self.support.kernel} reads lengths on the host; give Batch.from_tensors `host`"
            )
        self._admit(batch.num_tokens, batch)


class Attention(CacheOp[AttentionSpec, AttentionKernel]):
    _writes_pools = False

    def __init__(self, kernel: AttentionKernel, *args: Any) -> None:
        super().__init__(kernel, *args)
        self._static_scales: list[Any] = [self._small_tensors.get(name, 1.0) for name in SCALES]
        self._value_size = self.spec.value_size

    def __call__(
        self, q: Tensor, cache: KVCache, batch: Batch, *, indices: Tensor | None = None, out: Tensor | None = None
    ) -> Any:
        """[T, heads, D] to [T, heads, value_size], or with `returns_lse` to (out, lse).

        The new tokens' keys and values must be in the cache already. `indices` are int32 [T, top_k] or
        [T, kv_heads, top_k], without repeats and filled up with -1. `out` gets the result, and is returned.
        """
        spec = self.spec
        if is_tracing():
            forms = [([q.shape[0], spec.num_heads, self._value_size], q.dtype)]
            forms += [([q.shape[0], spec.num_heads], torch.float32)] if spec.returns_lse else []
            results = trace(self._handle, [q, indices, batch._handle, cache._handle, *cache._traced], *forms)
            return results if out is None else _copied(out, results)
        self._check_step(cache, batch)
        tokens = batch.num_tokens
        q = check("q", q, (tokens, spec.num_heads, spec.head_dim), (spec.dtype,), self.device)
        arguments: tuple[Any, ...] = (q, cache, batch)
        if spec.top_k or indices is not None:
            arguments += (self._check_indices(indices, tokens),)
        if out is not None:
            out = check("out", out, (tokens, spec.num_heads, self._value_size), (spec.dtype,), self.device)
        if not (tokens and batch.num_sequences):
            results = q.new_zeros(tokens, spec.num_heads, self._value_size)
            if spec.returns_lse:
                results = results, q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
            return results if out is None else _copied(out, results)
        if out is None:
            return self._kernel(*arguments)
        if out.is_contiguous() and out.untyped_storage().data_ptr() != q.untyped_storage().data_ptr():
            return self._kernel.attend_into(out, *arguments)
        check_no_overlap("out", out)
        return _copied(out, self._kernel(*arguments))

    def new_cache(self, num_blocks: int) -> KVCache:
        """A zeroed cache in the spec's layout."""
        layout, shape = self.spec.cache_layout or "token_major", self._cache_shape(num_blocks)
        return self.wrap_cache(**allocate(layout, shape, self.spec._stored_dtype, self.device, self.spec.value_dim))

    def wrap_cache(self, k: Tensor, v: Tensor, k_scale: Tensor | None = None, v_scale: Tensor | None = None) -> KVCache:
        """A cache over an engine's memory, given as [blocks, block_size, kv_heads, D] views with any strides.

        An int8 cache comes with its scales, [blocks, block_size, kv_heads]. An fp8 cache gets those of `build`.
        """
        spec, scales = self.spec, [k_scale, v_scale]
        stored = (spec._stored_dtype, torch.float8_e4m3fn) if spec.cache_dtype == "fp8" else (spec._stored_dtype,)
        if isinstance(k, Tensor) and k.dtype not in stored:
            raise InvalidInput(f"cache has dtype {k.dtype}; expected {stored[0]}, as cache_dtype is {spec.cache_dtype}")
        if spec.cache_dtype == "fp8":
            if k_scale is not None or v_scale is not None:
                raise InvalidInput("the scales of an fp8 cache are static; give k_scale and v_scale to build")
            scales = self._static_scales
        cache = KVCache(k, v, scales[0], scales[1], spec.dtype)
        self._check_cache(cache)
        cache._store = self._kernel.store
        return cache

    def cache_bytes(self, num_blocks: int) -> int:
        """The size that `new_cache` would allocate."""
        blocks, block_size, *_ = self._cache_shape(num_blocks)
        return blocks * block_size * self.spec.cache_bytes_per_token

    def _cache_shape(self, num_blocks: int) -> tuple[int, int, int, int]:
        num_blocks = read_count("num_blocks", num_blocks)
        return num_blocks, self.spec.block_size or 0, self.spec.num_kv_heads, self.spec.head_dim

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        q, indices, batch, cache, *tensors = inputs
        return self(q, find(cache)._over(*tensors), find(batch), indices=indices)

    def _check_indices(self, indices: Any, tokens: int) -> Tensor:
        spec = self.spec
        if spec.top_k is None or indices is None:
            raise InvalidInput(f"indices is {'missing' if spec.top_k else 'given'}; the spec has top_k={spec.top_k}")
        shape = (tokens, spec.num_kv_heads, spec.top_k)
        if getattr(indices, "ndim", 2) == 3:
            return check("indices", indices, shape, (torch.int32,), self.device)
        return check("indices", indices, shape[::2], (torch.int32,), self.device)[:, None].expand(shape)


def _copied(out: Tensor, results: Any) -> Any:
    return out.copy_(results) if isinstance(results, Tensor) else (out.copy_(results[0]), results[1])
