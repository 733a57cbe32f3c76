"""Mamba-2."""

from typing import Any

import torch

import hal
from hal_conformance._checks.registry import Calls, Check, check, each
from hal_conformance._draw import Draw
from hal_conformance._picker import Picker, first
from hal_conformance._suite import Extremes, named, table
from hal_conformance.ops._recurrent import RECURRENT, SMALL, STATE_OPTIONS, RecurrentSuite, gate_bends, size_bends

_OWN: list[Check] = []
_SIZES = "num_groups num_heads state_size head_dim conv_size"


class Mamba2Suite(RecurrentSuite):
    checks = (RECURRENT, _OWN)
    awkward = table(
        _SIZES,
        *[(2, 4, 16, 24, 4), (1, 3, 40, 16, 2), (2, 2, 32, 32, 3), (1, 2, 128, 64, 4), (3, 6, 7, 33, 1)],
        *[(2, 6, 64, 80, 5), (1, 1, 136, 8, 4), (9, 18, 8, 8, 4), (1, 1, 16, 264, 9)],
    )
    lopsided = table(_SIZES, (8, 256, 8, 16, 4), (1, 128, 16, 8, 4), (1, 1, 264, 520, 4))
    models = named(_SIZES, {"nemotron-3-nano": (8, 64, 128, 64, 4), "granite-4-h-small": (1, 128, 128, 64, 4)})

    def make_spec(self, pick: Picker) -> hal.Mamba2Spec:
        groups, heads = first(
            (groups, heads)
            for groups in pick.sizes("num_groups", 2)
            for heads in pick.sizes("num_heads", 4)
            if heads % groups == 0
        )
        return hal.Mamba2Spec(
            num_groups=groups,
            num_heads=heads,
            state_size=pick.size("state_size", 16),
            head_dim=pick.size("head_dim", 24),
            conv_size=pick.size("conv_size", 4),
            **pick.options(*STATE_OPTIONS),
        )

    def extremes(self, draw: Draw) -> Extremes:
        return {"dt": gate_bends("dt", 100, -30, spike=200), "xbc": size_bends("xbc", 0, 1 / 64)}

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        return {"num_groups": {"num_heads": value}, "num_heads": {"num_groups": 1}}.get(trait, {})


SUITE = Mamba2Suite()


@check(_OWN, each("dtype", **SMALL))
def extreme_steps(draw: Draw) -> Calls:
    """Steps that forget everything, that change nothing, and small ones right after a large one."""
    for tokens in (draw.fit(70), 1):
        call = draw.batch([tokens], [tokens + 1], "by head, dt of 100, -30 and -8")
        dt = call.inputs["dt"]
        dt[:] = torch.tensor([100.0, -30.0, -8.0]).repeat(dt.shape[1])[: dt.shape[1]]
        yield call
    call = draw.batch([draw.fit(70)], [draw.fit(70)], "dt of 200 in every ninth token")
    call.inputs["dt"][::9] = 200
    yield call
    call = draw.batch([draw.fit(3)], [draw.fit(3)], "inputs of 0, which leave the convolution's bias")
    call.inputs["xbc"] *= 0
    yield call
