"""Latent attention: every head attends to one cached row for each token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, get_args

import torch
from pydantic import NonNegativeInt, model_validator
from torch import Tensor

from hal.core.batch import Batch
from hal.core.checks import check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.host_lists import read_integer
from hal.core.kernel import Kernel
from hal.core.op import KernelT, Op
from hal.core.pools import check_no_overlap
from hal.core.spec import DTYPE, Option, Options, Spec, SpecT, Weight
from hal.core.types import CacheDType, Count, DType, Positive, Scalar
from hal.ops.attention.cache_codes import CODE_DTYPES
from hal.ops.latent_attention.cache import LatentCache, LatentLayout, allocate, store
from hal.ops.paged import check_paged_batch

if TYPE_CHECKING:
    from hal.core.capabilities import Capabilities

NEW_FLAG = Option(False, (False, True), revision=2)
LATENT_SIZES = ("num_heads", "latent_dim", "rotary_dim", "head_dim", "block_size", "max_tokens")
LATENT_OPTIONS = {
    "dtype": DTYPE,
    "cache_layout": Option("joined", get_args(LatentLayout), revision=2, superset="strided"),
    "cache_dtype": Option(None, (None, *get_args(CacheDType)), revision=2),
    "bare": NEW_FLAG,
    "has_rotary": Option(True, (True, False), revision=2),
}


class LatentAttentionSpec(Spec["LatentAttention"]):
    """Causal attention in which a cached row [c, r] gives head h the key [Uk[h] @ c, r] and the value Uv[h] @ c.

    `kv_up` holds, for each head, the `head_dim` rows of Uk and then the `value_dim` rows of Uv. A kernel may expand
    the rows, or absorb Uk into the queries and apply Uv last. In the bare form, which has neither size, the row is
    the key and c is the value.

    `window` counts the visible keys, the query's own included. With `top_k`, a query sees only the rows that its
    `indices` name. With a `pool_ratio` r, the query at index t of its sequence sees the first (t + 1) // r rows.
    A sink is one more score per head, with no value. A query with no key gives zeros. Unused cache rows may hold NaN.
    """

    op = "latent_attention"
    sizes = (*LATENT_SIZES, "value_dim")
    options: ClassVar[Options] = {
        **LATENT_OPTIONS,
        "window": Option(None, revision=2),
        "has_sinks": NEW_FLAG,
        "top_k": Option(None, revision=2),
        "pool_ratio": Option(1, revision=2),
        "returns_lse": NEW_FLAG,
        "frees_blocks": NEW_FLAG,
    }
    free = ("scale",)

    num_heads: Count
    latent_dim: Count
    rotary_dim: NonNegativeInt
    dtype: DType
    head_dim: Count | None = None
    """The part of a head's key that comes from the latent."""
    value_dim: Count | None = None
    block_size: Count | None = None
    scale: Positive | None = None
    """None is query_dim ** -0.5. A built op's spec has this, the block size and the layout filled in."""
    window: Count | None = None
    has_sinks: bool = False
    top_k: Count | None = None
    pool_ratio: Count = 1
    returns_lse: bool = False
    cache_layout: LatentLayout | None = None
    cache_dtype: CacheDType | None = None
    """None keeps rows in `dtype`. With "fp8", `build` takes `latent_scale` and `rotary_scale`, which default to 1."""
    frees_blocks: bool = False
    """Rows behind the first query's window may hold NaN, and their blocks may be -1."""

    @model_validator(mode="after")
    def _check(self) -> LatentAttentionSpec:
        if (self.head_dim is None) != (self.value_dim is None):
            raise ValueError(f"head_dim is {self.head_dim} and value_dim is {self.value_dim}; expected both or neither")
        if self.window and (self.top_k or self.pool_ratio > 1):
            raise ValueError("window counts tokens back from the query's own, so it excludes top_k and pool_ratio")
        if self.frees_blocks and not self.window:
            raise ValueError("frees_blocks is True; expected a window, behind which blocks can be freed")
        return self

    @property
    def bare(self) -> bool:
        return self.head_dim is None

    @property
    def query_dim(self) -> int:
        """The size of one head's query."""
        return (self.head_dim or self.latent_dim) + self.rotary_dim

    @property
    def output_dim(self) -> int:
        """The size of one head's result."""
        return self.value_dim or self.latent_dim

    @property
    def rows_per_block(self) -> int:
        return -(-(self.block_size or 0) // self.pool_ratio)

    @property
    def cache_bytes_per_token(self) -> int:
        """Of one layer's rows, with their scales. A pooled row is shared among its tokens, rounding up."""
        return -(-self._row_bytes // self.pool_ratio)

    @property
    def _row_bytes(self) -> int:
        scale_bytes = torch.float32.itemsize if self.cache_dtype == "int8" else 0
        return sum(width * self._stored_dtype.itemsize + scale_bytes for width in self._widths.values())

    @property
    def _widths(self) -> dict[str, int]:
        """Of the parts that a row has."""
        return {"latent": self.latent_dim} | ({"rotary": self.rotary_dim} if self.rotary_dim else {})

    @property
    def _stored_dtype(self) -> torch.dtype:
        return CODE_DTYPES[self.cache_dtype] if self.cache_dtype else self.dtype

    def _first_key(self, index: int) -> int:
        """The first key that the query at this index of its sequence may see."""
        return max(0, index + 1 - self.window) if self.window else 0

    def traits(self) -> dict[str, Scalar]:
        traits = super().traits() | {"bare": self.bare, "has_rotary": self.rotary_dim > 0}
        return {name: value for name, value in traits.items() if value or name not in ("head_dim", "value_dim")}

    def tensors(self) -> dict[str, Weight]:
        tensors = {}
        if self.head_dim:
            rows = self.num_heads * (self.head_dim + self.output_dim)
            tensors["kv_up"] = Weight((rows, self.latent_dim), "matrix", self.dtype)
        if self.has_sinks:
            tensors["sinks"] = Weight((self.num_heads,))
        if self.cache_dtype == "fp8":
            tensors |= {f"{name}_scale": Weight((1,), required=False, is_divisor=True) for name in self._widths}
        return tensors

    def _settled(self, capabilities: Capabilities) -> LatentAttentionSpec:
        layout = self.cache_layout or capabilities._preferred(self.op, "cache_layout", "joined", "split")
        return self.replace(
            block_size=self.block_size or capabilities.target.block_size,
            cache_layout=layout,
            scale=self.scale or self.query_dim**-0.5,
        )


class LatentAttentionKernel(Kernel[LatentAttentionSpec]):
    """The scales of an 8-bit cache are the cache's: read them there at each call, not from `self.tensors`."""

    spec_type = LatentAttentionSpec

    def __call__(
        self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """[T, heads, query_dim] to [T, heads, output_dim], and with `returns_lse` also float32 [T, heads].

        Padding rows of `indices` and of the results may hold anything.
        """
        raise NotImplementedError

    def store(self, rows: Tensor, cache: LatentCache, slots: Tensor) -> None:
        """`cache.write` for the caches that this op makes or wraps. `slots` is int64; skip a negative one."""
        store(rows, cache, slots)


def check_latent_cache(name: str, cache: Any, form: tuple[Any, ...]) -> None:
    if not isinstance(cache, LatentCache):
        raise InvalidInput(f"{name} is {type(cache).__name__}; expected a hal.LatentCache")
    if cache._form != form:
        names = ("device", "dtype", "block_size", "pool_ratio", "latent_dim", "rotary_dim", "cache_dtype")
        pairs = zip(names, cache._form, form, strict=True)
        raise InvalidInput("; ".join(f"{name} has {n} {got}; expected {want}" for n, got, want in pairs if got != want))


class LatentCacheOp(Op[SpecT, KernelT]):
    """An op that is called with a latent cache and a batch."""

    def __init__(self, kernel: KernelT, *args: Any) -> None:
        super().__init__(kernel, *args)
        attention: Any = getattr(self.spec, "attention", self.spec)
        self._claims = kernel.backend._offers[self.spec.op, self.support.kernel or ""].claims
        limit = self._claims.limits.get("cache_layout")
        self._layouts = frozenset(limit.one_of or () if limit else ["joined"])
        sizes = (attention.block_size, attention.pool_ratio, attention.latent_dim, attention.rotary_dim)
        self._cache_form = (self.device, attention.dtype, *sizes, attention.cache_dtype)
        self._reach = (attention._first_key,) if attention.frees_blocks else ()

    def _check_cache(self, cache: Any) -> None:
        check_latent_cache("cache", cache, self._cache_form)
        if self._layouts.isdisjoint(cache.layouts):
            raise InvalidInput(
                f"cache has layout {cache.layouts[0]}, which kernel {self.support.kernel} does not take; "
                f"build it with cache_layout={cache.layouts[0]!r} in the attention spec"
            )

    def _check_step(self, cache: LatentCache, batch: Batch) -> None:
        self._check_cache(cache)
        check_paged_batch(batch, cache, self.device, self._claims, *self._reach)
        self._admit(batch.num_tokens, batch)


class LatentAttention(LatentCacheOp[LatentAttentionSpec, LatentAttentionKernel]):
    def __call__(
        self, q: Tensor, cache: LatentCache, batch: Batch, *, indices: Tensor | None = None, out: Tensor | None = None
    ) -> Any:
        """[T, heads, query_dim] to [T, heads, output_dim], or with `returns_lse` to (that, float32 [T, heads]).

        The new tokens' rows must be in the cache already. `indices` is int32 [T, top_k]: for each query, rows of its
        own sequence, without repeats, and then -1. The causal mask still applies.
        `out` receives the result.
        """
        spec = self.spec
        if is_tracing():
            heads = [q.shape[0], spec.num_heads]
            forms = [([*heads, spec.output_dim], q.dtype), (heads, torch.float32)][: 1 + spec.returns_lse]
            results = trace(self._handle, [q, indices, batch._handle, cache._handle, *cache._traced], *forms)
        else:
            results = self._attend(q, cache, batch, indices, out)
        if out is None:
            return results
        return (out.copy_(results[0]), results[1]) if spec.returns_lse else out.copy_(results)

    def new_cache(self, num_blocks: int) -> LatentCache:
        """A zeroed cache in the spec's layout."""
        spec = self.spec
        shape = (read_integer("num_blocks", num_blocks, minimum=1), spec.rows_per_block)
        pools = allocate(spec.cache_layout or "joined", shape, spec._widths, spec._stored_dtype, self.device)
        return self.wrap_cache(**pools)

    def wrap_cache(
        self,
        latent: Tensor,
        rotary: Tensor | None = None,
        latent_scale: Tensor | None = None,
        rotary_scale: Tensor | None = None,
    ) -> LatentCache:
        """A cache over an engine's memory: both parts as [blocks, rows, width] views, or one tensor that joins them.

        An int8 cache comes with its scales, [blocks, rows]. An fp8 cache gets those of `build`.
        """
        spec, scales = self.spec, list[Any]([latent_scale, rotary_scale])
        stored = (spec._stored_dtype, torch.float8_e4m3fn) if spec.cache_dtype == "fp8" else (spec._stored_dtype,)
        if isinstance(latent, Tensor):
            if latent.dtype not in stored:
                raise InvalidInput(
                    f"cache has dtype {latent.dtype}; expected {stored[0]}, as cache_dtype is {spec.cache_dtype}"
                )
            if rotary is None and latent.ndim == 3 and latent.shape[2] == spec.latent_dim + spec.rotary_dim:
                latent, rotary = latent[..., : spec.latent_dim], latent[..., spec.latent_dim :]
        if spec.cache_dtype == "fp8":
            if latent_scale is not None or rotary_scale is not None:
                raise InvalidInput("the scales of an fp8 cache are static; give latent_scale and rotary_scale to build")
            for index, name in enumerate(spec._widths):
                scales[index] = self._small_tensors.get(f"{name}_scale", 1.0)
        cache = LatentCache(latent, rotary, scales[0], scales[1], spec.dtype, spec.block_size, spec.pool_ratio)
        self._check_cache(cache)
        cache._store = self._kernel.store
        return cache

    def cache_bytes(self, num_blocks: int) -> int:
        """The size that `new_cache` would allocate."""
        return read_integer("num_blocks", num_blocks, minimum=1) * self.spec.rows_per_block * self.spec._row_bytes

    def _attend(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None, out: Tensor | None) -> Any:
        spec = self.spec
        self._check_step(cache, batch)
        heads = (batch.num_tokens, spec.num_heads)
        q = check("q", q, (*heads, spec.query_dim), (spec.dtype,), self.device)
        if (spec.top_k is None) != (indices is None):
            raise InvalidInput(f"indices is {'missing' if spec.top_k else 'given'}; the spec has top_k={spec.top_k}")
        if indices is not None:
            indices = check("indices", indices, (batch.num_tokens, spec.top_k), (torch.int32,), self.device)
        if out is not None:
            check_no_overlap("out", check("out", out, (*heads, spec.output_dim), (spec.dtype,), self.device))
        if batch.num_tokens and batch.num_sequences:
            return self._kernel(q, cache, batch, indices)
        zeros = q.new_zeros(*heads, spec.output_dim)
        return (zeros, q.new_full(heads, -torch.inf, dtype=torch.float32)) if spec.returns_lse else zeros

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        q, indices, batch, cache, *tensors = inputs
        return self(q, find(cache)._over(*tensors), find(batch), indices=indices)
