"""Codes from 0 to 15, two to a byte, with a float scale and perhaps a zero point for each group of a row."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hal.formats.codes import decode_nibbles, pack_nibbles, sample_nibbles
from hal.formats.format import Encoding, Grid, WeightFormat, near_one
from hal.formats.matrix import Matrix
from hal.formats.runs import join_runs, split_runs

if TYPE_CHECKING:
    from hal.formats.quant import QuantSpec

_MIDDLE = 8  # the zero point, unless one is stored
_SAMPLE_SPREAD = 5  # of code - zero


class Int4(WeightFormat):
    def variant(self, quant: QuantSpec) -> WeightFormat:
        return replace(super().variant(quant), grids=_grids(quant.group_size, quant.zero_point))

    def encode(self, weight: Tensor, encoding: Encoding) -> dict[str, Tensor]:
        runs = split_runs(weight, self._group_size)
        low, high = runs.amin(-1, keepdim=True).clamp_(max=0), runs.amax(-1, keepdim=True).clamp_(min=0)
        has_zero = "zero" in self.grids
        # With no zero point, the scale's sign turns the larger extreme towards -8, so that all 16 codes are of use.
        scale = (high / 15 - low / 15 if has_zero else torch.where(high > -low, high, low) / -8).to(encoding.dtype)
        divisor = torch.where(scale == 0, 1, scale.float())
        zero = (-low / divisor).round_().clamp_(0, 15) if has_zero else torch.full_like(low, _MIDDLE)
        codes = runs.div_(divisor).round_().add_(zero).clamp_(0, 15)
        parts = {"values": pack_nibbles(join_runs(codes, weight.shape[1]).to(torch.uint8)), "scale": scale[..., 0]}
        return parts | ({"zero": zero[..., 0].to(torch.uint8)} if has_zero else {})

    def decode(self, matrix: Matrix) -> Tensor:
        codes = decode_nibbles(matrix.values, torch.arange(16, dtype=torch.float32, device=matrix.values.device))
        runs = split_runs(codes, self._group_size)
        runs -= matrix.parts["zero"].float()[..., None] if "zero" in matrix.parts else _MIDDLE
        return join_runs(runs.mul_(matrix.parts["scale"].float()[..., None]), matrix.shape[-1])

    def sample(self, role: str, noise: Tensor, columns: int) -> Tensor:
        if role == "values":
            return sample_nibbles(noise)
        if role == "zero":
            return (noise * 3 + _MIDDLE).round().clamp(0, 16).to(torch.uint8)
        signs = torch.where(sample_nibbles(noise) % 2 == 0, 1, -1)
        return signs * near_one(noise) / _SAMPLE_SPREAD * columns**-0.5

    @property
    def _group_size(self) -> int:
        return self.grids["scale"].columns or 0


def _grids(group_size: int | None, has_zero: bool) -> dict[str, Grid]:
    grids = {"values": Grid(1, 2, torch.uint8), "scale": Grid(1, group_size, as_given=True)}
    return grids | ({"zero": Grid(1, group_size, torch.uint8, implied=_MIDDLE)} if has_zero else {})


INT4 = Int4(
    "int4",
    _grids(128, has_zero=False),
    revision=2,
    code="uint4",
    choices={"group_size": (32, 64, 128), "zero_point": (True,), "activations": ("int8",)},
)
