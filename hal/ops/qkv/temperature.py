"""A factor on queries that grows with their position, as Llama 4 and Mistral 4 have."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from hal.core.types import Count, Model, Positive

TEMPERATURE_FREE = tuple(f"temperature.{name}" for name in ("strength", "period", "offset"))


class QueryTemperature(Model):
    """Multiplies q by 1 + strength * ln(1 + (position + offset) // period). M-RoPE's first axis is the position."""

    strength: Positive
    period: Count
    offset: Annotated[int, Field(ge=0, lt=2**31)] = 0

    def factors(self, positions: Tensor) -> Tensor:
        """Float32 [T], for positions [T] or [axes, T]."""
        first_axis = positions if positions.dim() == 1 else positions[0]
        return 1 + self.strength * ((first_axis + self.offset) // self.period).float().log1p()
