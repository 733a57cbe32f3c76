"""Symmetric int8 weights, -128 included, with one float scale for each row."""

import math

import torch
from torch import Tensor

from hal.formats.activations import INT8_UNIT
from hal.formats.format import Encoding, Grid, WeightFormat, near_one
from hal.formats.matrix import Matrix

_SAMPLE_SPREAD = 48  # of the codes: wide, and still clipped now and then


class Int8(WeightFormat):
    def encode(self, weight: Tensor, encoding: Encoding) -> dict[str, Tensor]:
        scale = torch.maximum(weight.amax(1), -weight.amin(1)) / 127
        scale = torch.where(scale > 0, scale, 1)
        return {"values": weight.div_(scale[:, None]).round_().clamp_(-127, 127).to(torch.int8), "scale": scale}

    def decode(self, matrix: Matrix) -> Tensor:
        return matrix.values * matrix.parts["scale"].float()[..., None]

    def sample(self, role: str, noise: Tensor, columns: int) -> Tensor:
        if role == "values":
            return (noise * _SAMPLE_SPREAD).round().clamp(-128, 127).to(torch.int8)
        return near_one(noise) / _SAMPLE_SPREAD / math.sqrt(columns) if role == "scale" else near_one(noise)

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

W8A16 = Int8("w8a16", _GRIDS, revision=1, code="int8")
W8A8 = Int8(
    "w8a8", _GRIDS | {"smooth": Grid(None, 1)}, revision=1, rounding_unit=INT8_UNIT, code="int8", activations="int8"
)
