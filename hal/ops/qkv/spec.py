"""The front end of attention as one op: projection, QK-norm, RoPE and the KV store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from hal.core.batch import Batch
from hal.core.checks import check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.spec import FLAG, Option, Options, Spec, Weight
from hal.core.types import Count, Model, Scalar
from hal.formats.quant import QUANT_OPTIONS, QuantSpec, implied_quant, quant_traits
from hal.ops.attention.cache import KVCache
from hal.ops.attention.spec import CACHE_OPTIONS, AttentionSpec, CacheOp
from hal.ops.linear.spec import LinearSpec
from hal.ops.qkv.rope import ROPE_FREE, RopeSpec
from hal.ops.qkv.temperature import TEMPERATURE_FREE, QueryTemperature

if TYPE_CHECKING:
    from hal.core.capabilities import Capabilities


class QKNormSpec(Model):
    """RMSNorm of q and k before RoPE, with weights applied as offset + weight. Also given by its kind."""

    kind: Literal["per_head", "across_heads"] = "per_head"
    eps: NonNegativeFloat = 1e-6
    offset: float = 0.0
    norms_values: bool = False
    """Also norm each head of v, with the same eps and no weight."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value


class QKVSpec(Spec["QKV"]):
    """Project x, norm and rotate q and k, store k and v at `batch.slots`, and return q.

    The weight's rows are q, k, v and then, with `output_gate`, a gate as wide as q, which is returned beside q as it
    was projected. With `projected`, x is the projection's result and `build` takes no weight. With
    `keys_as_values` there are no rows for v, which is k as it was projected.
    """

    op = "qkv"
    sizes = (*AttentionSpec.sizes, "hidden_size", "rotary_dim", "max_position", "sections", "last_sections_equal")
    options: ClassVar[Options] = {
        **CACHE_OPTIONS,
        "projected": FLAG,
        "output_gate": FLAG,
        "has_bias": FLAG,
        **QUANT_OPTIONS,
        "qk_norm": Option(None, (None, "per_head", "across_heads")),
        "qk_norm_offset": Option(0.0),
        "rope": Option(None, (None, "half", "adjacent")),
        "partial_rotary": FLAG,
        "rope_scaling": Option(None, (None, "linear", "yarn", "llama3", "proportional"), added={"proportional": 2}),
        "mrope": Option(None, (None, "blocks", "interleaved")),
        "value_dim": AttentionSpec.options["value_dim"],
        **dict.fromkeys(("norms_values", "keys_as_values", "temperature"), Option(False, (False, True), revision=2)),
    }
    free = (
        # These concern the scores, which this op does not compute.
        *(f"attention.{name}" for name in ("scale", "causal", "window", "softcap", "has_sinks", "chunk")),
        *(f"attention.{name}" for name in ("frees_blocks", "returns_lse", "top_k", "index_span")),
        "qk_norm.eps",
        *ROPE_FREE,
        *TEMPERATURE_FREE,
    )

    attention: AttentionSpec
    hidden_size: Count
    rope: RopeSpec | None = None
    qk_norm: QKNormSpec | None = None
    has_bias: bool = False
    quant: QuantSpec | None = None
    projected: bool = False
    output_gate: bool = False
    keys_as_values: bool = False
    temperature: QueryTemperature | None = None

    @model_validator(mode="after")
    def _check(self) -> QKVSpec:
        if self.projected and (self.has_bias or self.quant):
            raise ValueError("projected is True, so there is no projection to have a bias or be quantised")
        if self.attention.value_size != self.attention.head_dim and (self.keys_as_values or self.output_gate):
            needs = "keys_as_values" if self.keys_as_values else "output_gate"
            raise ValueError(
                f"value_dim is {self.attention.value_dim}; {needs} needs head_dim, {self.attention.head_dim}"
            )
        if self.rope:
            head_dim = self.attention.head_dim
            rotary_dim = self.rope.rotary_dim or head_dim
            if rotary_dim % 2 or rotary_dim > head_dim:
                raise ValueError(f"rotary_dim is {rotary_dim}; expected an even number up to head_dim, {head_dim}")
            if self.rope.sections and sum(self.rope.sections) != rotary_dim // 2:
                raise ValueError(
                    f"sections are {self.rope.sections}; expected a sum of rotary_dim / 2, {rotary_dim // 2}"
                )
        return self

    @property
    def widths(self) -> list[int]:
        """The widths of q, k, v and any gate in the projection."""
        q, k = (heads * self.attention.head_dim for heads in (self.attention.num_heads, self.attention.num_kv_heads))
        v = 0 if self.keys_as_values else self.attention.num_kv_heads * self.attention.value_size
        return [q, k, v, q] if self.output_gate else [q, k, v]

    def traits(self) -> dict[str, Scalar]:
        of_cache = (*AttentionSpec.sizes, *CACHE_OPTIONS, "value_dim")
        traits = {name: value for name, value in self.attention.traits().items() if name in of_cache}
        traits |= super().traits() | quant_traits(self.quant) | {"temperature": self.temperature is not None}
        traits["norms_values"] = bool(self.qk_norm and self.qk_norm.norms_values)
        if self.qk_norm:
            traits |= {"qk_norm": self.qk_norm.kind, "qk_norm_offset": self.qk_norm.offset}
        rope = self.rope
        if rope is None:
            return traits
        rotary_dim = rope.rotary_dim or self.attention.head_dim
        traits |= {
            "rope": rope.pairing,
            "rotary_dim": rotary_dim,
            "partial_rotary": rotary_dim < self.attention.head_dim,
            "rope_scaling": rope.scaling.kind if rope.scaling else None,
            "max_position": rope.max_position,
            "mrope": None,
        }
        if rope.sections:
            traits["mrope"] = "interleaved" if rope.interleaved_sections else "blocks"
            traits["sections"] = "/".join(map(str, rope.sections))
            traits["last_sections_equal"] = len(rope.sections) == 3 and rope.sections[1] == rope.sections[2]
        return traits

    def tensors(self) -> dict[str, Weight]:
        tensors = {} if self.projected else self._projection().tensors()
        if self.qk_norm:
            q, k = self.widths[:2]
            if self.qk_norm.kind == "per_head":
                q = k = self.attention.head_dim
            tensors |= {"q_norm": Weight((q,)), "k_norm": Weight((k,))}
        return tensors

    def parts(self) -> dict[str, Spec[Any]]:
        if self.projected and not self.output_gate:
            return {}
        rest = self.replace(projected=True, output_gate=False, has_bias=False, quant=None)
        return {"rope_store": rest} if self.projected else {"projection": self._projection(), "rope_store": rest}

    def _projection(self) -> LinearSpec:
        return LinearSpec(
            in_features=self.hidden_size,
            out_features=sum(self.widths),
            dtype=self.attention.dtype,
            has_bias=self.has_bias,
            quant=self.quant,
            **self._shared_fields(),
        )

    def _settled(self, capabilities: Capabilities) -> QKVSpec:
        return self.replace(attention=self.attention._settled(capabilities), **self._strictest(self.attention))

    def _implied_by(self, arguments: Mapping[str, Any]) -> QKVSpec:
        return self.replace(quant=implied_quant(self.quant, arguments, "weight"))


