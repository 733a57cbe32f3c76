"""The indexer of sparse attention, which chooses the keys that each query attends to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import NonNegativeInt, model_validator
from torch import Tensor

from hal.core.batch import Batch
from hal.core.checks import check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.host_lists import INT32_MAX, read_integer
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, Option, Options, Spec, Weight
from hal.core.types import Count, DType
from hal.ops.indexer.cache import IndexerCache, rows_per_block, store
from hal.ops.paged import check_paged_batch
from hal.ops.portable_math import tokens_seen

if TYPE_CHECKING:
    from hal.core.capabilities import Capabilities


class IndexerSpec(Spec["Indexer"]):
    """The `top_k` candidates of highest score that each query sees, in any order, and then -1 if there are fewer.

    A key's score is the sum over heads of weight * relu(q . k). With `per_head` it is q . k, and each head chooses.
    Ties fall either way, and so does NaN. For the query at index t of its sequence, candidate j is:

    - token j, for j <= t;
    - with `pool_ratio` r, the one key of tokens j * r to j * r + r - 1, for j < (t + 1) // r;
    - with `group_size` g, those of tokens j * g to j * g + g - 1 that are at most t. It takes their highest score.
    """

    op = "indexer"
    sizes = ("num_heads", "head_dim", "top_k", "block_size", "max_tokens")
    options: ClassVar[Options] = {
        "dtype": DTYPE,
        "pool_ratio": Option(1, revision=2),
        "group_size": Option(1, revision=2),
        "local_groups": Option(0, revision=2),
        "per_head": Option(False, (False, True), revision=2),
        "expands": Option(False, (False, True), revision=2),
    }

    num_heads: Count
    head_dim: Count
    top_k: Count
    dtype: DType
    block_size: Count | None = None
    """In tokens. A built op's spec has it filled in."""
    pool_ratio: Count = 1
    group_size: Count = 1
    local_groups: NonNegativeInt = 0
    """The last candidates that a query sees, which it always chooses. They count towards `top_k`."""
    per_head: bool = False
    expands: bool = False
    """Give the chosen candidates' tokens in ascending order, and with `pool_ratio` those of the unfinished group."""

    @model_validator(mode="after")
    def _check(self) -> IndexerSpec:
        if self.pool_ratio > 1 and self.group_size > 1:
            raise ValueError("pool_ratio pools keys and group_size pools scores; expected at most one of them above 1")
        if self.local_groups > self.top_k:
            raise ValueError(f"local_groups is {self.local_groups}; expected at most top_k, {self.top_k}")
        if self.num_indices > INT32_MAX:
            raise ValueError(f"top_k expands to {self.num_indices} tokens; expected at most {INT32_MAX}")
        return self

    @property
    def tokens_per_candidate(self) -> int:
        return self.pool_ratio * self.group_size

    @property
    def num_indices(self) -> int:
        """The length of a query's result, which is the `top_k` of the attention that takes it."""
        return self.top_k * self.tokens_per_candidate + self.pool_ratio - 1 if self.expands else self.top_k

    @property
    def cache_bytes_per_token(self) -> int:
        """Of one layer's keys, rounded up."""
        return -(-self.head_dim * self.dtype.itemsize // self.pool_ratio)

    def tensors(self) -> dict[str, Weight]:
        return {}

    def _result_shape(self, tokens: int) -> tuple[int, ...]:
        return (tokens, self.num_heads, self.num_indices) if self.per_head else (tokens, self.num_indices)

    def _settled(self, capabilities: Capabilities) -> IndexerSpec:
        return self.replace(block_size=self.block_size or capabilities.target.block_size)


class IndexerKernel(Kernel[IndexerSpec]):
    spec_type = IndexerSpec

    def __call__(self, q: Tensor, weights: Tensor | None, cache: IndexerCache, batch: Batch) -> Tensor:
        """int32 [T, num_indices], or [T, heads, num_indices]. Padding rows hold -1. Unused slots may hold NaN."""
        raise NotImplementedError

    def store(self, k: Tensor, cache: IndexerCache, slots: Tensor) -> None:
        """`cache.write` for the caches that this op makes or wraps. `slots` is int64; skip a negative one."""
        store(k, cache, slots)

    def expanded(self, chosen: Tensor, batch: Batch) -> Tensor:
        """The op's result from the chosen candidates, [T, top_k] or [T, heads, top_k]. It is safe to capture."""
        spec = self.spec
        if not spec.expands:
            return chosen
        seen = tokens_seen(batch)[1].view(-1, *[1] * (chosen.dim() - 1))
        # An empty choice becomes a group that starts past the query, so it sorts last and none of it is seen.
        groups = torch.where(chosen < 0, seen, chosen.long())
        if spec.pool_ratio > 1:
            groups = torch.cat([groups, (seen // spec.pool_ratio).expand(*chosen.shape[:-1], 1)], -1)
        starts = groups.sort(-1).values * spec.tokens_per_candidate
        tokens = (starts[..., None] + torch.arange(spec.tokens_per_candidate, device=chosen.device)).flatten(-2)
        tokens = tokens[..., : spec.num_indices]
        return torch.where(tokens < seen, tokens, -1).int()


class Indexer(Op[IndexerSpec, IndexerKernel]):
    _writes_pools = False

    def __init__(self, kernel: IndexerKernel, *args: Any) -> None:
        super().__init__(kernel, *args)
        spec = self.spec
        self._claims = kernel.backend._offers[spec.op, self.support.kernel or ""].claims
        self._cache_form = (self.device, spec.dtype, spec.head_dim, spec.block_size, spec.pool_ratio)

    def __call__(self, q: Tensor, weights: Tensor | None, cache: IndexerCache, batch: Batch) -> Tensor:
        """q is [T, heads, D], and `weights` float32 [T, heads], or None for ones. The new keys must be cached already.

        Returns int32 [T, num_indices], or with `per_head` [T, heads, num_indices].
        """
        spec = self.spec
        if is_tracing():
            inputs = [q, weights, batch._handle, cache._handle, *cache._traced]
            return trace(self._handle, inputs, (spec._result_shape(q.shape[0]), torch.int32))
        self._check_cache(cache)
        check_paged_batch(batch, cache, self.device, self._claims)
        tokens = batch.num_tokens
        self._admit(tokens, batch)
        q = check("q", q, (tokens, spec.num_heads, spec.head_dim), (spec.dtype,), self.device)
        if weights is not None:
            if spec.per_head:
                raise InvalidInput("weights is given, but with per_head no heads are summed; expected None")
            weights = check("weights", weights, (tokens, spec.num_heads), (torch.float32,), self.device)
        if tokens and batch.num_sequences:
            return self._kernel(q, weights, cache, batch)
        return q.new_full(spec._result_shape(tokens), -1, dtype=torch.int32)

    @torch.inference_mode(False)  # or it could be written only in that mode
    def new_cache(self, num_blocks: int) -> IndexerCache:
        """A zeroed cache."""
        return self.wrap_cache(torch.zeros(self._cache_shape(num_blocks), dtype=self.spec.dtype, device=self.device))

    def wrap_cache(self, k: Tensor) -> IndexerCache:
        """A cache over an engine's memory: contiguous [blocks, ceil(block_size / pool_ratio), D]."""
        cache = IndexerCache(k, self.spec.block_size, self.spec.pool_ratio)
        self._check_cache(cache)
        cache._store = self._kernel.store
        return cache

    def cache_bytes(self, num_blocks: int) -> int:
        """The size that `new_cache` would allocate."""
        blocks, rows, head_dim = self._cache_shape(num_blocks)
        return blocks * rows * head_dim * self.spec.dtype.itemsize

    def _cache_shape(self, num_blocks: int) -> tuple[int, int, int]:
        rows = rows_per_block(self.spec.block_size or 0, self.spec.pool_ratio)
        return read_integer("num_blocks", num_blocks, minimum=1), rows, self.spec.head_dim

    def _check_cache(self, cache: Any) -> None:
        if not isinstance(cache, IndexerCache):
            raise InvalidInput(f"cache is {type(cache).__name__}; expected a hal.IndexerCache")
        if cache._form != self._cache_form:
            names = ("device", "dtype", "head_dim", "block_size", "pool_ratio")
            pairs = zip(names, cache._form, self._cache_form, strict=True)
            raise InvalidInput(
                "; ".join(f"cache has {n} {got}; expected {want}" for n, got, want in pairs if got != want)
            )

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        q, weights, batch, cache, *tensors = inputs
        return self(q, weights, find(cache)._over(*tensors), find(batch))
