"""The gated delta net and its states."""

from typing import Any

import torch
from torch import Tensor

import hal
from hal_conformance._checks.registry import Calls, Check, Variants, check, each
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._oracle.compare import Expected
from hal_conformance._picker import Picker, first
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, named, table
from hal_conformance._tolerances import tolerance, unit_of
from hal_conformance.ops._recurrent import RECURRENT, SMALL, STATE_OPTIONS, RecurrentSuite, gate_bends, size_bends

_OWN: list[Check] = []
_SIZES = "num_key_heads num_value_heads key_dim value_dim conv_size"


class DeltaNetSuite(RecurrentSuite):
    checks = (RECURRENT, _OWN)
    awkward = table(
        _SIZES,
        *[(2, 4, 16, 24, 4), (1, 3, 40, 16, 2), (2, 2, 32, 32, 3), (1, 2, 128, 128, 4), (3, 6, 7, 33, 1)],
        *[(2, 6, 64, 72, 5), (1, 1, 136, 8, 4), (9, 18, 8, 8, 4), (1, 1, 16, 264, 9)],
    )
    lopsided = table(_SIZES, (16, 64, 8, 128, 4), (1, 1, 264, 520, 4))
    models = named(_SIZES, {"qwen3-next": (16, 32, 128, 128, 4), "kimi-linear": (32, 32, 128, 128, 4)})

    def make_spec(self, pick: Picker) -> hal.DeltaNetSpec:
        key_heads, value_heads = first(
            (key_heads, value_heads)
            for key_heads in pick.sizes("num_key_heads", 2)
            for value_heads in pick.sizes("num_value_heads", 4)
            if value_heads % key_heads == 0
        )
        return hal.DeltaNetSpec(
            num_key_heads=key_heads,
            num_value_heads=value_heads,
            key_dim=pick.size("key_dim", 16),
            value_dim=pick.size("value_dim", 24),
            conv_size=pick.size("conv_size", 4),
            **pick.options(*STATE_OPTIONS, "decay_per_channel", "decay_bound"),
        )

    def allowed(self, call: Call, name: str, expected: Expected) -> Tensor:
        """Token by token, each update corrects the rounding of those before it. In a chunk none does.

        There an update is a row of a rounded inverse times the values, which leaves it up to a unit of v off even where
        it should cancel to nothing. On random tokens those errors point every way. On one repeated token they agree, so
        after n tokens the state and the output, which have settled near k v and (q . k) v, may be n units off.
        """
        allowed = super().allowed(call, name, expected)
        if not call.repeats:
            return allowed
        copies = torch.arange(call.tokens)[:, None, None] if name == "out" else call.tokens
        return allowed + unit_of(call.build.spec) * tolerance("repeated token") * copies * expected.values[name].abs()

    def extremes(self, draw: Draw) -> Extremes:
        return {
            "a": gate_bends("a", 100, -30, spike=60_000),
            "b": gate_bends("b", 30, -100),
            "qkv": size_bends("qkv", 0, 100),
        }

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        return {"num_key_heads": {"num_value_heads": value}, "num_value_heads": {"num_key_heads": 1}}.get(trait, {})


SUITE = DeltaNetSuite()


@check(_OWN, each("dtype", **SMALL))
def extreme_gates(draw: Draw) -> Calls:
    """Total and absent decay, saturated gates, tiny keys, and one token repeated."""
    for tokens in (draw.fit(70), 1):
        call = draw.batch([tokens], [tokens + 1], "by head, a of 100, -30 and 2 and b of 30, 0 and -100")
        for name, levels in (("a", [100.0, -30.0, 2.0]), ("b", [30.0, 0.0, -100.0])):
            gate = call.inputs[name]
            gate[:] = torch.tensor(levels).repeat(gate.shape[1])[: gate.shape[1]]
        call.inputs["b"][:, 2::3][0] = 0
        call.inputs["a"][:, 2::3] = -3
        yield call
    for size in (0.0, 2e-2 if draw.dtype is torch.float16 else 1e-3, 100.0):
        call = draw.batch([draw.fit(3)], [draw.fit(3)], f"inputs of size {size}")
        call.inputs["qkv"] *= size
        yield call
    call = draw.batch([draw.fit(70)], [draw.fit(70)], "one token repeated", repeats=True)
    call.inputs["qkv"][:], call.inputs["a"][:], call.inputs["b"][:] = call.inputs["qkv"][0].clone(), -4, 1
    yield call


def _later_decays(scope: Scope) -> Variants:
    for bound in scope.space.options["decay_bound"]:
        for per_channel in scope.space.options["decay_per_channel"]:
            needs = {"decay_per_channel": per_channel, "decay_bound": bound}
            for name, spec, extra in each("dtype", needs=needs, **SMALL)(scope) if any(needs.values()) else ():
                yield ",".join(filter(None, (f"per_channel={per_channel},bound={bound}", name))), spec, extra


@check(_OWN, _later_decays)
def extreme_decays(draw: Draw) -> Calls:
    """Channels that forget everything beside ones that forget nothing, and small decays right after a huge one."""
    for tokens in (draw.fit(70), 1):
        call = draw.batch([tokens], [tokens + 1], "by channel, a of 100, -30, 6 and -3")
        a = call.inputs["a"]
        a[:] = torch.tensor([100.0, -30.0, 6.0, -3.0]).repeat(a.shape[1])[: a.shape[1]]
        yield call
    call = draw.batch([draw.fit(70)], [draw.fit(70)], "a of 60,000 in every ninth token")
    call.inputs["a"][::9] = 60_000
    yield call
