"""The dense projection."""

from __future__ import annotations

import hal
from hal_conformance._picker import Picker
from hal_conformance._suite import named, table
from hal_conformance.ops._formats import FORMATTED
from hal_conformance.ops._matmuls import MATMULS, SCALED, WIDE, MatmulSuite
from hal_conformance.ops._quant import pick_columns, pick_quant

_SIZES = "in_features out_features"


class LinearSuite(MatmulSuite):
    checks = (MATMULS, WIDE, SCALED, FORMATTED)
    awkward = table(
        _SIZES, (48, 24), (72, 65), (257, 17), (33, 257), (128, 128), (1, 1), (1032, 40), (16, 1030), (4100, 9), (7, 3)
    )
    lopsided = table(_SIZES, (18440, 24), (16, 33000), (2056, 264))
    models = named(_SIZES, {"qwen3-30b": (2048, 5120), "granite-1b-head": (1024, 49155)})

    def make_spec(self, pick: Picker) -> hal.LinearSpec:
        quant = pick_quant(pick)
        return hal.LinearSpec(
            in_features=pick_columns(pick, "in_features", 48, quant),
            out_features=pick.size("out_features", 24),
            quant=quant,
            **pick.options("dtype", "has_bias"),
        )


SUITE = LinearSuite()
