"""The indexer of sparse attention."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hal
from hal.ops.registry import sample_of
from hal_conformance._checks.registry import Calls, Check, Variants, check, each, if_thorough, unless_light, varied
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Outcome, Tensors
from hal_conformance._oracle.compare import Expected
from hal_conformance._oracle.values import Findings
from hal_conformance._picker import Picker
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, Suite, named, table
from hal_conformance.ops._cache import unstored_rows
from hal_conformance.ops._chosen_keys import judge_sequence, relative_margin

_OWN: list[Check] = []
_SIZES = "num_heads head_dim top_k block_size"
_SMALL: dict[str, Any] = {"num_heads": 2, "head_dim": 16}
_STALE = 64.0  # above every score that `with_scores` is given
_JUST_OUTSIDE = 2.5  # margins between two scores, each of which may move by one
# The released models' kinds of indexer.
_KINDS: dict[str, dict[str, Any]] = {
    "tokens": {"top_k": 2048},
    "pooled-rows": {"top_k": 512, "pool_ratio": 4},
    "pooled-groups": {"top_k": 512, "pool_ratio": 4, "expands": True},
    "block-maxima": {"top_k": 16, "group_size": 128, "local_groups": 1, "per_head": True},
}


class _StoreOnly:
    """The reference's cache and the shape of its result. Its choice is only one of the right ones, so none is made."""

    def __init__(self, reference: hal.Indexer) -> None:
        self.spec, self.wrap_cache = reference.spec, reference.wrap_cache

    def __call__(self, q: Tensor, *others: Any) -> Tensor:
        return torch.empty(self.spec._result_shape(len(q)), dtype=torch.int32)


class IndexerSuite(Suite):
    checks = (_OWN,)
    awkward = table(
        _SIZES,
        *[(3, 32, 5, 16), (1, 40, 2, 8), (17, 128, 9, 64), (4, 7, 3, 5), (2, 16, 33, 128), (8, 72, 1, 1)],
        *[(5, 264, 16, 48), (33, 24, 7, 256)],
    )
    lopsided = table(_SIZES, (64, 128, 8, 64), (130, 16, 4, 16), (2, 576, 4, 16), (2, 16, 8192, 1056))
    models = named(_SIZES, {"deepseek-v3.2": (64, 128, 32, 64), "glm-5": (32, 128, 32, 64), "qwen4": (4, 256, 8, 16)})
    main_option = "per_head"
    numbers = {"pool_ratio": (1, 4, 3), "group_size": (1, 5), "local_groups": (0, 2)}
    has_sensitivity = False
    pool_axes = {"k": "block, row, dim"}
    copied = ("k",)

    def make_spec(self, pick: Picker) -> hal.IndexerSpec:
        options = pick.options("dtype", "pool_ratio", "group_size", "local_groups", "per_head", "expands")
        if options["pool_ratio"] > 1 and options["group_size"] > 1:
            options[pick.rng.choice(("pool_ratio", "group_size"))] = 1
        return hal.IndexerSpec(
            num_heads=pick.size("num_heads", 3),
            head_dim=pick.size("head_dim", 32),
            top_k=pick.size("top_k", 5, lambda top_k: top_k > options["local_groups"]),
            block_size=pick.size("block_size", pick.space.target.block_size),
            **options,
        )

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"pool_ratio", "per_head"}

    def entry_elements(self, spec: Any) -> int:
        return spec.block_size * spec.head_dim

    def extremes(self, draw: Draw) -> Extremes:
        def not_finite(call: Call) -> None:
            call.inputs["q"][1::5], call.inputs["q"][2::5, :, 0] = math.nan, math.inf

        scores = partial(partial, with_scores, draw)
        return {
            "scores": {
                "all 0": scores(scores_of=torch.zeros),
                "negative": scores(scores_of=lambda count: 1 + 30 * draw.uniform(count), sign=-1.0),
                "just outside a near-tie": scores(scores_of=_needles(draw)),
            },
            "queries": {"of NaN and infinity": not_finite},
        }

    def build_reference(self, spec: Any, weights: Tensors) -> Any:
        return _StoreOnly(super().build_reference(spec, weights))

    def result_dtype(self, call: Call, name: str) -> torch.dtype:
        return torch.int32

    def compare_results(self, found: Findings, call: Call, outcome: Outcome, expected: Expected, rows: slice) -> None:
        assert call.sequences
        sample: Any = sample_of(call.build.spec)
        indices, real = outcome.results["indices"], 0
        indices, weights = indices if sample.spec.per_head else indices[:, None], call.inputs.get("weights")
        if call.sequences.unstored_rows:  # their keys are missing
            return
        for own, seen, keys in sample.queries(call.inputs, call.sequences, call.pools["k"]):
            of_queries = indices[own], call.inputs["q"][own], None if weights is None else weights[own]
            judge_sequence(found, sample, own.start, *of_queries, keys, seen)
            real = own.stop
        del found.problems[1:]
        if (indices[real:] != -1).any():
            found.problems.append(f"a padding row holds {int(indices[real:].max())}; expected -1")


