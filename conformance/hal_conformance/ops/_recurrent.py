"""What the delta net and Mamba-2 share: their states, the edges of chunks, drafts and saving."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hal_conformance._checks.registry import Calls, Check, Source, Variants, check, each, unless_light
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Sequences, Tensors
from hal_conformance._oracle.compare import Expected
from hal_conformance._scope import Scope
from hal_conformance._suite import Bend, Suite, change_input
from hal_conformance._tolerances import tolerance

RECURRENT: list[Check] = []
SMALL: dict[str, Any] = {
    "num_key_heads": 1,
    "num_value_heads": 3,
    "key_dim": 16,
    "value_dim": 16,
    "num_groups": 1,
    "num_heads": 3,
    "state_size": 16,
    "head_dim": 16,
}
STATE_OPTIONS = ("dtype", "state_dtype", "max_drafts", "saves_state")
# A sequence's earlier tokens, new tokens, drafts, accepted drafts, and new tokens before its save.
_Row = tuple[int, int, int, int, int]


class RecurrentSuite(Suite):
    chain = "long chain"
    pool_axes = {
        "conv": "slot, age, channel",
        "recurrent": "slot, head, key, value",
        "draft_inputs": "slot, draft, channel",
        "draft_updates": "slot, draft, column",
    }
    copied = ("conv",)
    numbers = {"max_drafts": (0, 4), "decay_bound": (None, -5.0)}

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {*STATE_OPTIONS, "decay_per_channel"}

    def entry_elements(self, spec: Any) -> int:
        sizes = spec.state_sizes
        return sizes.heads * sizes.key_dim * sizes.value_dim

    def pools(self, draw: Draw, sequences: Sequences, at_least: int) -> Tensors:
        """The slot of a fresh sequence holds NaN, and so do the drafts of earlier calls."""
        pools = super().pools(draw, sequences, at_least)
        for slot, query, keys in zip(sequences.state_slots or (), sequences.query_lens, sequences.kv_lens, strict=True):
            if query and query == keys:
                pools["conv"][slot] = pools["recurrent"][slot] = math.nan
        for name in pools.keys() & {"draft_inputs", "draft_updates"}:
            pools[name].fill_(math.nan)
        return pools

    def allowed(self, call: Call, name: str, expected: Expected) -> Tensor:
        if name == "recurrent" and call.holds_state:
            size = self.size(call, name, expected.values[name].double())
            return size * tolerance("short chain") * tolerance(call.build.spec.traits()["state_dtype"])
        return super().allowed(call, name, expected)

    def row_rms(self, name: str, values: Tensor) -> Tensor:
        """A head's state is one row."""
        return values.square().mean((-2, -1) if name == "recurrent" else -1, keepdim=True).sqrt()


def gates(call: Call) -> list[Tensor]:
    return [value for name, value in call.inputs.items() if name in ("a", "b", "dt")]


def gate_bends(name: str, *levels: float, spike: float | None = None) -> dict[str, Bend]:
    """A gate at each of these levels, and with a spike in every ninth token."""

    def spiked(call: Call) -> None:
        call.inputs[name][::9] = spike or 0

    bends: dict[str, Bend] = {
        f"of {level}": partial(change_input, name, partial(torch.full_like, fill_value=level)) for level in levels
    }
    return bends | ({f"of {spike} in every ninth token": spiked} if spike else {})


def size_bends(name: str, *sizes: float) -> dict[str, Bend]:
    return {f"of size {size}": partial(change_input, name, partial(torch.mul, other=size)) for size in sizes}


def _marked(draw: Draw, label: str, rows: list[_Row], *, pad: int = 0) -> Call:
    queries = [row[1] for row in rows]
    call = draw.batch(queries, [row[0] + row[1] for row in rows], label, pad=pad)
    marks = call.inputs["marks"] = torch.zeros(call.tokens, 3, dtype=torch.int32)
    marks[list(accumulate(queries[:-1], initial=0))] = torch.tensor([row[2:] for row in rows], dtype=torch.int32)
    call.label += f", (drafts, accepted, saved after) {[row[2:] for row in rows]}"
    return call


def _fitting(draw: Draw, label: str, rows: list[_Row]) -> Calls:
    """As few calls as the effort's token count allows. The last is padded."""
    most, group = draw.fit(200), list[_Row]()
    for row in (row for row in rows if row[1] <= most):
        if sum(each[1] for each in group) + row[1] > most:
            yield _marked(draw, label, group)
            group = []
        group.append(row)
    if group:
        yield _marked(draw, label, group, pad=min(2, draw.max_tokens - sum(row[1] for row in group)))


def _with(option: str, *others: str, **wishes: Any) -> Source:
    """Specs with each claimed value of `option` but the plain one."""

    def source(scope: Scope) -> Variants:
        for value in filter(None, scope.space.options.get(option, ())):
            for name, spec, extra in each(*others, needs={option: value}, **SMALL, **wishes)(scope):
                yield ",".join(filter(None, (f"{option}={value}", name))), spec, extra

    return source


