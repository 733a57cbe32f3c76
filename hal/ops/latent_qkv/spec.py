"""The front end of latent attention as one op: projections, norms, RoPE and the store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from hal.core.batch import Batch
from hal.core.checks import check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.spec import Option, Options, Spec, Weight
from hal.core.types import Count, Scalar
from hal.formats.quant import QUANT_OPTIONS, QuantSpec, implied_quant, matrix_tensors, quant_traits
from hal.ops.latent_attention.cache import LatentCache
from hal.ops.latent_attention.spec import LATENT_OPTIONS, LATENT_SIZES, NEW_FLAG, LatentAttentionSpec, LatentCacheOp
from hal.ops.linear.spec import LinearSpec
from hal.ops.norm.spec import NormSpec
from hal.ops.qkv.rope import ROPE_FREE, RopeSpec
from hal.ops.rotation import check_positions

if TYPE_CHECKING:
    from hal.core.capabilities import Capabilities

_OF_CACHE = (*LATENT_SIZES, *LATENT_OPTIONS)
_OF_SCORES = ("scale", "value_dim", "window", "has_sinks", "top_k", "returns_lse", "frees_blocks")


class LatentQKVSpec(Spec["LatentQKV"]):
    """Project x to queries and a row, norm the row's latent, rotate both, store the row at `batch.slots`, and return q.

    The rows of `weight` give the queries and then the cache's row. With a `query_rank` they give a latent of that size
    in place of the queries, which are then q_up @ RMSNorm(latent). RoPE turns the last `rotated_dim` elements of each
    query and of the row. With `projected`, x holds the queries, the call takes the row as `kv`, and `build` takes
    only `kv_norm`.
    """

    op = "latent_qkv"
    sizes = (*LATENT_SIZES, "hidden_size", "query_rank", "rotated_dim", "max_position")
    options: ClassVar[Options] = {
        **LATENT_OPTIONS,
        "projected": NEW_FLAG,
        "has_query_rank": NEW_FLAG,
        "returns_query_latent": NEW_FLAG,
        "has_bias": NEW_FLAG,
        **QUANT_OPTIONS,
        "query_norm": NEW_FLAG,
        "rope": Option("adjacent", (None, "half", "adjacent"), revision=2),
        "rope_scaling": Option(None, (None, "linear", "yarn", "llama3"), revision=2),
        "rotates_latent": NEW_FLAG,
        "deinterleaved": NEW_FLAG,
    }
    free = (
        *(f"attention.{name}" for name in _OF_SCORES),
        "eps",
        # These are refused.
        *("attention.pool_ratio", "rope.sections", "rope.interleaved_sections"),
        *ROPE_FREE,
    )

    attention: LatentAttentionSpec
    hidden_size: Count
    query_rank: Count | None = None
    rope: RopeSpec | None = None
    """Its `rotary_dim` is the attention's. Only a bare row with no rotary part sets another, and turns its latent."""
    eps: NonNegativeFloat = 1e-6
    has_bias: bool = False
    """Of `weight`."""
    quant: QuantSpec | None = None
    """Of `weight` and `q_up`."""
    projected: bool = False
    returns_query_latent: bool = False
    """The normed latent is returned beside q, for an indexer."""
    query_norm: bool = False
    """Each head's query goes through an RMSNorm without a weight, before RoPE."""
    deinterleaved: bool | None = False
    """Adjacent pairs come out as their first elements, then their second ones. None leaves it to the backend."""

    @model_validator(mode="after")
    def _check(self) -> LatentQKVSpec:
        attention, rope = self.attention, self.rope
        if self.projected and (self.has_bias or self.quant or self.query_rank):
            raise ValueError("projected is True, so there is no projection to have a bias or a rank or be quantised")
        if self.returns_query_latent and not self.query_rank:
            raise ValueError("returns_query_latent is True; expected a query_rank with it")
        if attention.pool_ratio > 1:
            raise ValueError(
                f"pool_ratio is {attention.pool_ratio}; expected 1, as this op stores a row for each token"
            )
        if self.deinterleaved and not self._may_deinterleave:
            raise ValueError("deinterleaved is True; expected a rotary part that rope turns in adjacent pairs")
        if rope is None:
            return self
        if rope.sections:
            raise ValueError(f"rope has sections {rope.sections}; latent attention takes one position for each token")
        size = self.rotated_dim
        if attention.bare and not attention.rotary_dim:
            if size % 2 or not 0 < size <= attention.latent_dim:
                raise ValueError(
                    f"rope.rotary_dim is {rope.rotary_dim}; expected an even number up to {attention.latent_dim}"
                )
        elif size % 2 or not 0 < size == attention.rotary_dim:
            raise ValueError(
                f"rope would turn {size} elements, and attention.rotary_dim is {attention.rotary_dim}; "
                "expected one even, positive number"
            )
        return self

    @property
    def rotated_dim(self) -> int:
        """How many elements RoPE turns, at the end of each query and of the row."""
        return (self.rope.rotary_dim or self.attention.rotary_dim) if self.rope else 0

    @property
    def widths(self) -> list[int]:
        """The widths of the queries or their latent, and of the row, in the first projection."""
        attention = self.attention
        return [self.query_rank or self._query_width, attention.latent_dim + attention.rotary_dim]

    @property
    def _query_width(self) -> int:
        return self.attention.num_heads * self.attention.query_dim

    @property
    def _may_deinterleave(self) -> bool:
        return self.rope is not None and self.rope.pairing == "adjacent" and self.attention.rotary_dim > 0

    def traits(self) -> dict[str, Scalar]:
        traits = {name: value for name, value in self.attention.traits().items() if name in _OF_CACHE}
        traits |= super().traits() | quant_traits(self.quant) | {"has_query_rank": self.query_rank is not None}
        if self.query_rank is None:
            del traits["query_rank"]
        rope = self.rope
        if rope is None:
            return traits
        return traits | {
            "rope": rope.pairing,
            "rotated_dim": self.rotated_dim,
            "rotates_latent": not self.attention.rotary_dim,
            "rope_scaling": rope.scaling.kind if rope.scaling else None,
            "max_position": rope.max_position,
        }

    def tensors(self) -> dict[str, Weight]:
        tensors = {} if self.projected else self.parts()["projection"].tensors()
        if self.query_rank:
            tensors["q_norm"] = Weight((self.query_rank,))
            tensors |= matrix_tensors("q_up", (self._query_width, self.query_rank), self.attention.dtype, self.quant)
        return tensors | {"kv_norm": Weight((self.attention.latent_dim,))}

    def parts(self) -> dict[str, Spec[Any]]:
        if self.projected:
            return {}
        dtype, shared = self.attention.dtype, self._shared_fields()
        parts: dict[str, Spec[Any]] = {
            "projection": LinearSpec(
                in_features=self.hidden_size,
                out_features=sum(self.widths),
                dtype=dtype,
                has_bias=self.has_bias,
                quant=self.quant,
                **shared,
            )
        }
        if self.query_rank:
            parts["q_norm"] = NormSpec(size=self.query_rank, dtype=dtype, eps=self.eps, **shared)
            parts["q_up"] = LinearSpec(
                in_features=self.query_rank, out_features=self._query_width, dtype=dtype, quant=self.quant, **shared
            )
        rest = self.replace(projected=True, query_rank=None, returns_query_latent=False, has_bias=False, quant=None)
        return parts | {"rope_store": rest}

    def _settled(self, capabilities: Capabilities) -> LatentQKVSpec:
        deinterleaved = self.deinterleaved
        if deinterleaved is None:
            deinterleaved = self._may_deinterleave and capabilities._preferred(self.op, "deinterleaved", False, True)
        attention = self.attention._settled(capabilities)
        return self.replace(attention=attention, deinterleaved=deinterleaved, **self._strictest(self.attention))

    def _implied_by(self, arguments: Mapping[str, Any]) -> LatentQKVSpec:
        return self.replace(quant=implied_quant(self.quant, arguments, "weight", "q_up"))


