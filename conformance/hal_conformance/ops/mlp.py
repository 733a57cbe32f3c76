"""The dense feed-forward network, judged as one of the experts is."""

from __future__ import annotations

from typing import Any, ClassVar

import hal
from hal_conformance._picker import Picker
from hal_conformance._suite import named, table
from hal_conformance.ops._formats import FORMATTED
from hal_conformance.ops._matmuls import MATMULS, SCALED
from hal_conformance.ops._quant import pick_columns, pick_quant
from hal_conformance.ops.experts import EXPERTS, ExpertsSuite, pick_activation

_SIZES = "hidden_size intermediate_size"
_WITHOUT_ROUTING = [check for check in EXPERTS if check.name in ("activation", "down-accumulation")]


class MLPSuite(ExpertsSuite):
    checks: ClassVar[Any] = (MATMULS, SCALED, FORMATTED, _WITHOUT_ROUTING)
    awkward = table(_SIZES, (32, 16), (72, 40), (257, 17), (48, 136), (33, 65), (1, 1), (520, 264), (128, 128))
    lopsided = table(_SIZES, (7176, 8), (8, 14344))
    models = named(_SIZES, {"qwen3-4b": (2560, 9728), "deepseek-v2-lite": (2048, 10944)})

    def make_spec(self, pick: Picker) -> hal.MLPSpec:
        quant, kind = pick_quant(pick), pick.option("activation")
        gated = pick.option("gated") or kind in ("gpt_oss", "situ")
        return hal.MLPSpec(
            hidden_size=pick_columns(pick, "hidden_size", 32, quant),
            intermediate_size=pick_columns(pick, "intermediate_size", 16, quant),
            quant=quant,
            activation=pick_activation(pick, kind, gated),
            gated=gated,
            **pick.options("dtype", "has_bias"),
        )


SUITE = MLPSuite()
