"""Attention's front end: RoPE and the KV store."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.formats.quant import QUANT_OPTIONS
from hal_conformance._checks.registry import (
    Calls,
    Check,
    Variants,
    check,
    if_thorough,
)
from hal_conformance._checks.sizes import THIN
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._oracle.compare import Expected
from hal_conformance._picker import Picker, first
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, table
from hal_conformance._tolerances import tolerance
from hal_conformance.ops._cache import CACHED, HEADS, SMALL, CacheSuite, pick_attention
from hal_conformance.ops._cache_codes import in_float_cache
from hal_conformance.ops._formats import FORMATTED
from hal_conformance.ops._later_options import each_use
from hal_conformance.ops._matmuls import MATMULS, MatmulSuite
from hal_conformance.ops._quant import pick_columns, pick_quant, room_for_format
from hal_conformance.ops._rope import ROPE_CONSTANTS, pick_scaling, position_extremes

_OWN: list[Check] = []
_LATER = ("value_dim", "norms_values", "keys_as_values", "temperature", "rope_scaling")
_SIZES = f"{HEADS} hidden_size"


class QKVSuite(CacheSuite, MatmulSuite):
    checks = (CACHED, MATMULS, FORMATTED, _OWN)
    apart = (*CacheSuite.apart, *MatmulSuite.apart, *_LATER)
    later = {
        "gemma": {
            "qk_norm": "per_head",
            "norms_values": True,
            "keys_as_values": True,
            "rope": "half",
            "rope_scaling": "proportional",
        },
        "tempered": {"temperature": True, "value_dim": 20, "output_gate": False},
        "tempered-unrotated": {"temperature": True, "rope": None, "qk_norm": None},
        "keys-as-values": {"keys_as_values": True, "output_gate": True},
        "normed-values": {"qk_norm": "across_heads", "norms_values": True, "value_dim": 56, "output_gate": False},
        "proportional": {"rope": "adjacent", "rope_scaling": "proportional"},
    }
    awkward = table(
        _SIZES,
        *[(2, 3, 32, 16, 48), (1, 2, 40, 8, 72), (3, 1, 96, 32, 33), (1, 4, 128, 16, 257), (2, 2, 64, 128, 128)],
        *[(2, 5, 80, 5, 16), (1, 17, 16, 64, 24), (2, 2, 256, 16, 16), (2, 1, 6, 1, 8), (9, 4, 24, 48, 16)],
    )
    lopsided = table(_SIZES, (8, 16, 64, 16, 8), (40, 1, 128, 16, 8), (1, 2, 576, 16, 8), (1, 1, 16, 1056, 7176))
    numbers = {"qk_norm_offset": (0.0, 1.0), "value_dim": (None, 24, 128)}
    constants = {"eps": (1e-6, 0.25), **ROPE_CONSTANTS}
    parts = {"qkv": ("projected", "output_gate", "has_bias", *QUANT_OPTIONS, "hidden_size")}

    def make_spec(self, pick: Picker) -> hal.QKVSpec:
        head_dim, rope = _rope(pick)
        projected, kind = pick.option("projected"), pick.option("qk_norm")
        eps = pick.free("eps", 1e-6, 1e-5, 1e-2)
        quant = None if projected else pick_quant(pick)
        return hal.QKVSpec(
            attention=pick_attention(pick, head_dim),
            hidden_size=pick_columns(pick, "hidden_size", 48, quant),
            rope=rope,
            qk_norm=kind
            and hal.QKNormSpec(
                kind=kind, eps=eps, offset=pick.option("qk_norm_offset"), **pick.options("norms_values")
            ),
            has_bias=not projected and pick.option("has_bias"),
            quant=quant,
            projected=projected,
            output_gate=pick.option("output_gate"),
            keys_as_values=pick.option("keys_as_values"),
            temperature=_temperature(pick) if pick.option("temperature") else None,
        )

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        if trait in _LATER:
            return {"qk_norm": "per_head", "rope": "half"} | super().room_for(trait, value)
        if trait in self.apart:
            return room_for_format(trait, value)
        if not isinstance(value, int):  # such as sections
            return {"mrope": "blocks", "rope": "half"}
        if trait == "rotary_dim":
            return {"head_dim": value, "rope": "half", "partial_rotary": False}
        return super().room_for(trait, value)

    def shaping_traits(self, spec: Any) -> set[str]:
        return (super().shaping_traits(spec) | {"projected", "output_gate", "rope", "mrope", "keys_as_values"}) - {
            "rotary_dim"
        }

    def extremes(self, draw: Draw) -> Extremes:
        return super().extremes(draw) | position_extremes(draw.spec.rope)

    def allowed(self, call: Call, name: str, expected: Expected) -> Tensor:
        allowed = super().allowed(call, name, expected)
        if call.build.spec.rope and name in ("q", "k") and call.tokens:
            pair_length = expected.values[name].double().abs().amax(-1, keepdim=True) * 2**0.5
            allowed += tolerance("angle") * _positions(call, name) * pair_length
        return allowed


SUITE = QKVSuite()


def _rope(pick: Picker) -> tuple[int, hal.RopeSpec | None]:
    """The head size, and a RoPE that fits it."""
    pairing = pick.option("rope")
    if pairing is None:
        return pick.size("head_dim", 32), None
    partial, mrope = pick.option("partial_rotary"), pick.option("mrope")
    head_dim, rotary_dim, sections = first(
        (head_dim, rotary_dim, sections)
        for head_dim in pick.sizes("head_dim", 32)
        for rotary_dim in (pick.sizes("rotary_dim", head_dim * 3 // 8) if partial else [head_dim])
        if rotary_dim % 2 == 0 and rotary_dim + partial <= head_dim and pick.space.admits("rotary_dim", rotary_dim)
        for sections in (_sections(pick, rotary_dim // 2) if mrope else [None])
    )
    scaling = pick_scaling(pick)
    return head_dim, hal.RopeSpec(
        theta=pick.free("theta", 1e4, 1e6, 500.0),
        rotary_dim=rotary_dim if partial else None,
        pairing=pairing,
        scaling=scaling,
        sections=sections,
        interleaved_sections=mrope == "interleaved",
        max_position=pick.bound("max_position", 4096),
    )


def _temperature(pick: Picker) -> hal.QueryTemperature:
    return hal.QueryTemperature(
        strength=0.3, period=pick.free("period", 7, 32), offset=pick.free("temperature_offset", 0, 1)
    )


def _sections(pick: Picker, pairs: int) -> list[tuple[int, ...]]:
    third = pairs // 3
    uneven = (pairs - third - third // 2, third, third // 2)
    splits: list[tuple[int, ...]] = [(pairs - 2 * third, third, third), uneven, uneven[::-1]]
    if listed := pick.space.limit("sections").one_of:
        splits = [tuple(map(int, str(text).split("/"))) for text in listed]
    pick.rng.shuffle(splits)
    equal = {split: len(split) == 3 and split[1] == split[2] for split in splits}
    return [s for s in splits if sum(s) == pairs and pick.space.admits("last_sections_equal", equal[s])]


def _positions(call: Call, name: str) -> Tensor:
    """The largest position of each row of q, or of each slot of the cache."""
    assert call.sequences
    batch = call.sequences.create()
    positions = batch.positions.view(-1, batch.num_tokens).amax(0).double()
    if name == "q":
        return positions[:, None, None]
    by_slot = positions.new_zeros(call.pools["k"].shape[:2])
    by_slot.view(-1)[batch.slots[batch.slots >= 0]] = positions[batch.slots >= 0]
    return by_slot[:, :, None, None]


def _rotating(scope: Scope) -> Variants:
    pairings = [pairing for pairing in scope.space.options["rope"] if pairing]
    for index, pairing in enumerate(pairings[: 1 if scope.is_light else None]):
        for options in [["partial_rotary", "mrope"], ["rope_scaling"]][: 1 if index else 2]:
            for name, spec in scope.combinations(options, {"max_position": 1 << 17, **SMALL}, {"rope": pairing}):
                yield f"{pairing},{name}", spec, {}


@check(_OWN, _rotating)
def positions(draw: Draw) -> Calls:
    """Positions up to the last one allowed, and plain positions where there are sections."""
    last = (draw.spec.rope.max_position or 1 << 17) - 1
    wanted = torch.tensor([last, 0, 257, 2049, 4099, 32769, 65539, 1]).clamp(max=last)
    for call in draw.calls(len(wanted), f"positions up to {last}"):
        assert call.sequences and call.sequences.positions is not None
        given = call.sequences.positions
        given.copy_(wanted.repeat(given.numel())[: given.numel()].view(given.shape))
        if given.dim() == 2:
            given[1:] = given[1:].roll(3, 1) * 7 // 8
        yield call
    call = draw.call(4, "one position a token")
    assert call.sequences
    call.sequences.positions = draw.integers(min(last + 1, 300), call.tokens)
    yield call


def _with_attention(scope: Scope) -> Variants:
    # An input that is quantised near a tie may move q by more than attention's own tolerance allows.
    for name, spec in scope.varied({"quant": None, "smooth": False}):
        for kernel in scope.capabilities.kernels:
            if kernel.op == "attention" and not kernel.objections(spec.attention.replace(max_tokens=spec.max_tokens)):
                yield name, spec, {"attention": kernel.name}
                break


@check(_OWN, in_float_cache(_with_attention))
def then_attention(draw: Draw) -> Calls:
    """Attention reads the q and the cache that this op wrote."""
    spec = draw.spec.attention.replace(max_tokens=draw.spec.max_tokens, scale=0.25 / draw.spec.attention.head_dim**0.5)
    attention = draw.other(spec, draw.case.extra["attention"])
    for call in draw.calls(6):
        yield call
        yield replace(call, build=attention.build, label=f"attention after {call.label}", chained=("q",))


def _far_turning(scope: Scope) -> Variants:
    for bound in (None, 1 << 20):
        for pairing in filter(None, scope.space.options["rope"]):
            spec = scope.solve({**THIN, "max_position": bound}, {"rope": pairing})
            if spec is not None and (spec.rope.max_position is None) == (bound is None):
                yield f"max_position={bound}", spec, {}
                break


@check(_OWN, if_thorough(_far_turning))
def far_positions(draw: Draw) -> Calls:
    """Positions up to a million, with a bound and with none, after a call with small ones."""
    last = (draw.spec.rope.max_position or 1 << 20) - 1
    wanted = torch.tensor([last, 8193, 131_075, 262_147, 600_000]).clamp(max=last)
    yield draw.call(2)
    for call in draw.calls(len(wanted), f"positions up to {last}"):
        assert call.sequences
        call.sequences.positions = wanted.repeat(call.tokens)[: call.tokens]
        yield call


@check(_OWN, each_use)
def later_options(draw: Draw) -> Calls:
    """Each later option, and positions on both sides of each step in a temperature."""
    yield from draw.calls(9)
    if temperature := draw.spec.temperature:
        call = draw.call(9, "positions around the temperature's steps")
        assert call.sequences
        steps = torch.arange(call.tokens)
        call.sequences.positions = (steps // 3 + 1) * temperature.period + steps % 3 - 2
        yield call
