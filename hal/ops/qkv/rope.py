"""Rotary position embeddings: their variants, and the frequencies that every kernel shares."""

from __future__ import annotations

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from hal.core.types import Count, Model, Positive


class LinearScaling(Model):
    kind: Literal["linear"] = "linear"
    factor: Positive


class YarnScaling(Model):
    kind: Literal["yarn"] = "yarn"
    factor: Positive
    original_max_position: Count
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    """Multiplies cos and sin. None is 1 + 0.1 * ln(factor)."""


class Llama3Scaling(Model):
    kind: Literal["llama3"] = "llama3"
    factor: Positive
    original_max_position: Count
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0

    @model_validator(mode="after")
    def _check(self) -> Llama3Scaling:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError(f"high_freq_factor is {self.high_freq_factor}; expected more than {self.low_freq_factor}")
        return self


class ProportionalScaling(Model):
    """Only the first `fraction` of the pairs turn. They keep the frequencies and partners that they have among all."""

    kind: Literal["proportional"] = "proportional"
    fraction: Annotated[float, Field(gt=0, le=1)]
    factor: Positive = 1.0


Scaling = LinearScaling | YarnScaling | Llama3Scaling | ProportionalScaling
# The fields of a spec's `rope` that reach a kernel through `RopeSpec.frequencies` and `amplitude`.
ROPE_FREE = (
    "rope.theta",
    *(f"rope.scaling.{name}" for name in ("factor", "original_max_position", "attention_factor", "truncate")),
    *(f"rope.scaling.{name}" for name in ("beta_fast", "beta_slow", "low_freq_factor", "high_freq_factor", "fraction")),
)


class RopeSpec(Model):
    """Turns pair j of each head's first `rotary_dim` elements by position * frequency[j].

    Pair j is (j, j + rotary_dim / 2) for "half" and (2j, 2j + 1) for "adjacent". With `sections` (M-RoPE) a token has
    one position per axis, and section a says how many pairs follow axis a: in blocks, or interleaved.
    """

    theta: Annotated[float, Field(gt=1)] = 10000.0
    rotary_dim: Count | None = None
    pairing: Literal["half", "adjacent"] = "half"
    scaling: Annotated[Scaling, Field(discriminator="kind")] | None = None
    sections: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    interleaved_sections: bool = False
    max_position: Count | None = None
    """Positions stay below this. Kernels that look angles up in a table need it."""

    @model_validator(mode="after")
    def _check(self) -> RopeSpec:
        if self.interleaved_sections and not self.sections:
            raise ValueError("interleaved_sections is True; expected sections with it")
        return self

    @property
    def amplitude(self) -> float:
        """The factor on cos and sin."""
        if not isinstance(self.scaling, YarnScaling):
            return 1.0
        return self.scaling.attention_factor or 1.0 + 0.1 * math.log(max(self.scaling.factor, 1.0))

    def frequencies(self, head_dim: int) -> Tensor:
        """Radians per position for each pair, as float32 on the CPU."""
        size = self.rotary_dim or head_dim
        pairs = torch.arange(size // 2, dtype=torch.float64, device="cpu")
        plain = self.theta ** (-2 * pairs / size)
        if self.scaling is None:
            return plain.float()
        if isinstance(self.scaling, ProportionalScaling):
            plain[int(self.scaling.fraction * size // 2) :] = 0
        stretched = self._stretched_share(pairs, plain, size)
        return (plain * (1 - stretched) + plain / self.scaling.factor * stretched).float()

    def axes(self, head_dim: int) -> list[int]:
        """The row of `positions` that each pair follows."""
        pairs = (self.rotary_dim or head_dim) // 2
        if not self.sections:
            return [0] * pairs
        if not self.interleaved_sections:
            return [axis for axis, count in enumerate(self.sections) for _ in range(count)]
        period = len(self.sections)
        return [j % period if j // period < self.sections[j % period] else 0 for j in range(pairs)]

    def _stretched_share(self, pairs: Tensor, plain: Tensor, size: int) -> Tensor:
        """0 where a pair keeps its frequency, 1 where the scaling factor divides it."""
        scaling = self.scaling
        if isinstance(scaling, Llama3Scaling):
            turns = scaling.original_max_position * plain / math.tau
            band = scaling.high_freq_factor - scaling.low_freq_factor
            return ((scaling.high_freq_factor - turns) / band).clamp(0, 1)
        if isinstance(scaling, YarnScaling):
            low, high = (
                size / 2 * math.log(scaling.original_max_position / (turns * math.tau), self.theta)
                for turns in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, size - 1)
            return ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
        return torch.ones_like(plain)
