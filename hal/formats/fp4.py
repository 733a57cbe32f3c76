"""e2m1 weights, two to a byte: MXFP4, with e8m0 scales, and NVFP4, with e4m3 scales under a float one for each row."""

import torch
from torch import Tensor

from hal.formats.codes import E2M1, E4M3, decode_e8m0, decode_nibbles, encode_e8m0, pack_nibbles, sample_nibbles
from hal.formats.format import Encoding, Grid, WeightFormat, near_one
from hal.formats.matrix import Matrix
from hal.formats.runs import join_runs, largest_magnitudes, split_runs

_MX_RUN, _NV_RUN = 32, 16
_SAMPLE_SPREAD = 3  # of the 16 values
_SAMPLE_SCALE = 64


class Mxfp4(WeightFormat):
    def encode(self, weight: Tensor, encoding: Encoding) -> dict[str, Tensor]:
        runs = split_runs(weight, _MX_RUN)
        # Up to 7, clipping to 6 costs the largest weight no more than a doubled scale would, and the rest gain a bit.
        scale = encode_e8m0(largest_magnitudes(runs) / 7)
        return {"values": _encode(runs.div_(decode_e8m0(scale)), weight.shape[1]), "scale": scale[..., 0]}

    def decode(self, matrix: Matrix) -> Tensor:
        return _decode(matrix, _MX_RUN, decode_e8m0(matrix.parts["scale"]))

    def sample(self, role: str, noise: Tensor, columns: int) -> Tensor:
        if role == "values":
            return sample_nibbles(noise)
        return encode_e8m0(near_one(2 * noise) * 0.6 / _SAMPLE_SPREAD * columns**-0.5)


class Nvfp4(WeightFormat):
    def encode(self, weight: Tensor, encoding: Encoding) -> dict[str, Tensor]:
        runs = split_runs(weight, _NV_RUN)
        wanted = largest_magnitudes(runs) / E2M1.largest
        global_scale = (wanted.amax(1, keepdim=True) / E4M3.largest).clamp(min=2.0**-110)
        scale = E4M3.encode(wanted / global_scale).clamp_(min=1)
        values = _encode(runs.div_(E4M3.decode(scale) * global_scale), weight.shape[1])
        return {"values": values, "scale": scale[..., 0], "global_scale": global_scale[:, 0, 0]}

    def decode(self, matrix: Matrix) -> Tensor:
        weight = _decode(matrix, _NV_RUN, E4M3.decode(matrix.parts["scale"]))
        return weight.mul_(matrix.parts["global_scale"][..., None])

    def sample(self, role: str, noise: Tensor, columns: int) -> Tensor:
        if role == "values":
            return sample_nibbles(noise)
        if role == "scale":
            return E4M3.encode(near_one(noise) * _SAMPLE_SCALE)
        return near_one(noise) / _SAMPLE_SCALE / _SAMPLE_SPREAD * columns**-0.5


def _encode(runs: Tensor, columns: int) -> Tensor:
    return pack_nibbles(E2M1.encode(join_runs(runs, columns)))


def _decode(matrix: Matrix, run: int, scale: Tensor) -> Tensor:
    runs = split_runs(decode_nibbles(matrix.values, E2M1.table(scale.device)), run)
    return join_runs(runs.mul_(scale[..., None]), matrix.shape[-1])


_VALUES = Grid(1, 2, torch.uint8, alias="float4_e2m1fn_x2")

MXFP4 = Mxfp4(
    "mxfp4",
    {"values": _VALUES, "scale": Grid(1, _MX_RUN, torch.uint8, alias="float8_e8m0fnu")},
    revision=2,
    code="e2m1",
    scale_code="e8m0",
    choices={"activations": ("int8",)},
)
NVFP4 = Nvfp4(
    "nvfp4",
    {"values": _VALUES, "scale": Grid(1, _NV_RUN, torch.uint8, alias="float8_e4m3fn"), "global_scale": Grid(1, None)},
    revision=2,
    code="e2m1",
    scale_code="e4m3",
    choices={"activations": ("int8",)},
)