class LatentQKVKernel(Kernel[LatentQKVSpec]):
    """Claim `projected` one_of(True) to leave the projections to the composed kernel."""

    spec_type = LatentQKVSpec

    def __call__(
        self, x: Tensor, cache: LatentCache, batch: Batch, kv: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """x is [T, hidden], or if projected [T, heads * query_dim], and then `kv` is [T, latent_dim + rotary_dim]."""
        raise NotImplementedError


class LatentQKV(LatentCacheOp[LatentQKVSpec, LatentQKVKernel]):
    def __init__(self, kernel: LatentQKVKernel, *args: Any) -> None:
        super().__init__(kernel, *args)
        query_width, self._row_width = self.spec.widths
        self._width = query_width if self.spec.projected else self.spec.hidden_size

    def __call__(self, x: Tensor, cache: LatentCache, batch: Batch, *, kv: Tensor | None = None) -> Any:
        """x [T, hidden] to q [T, heads, query_dim], or to (q, the normed query latent). Writes the cache."""
        spec = self.spec
        attention = spec.attention
        if is_tracing():
            results = [(shape, x.dtype) for shape in self._shapes(x.shape[0])]
            return trace(self._handle, [x, kv, batch._handle, cache._handle], *results, pool=cache._traced)
        self._check_step(cache, batch)
        x = check("x", x, (batch.num_tokens, self._width), (attention.dtype,), self.device)
        if spec.projected != (kv is not None):
            found = "missing" if spec.projected else "given"
            raise InvalidInput(f"kv is {found}; the spec has projected={spec.projected}")
        if kv is not None:
            kv = check("kv", kv, (batch.num_tokens, self._row_width), (attention.dtype,), self.device)
        check_positions(spec.rope, batch)
        if batch.num_tokens:
            return self._kernel(x, cache, batch, kv)
        empty = tuple(x.new_empty(shape) for shape in self._shapes(0))
        return empty if spec.returns_query_latent else empty[0]

    def _shapes(self, tokens: int) -> list[list[int]]:
        spec = self.spec
        q = [tokens, spec.attention.num_heads, spec.attention.query_dim]
        return [q, [tokens, spec.query_rank or 0]] if spec.returns_query_latent else [q]

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        x, kv, batch, cache = inputs
        return self(x, find(cache)._over(*pool), find(batch), kv=kv)
