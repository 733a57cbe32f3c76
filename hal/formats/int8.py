"""Symmetric int8 weights, -128 included, with one float scale for each row."""

import math

import torch
from torch import Tensor

from hal.formats.format import Grid, WeightFormat
from hal.formats.matrix import Matrix

_SAMPLE_SPREAD = 48  # of the codes: wide, and still clipped now and then


class Int8(WeightFormat):
    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        scale = torch.maximum(weight.amax(1), -weight.amin(1)) / 127
        scale = torch.where(scale > 0, scale, 1)
        return {"values": weight.div_(scale[:, None]).round_().clamp_(-127, 127).to(torch.int8), "scale": scale}

    def decode(self, matrix: Matrix) -> Tensor:
        return matrix.values * matrix.parts["scale"].float()[..., None]

    def sample(self, role: str, noise: Tensor, columns: int) -> Tensor:
        if role == "values":
            return (noise * _SAMPLE_SPREAD).round().clamp(-128, 127).to(torch.int8)
        near_one = (noise / 4).exp()
        return near_one / _SAMPLE_SPREAD / math.sqrt(columns) if role == "scale" else near_one

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Scales the sums and not the weights, which saves a pass over them."""
        x, step = x.float(), None
        if "smooth" in matrix.parts:
            x = x * matrix.parts["smooth"].unsqueeze(-2)
        if self.quantizes_inputs:
            step = x.abs().amax(-1, keepdim=True) / 127
            x = (x / torch.where(step > 0, step, 1)).round()
        sums = torch.cat([x @ piece.values.float().mT for piece in matrix._pieces()], -1)
        if step is not None:
            sums = sums * step
        return sums * matrix.parts["scale"].unsqueeze(-2)


_GRIDS = {"values": Grid(1, 1, torch.int8), "scale": Grid(1, None)}

W8A16 = Int8("w8a16", _GRIDS, revision=1)
# An input near a tie may land one step away.
W8A8 = Int8("w8a8", _GRIDS | {"smooth": Grid(None, 1)}, revision=1, rounding_unit=1.5 * 2**-8)
