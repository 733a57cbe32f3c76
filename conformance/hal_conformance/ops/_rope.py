"""RoPE's free fields, for the ops that rotate."""

from typing import Any

import hal
from hal_conformance._jobs import Call
from hal_conformance._picker import Picker
from hal_conformance._suite import Extremes

ROPE_CONSTANTS: dict[str, tuple[Any, Any]] = {
    "theta": (1e4, 500.0),
    "factor": (8.0, 2.5),
    "original_max_position": (256, 1000),
    "beta_fast": (32.0, 6.0),
    "beta_slow": (1.0, 4.0),
    "truncate": (True, False),
    "attention_factor": (None, 0.8),
    "low_freq_factor": (1.0, 3.0),
    "high_freq_factor": (4.0, 16.0),
}


def pick_scaling(pick: Picker) -> Any:
    yarn = {
        "truncate": pick.free("truncate", True, False),
        "attention_factor": pick.free("attention_factor", None, 0.8),
    }
    scalings: dict[str | None, Any] = {
        "linear": pick.model(hal.LinearScaling, factor=4.0),
        "yarn": pick.model(hal.YarnScaling, factor=8.0, original_max_position=256, **yarn),
        "llama3": pick.model(hal.Llama3Scaling, factor=8.0, original_max_position=128),
        "proportional": pick.model(hal.ProportionalScaling, fraction=0.4),
    }
    return scalings.get(pick.option("rope_scaling"))


def position_extremes(rope: hal.RopeSpec | None) -> Extremes:
    if rope is None:
        return {}
    last = (rope.max_position or 1 << 17) - 1

    def far(call: Call) -> None:
        assert call.sequences and call.sequences.positions is not None
        call.sequences.positions.copy_(last - call.sequences.positions % (last // 2 + 1))

    return {"positions": {f"up to {last}": far}}
