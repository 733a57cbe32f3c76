"""Pooling and its tails."""

import math
from functools import partial
from typing import Any

import torch

import hal
from hal_conformance._checks.registry import Calls, Check, check, each, varied
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Outcome, Sequences, Tensors
from hal_conformance._oracle.compare import Expected
from hal_conformance._oracle.values import Findings, compare_values, extent
from hal_conformance._picker import Picker
from hal_conformance._suite import Extremes, Suite, named, table
from hal_conformance._tolerances import tolerance
from hal_conformance.ops._rope import ROPE_CONSTANTS, pick_scaling, position_extremes

_OWN: list[Check] = []
_SIZES = "head_dim pool_ratio rotary_dim"


class PoolingSuite(Suite):
    checks = (_OWN,)
    awkward = table(
        _SIZES, (24, 2, 8), (40, 3, 14), (128, 4, 64), (7, 1, 6), (136, 5, 136), (16, 8, 2), (512, 4, 64), (8, 17, 4)
    )
    lopsided = table(_SIZES, (1032, 2, 64))
    models = named(_SIZES, {"deepseek-v4-by-4": (512, 4, 64), "deepseek-v4-by-128": (512, 128, 64)})
    main_option = "overlap"
    numbers = {"max_drafts": (0, 3)}
    constants = {"eps": (1e-6, 0.25), **ROPE_CONSTANTS}
    pool_axes = {"tail": "slot, row, column"}
    copied = ("tail",)

    def make_spec(self, pick: Picker) -> hal.PoolingSpec:
        options = pick.options("dtype", "gated", "overlap", "normed", "rotates_last", "max_drafts", "saves_state")
        size, rope = pick.size("head_dim", 24), None
        if pairing := pick.option("rope"):
            rope = hal.RopeSpec(
                theta=pick.free("theta", 1e4, 1.6e5, 500.0),
                rotary_dim=pick.size("rotary_dim", 8, lambda turned: turned % 2 == 0 and turned <= size),
                pairing=pairing,
                scaling=pick_scaling(pick),
                max_position=pick.bound("max_position", 4096),
            )
        eps = pick.free("eps", 1e-6, 1e-5, 1e-2)
        return hal.PoolingSpec(head_dim=size, pool_ratio=pick.size("pool_ratio", 2), eps=eps, rope=rope, **options)

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        return {"rotary_dim": {"head_dim": value, "rope": "half"}, "max_position": {"rope": "half"}}.get(trait, {})

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"gated", "overlap", "rope", "max_drafts", "saves_state"}

    def entry_elements(self, spec: Any) -> int:
        return math.prod(spec.tail_shape)

    def pools(self, draw: Draw, sequences: Sequences, at_least: int) -> Tensors:
        """The rows of a sequence's ring that no token has reached hold NaN."""
        pools = super().pools(draw, sequences, at_least)
        for slot, new, length in zip(sequences.state_slots or (), sequences.query_lens, sequences.kv_lens, strict=True):
            pools["tail"][slot, length - new :] = math.nan
        return pools

    def extremes(self, draw: Draw) -> Extremes:
        width = draw.spec.width

        def scaled(factor: float, call: Call) -> None:
            call.inputs["values"] *= factor
            call.pools["tail"][..., :width] *= factor

        def moved(cached: float, new: float, call: Call) -> None:
            call.inputs["gates"] += new
            call.pools["tail"][..., width:] += cached

        large = 4000 if draw.dtype is torch.float16 else 1e12
        extremes: Extremes = {"values": {"of zero": partial(scaled, 0), "large": partial(scaled, large)}}
        if draw.spec.gated:
            moves = ((100, 100), (-120, -120), (100, -120))
            extremes["gates"] = {
                f"moved by {old} in the tail and {new}": partial(moved, old, new) for old, new in moves
            }
        return extremes | position_extremes(draw.spec.rope)

    def result_dtype(self, call: Call, name: str) -> torch.dtype:
        return torch.int64 if name == "slots" else super().result_dtype(call, name)

    def compare_results(self, found: Findings, call: Call, outcome: Outcome, expected: Expected, rows: slice) -> None:
        """Padding rows count too: a slot that is not -1 there would overwrite a row of some cache."""
        assert call.sequences and call.sequences.block_size
        got, want = outcome.results, expected.values
        slots = torch.where(want["slots"] < 0, -1, want["slots"] + call.first_block * call.sequences.block_size)
        if (wrong := got["slots"] != slots).any():
            first = int(wrong.nonzero()[0])
            summary = f"slots[{first}] is {int(got['slots'][first])}; expected {int(slots[first])}"
            found.problems.append(f"{summary}. Slots are wrong in {extent(wrong, 'token')}")
        allowed = self.allowed(call, "rows", expected)
        if call.build.spec.rope and call.tokens:
            pair_length = want["rows"].double().abs().amax(1, keepdim=True) * 2**0.5
            allowed += tolerance("angle") * call.sequences.create().positions[:, None] * pair_length
        # The zeros are judged apart, or they would dilute the typical error.
        ends = want["rows"].any(1)
        for judged in (ends, ~ends):
            compare_values(found, "rows", "token, column", got["rows"], want["rows"], allowed, judged)


