"""Choosing the next token from its logits."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from hal import InvalidInput


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= float(self.temperature) < math.inf:
            raise InvalidInput(f"temperature is {self.temperature!r}; expected 0, for greedy, or a positive number")
        if not isinstance(self.top_p, Real) or not 0 < float(self.top_p) <= 1:
            raise InvalidInput(f"top_p is {self.top_p!r}; expected a number above 0 and at most 1")
        if not isinstance(self.seed, Integral):
            raise InvalidInput(f"seed is {self.seed!r}; expected an integer")

    def choose(self, logits: Tensor, places: Sequence[tuple[int, int]]) -> list[int]:
        """A token for each row. A draw depends only on the seed and the row's place, (request, position).

        So ranks agree without talking, and an answer does not depend on how the steps were batched.
        """
        if self.temperature == 0:
            return logits.argmax(1).tolist()
        draws = [random.Random(f"{self.seed} {request} {position}").random() for request, position in places]
        return [self._sample(row, draw) for row, draw in zip(logits.cpu(), draws, strict=True)]

    def _sample(self, logits: Tensor, draw: float) -> int:
        probabilities = ((logits.double() - logits.max()) / self.temperature).softmax(0)
        if probabilities.isnan().any():
            raise InvalidInput("the logits hold NaN or infinity; the weights are damaged, or overflow their dtype")
        if self.top_p == 1:
            return _inverse(probabilities.cumsum(0), draw)
        # Tokens below this cannot be among the likeliest top_p, and sorting a whole vocabulary would outlast the step.
        (tokens,) = (probabilities >= (1 - self.top_p) / len(logits) / 2).nonzero(as_tuple=True)
        likeliest, order = probabilities[tokens].sort(descending=True, stable=True)
        totals = likeliest.cumsum(0)
        kept = int(torch.searchsorted(totals, self.top_p)) + 1
        return int(tokens[order[_inverse(totals[:kept], draw)]])


def _inverse(totals: Tensor, draw: float) -> int:
    """The first place whose running total exceeds the share `draw` of the last."""
    return int(torch.searchsorted(totals[:-1], draw * totals[-1], right=True))