SUITE = IndexerSuite()
check(_OWN, each("pool_ratio", **_SMALL))(unstored_rows)


def with_scores(draw: Draw, call: Call, scores_of: Callable[[int], Tensor], sign: float = 1.0) -> Call:
    """Give each sequence's keys the scores `sign * scores_of(count)`, and the cache's unused rows a higher one."""
    spec, batch, row = draw.spec, call.sequences, 0
    assert batch
    q, new_keys, pool = call.inputs["q"].zero_(), call.inputs["k"].zero_(), call.pools["k"].zero_()
    q[..., -1] = sign if spec.per_head else 1
    pool[..., -1] = _STALE if sign > 0 else 0
    if not spec.per_head:
        call.inputs["weights"] = torch.full(q.shape[:2], sign)
    for sequence, (queries, length) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True)):
        scores = scores_of(length // spec.pool_ratio).to(draw.dtype)
        blocks, rows = draw.sample.places(batch, sequence, 0, length - queries)
        pool[blocks, rows, -1] = scores[: len(rows)]
        ends_group = torch.arange(length - queries + 1, length + 1) % spec.pool_ratio == 0
        new_keys[row : row + queries, -1][ends_group] = scores[len(rows) :]
        row += queries
    return call


def _needles(draw: Draw) -> Callable[[int], Tensor]:
    """Scores of 1, and just outside their margin for about top_k keys: at random, and at both ends."""
    high = 1 + _JUST_OUTSIDE * relative_margin(draw.spec)

    def scores_of(count: int) -> Tensor:
        scores = torch.ones(count)
        scores[draw.rng.sample(range(count), min(count, max(draw.spec.top_k - 2, 0)))] = high
        scores[:1] = scores[-1:] = high
        return scores

    return scores_of


def _lengths(draw: Draw, *candidates: int) -> list[int]:
    """In tokens, with groups that are just finished, just begun and in between."""
    span = draw.spec.tokens_per_candidate
    return [max(1, min(count * span + turn % span, draw.effort.keys)) for turn, count in enumerate(candidates)]


def _decode_and_prefill(draw: Draw, label: str) -> list[Call]:
    top_k = draw.spec.top_k
    lengths = _lengths(draw, top_k + 1, 3 * top_k, top_k + 40, draw.effort.keys // 4 // draw.spec.tokens_per_candidate)
    prompt = min(draw.fit(40) - 3, lengths[2])
    return [draw.fitted([1] * 4, lengths, label), draw.fitted([prompt, min(3, lengths[1])], lengths[2:0:-1], label)]


@check(_OWN, varied(**_SMALL))
def newest_keys(draw: Draw) -> Calls:
    """Scores that rise to a query's last key and beyond, at each length around top_k and a block's edge."""
    spec = draw.spec

    def rising(count: int) -> Tensor:
        return 1.25 ** (torch.arange(count) % 16)

    longest = min((spec.top_k + 3) * spec.tokens_per_candidate + spec.block_size, draw.effort.keys)
    lengths = list(range(1, longest + 1))[-draw.fit(70) :]
    yield with_scores(draw, draw.fitted([1] * len(lengths), lengths, "rising scores"), rising)
    yield with_scores(draw, draw.fitted([len(lengths)], [longest], "rising scores"), rising)
    yield with_scores(draw, draw.call(9, "rising scores"), rising)


@check(_OWN, each("dtype", "per_head", **_SMALL))
def near_ties(draw: Draw) -> Calls:
    """The best scores lie just outside the margin of all the others, so that they share their leading bits."""
    for call in _decode_and_prefill(draw, "scores just outside a near-tie"):
        yield with_scores(draw, call, _needles(draw))


@check(_OWN, unless_light(each(needs={"dtype": "float32"}, **_SMALL)))
def fine_scores(draw: Draw) -> Calls:
    """The same in float32, where the choice hangs on bits that 16 do not hold."""
    yield from near_ties(draw)


@check(_OWN, unless_light(each("dtype", "per_head", **_SMALL)))
def small_scores(draw: Draw) -> Calls:
    """The same near zero, where anything that is added to break ties outweighs the margin."""
    level, needles = 2.0 ** (-8 if draw.dtype is torch.float16 else -20), _needles(draw)
    for call in _decode_and_prefill(draw, f"scores of {level:.1g}, just outside a near-tie"):
        yield with_scores(draw, call, lambda count: level * needles(count))


@check(_OWN, each("per_head", **_SMALL))
def tied_scores(draw: Draw) -> Calls:
    """Scores that are all exactly 0, as relu makes them, or all but a few; and scores that are all negative."""
    for call in _decode_and_prefill(draw, "all scores 0"):
        yield with_scores(draw, call, torch.zeros)
    for call in _decode_and_prefill(draw, "all but two scores 0"):
        yield with_scores(draw, call, lambda count: (draw.uniform(count).argsort() < 2).float())
    for call in _decode_and_prefill(draw, "negative scores"):
        yield with_scores(draw, call, lambda count: 1 + 30 * draw.uniform(count), sign=-1.0)


@check(_OWN, unless_light(each("per_head", **_SMALL)))
def nan_queries(draw: Draw) -> Calls:
    """NaN or infinity in a real row still gives indices that attention can follow, and changes no other row."""
    for call in _decode_and_prefill(draw, "queries of NaN and infinity"):
        call.inputs["q"][1::3], call.inputs["q"][2::3, :, 0] = math.nan, math.inf
        yield call


@check(_OWN, each("dtype", "pool_ratio", **_SMALL, top_k=70))
def long_context(draw: Draw) -> Calls:
    """Long and short sequences together, so that some splits of the keys are empty or hold all the best."""
    longest = draw.effort.keys - draw.case.index * 7
    lengths = [longest, 1, longest // 4 + 1, 2 ** (longest.bit_length() - 1)]
    yield draw.fitted([1] * 4, lengths)
    yield draw.fitted([draw.fit(20) - 2, 1], [longest // 2, 3])
    call = draw.fitted([1, 2], [longest, longest // 2], "the best keys last")
    yield with_scores(draw, call, lambda count: 1 + (torch.arange(count) >= count - draw.spec.top_k).float())


def _released_kinds(scope: Scope) -> Variants:
    for name, kind in _KINDS.items():
        if (spec := scope.solve(_SMALL, kind)) is not None:
            yield name, spec, {}


@check(_OWN, if_thorough(_released_kinds))
def real_top_k(draw: Draw) -> Calls:
    """Real models' top_k and groups, from one candidate fewer than is chosen to several times as many."""
    full = draw.spec.top_k * draw.spec.tokens_per_candidate
    lengths = [full - 1, full, full + 1, full + draw.spec.tokens_per_candidate, 4 * full + 77]
    yield draw.fitted([1] * 5, lengths)
    yield draw.fitted([9, 3], [full + 5, 2 * full])
    yield with_scores(draw, draw.fitted([1, 2], [4 * full, 2 * full], "needles"), _needles(draw))


@check(_OWN, if_thorough(each(**_SMALL)))
def very_long_context(draw: Draw) -> Calls:
    """More keys than 16 bits can count, and in one bin of a radix selection than its buffer holds."""
    yield with_scores(draw, draw.fitted([1, 1], [66_000 * draw.spec.pool_ratio, 2], "needles"), _needles(draw))
