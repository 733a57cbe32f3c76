"""Latent attention's front end."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.formats.quant import QUANT_OPTIONS
from hal_conformance._checks.registry import Calls, Check, Variants, check, each
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._oracle.compare import Expected
from hal_conformance._picker import Picker
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, table
from hal_conformance._tolerances import tolerance
from hal_conformance.ops._cache_codes import in_each_cache, in_float_cache
from hal_conformance.ops._formats import FORMATTED
from hal_conformance.ops._latent_cache import LATENT_CACHED, SIZES, LatentCacheSuite, pick_latent_attention
from hal_conformance.ops._matmuls import MATMULS, MatmulSuite, extreme_sizes, row_bends, scale_rows
from hal_conformance.ops._quant import pick_columns, pick_quant, room_for_format
from hal_conformance.ops._rope import ROPE_CONSTANTS, pick_scaling, position_extremes

_OWN: list[Check] = []
_SIZES = f"{SIZES} hidden_size query_rank"
_OF_PROJECTIONS = ("projected", "has_query_rank", "returns_query_latent", "has_bias", *QUANT_OPTIONS)


class LatentQKVSuite(LatentCacheSuite, MatmulSuite):
    checks = (LATENT_CACHED, MATMULS, FORMATTED, _OWN)
    apart = (*LatentCacheSuite.apart, *MatmulSuite.apart)
    matrices, down_matrices = ("weight", "q_up"), ("q_up",)
    awkward = table(
        _SIZES,
        *[(3, 32, 16, 16, 8, 16, 48, 40), (5, 40, 6, 13, 8, 5, 72, 34), (17, 96, 32, 24, 8, 32, 33, 64)],
        *[(2, 512, 64, 128, 8, 64, 128, 136), (1, 71, 24, 33, 8, 1, 257, 48), (4, 264, 72, 192, 8, 48, 16, 32)],
    )
    lopsided = table(_SIZES, (128, 32, 8, 8, 8, 16, 8, 32), (1, 1024, 64, 192, 8, 1056, 8, 2048))
    constants = {"eps": (1e-6, 0.25), **ROPE_CONSTANTS}
    parts = {"latent_qkv": (*_OF_PROJECTIONS, "hidden_size", "query_rank")}

    def make_spec(self, pick: Picker) -> hal.LatentQKVSpec:
        if pick.wishes.get("rotates_latent") and pick.option("rotates_latent"):
            pick = Picker(pick.space, {**pick.wishes, "bare": True, "has_rotary": False}, pick.rng)
        attention, projected = pick_latent_attention(pick), pick.option("projected")
        rope, quant = _rope(pick, attention), None if projected else pick_quant(pick)
        # Unlike the op, cases have a rank unless they say otherwise, as real models do.
        has_rank = not projected and pick.option("has_query_rank", True)
        is_adjacent = rope is not None and rope.pairing == "adjacent" and attention.rotary_dim > 0
        return hal.LatentQKVSpec(
            attention=attention,
            hidden_size=pick_columns(pick, "hidden_size", 48, quant),
            query_rank=pick_columns(pick, "query_rank", 40, quant) if has_rank else None,
            rope=rope,
            eps=pick.free("eps", 1e-6, 1e-5, 1e-2),
            has_bias=not projected and pick.option("has_bias"),
            quant=quant,
            projected=projected,
            returns_query_latent=has_rank and pick.option("returns_query_latent"),
            query_norm=pick.option("query_norm"),
            deinterleaved=is_adjacent and pick.option("deinterleaved"),
        )

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        if trait in QUANT_OPTIONS:
            return room_for_format(trait, value)
        if trait == "rotated_dim":
            return {"rope": "adjacent", "rotary_dim": value, "latent_dim": value}
        return {"has_query_rank": True} if trait == "query_rank" else super().room_for(trait, value)

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"projected", "returns_query_latent", "rope"}

    def extremes(self, draw: Draw) -> Extremes:
        rows = {"kv": row_bends("kv", self.row_sizes(draw))} if draw.spec.projected else {}
        return super().extremes(draw) | rows | position_extremes(draw.spec.rope)

    def allowed(self, call: Call, name: str, expected: Expected) -> Tensor:
        allowed, spec = super().allowed(call, name, expected), call.build.spec
        if spec.rope and name in ("q", "rotary" if spec.attention.rotary_dim else "latent") and call.tokens:
            turned = expected.values[name].double()[..., -spec.rotated_dim :]
            pair_length = turned.abs().amax(-1, keepdim=True) * 2**0.5
            allowed[..., -spec.rotated_dim :] += tolerance("angle") * _positions(call, name) * pair_length
        return allowed


SUITE = LatentQKVSuite()


def _rope(pick: Picker, attention: hal.LatentAttentionSpec) -> hal.RopeSpec | None:
    pairing, size = pick.option("rope"), None
    if not attention.rotary_dim:
        if not (attention.bare and pick.option("rotates_latent")):
            return None
        size = pick.size("rotated_dim", attention.latent_dim // 4, lambda n: n % 2 == 0 and n <= attention.latent_dim)
    return pairing and hal.RopeSpec(
        theta=pick.free("theta", 1e4, 1e6, 500.0),
        rotary_dim=size,
        pairing=pairing,
        scaling=pick_scaling(pick),
        max_position=pick.bound("max_position", 4096),
    )


def _positions(call: Call, name: str) -> Tensor:
    """The position of each row of q, or of each row of the cache."""
    assert call.sequences
    batch = call.sequences.create()
    if name == "q":
        return batch.positions.double()[:, None, None]
    by_slot = torch.zeros(call.pools["latent"].shape[:2], dtype=torch.float64)
    by_slot.view(-1)[batch.slots[batch.slots >= 0]] = batch.positions[batch.slots >= 0].double()
    return by_slot[:, :, None]


def _rotating(scope: Scope) -> Variants:
    for index, pairing in enumerate(filter(None, scope.space.options["rope"][::-1])):
        for options in [["rope_scaling"], ["deinterleaved"], ["rotates_latent"]][: 1 if scope.is_light else None]:
            for name, spec in scope.combinations(options, {"max_position": 1 << 20}, {"rope": pairing}):
                if not (index and scope.is_light):
                    yield f"{pairing},{name}", spec, {}


@check(_OWN, _rotating)
def positions(draw: Draw) -> Calls:
    """Positions up to the last one allowed, with each kind of rotation."""
    last = (draw.spec.rope.max_position or 1 << 20) - 1
    wanted = torch.tensor([last, 0, 257, 2049, 4099, 32769, 65539, 1]).clamp(max=last)
    for call in draw.calls(len(wanted), f"positions up to {last}"):
        assert call.sequences
        call.sequences.positions = wanted.repeat(call.tokens)[: call.tokens]
        yield call


@check(_OWN, each("dtype", needs={"projected": True}, query_norm=True, eps=1e-6))
def row_sizes(draw: Draw) -> Calls:
    """Huge, tiny and all-zero rows, and a rotary part far larger than the latent, whose norm must leave it out."""
    for call in draw.calls(6, f"rows of sizes {extreme_sizes(draw)}"):
        scale_rows(call, "kv", extreme_sizes(draw))
        yield call
    call = draw.call(4, "a small latent")
    call.inputs["kv"][:, : draw.spec.attention.latent_dim] /= 1000
    yield call


@check(_OWN, in_each_cache)
def cache_codes(draw: Draw) -> Calls:
    """An 8-bit cache, with ordinary rows, rotary parts beyond the range of fp8, and zeros."""
    yield from draw.calls(9)
    call = draw.call(4, "rows times 12, 0 and 2^-12")
    scale_rows(call, "kv" if draw.spec.projected else "x", [12, 0, 2**-12, 1])
    yield call


def _with_attention(scope: Scope) -> Variants:
    # An input that is quantised near a tie may move q by more than attention's own tolerance allows.
    for name, spec in scope.varied({"quant": None, "smooth": False}):
        attention = spec.attention.replace(max_tokens=spec.max_tokens, scale=0.25 / spec.attention.query_dim**0.5)
        for kernel in scope.capabilities.kernels:
            if kernel.op == attention.op and not kernel.objections(attention):
                yield name, spec, {"attention": (attention, kernel.name)}
                break


@check(_OWN, in_float_cache(_with_attention))
def then_attention(draw: Draw) -> Calls:
    """Attention reads the q and the cache that this op wrote."""
    attention = draw.other(*draw.case.extra["attention"])
    for call in draw.calls(6):
        yield call
        yield replace(call, build=attention.build, label=f"attention after {call.label}", chained=("q",))
