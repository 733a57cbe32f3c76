"""The opt-in roundings of a product's inputs, each with a scale for every run of a row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hal.formats.codes import E4M3
from hal.formats.runs import join_runs, largest_magnitudes, split_runs

# In both, an input near a tie may land one step away.
INT8_UNIT = 1.5 * 2**-8
FP8_UNIT = 2**-7


@dataclass(frozen=True)
class Rounding:
    run: int  # of inputs, that share a scale
    unit: float
    round_runs: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        """The float32 values that the quantised rows stand for."""
        return join_runs(self.round_runs(split_runs(x, self.run)), x.shape[-1])


def _to_int8(runs: Tensor) -> Tensor:
    step = largest_magnitudes(runs) / 127
    return (runs / torch.where(step > 0, step, 1)).round() * step


def _to_fp8(runs: Tensor) -> Tensor:
    scale = largest_magnitudes(runs).clamp(min=1e-10) / E4M3.largest
    return E4M3.round(runs / scale) * scale


ROUNDINGS = {"int8": Rounding(32, INT8_UNIT, _to_int8), "fp8": Rounding(128, FP8_UNIT, _to_fp8)}