@check(RECURRENT, each("dtype", "state_dtype", **SMALL))
def chunk_edges(draw: Draw) -> Calls:
    """Fresh and continued sequences, shorter than the convolution and around the usual chunk sizes."""
    for queries in ([1, 2, 3, 1, 2, 3], [17], [64, 33], [65, 1, 63], [130], [258] * (draw.case.index == 0)):
        if queries and sum(queries) <= draw.fit(sum(queries)):
            resumed = [(i + draw.case.index) % 2 * (1 + i) for i in range(len(queries))]
            yield draw.batch(queries, [query + past for query, past in zip(queries, resumed, strict=True)])
    yield draw.batch([1], [1], "a fresh single token")
    yield draw.batch([1], [2], "a second token")


@check(RECURRENT, each("state_dtype", max_drafts=4, saves_state=True, **SMALL))
def negative_slots(draw: Draw) -> Calls:
    """A sequence with a negative state slot touches no state."""
    for call in draw.calls(7, "the first sequence has slot -1"):
        assert call.sequences and call.sequences.state_slots
        call.sequences.state_slots[0] = -1
        call.ignored_rows = list(range(call.sequences.query_lens[0]))
        if "marks" in call.inputs:
            call.inputs["marks"][0] = torch.tensor([1, 1, -1])
        yield call


@check(RECURRENT, each("dtype", needs={"state_dtype": "float32"}, max_drafts=4, saves_state=True, **SMALL))
def state_precision(draw: Draw) -> Calls:
    """With no decay and no update, a float32 state keeps all its bits, also when it is saved or committed."""
    for tokens in (1, draw.fit(5)):
        call = draw.batch([tokens], [tokens + 9], "gates of -40")
        for gate in gates(call):
            gate[:] = -40
        if "marks" in call.inputs:
            call.inputs["marks"][0] = torch.tensor([2, -1, -1])
        yield replace(call, holds_state=True)


def _narrow_states(scope: Scope) -> Variants:
    for dtype in ("bfloat16", "float16"):
        if dtype in scope.space.options["state_dtype"]:
            for _, spec, extra in each(needs={"state_dtype": dtype}, dtype=dtype, **SMALL)(scope):
                yield dtype, spec, extra


@check(RECURRENT, unless_light(_narrow_states))
def state_accumulation(draw: Draw) -> Calls:
    """A decay too slow for a 16-bit state to show in one token. A state that is rounded after each never moves."""
    tokens = draw.fit(130)
    call = draw.batch([tokens], [tokens + 9], "a decay of a third of the state's unit for each token")
    rate, bias = call.build.weights["a_log"].float().exp(), call.build.weights["dt_bias"].float()
    step = tolerance(draw.spec.traits()["state_dtype"]) / 3 / rate
    decay, *update = gates(call)
    decay[:] = step.log().repeat_interleave(len(bias) // len(rate)) - bias
    for gate in update:
        gate[:] = -40
    yield call


@check(RECURRENT, _with("max_drafts", "dtype", "decay_per_channel"))
def drafts(draw: Draw) -> Calls:
    """Every count of accepted drafts, fewer drafts than the most, nothing but drafts, and drafts beside prompts."""
    most = draw.spec.max_drafts
    counts = sorted({*range(min(most, 4) + 1), most})
    yield from _fitting(draw, "a token and its drafts", [(7, 1 + most, most, accepted, 0) for accepted in counts])
    alone = [(past, most, most, accepted, 0) for past, accepted in ((5, 0), (5, most), (0, 0), (0, 1))]
    yield from _fitting(draw, "nothing but drafts", alone)
    mixed = [(3, 1, 0, 0, 0), (0, 9, 0, 0, 0), (9, 2, 1, 1, 0), (0, 2, 1, 0, 0), (2, 63 + most, most, most - 1, 0)]
    yield from _fitting(draw, "beside prompts", mixed)
    yield from _fitting(draw, "single tokens", [(4, 1, 1, 1, 0), (4, 1, 0, 0, 0), (4, 1, 1, 0, 0), (0, 1, 1, 1, 0)])


@check(RECURRENT, _with("saves_state", "dtype", "decay_per_channel", max_drafts=4))
def saved_states(draw: Draw) -> Calls:
    """A state saved inside the convolution's reach, on and off the edges of chunks, at the end, and before drafts."""
    short = [(0, 5, 0, 0, 1), (6, 5, 0, 0, 2), (0, 3, 0, 0, 0), (8, 4, 0, 0, 4), (0, 18, 0, 0, 16)]
    yield from _fitting(draw, "short prompts", short)
    yield from _fitting(draw, "long prompts", [(0, 70, 0, 0, 64), (27, 70, 0, 0, 37), (32, 131, 0, 0, 96)])
    yield from _fitting(draw, "single tokens", [(15, 1, 0, 0, 1), (3, 1, 0, 0, 0), (0, 1, 0, 0, 1)])
    if draw.spec.max_drafts:
        yield from _fitting(draw, "before drafts", [(15, 2, 1, 1, 1), (0, 7, 1, 0, 4)])
