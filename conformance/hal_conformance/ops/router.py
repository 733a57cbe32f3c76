"""Routing, in a router and inside a fused MoE layer."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hal
from hal_conformance._checks.registry import Calls, Check, Variants, check, each, unless_light
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Outcome
from hal_conformance._oracle.compare import Expected
from hal_conformance._oracle.values import Findings, compare_values, extent
from hal_conformance._picker import Picker, first
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, Suite, change_input, table
from hal_conformance._tolerances import tolerance
from hal_conformance.ops._choices import allowed_choices, scores_of, weights_for

ROUTING: list[Check] = []
_OWN: list[Check] = []
SIZES = "num_experts top_k num_groups top_groups"
CHOOSES = {"hashed": False}
_BIASED = {"has_selection_bias": True}
_JUST_OUTSIDE = 2.2  # margins between two scores, each of which may move by one
SMALL = {"num_experts": 20, "top_k": 3, "hidden_size": 16, "intermediate_size": 8}


class RouterSuite(Suite):
    checks = (ROUTING, _OWN)
    awkward = table(
        SIZES,
        *[(12, 3, 4, 2), (60, 4, 3, 2), (128, 8, 4, 3), (256, 8, 8, 4), (6, 6, 2, 2), (160, 6, 8, 3), (33, 1, 3, 1)],
        *[(384, 8, 12, 5), (1, 1, 1, 1), (512, 10, 16, 4), (64, 6, 8, 1), (8, 2, 8, 3), (516, 22, 4, 2)],
        *[(32, 4, 2, 1)],
    )
    lopsided = table(SIZES, (1056, 16, 24, 8), (2048, 40, 2, 1))
    main_option = "scoring"
    numbers = {"scale": (1.0, 2.5)}
    has_sensitivity = False

    def make_spec(self, pick: Picker) -> hal.RouterSpec:
        hashed, admits = pick.option("hashed"), pick.space.admits
        grouped = pick.option("grouped") and not hashed
        experts, groups, top_groups, top_k = first(
            (experts, groups, top_groups, top_k)
            for experts in pick.sizes("num_experts", 8)
            for groups in (pick.sizes("num_groups", 4, at_least=2) if grouped else [1])
            if experts % groups == 0 and admits("experts_per_group", experts // groups)
            for top_k in pick.sizes("top_k", 2)
            if top_k <= experts
            for top_groups in (pick.sizes("top_groups", 2) if grouped else [1])
            if top_groups <= groups and top_k <= experts // groups * top_groups
        )
        return hal.RouterSpec(
            num_experts=experts,
            top_k=top_k,
            num_groups=groups,
            top_groups=top_groups,
            hashed=hashed,
            has_selection_bias=pick.option("has_selection_bias") and not hashed,
            **pick.options("scoring", "renormalize", "scale"),
        )

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        match trait:
            case "num_experts":
                return {"top_k": min(value, 2), "grouped": False}
            case "top_k":
                return {"num_experts": value + 4, "top_groups": 4}
            case "num_groups" | "top_groups":
                return {"num_experts": 4 * value, "num_groups": value, "grouped": True, "hashed": False}
            case "experts_per_group":
                return {"num_experts": value, "grouped": False, "top_k": 1}
        return {}

    def extremes(self, draw: Draw) -> Extremes:
        def masked(logits: Tensor) -> Tensor:
            logits[:, 1 : max(1, logits.shape[1] - _router(draw).top_k) : 2] = -math.inf
            return logits

        bend = partial(partial, change_input, "logits")
        return {
            "spread": {"times 25": bend(lambda logits: logits * 25), "of whole numbers": bend(torch.round)},
            "logits": {
                "plus 100": bend(lambda logits: logits + 100),
                "minus 20": bend(lambda logits: logits - 20),
                "minus 300": bend(lambda logits: logits - 300),
            },
            "experts": {"masked with -inf": bend(masked)},
        }

    def result_dtype(self, call: Call, name: str) -> torch.dtype:
        return torch.int32 if name == "ids" else torch.float32

    def compare_results(self, found: Findings, call: Call, outcome: Outcome, expected: Expected, rows: slice) -> None:
        if call.tokens:
            _compare_routing(found, call, outcome, expected, self.judged_rows(call))


SUITE = RouterSuite()


def _compare_routing(found: Findings, call: Call, outcome: Outcome, expected: Expected, judged: Tensor) -> None:
    spec, ids, best = call.build.spec, outcome.results["ids"], expected.values["ids"]

    def report(wrong: Tensor, expectation: str) -> bool:
        if wrong.any():
            row = int(wrong.nonzero()[0])
            chosen, wanted = sorted(ids[row].tolist()), expectation.format(best=sorted(best[row].tolist()))
            found.problems.append(f"ids[{row}] are {chosen}; expected {wanted}. Wrong in {extent(wrong, 'token')}")
        return bool(wrong.any())

    ordered = ids.sort(1).values
    invalid = (ordered[:, 0] < 0) | (ordered[:, -1] >= spec.num_experts)
    if not spec.hashed:
        invalid |= (ordered.diff(dim=1) == 0).any(1)
    if report(invalid, f"distinct ids from 0 to {spec.num_experts - 1}, whatever the row holds"):
        return
    scores = scores_of(spec, call.inputs["logits"]).masked_fill(~judged[:, None], 0)
    if spec.hashed:
        right = (ordered == best.sort(1).values).all(1)
    else:
        right = allowed_choices(spec, call.build.weights, scores, ids)
    if not report(judged & ~right, "{best}, and no near-tie explains it"):
        want = weights_for(spec, scores, ids)
        allowed = tolerance("routing weight") * want.abs() + tolerance("routing floor")
        compare_values(found, "weights", "token, choice", outcome.results["weights"], want, allowed, judged)


def _router(draw: Draw) -> hal.RouterSpec:
    return getattr(draw.spec, "router", draw.spec)


def _logit_calls(draw: Draw, tokens: int, label: str) -> list[Call]:
    return draw.calls(tokens, label, source="logits")


def _every_shape(scope: Scope) -> Variants:
    """Routers are often specialised by their sizes, so each shape meets the options that real models use."""
    for index, shape in enumerate(SUITE.awkward[: scope.effort.shapes] if scope.is_thorough else ()):
        for name, spec in scope.combinations(["scoring", "has_selection_bias", "grouped"], shape, CHOOSES):
            if spec.scoring != "sqrt_softplus" or not spec.traits()["grouped"]:
                yield f"{index},{name}", spec, {}


@check(_OWN, _every_shape)
def routing_shapes(draw: Draw) -> Calls:
    """Each scoring with and without a bias and groups, at the expert counts of real models."""
    yield from _logit_calls(draw, 11, "")


@check(ROUTING, each("scoring", "renormalize", needs=CHOOSES, **SMALL))
def extreme_logits(draw: Draw) -> Calls:
    """Logits that overflow or underflow a careless exponential, and masks of minus infinity."""
    # A layer's result with weights near 1e-9 would underflow float16.
    lowest = -20 if draw.spec.op == "router" or _router(draw).renormalize else -5
    for _ in range(2):
        for call in _logit_calls(draw, 8, "rows shifted by 100, -300, -20 or -6, stretched, or masked"):
            logits = call.inputs["logits"]
            for row, shift in zip(logits, (100, -300, lowest, -6), strict=False):
                row += shift
            logits[4:5] *= 25
            logits[5:6, 1 : max(1, len(logits[0]) - _router(draw).top_k) : 2] = -math.inf
            yield call


@check(_OWN, each("scoring", "grouped", "has_selection_bias", needs=CHOOSES, **SMALL))
def ties(draw: Draw) -> Calls:
    """Equal scores still give distinct ids, and any of them may win."""
    if "selection_bias" in draw.weights:
        draw.weights["selection_bias"].mul_(8).round_().div_(8)
    for call in _logit_calls(draw, 8, "rows of few distinct values"):
        call.inputs["logits"].round_()[0] = 0
        yield call


@check(ROUTING, each("scoring", "grouped", needs=_BIASED, **SMALL))
def negative_scores(draw: Draw) -> Calls:
    """Every biased score is negative, so that a zero in a dropped group or a padding lane would win."""
    draw.weights["selection_bias"].mul_(2).sub_(4)
    yield from _logit_calls(draw, 12, "a bias near -4")


@check(ROUTING, each("scoring", needs=_BIASED, **SMALL))
def fine_bias(draw: Draw) -> Calls:
    """The choice hangs on bits of the selection bias that 16 bits do not hold."""
    count = _router(draw).num_experts
    draw.weights["selection_bias"].copy_(9 + draw.uniform(count).argsort() % 16 * 0.0019)
    for call in _logit_calls(draw, 12, "a bias of 9 plus thousandths"):
        call.inputs["logits"] *= 0.003
        yield call


@check(ROUTING, each("scoring", needs=CHOOSES | {"has_selection_bias": False}, **SMALL))
def fine_logits(draw: Draw) -> Calls:
    """The choice hangs on bits of float32 logits that 16 bits do not hold."""
    for call in _logit_calls(draw, 8, "logits of -4 plus thousandths"):
        ranks = draw.uniform(*call.inputs["logits"].shape).argsort(1)
        call.inputs["logits"] = -4 - (ranks * 5e-4)
        yield call


def _ladders(count: int, top_k: int) -> Tensor:
    """Rows of ranks. In two, the last one chosen and the first one left have ids as far apart as can be."""
    rolled = (torch.arange(count) + top_k) % count
    return torch.stack([rolled, rolled.flip(0), torch.arange(count), torch.arange(count).flip(0)])


def _near_tie_specs(scope: Scope) -> Variants:
    for sizes in (SMALL, SMALL | {"num_experts": 256, "top_k": 8})[: 2 if scope.claims.op == "router" else 1]:
        for name, spec, extra in each("scoring", "has_selection_bias", "grouped", needs=CHOOSES, **sizes)(scope):
            yield f"{sizes['num_experts']},{name}", spec, extra


@check(ROUTING, unless_light(_near_tie_specs))
def near_ties(draw: Draw) -> Calls:
    """Each score lies just outside the margin of the next, among large scores and small ones, so any nudge shows."""
    router, gap = _router(draw), _JUST_OUTSIDE * tolerance("near-tie")
    shuffled = draw.uniform(2, router.num_experts).argsort(1)
    ranks = torch.cat([_ladders(router.num_experts, router.top_k), shuffled])
    if router.has_selection_bias:
        draw.weights["selection_bias"].zero_()
    # A layer's result with far smaller weights would underflow float16.
    for level in (1.0, -5.0, -12.0)[: 3 if draw.spec.op == "router" or router.renormalize else 2]:
        probe = torch.full((1, router.num_experts), level)
        probe[0, -1] -= 0.01
        first, last = scores_of(router, probe)[0, [0, -1]].log()
        step = gap * 0.01 / max(float(first - last), 1e-4)
        for call in _logit_calls(draw, len(ranks), f"logits of {level}, in steps just outside a near-tie"):
            call.inputs["logits"] = (level - step * ranks).repeat(call.tokens, 1)[: call.tokens]
            yield call
    for ladder in ranks[:2] if router.has_selection_bias else ():
        other, score = draw.other(), float(scores_of(router, torch.full((1, router.num_experts), -2.0))[0, 0])
        other.weights["selection_bias"].copy_(0.1 - gap * (score + 0.1) * ladder)
        call = other.call(2, "equal logits, and a bias in steps just outside a near-tie", source="logits")
        call.inputs["logits"].fill_(-2)
        yield call


@check(ROUTING, each("scoring", needs={"hashed": True}, **SMALL))
def token_ids(draw: Draw) -> Calls:
    """Any token id is safe, and a large vocabulary is indexed in full."""
    vocabulary, router = 70_000, _router(draw)
    draw.weights["token_table"] = (draw.integers(router.num_experts, vocabulary, 1) + torch.arange(router.top_k)).int()
    draw.weights["token_table"] %= router.num_experts
    awkward = [vocabulary - 1, -1, vocabulary, 40_000, 2**31 - 1, -(2**31), 66_000, 0]
    for ids in (torch.tensor(awkward).int(), torch.tensor([2**32 + 5, -(2**32) + 7, 2**63 - 1, *awkward])):
        for call in _logit_calls(draw, len(ids), "token ids outside the table"):
            call.inputs["token_ids"] = ids.repeat(call.tokens)[: call.tokens]
            yield call
