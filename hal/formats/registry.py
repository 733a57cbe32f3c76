"""The only list of weight formats."""

from hal.formats import int8
from hal.formats.format import WeightFormat

FORMATS: dict[str, WeightFormat] = {each.name: each for each in (int8.W8A8, int8.W8A16)}
