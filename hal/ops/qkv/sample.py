"""Sample calls of attention's front end."""

from typing import Any

import torch
from torch import Tensor

from hal.core.spec import Weight
from hal.ops.attention.sample import AttentionSample, CacheSample
from hal.ops.attention.spec import AttentionSpec
from hal.ops.qkv.rope import RopeSpec
from hal.ops.qkv.spec import QKNormSpec, QKVSpec
from hal.ops.sample import Cost, Shape, Tensors
from hal.ops.sample_sequences import Sequences

_POSITIONS = 400


class QKVSample(CacheSample[QKVSpec]):
    widths = ("hidden_size",)

    @property
    def attention(self) -> AttentionSpec:
        return self.spec.attention

    def weight(self, name: str, weight: Weight) -> Tensor:
        values = super().weight(name, weight)
        return values.exp() if name in ("q_norm", "k_norm") else values

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        return {"x": self.rows(tokens, sum(self.spec.widths) if self.spec.projected else self.spec.hidden_size)}

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Finite throughout: NaN would hide a stray store, since padding rows hold NaN too."""
        blocks = sequences.deal_blocks(self.random.rng, at_least)
        return self.encoded({name: self.rows(*self.cache_shape(blocks, name)) for name in ("k", "v")})

    def positions(self, tokens: int) -> Tensor | None:
        """Positions that the lengths do not give away, with an axis each for M-RoPE."""
        rope = self.spec.rope
        if rope is None:
            temperature = self.spec.temperature
            return self.random.integers(min(4 * temperature.period, 2**31), tokens) if temperature else None
        axes = (len(rope.sections),) if rope.sections else ()
        return self.random.integers(min(rope.max_position or _POSITIONS, _POSITIONS), *axes, tokens)

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("q", "gate") if self.spec.output_gate else ("q",)

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> QKVSpec:
        """Without the projection, which is timed as a linear."""
        return QKVSpec(
            attention=AttentionSample.layer(shape, dtype, quant),
            hidden_size=shape.hidden,
            projected=True,
            qk_norm=QKNormSpec(),
            rope=RopeSpec(max_position=65536),
        )

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        return Cost(2 * arguments[0].nbytes)
