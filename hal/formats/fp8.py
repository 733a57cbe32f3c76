"""e4m3 weights, with a float scale for each block, group, row or matrix; and MXFP8, whose scales are e8m0."""

import torch
from torch import Tensor

from hal.formats.codes import E4M3, decode_e8m0, encode_e8m0
from hal.formats.format import Encoding, Grid, WeightFormat, near_one
from hal.formats.matrix import Matrix
from hal.formats.runs import join_runs, largest_magnitudes, repeat_each, split_runs

_SAMPLE_SPREAD = 128  # of the values: wide, and still clipped now and then


class Fp8(WeightFormat):
    def encode(self, weight: Tensor, encoding: Encoding) -> dict[str, Tensor]:
        grid, (rows, columns) = self.grids["scale"], weight.shape
        runs = split_runs(weight, grid.columns or columns)
        largest = largest_magnitudes(runs)[..., 0]
        if grid.rows is None:
            largest = weight.new_full((1, 1), encoding.largest)
        elif grid.rows > 1:
            largest = split_runs(largest.T, grid.rows).amax(-1).T
        stored = scale = (largest / E4M3.largest).clamp(min=torch.finfo(torch.float32).tiny)
        if self.scale_code == "e8m0" or encoding.power_of_two_scales:
            exponents = encode_e8m0(scale)
            scale = decode_e8m0(exponents)
            stored = exponents if self.scale_code == "e8m0" else scale
        runs /= repeat_each(scale, grid.rows or rows, -2, rows)[..., None]
        return {"values": E4M3.encode(join_runs(runs, columns)), "scale": stored.reshape(grid.shape(weight.shape))}

    def decode(self, matrix: Matrix) -> Tensor:
        scale = matrix._by_row("scale")
        scale = decode_e8m0(scale) if self.scale_code == "e8m0" else scale.float()
        weight, run = E4M3.decode(matrix.values), self.grids["scale"].columns
        if run is None:
            return weight.mul_(scale)
        return join_runs(split_runs(weight, run).mul_(scale[..., None]), weight.shape[-1])

    def sample(self, role: str, noise: Tensor, columns: int) -> Tensor:
        if role == "values":
            return E4M3.encode(noise * _SAMPLE_SPREAD)
        scale = near_one(noise) / _SAMPLE_SPREAD * columns**-0.5
        return encode_e8m0(scale * near_one(noise) * 0.7) if self.scale_code == "e8m0" else scale


_VALUES = Grid(1, 1, torch.uint8, alias="float8_e4m3fn")


def _with_float_scales(name: str, scale: Grid, finer: str | None = None) -> Fp8:
    grids = {"values": _VALUES, "scale": scale}
    return Fp8(name, grids, revision=2, code="e4m3", finer=finer, choices={"activations": ("fp8",)})


FP8 = _with_float_scales("fp8", Grid(128, 128), finer="fp8_group")
FP8_GROUP = _with_float_scales("fp8_group", Grid(1, 128))
FP8_ROW = _with_float_scales("fp8_row", Grid(1, None))
FP8_TENSOR = _with_float_scales("fp8_tensor", Grid(None, None), finer="fp8_row")
MXFP8 = Fp8(
    "mxfp8",
    {"values": _VALUES, "scale": Grid(1, 32, torch.uint8, alias="float8_e8m0fnu")},
    revision=2,
    code="e4m3",
    scale_code="e8m0",
)