class QKVKernel(Kernel[QKVSpec]):
    """Claim `projected` one_of(True) to leave the projection and the output gate to the composed kernel."""

    spec_type = QKVSpec

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """`batch.positions` is [T], or with sections also [axes, T]."""
        raise NotImplementedError


class QKV(CacheOp[QKVSpec, QKVKernel]):
    def __init__(self, kernel: QKVKernel, *args: Any) -> None:
        super().__init__(kernel, *args)
        self._width = sum(self.spec.widths) if self.spec.projected else self.spec.hidden_size

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch) -> Any:
        """x [T, hidden] to q [T, heads, D], or with `output_gate` to (q, gate). Writes the cache."""
        spec = self.spec
        attention, rope = spec.attention, spec.rope
        if is_tracing():
            like_q = ([x.shape[0], attention.num_heads, attention.head_dim], x.dtype)
            results = [like_q, like_q] if spec.output_gate else [like_q]
            return trace(self._handle, [x, batch._handle, cache._handle], *results, pool=cache._traced)
        self._check_step(cache, batch)
        x = check("x", x, (batch.num_tokens, self._width), (attention.dtype,), self.device)
        if rope is not None:
            if batch.positions.dim() == 2 and batch.positions.shape[0] != len(rope.sections or ()):
                expected = f"[T] or [{len(rope.sections)}, T]" if rope.sections else "[T], as rope has no sections"
                raise InvalidInput(f"batch has positions of shape {list(batch.positions.shape)}; expected {expected}")
            if rope.max_position:
                batch._check_below("position", rope.max_position)
        if batch.num_tokens:
            return self._kernel(x, cache, batch)
        q = x.new_empty(0, attention.num_heads, attention.head_dim)
        return (q, q.clone()) if spec.output_gate else q

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        x, cache, batch = inputs[0], find(inputs[2])._over(*pool), find(inputs[1])
        if self._layouts != {"stacked"} or cache.layouts[0] != "token_major":
            return self(x, cache, batch)
        # A compiler that copies mutated arguments copies K and V apart, and this kernel needs them as one tensor.
        both = torch.stack(pool[:2])
        out = self(x, cache._with(both[0], both[1], *pool[2:]), batch)
        cache.k.copy_(both[0])
        cache.v.copy_(both[1])
        return out
