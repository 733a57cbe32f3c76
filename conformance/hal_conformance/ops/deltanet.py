"""The gated delta net and its states."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal_conformance._checks.registry import Calls, Check, check, each
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Sequences, Tensors
from hal_conformance._oracle.compare import Expected
from hal_conformance._picker import Picker, first
from hal_conformance._suite import Suite, named, table
from hal_conformance._tolerances import tolerance

_OWN: list[Check] = []
_SIZES = "num_key_heads num_value_heads key_dim value_dim conv_size"
_SMALL: dict[str, Any] = {"num_key_heads": 1, "num_value_heads": 3, "key_dim": 16, "value_dim": 16}


class DeltaNetSuite(Suite):
    checks = (_OWN,)
    awkward = table(
        _SIZES,
        *[(2, 4, 16, 24, 4), (1, 3, 40, 16, 2), (2, 2, 32, 32, 3), (1, 2, 128, 128, 4), (3, 6, 7, 33, 1)],
        *[(2, 6, 64, 72, 5), (1, 1, 136, 8, 4), (9, 18, 8, 8, 4), (1, 1, 16, 264, 9)],
    )
    lopsided = table(_SIZES, (16, 64, 8, 128, 4), (1, 1, 264, 520, 4))
    models = named(_SIZES, {"qwen3-next": (16, 32, 128, 128, 4)})
    chain = "long chain"
    pool_axes = {"conv": "slot, age, channel", "recurrent": "slot, head, key, value"}
    copied = ("conv",)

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
            **pick.options("dtype", "state_dtype"),
        )

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        return {"num_key_heads": {"num_value_heads": value}, "num_value_heads": {"num_key_heads": 1}}.get(trait, {})

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"state_dtype"}

    def entry_elements(self, spec: Any) -> int:
        return spec.num_value_heads * spec.key_dim * spec.value_dim

    def pools(self, draw: Draw, sequences: Sequences, at_least: int) -> Tensors:
        """The slot of a fresh sequence holds NaN."""
        pools = super().pools(draw, sequences, at_least)
        for slot, query, keys in zip(sequences.state_slots or (), sequences.query_lens, sequences.kv_lens, strict=True):
            if query and query == keys:
                pools["conv"][slot] = pools["recurrent"][slot] = math.nan
        return pools

    def allowed(self, call: Call, name: str, expected: Expected) -> Tensor:
        if name == "recurrent" and call.holds_state:
            size = self.size(call, name, expected.values[name].double())
            return size * tolerance("short chain") * tolerance(call.build.spec.traits()["state_dtype"])
        return super().allowed(call, name, expected)

    def row_rms(self, name: str, values: Tensor) -> Tensor:
        """A head's state is one row."""
        return values.square().mean((-2, -1) if name == "recurrent" else -1, keepdim=True).sqrt()


SUITE = DeltaNetSuite()


@check(_OWN, each("dtype", "state_dtype", **_SMALL))
def chunk_edges(draw: Draw) -> Calls:
    """Fresh and continued sequences, shorter than the convolution and around the usual chunk sizes."""
    for queries in ([1, 2, 3, 1, 2, 3], [17], [64, 33], [65, 1, 63], [130]):
        if sum(queries) <= draw.fit(sum(queries)):
            resumed = [(i + draw.case.index) % 2 * (1 + i) for i in range(len(queries))]
            yield draw.batch(queries, [query + past for query, past in zip(queries, resumed, strict=True)])
    yield draw.batch([1], [1], "a fresh single token")
    yield draw.batch([1], [2], "a second token")


@check(_OWN, each("state_dtype", **_SMALL))
def negative_slots(draw: Draw) -> Calls:
    """A sequence with a negative state slot touches no state."""
    for call in draw.calls(7, "the first sequence has slot -1"):
        assert call.sequences and call.sequences.state_slots
        call.sequences.state_slots[0] = -1
        call.ignored_rows = list(range(call.sequences.query_lens[0]))
        yield call


@check(_OWN, each("dtype", **_SMALL))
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
    call = draw.batch([draw.fit(70)], [draw.fit(70)], "one token repeated")
    call.inputs["qkv"][:], call.inputs["a"][:], call.inputs["b"][:] = call.inputs["qkv"][0].clone(), -4, 1
    yield call


@check(_OWN, each("dtype", needs={"state_dtype": "float32"}, **_SMALL))
def state_precision(draw: Draw) -> Calls:
    """With no decay and no update, a float32 state keeps all its bits."""
    for tokens in (1, draw.fit(5)):
        call = draw.batch([tokens], [tokens + 9], "a and b of -40")
        call.inputs["a"][:] = call.inputs["b"][:] = -40
        yield replace(call, holds_state=True)
