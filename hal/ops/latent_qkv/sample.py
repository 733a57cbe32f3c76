"""Sample calls of latent attention's front end."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.core.spec import Weight
from hal.ops.latent_attention.sample import LatentAttentionSample, LatentCacheSample
from hal.ops.latent_attention.spec import LatentAttentionSpec
from hal.ops.latent_qkv.spec import LatentQKVSpec
from hal.ops.qkv.rope import RopeSpec
from hal.ops.sample import Cost, Shape, Tensors
from hal.ops.sample_sequences import Sequences

_POSITIONS = 400


class LatentQKVSample(LatentCacheSample[LatentQKVSpec]):
    widths = ("hidden_size",)

    @property
    def attention(self) -> LatentAttentionSpec:
        return self.spec.attention

    def weight(self, name: str, weight: Weight) -> Tensor:
        values = super().weight(name, weight)
        return values.exp() if name in ("q_norm", "kv_norm") else values

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        if not self.spec.projected:
            return {"x": self.rows(tokens, self.spec.hidden_size)}
        # Not of unit size, or a missing norm would not show.
        return {
            name: self.rows(tokens, width, spread=2) for name, width in zip(("x", "kv"), self.spec.widths, strict=True)
        }

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Finite throughout: NaN would hide a stray store, since padding rows hold NaN too."""
        blocks = sequences.deal_blocks(self.random.rng, at_least)
        return self.encoded(self.rows(blocks, self.block_size, self.spec.widths[1]))

    def positions(self, tokens: int) -> Tensor | None:
        """Positions that the lengths do not give away."""
        rope = self.spec.rope
        return None if rope is None else self.random.integers(min(rope.max_position or _POSITIONS, _POSITIONS), tokens)

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        return partial(op, inputs["x"], *state, kv=inputs.get("kv"))

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("q", "query_latent") if self.spec.returns_query_latent else ("q",)

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> LatentQKVSpec:
        return LatentQKVSpec(
            attention=LatentAttentionSample.layer(shape, dtype, quant),
            hidden_size=shape.hidden,
            query_rank=shape.hidden // 2,
            rope=RopeSpec(pairing="adjacent", max_position=65536),
            quant=quant,
        )

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        spec, x = self.spec, arguments[0]
        products = spec.hidden_size * sum(spec.widths) + (spec.query_rank or 0) * spec._query_width
        results = len(x) * (spec._query_width * x.element_size() + spec.attention.cache_bytes_per_token)
        return Cost(sum(weight.nbytes for weight in weights.values()) + x.nbytes + results, 2 * len(x) * products)
