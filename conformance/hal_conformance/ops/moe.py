"""The whole MoE layer."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import hal
from hal_conformance._checks.registry import (
    Calls,
    Check,
    check,
    each,
    in_16_bits,
    unless_light,
)
from hal_conformance._draw import Draw
from hal_conformance._jobs import Build, Call, Tensors
from hal_conformance._picker import Picker
from hal_conformance._suite import Extremes, table
from hal_conformance.ops._choices import clear_rows
from hal_conformance.ops._formats import FORMATTED
from hal_conformance.ops._matmuls import MATMULS, WIDE
from hal_conformance.ops._parallel import PARALLEL, shard
from hal_conformance.ops._quant import pick_columns, pick_quant
from hal_conformance.ops.experts import EXPERTS, ExpertsSuite, pick_experts
from hal_conformance.ops.router import CHOOSES, ROUTING, SMALL, RouterSuite

_OWN: list[Check] = []
_SIZES = "num_experts top_k num_groups top_groups hidden_size intermediate_size shared_size"
_ROUTER = RouterSuite()


class MoESuite(ExpertsSuite):
    checks = (MATMULS, WIDE, FORMATTED, EXPERTS, ROUTING, PARALLEL, _OWN)
    awkward = table(
        _SIZES,
        *[(4, 2, 2, 1, 32, 16, 24), (6, 3, 3, 2, 72, 40, 16), (12, 1, 4, 2, 257, 17, 33), (128, 8, 4, 3, 32, 16, 16)],
        *[(16, 6, 4, 2, 48, 136, 72), (6, 6, 2, 2, 33, 65, 130), (264, 8, 8, 4, 24, 8, 8)],
        *[(8, 2, 4, 2, 128, 128, 256)],
    )
    lopsided = table(
        _SIZES,
        (2, 2, 2, 2, 7176, 8, 8),
        (2, 2, 2, 2, 8, 2888, 5640),
        (520, 10, 8, 4, 8, 8, 8),
        (16, 4, 4, 4, 16, 16, 16),
    )
    numbers = RouterSuite.numbers
    parts = {"router": (), "experts": ()}
    single_rank = {"tp_size": 1, "ep_size": 1, "expert_parallel": False}
    exact = ("logits", "selection_bias")
    matrices = ("w13", "w2", "shared_w13", "shared_w2")

    def make_spec(self, pick: Picker) -> hal.MoESpec:
        router, shared = _ROUTER.make_spec(pick), None
        if pick.option("has_shared"):
            quant = pick_quant(pick, "shared_")
            shared = hal.SharedExpertSpec(
                intermediate_size=pick_columns(pick, "shared_size", 24, quant),
                has_gate=pick.option("has_shared_gate"),
                quant=quant,
            )
        options = pick.options("has_logit_bias", "router_dtype")
        experts = pick_experts(pick, router.num_experts, router.top_k, shared.quant if shared else None)
        return hal.MoESpec(router=router, experts=experts, shared=shared, **options)

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        if trait == "shared_size":
            return {"has_shared": True}
        return super().room_for(trait, value) | _ROUTER.room_for(trait, value)

    def adjust_weights(self, draw: Draw) -> None:
        """Half the time, the router's weight is float32."""
        if draw.rng.random() < 0.5:
            experts, hidden = draw.weights["router_weight"].shape
            draw.weights["router_weight"] = draw.normal(experts, hidden, spread=hidden**-0.5)

    def inputs(self, draw: Draw, tokens: int, source: str) -> Tensors:
        """Rows near a routing tie cannot be judged, so draw spare ones and keep the clearest."""
        if source == "routing":
            return draw.sample.inputs(tokens, source)
        inputs = draw.sample.inputs(tokens + min(3 * tokens, 64) + 4, source)
        kept = (~clear_rows(draw.spec, draw.weights, inputs)).int().argsort(stable=True)[:tokens]
        return {name: value[kept] for name, value in inputs.items()}

    def extremes(self, draw: Draw) -> Extremes:
        extremes = super().extremes(draw)
        if "logits" not in draw.sample.inputs(0, draw.source(-1 - draw.case.index % 2)):
            return extremes
        return {"x": extremes["x"], "logits": {"plus 100": _ROUTER.extremes(draw)["logits"]["plus 100"]}}

    def judged_rows(self, call: Call) -> Tensor:
        return super().judged_rows(call) & clear_rows(call.build.spec, call.build.weights, call.inputs)

    def build_of_rank(self, build: Build, rank: int) -> Build:
        return shard(build, rank)


SUITE = MoESuite()


@check(_OWN, each("dtype", needs=CHOOSES | {"router_dtype": "float32", "has_selection_bias": False}, **SMALL))
def wide_logits(draw: Draw) -> Calls:
    """With router_dtype float32, the choice hangs on bits of the logits that 16 bits do not hold."""
    weight = draw.weights["router_weight"] = draw.weights["router_weight"].float() * 4e-3
    weight[:, 0] = -4
    if "logit_bias" in draw.weights:
        draw.weights["logit_bias"] *= 4e-3
    for call in draw.calls(12, "logits of -4 plus thousandths"):
        call.inputs["x"][:, 0] = 1
        yield call


@check(_OWN, in_16_bits(each("dtype", "has_logit_bias", needs=CHOOSES | {"quant": None}, **SMALL)))
def wide_router_weight(draw: Draw) -> Calls:
    """A float32 router weight is never narrowed: two huge columns cancel, leaving their low bits."""
    weight = draw.weights["router_weight"] = draw.weights["router_weight"].float()
    weight[:, 0] += 256
    weight[:, -1] -= 256
    for call in draw.calls(12, "columns of +-256 that cancel", cancels=True):
        call.inputs["x"][:, 0] = call.inputs["x"][:, -1] = 2
        yield call


@check(_OWN, unless_light(each(has_shared=True)))
def no_router_weight(draw: Draw) -> Calls:
    """A layer built without a router weight runs from given logits or routing."""
    del draw.weights["router_weight"]
    yield draw.call(3, source="logits")
    yield draw.call(3, source="routing")
