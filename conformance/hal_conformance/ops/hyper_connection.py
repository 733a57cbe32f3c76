"""Hyper-connections."""

from functools import partial
from typing import Any

import torch

import hal
from hal_conformance._checks.registry import Calls, Check, check, each
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._picker import Picker
from hal_conformance._suite import Extremes, Suite, change_input, named, table
from hal_conformance.ops._matmuls import extreme_sizes, row_bends, scale_rows

_OWN: list[Check] = []
_SIZES = "hidden_size num_streams"


class HyperConnectionSuite(Suite):
    checks = (_OWN,)
    awkward = table(_SIZES, (48, 4), (257, 3), (128, 4), (7, 2), (1032, 4), (24, 1), (40, 5), (16, 8), (1, 4))
    lopsided = table(_SIZES, (7176, 4), (8, 17))
    models = named(_SIZES, {"deepseek-v4-flash": (4096, 4), "deepseek-v4-pro": (7168, 4)})
    main_option = "mixes"
    constants = {
        "sinkhorn_steps": (20, 2),
        "eps": (1e-6, 0.1),
        "norm_eps": (1e-6, 0.25),
        "post_scale": (2.0, 0.75),
        "post_eps": (0.0, 0.2),
    }

    def make_spec(self, pick: Picker) -> hal.HyperConnectionSpec:
        return hal.HyperConnectionSpec(
            hidden_size=pick.size("hidden_size", 48),
            num_streams=pick.size("num_streams", 4),
            **{name: pick.free(name, *values) for name, values in self.constants.items()},
            **pick.options("dtype", "mixes", "final"),
        )

    def extremes(self, draw: Draw) -> Extremes:
        extremes = {name: row_bends(name, extreme_sizes(draw)) for name in ("streams", "update")}
        return extremes | {"gains": {"of 0 and 1": partial(change_input, "gains", torch.round)}}

    def result_dtype(self, call: Call, name: str) -> torch.dtype:
        return torch.float32 if name == "gains" else super().result_dtype(call, name)


SUITE = HyperConnectionSuite()
_MIXING: dict[str, Any] = {"needs": {"mixes": True, "final": False}, "hidden_size": 16}


@check(_OWN, each("dtype", "final", norm_eps=1e-6))
def stream_magnitudes(draw: Draw) -> Calls:
    """Huge, tiny and all-zero tokens side by side, and one stream far larger than the others."""
    sizes = extreme_sizes(draw)
    for call in [*draw.calls(6, f"rows of sizes {sizes}"), draw.call(6, f"rows of sizes {sizes}")]:
        for name in call.inputs.keys() & {"streams", "update"}:
            scale_rows(call, name, sizes)
        yield call
    for _ in range(2):
        call = draw.call(3, "the last stream times 300")
        call.inputs["streams"][:, -1] *= 300
        yield call


@check(_OWN, each("dtype", eps=1e-6, **_MIXING))
def saturated_gains(draw: Draw) -> Calls:
    """Biases far past where an exponential overflows, with a column of the mixing matrix that only eps keeps from 0."""
    count, bias = draw.spec.num_streams, draw.weights["bias"]
    bias[: 2 * count] = torch.tensor([120.0, -120.0, 0.0]).repeat(count)[: 2 * count]
    logits = bias[2 * count :].view(count, count)
    logits[:, 0] = -150
    logits += torch.tensor([120.0, -120.0]).repeat(count)[:count, None]
    yield from draw.calls(4, "biases of 120 and -120")


@check(_OWN, each("dtype", eps=1e-6, **_MIXING))
def sinkhorn_steps(draw: Draw) -> Calls:
    """A triangular mixing matrix, whose balancing is so slow that each step shows."""
    count = draw.spec.num_streams
    for steps in (1, 2, 3, 20):
        other = draw.other(draw.spec.replace(sinkhorn_steps=steps))
        other.weights["scale"][2] = 0.01
        other.weights["bias"][2 * count :] = torch.full((count, count), -30.0).triu(1).flatten()
        yield other.call(2, f"{steps} steps")


@check(_OWN, each("dtype", "final", hidden_size=2048, num_streams=4))
def stream_accumulation(draw: Draw) -> Calls:
    """Each term of the projection is small and has one sign, so a 16-bit sum stops growing."""
    weight = draw.weights["weight"]
    weight[:] = weight.abs() / weight.abs().sum(1, keepdim=True) * 6
    draw.weights["scale"][:] = 1
    draw.weights["bias"] -= 5
    for _ in range(2):
        call = draw.call(2, "positive streams and weights")
        for value in call.inputs.values():
            value.abs_()
        yield call
