"""The experts' dispatch, combine and activation, alone and inside a fused MoE layer."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import hal
from hal_conformance._checks import sizes
from hal_conformance._checks.large import PAST_INT32
from hal_conformance._checks.registry import (
    Calls,
    Check,
    Variants,
    check,
    each,
    if_thorough,
    if_thorough_or_full,
    in_16_bits,
)
from hal_conformance._checks.sizes import THIN
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._picker import Picker, first
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, change_input, named, table
from hal_conformance._tolerances import tolerance
from hal_conformance.ops._formats import FORMATTED
from hal_conformance.ops._matmuls import HUGE, MATMULS, SCALED, WIDE, MatmulSuite, matmul_calls
from hal_conformance.ops._quant import pick_columns, pick_quant, rescale

EXPERTS: list[Check] = []
_OWN: list[Check] = []
_SIZES = "num_experts top_k hidden_size intermediate_size"
_SMALL: dict[str, Any] = {"num_experts": 6, "top_k": 3, "hidden_size": 16, "intermediate_size": 16}
_WIDE_INNER = {"intermediate_size": 264, "shared_size": 264, "has_shared": True}
# Rows for each expert: none, and on and beside each usual tile's edge.
_LOADS = (256, 0, 128, 129, 64, 63, 32, 1, 16, 17, 192)
_FEW_UNITS = 8


class ExpertsSuite(MatmulSuite):
    checks: ClassVar[Any] = (MATMULS, WIDE, SCALED, FORMATTED, EXPERTS, _OWN)
    awkward = table(
        _SIZES,
        *[(4, 2, 32, 16), (5, 3, 72, 40), (3, 1, 257, 17), (16, 8, 48, 136), (5, 5, 33, 65), (130, 4, 16, 16)],
        *[(2, 2, 1, 1), (3, 2, 520, 264), (300, 10, 16, 8), (8, 2, 128, 128), (1, 1, 64, 257), (20, 17, 24, 24)],
    )
    # In the last, sizes happen to be equal.
    lopsided = table(_SIZES, (2, 2, 7176, 8), (2, 2, 8, 14344), (1030, 8, 8, 8), (40, 34, 8, 8), (8, 8, 8, 8))
    # Their expert counts are among the awkward shapes, so a few experts are enough here.
    models = named(
        _SIZES,
        {
            "qwen3-30b": (3, 2, 2048, 768),
            "granite-1b": (3, 2, 1024, 512),
            "gpt-oss": (3, 2, 2880, 2880),
            "deepseek-v3": (3, 2, 7168, 2048),
        },
    )
    constants = {"limit": (1.25, 0.5), "alpha": (1.702, 1.0)}
    chain = "long chain"
    matrices: ClassVar[tuple[str, ...]] = ("w13", "w2")
    down_matrices = ("w2", "shared_w2")

    def make_spec(self, pick: Picker) -> Any:
        counts = first((n, k) for n in pick.sizes("num_experts", 4) for k in pick.sizes("top_k", 2) if k <= n)
        return pick_experts(pick, *counts)

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        match trait:
            case "num_experts":
                return {"top_k": min(value, 2)}
            case "top_k":
                return {"num_experts": value + 4}
            case "num_local_experts":
                return {"num_experts": value, "has_expert_map": True}
        return super().room_for(trait, value)

    def skew(self, call: Call) -> None:
        """As unevenly routed as it can be, with a dead id."""
        if "ids" in call.inputs:
            call.inputs["ids"][:] = call.inputs["ids"][0].clone()
            call.inputs["ids"][-1, -1] = -1

    def row_sizes(self, draw: Draw) -> list[float]:
        """As far as every stage stays within the dtype's range, and rounding cannot flip a clamp or a gate."""
        traits = draw.spec.traits()
        if draw.dtype is torch.float16 or traits["clamped"] or traits.get("has_shared_gate"):
            return [4, 0, 0.2, 1]
        return [1e5, 0, 1e-2 if traits["quant"] else 1e-5, 1, 100]

    def extremes(self, draw: Draw) -> Extremes:
        extremes = super().extremes(draw)
        if "top_k" not in draw.spec.traits():
            return extremes

        def uneven(weights: Tensor) -> Tensor:
            return weights * torch.tensor([1, -1, 0, 1 / 16]).repeat(weights.numel())[: weights.numel()].view_as(
                weights
            )

        def mostly_dead(ids: Tensor) -> Tensor:
            return ids.masked_fill(draw.uniform(*ids.shape) < 0.7, -1)

        return extremes | {
            "routing": {"skewed": self.skew, "mostly dead": partial(change_input, "ids", mostly_dead)},
            "weights": {"negative, zero and small": partial(change_input, "weights", uneven)},
        }

    def size(self, call: Call, name: str, want: Tensor) -> Tensor:
        is_narrow = call.build.spec.traits()["intermediate_size"] < _FEW_UNITS
        return super().size(call, name, want) + (tolerance("activation tail") if is_narrow else 0)


SUITE = ExpertsSuite()


