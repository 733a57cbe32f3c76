"""The only list of weight formats."""

from hal.formats.format import WeightFormat
from hal.formats.fp4 import MXFP4, NVFP4
from hal.formats.fp8 import FP8, FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP8
from hal.formats.int4 import INT4
from hal.formats.int8 import W8A8, W8A16

FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (W8A8, W8A16, FP8, FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP8, MXFP4, NVFP4, INT4)
}