SUITE = PoolingSuite()


def _ending(draw: Draw, label: str, groups: int = 2) -> Calls:
    """Calls in which groups end, whatever the ratio: in a continued prompt, and in a decode step."""
    ratio = draw.spec.pool_ratio
    yield draw.batch([draw.fit((groups - 1) * ratio + 1)], [(groups + 1) * ratio], label)
    count = draw.fit(groups)
    yield draw.batch([1] * count, [ratio * (1 + i) for i in range(count)], label)


@check(_OWN, varied(head_dim=16, pool_ratio=4))
def group_edges(draw: Draw) -> Calls:
    """Steps that start and stop at each place in the first groups, and prompts that run round the ring."""
    ratio, ring = draw.spec.pool_ratio, draw.spec.tail_shape[0]
    pasts = sorted({0, 1, ratio - 1, ratio, ratio + 1, 2 * ratio - 1, 2 * ratio, 3 * ratio - 1, 5 * ring + 2})
    for new in sorted({1, 2, ratio, ratio + 1, ring, 2 * ring + 1}):
        count = draw.fit(new * len(pasts)) // new
        for first in range(0, len(pasts), count) if count else ():
            some = pasts[first : first + count]
            yield draw.batch([new] * len(some), [past + new for past in some])


@check(_OWN, each("dtype", pool_ratio=128, head_dim=16, gated=True))
def long_groups(draw: Draw) -> Calls:
    """Groups of 128, mostly from the tail, with values of one sign, which a 16-bit sum would drop."""
    for call in _ending(draw, "positive values"):
        call.inputs["values"].abs_()
        call.pools["tail"][..., : draw.spec.width].abs_()
        yield call


@check(_OWN, each("dtype", "overlap", needs={"gated": True}, head_dim=16, pool_ratio=4))
def extreme_pooling_gates(draw: Draw) -> Calls:
    """Gates far past where an exponential overflows or vanishes, by channel, and values that are all zero."""
    width = draw.spec.width
    levels = torch.tensor([100.0, -120.0, 0.0, 0.0]).repeat(width)[: draw.spec.head_dim].repeat(2)[:width]
    for call in _ending(draw, "gates moved by 100 and -120"):
        call.inputs["gates"] += levels
        call.pools["tail"][..., width:] += levels
        yield call
    for call in _ending(draw, "values of zero"):
        call.inputs["values"][:] = call.pools["tail"][..., :width] = 0
        yield call


@check(_OWN, each("rope", "rotates_last", head_dim=16, max_position=1 << 20))
def group_positions(draw: Draw) -> Calls:
    """Groups that start at position 0 and that end at the last one allowed."""
    rope, ratio = draw.spec.rope, draw.spec.pool_ratio
    last = ((rope and rope.max_position) or 1 << 20) - 1
    wanted = torch.tensor([last, ratio - 1, 4099, 131_075, 8193]).clamp(max=last)
    for call in _ending(draw, f"positions up to {last}", len(wanted)):
        assert call.sequences
        call.sequences.positions = wanted.repeat_interleave(math.ceil(call.tokens / len(wanted)))[: call.tokens]
        yield call


@check(_OWN, each("saves_state", head_dim=16))
def negative_slots(draw: Draw) -> Calls:
    """A sequence with a negative state slot touches no state, and ends no group."""
    for call in _ending(draw, "the first sequence has slot -1"):
        assert call.sequences and call.sequences.state_slots
        call.sequences.state_slots[0] = -1
        yield call