def pick_experts(pick: Picker, experts: int, top_k: int, shared_quant: hal.QuantSpec | None = None) -> hal.ExpertsSpec:
    quant = pick_quant(pick)
    kind, local = pick.option("activation"), None
    gated = pick.option("gated") or kind in ("gpt_oss", "situ")
    if pick.option("has_expert_map"):
        local = pick.size("num_local_experts", experts - experts // 3, lambda count: count <= experts)
    activation = pick_activation(pick, kind, gated)
    return hal.ExpertsSpec(
        num_experts=experts,
        top_k=top_k,
        hidden_size=pick_columns(pick, "hidden_size", 32, quant, shared_quant),
        intermediate_size=pick_columns(pick, "intermediate_size", 16, quant),
        activation=activation,
        gated=gated,
        quant=quant,
        num_local_experts=local,
        **pick.options("dtype", "weight_input", "has_bias"),
    )


def pick_activation(pick: Picker, kind: Any, gated: bool) -> hal.ActivationSpec:
    return hal.ActivationSpec(
        kind=kind,
        limit=pick.free("limit", 1.25, 0.75) if gated and kind != "situ" and pick.option("clamped") else None,
        alpha=pick.free("alpha", 1.702, 1.0) if kind == "gpt_oss" else 1.702,
        **(
            {"gate_cap": pick.free("gate_cap", 4.0, 0.5), "up_cap": pick.free("up_cap", 25.0, 1.5)}
            if kind == "situ"
            else {}
        ),
    )


def _experts(draw: Draw) -> hal.ExpertsSpec:
    return getattr(draw.spec, "experts", draw.spec)


def _routed(draw: Draw, tokens: int, label: str) -> list[Call]:
    return draw.calls(tokens, label, source="routing")


@check(EXPERTS, each("has_expert_map", "weight_input", "quant", has_bias=True, has_shared=True, **_SMALL))
def dead_ids(draw: Draw) -> Calls:
    """An id outside the experts, or of another rank's, contributes nothing, whatever its weight."""
    count = _experts(draw).num_experts
    if (places := draw.weights.get("expert_map")) is not None:
        # A wrapped or clamped id must land on an expert that is there.
        ordered = places.sort(descending=True).values
        places.copy_(ordered.roll(-1))
    for dtype, far in ((torch.int32, [2**31 - 1, -(2**31), 2**16]), (torch.int64, [2**32, 2**32 + 1, -(2**32)])):
        dead = torch.tensor([-1, count, -2, count + 1, -count, *far], dtype=dtype)
        dead = dead[(dead < 0) | (dead >= count)]
        for call in [*_routed(draw, 9, "ids such as -1 and E, some with NaN weights"), draw.call(1, source="routing")]:
            ids, weights = call.inputs["ids"].to(dtype), call.inputs["weights"]
            hit = draw.uniform(*ids.shape) < 0.3
            hit[0, -1] = hit[2:4] = True
            ids[hit] = dead.repeat(ids.numel())[: int(hit.sum())]
            absent = hit if places is None else hit | (places[ids.clamp(0, count - 1)] < 0)
            weights[3::2] = weights[3::2].masked_fill(absent[3::2], math.nan)
            call.inputs["ids"] = ids
            yield call
    call = draw.call(3, "no live id at all", source="routing")
    call.inputs["ids"].fill_(-1)
    yield call


@check(EXPERTS, each("has_expert_map", "quant", **_SMALL))
def skewed_routing(draw: Draw) -> Calls:
    """All tokens on one expert, experts with none, and an id repeated within a row."""
    count, top_k = _experts(draw).num_experts, _experts(draw).top_k
    live = (draw.weights["expert_map"] >= 0).nonzero()[:, 0] if "expert_map" in draw.weights else torch.arange(count)
    for tokens in {1, *draw.path_counts(300)}:
        call = draw.call(tokens, "every choice is one expert", source="routing")
        call.inputs["ids"].fill_(live[-1])
        yield call
    for label, tokens, experts in (
        ("the first", 70, torch.arange(top_k)),
        ("the last", 4, count - 1 - torch.arange(top_k)),
    ):
        call = draw.call(draw.fit(tokens), f"all tokens choose {label} experts", source="routing")
        call.inputs["ids"][:] = experts
        yield call
    call = draw.call(4, "only the first and last experts, repeated", source="routing")
    call.inputs["ids"].copy_(live[-draw.integers(2, *call.inputs["ids"].shape)])
    yield call


@check(EXPERTS, each("weight_input", "has_bias", scale=2.5, **_SMALL))
def routing_weights(draw: Draw) -> Calls:
    """Weights that are negative, zero, tiny or large are applied as they are."""
    sizes = torch.tensor([-1, 0, 1e-2 if draw.dtype is torch.float16 or _experts(draw).weight_input else 1e-7, 3, 1])
    for call in _routed(draw, 7, "weights times -1, 0, a little and 3"):
        call.inputs["weights"] *= sizes.repeat(call.tokens)[: call.tokens, None]
        call.inputs["weights"][4:, 0] *= -1
        call.inputs["weights"][6:, -1] = 0
        yield call


@check(EXPERTS, each("dtype", "activation", "clamped", needs={"quant": None, "weight_input": False}, **_SMALL))
def activation(draw: Draw) -> Calls:
    """Exact gates and ups, from the negative tail where the two GELUs part to where exponentials overflow."""
    w13, inner = draw.weights["w13"].zero_(), _experts(draw).intermediate_size
    # Column 0 is the gate of the even units and column 1 that of the odd ones. Column 2 is every up.
    w13[..., 0:inner:2, 0] = w13[..., 1:inner:2, min(1, w13.shape[-1] - 1)] = w13[..., inner:, -1] = 1
    if "b13" in draw.weights:
        draw.weights["b13"].zero_()
    if draw.dtype is torch.float16 and "shared_w13" in draw.weights:
        # With inputs of 100, its random weights would give an activation that a float16 stage cannot hold.
        rescale(draw, "shared_w13", -4)
    tail = 1 if draw.dtype is torch.float32 else 0
    rows = [(-3.5, tail, 4), (-2.5, tail, -3), (-1, 0, 0.5), (0.5, 0, -8), (2, 0, 8), (-100, 1, 2), (100, -12, 0.125)]
    if w13.shape[-1] < 3 or inner < 2:
        rows = [(1, 1, 1)]
    for call in _routed(draw, len(rows), f"(gate, gate, up) of {rows}"):
        values = torch.tensor(rows).repeat(call.tokens, 1)[: call.tokens]
        x = call.inputs["x"].zero_()
        x[:, 0], x[:, min(1, x.shape[1] - 1)], x[:, -1] = values.T
        yield replace(call, cancels=True)


@check(EXPERTS, in_16_bits(each("dtype", needs={"quant": None, "weight_input": False}, **_WIDE_INNER)))
def down_accumulation(draw: Draw) -> Calls:
    """Huge terms cancel in the second matmul, through two hidden units that are exactly equal."""
    shared = getattr(draw.spec, "shared", None)
    for prefix in ("", "shared_"):
        if not prefix or (shared and not shared.quant):
            w13, w2 = draw.weights[f"{prefix}w13"], draw.weights[f"{prefix}w2"]
            inner = w2.shape[-1]
            for half, value in enumerate((4.0, 0.5)[: w13.shape[-2] // inner]):
                units = [half * inner, (half + 1) * inner - 1]
                w13[..., units, :] = 0
                w13[..., units, 0] = value
            w2[..., 0], w2[..., -1] = HUGE[draw.dtype], -HUGE[draw.dtype]
    if "b13" in draw.weights:
        draw.weights["b13"].zero_()
    for call in matmul_calls(draw, 9, "two huge terms around small ones"):
        call.inputs["x"][:, 0] = 1
        yield replace(call, cancels=True)


@check(EXPERTS, if_thorough(each("quant", num_experts=len(_LOADS) + 1, top_k=2, **THIN)))
def expert_loads(draw: Draw) -> Calls:
    """Experts get exactly a tile of rows, or one more or less."""
    count, top_k = _experts(draw).num_experts, _experts(draw).top_k
    loads = torch.tensor(_LOADS[:count])
    call = draw.call(-(-int(loads.sum()) // top_k), f"{loads.tolist()} rows for each expert", source="routing")
    ids = torch.cat([torch.arange(len(loads)).repeat_interleave(loads), torch.full((top_k,), count - 1)])
    call.inputs["ids"].copy_(ids[: call.tokens * top_k].view(top_k, -1).T)
    yield call


@check(_OWN, if_thorough(sizes.lopsided))
def one_large_size(draw: Draw) -> Calls:
    """Of many experts, each gets a token."""
    yield from sizes.one_large_size(draw)
    if (count := draw.spec.num_experts) > 64:
        call = draw.call(-(-count // draw.spec.top_k), "every expert in turn")
        ids = call.inputs["ids"]
        ids.copy_(torch.arange(ids.numel()).view(ids.shape) % count)
        yield call


def _many_experts(scope: Scope) -> Variants:
    shape = {"num_experts": 2, "top_k": 2, "hidden_size": 4096, "intermediate_size": 1024}
    for name, spec in scope.combinations(["quant"], shape, {"has_expert_map": False}):
        copies = PAST_INT32 // math.prod(spec.tensors()["w13"].shape) + 2
        if scope.claims.native and scope.space.contains(spec.replace(num_experts=spec.num_experts * copies)):
            yield name, spec, {"copies": copies}


@check(_OWN, if_thorough_or_full(_many_experts))
def far_experts(draw: Draw) -> Calls:
    """Contiguous weights of more than 2^31 elements, of which the last experts are used."""
    count, copies = draw.spec.num_experts, draw.case.extra["copies"]
    draw.build.enlarged = draw.spec.replace(num_experts=count * copies)
    yield from draw.calls(5, offsets={"ids": count * (copies - 1)})
