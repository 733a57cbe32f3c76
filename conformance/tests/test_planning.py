"""The suite's own helpers."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.core.limits import NEWEST
from hal.formats.quant import variants
from hal.ops.registry import definitions
from hal.vendor import Claims, Limit, Target, all_options, one_of
from hal_conformance._cases import LIGHT, STANDARD, THOROUGH, matches
from hal_conformance._checks import all_checks
from hal_conformance._checks.extremes import covering_pairs
from hal_conformance._plan import make_plan
from hal_conformance._tolerances import TOLERANCES
from hal_conformance.ops._choices import allowed_choices, scores_of
from hal_conformance.ops._quant import APART

SPEC_TYPES = {name: definition.spec_type for name, definition in definitions().items()}


def plan_for(op, limits, effort=STANDARD, **claims):
    kernel = Claims(op=op, name="k", limits=limits, **claims)
    capabilities = hal.Capabilities(backend="b", target=Target(device="cpu", chip="c"), kernels=(kernel,))
    return kernel, make_plan(capabilities, effort, full=False, world_size=1).cases


@pytest.mark.parametrize("op", SPEC_TYPES)
def test_even_a_light_plan_has_every_claimed_option_value(op):
    options = SPEC_TYPES[op].options
    _, cases = plan_for(op, all_options(SPEC_TYPES[op], revision=NEWEST), LIGHT)
    seen = {pair for case in cases for pair in case.spec.traits().items()}
    claimed = {(name, value) for name, option in options.items() for value in option.choices or ()}
    assert claimed - seen <= {("expert_parallel", True)}


@pytest.mark.parametrize("op", ["attention", pytest.param("qkv", marks=pytest.mark.extended)])
def test_a_kernel_with_8_bit_caches_keeps_the_cases_of_one_without_them(op):
    released = all_options(SPEC_TYPES[op])
    later = released | {"cache_dtype": all_options(SPEC_TYPES[op], revision=2)["cache_dtype"]}
    before, after = (plan_for(op, limits, THOROUGH, graph="any")[1] for limits in (released, later))
    assert {(case.id, case.spec) for case in before} < {(case.id, case.spec) for case in after}


@pytest.mark.parametrize(
    "op", ["linear", *(pytest.param(op, marks=pytest.mark.extended) for op in ("experts", "moe", "qkv"))]
)
def test_a_thorough_plan_has_every_format_and_keeps_the_cases_of_a_kernel_without_them(op):
    released = all_options(SPEC_TYPES[op])
    later = {name: limit for name, limit in all_options(SPEC_TYPES[op], revision=2).items() if name in APART}
    before, after = (plan_for(op, limits, THOROUGH, graph="any")[1] for limits in (released, released | later))
    assert {(case.id, case.spec) for case in before} < {(case.id, case.spec) for case in after}
    assert len({case.id for case in after}) == len(after)
    found = {getattr(case.spec, "experts", case.spec).quant for case in after}
    assert set(variants()) <= found


def test_a_kernel_for_one_later_format_alone_gets_every_check():
    limits = {
        "dtype": one_of("bfloat16"),
        "quant": one_of("int4"),
        "group_size": one_of(64),
        "activations": one_of("int8"),
    }
    kernel, cases = plan_for("experts", limits, graph="any")
    assert {"values", "dead-ids", "graph-replay", "formats", "activation-runs"} <= {case.check for case in cases}
    assert len({case.id for case in cases}) == len(cases)
    assert all(case.spec.tensors() and not kernel.objections(case.spec) for case in cases)


def test_cases_stay_within_the_claims_and_reach_their_edges():
    limits = {
        "dtype": one_of("float16"),
        "head_dim": Limit(minimum=24, maximum=200, multiple_of=8),
        "block_size": one_of(32, 128),
        "heads_per_kv_head": Limit(maximum=5),
    }
    kernel, cases = plan_for("attention", limits)
    assert not any(kernel.objections(case.spec) for case in cases)
    edges = {case.variant for case in cases if case.check == "edges"}
    assert edges == {"head_dim=24", "head_dim=200", "block_size=32", "block_size=128", "heads_per_kv_head=5"}
    (refusals,) = (case for case in cases if case.check == "refusals")
    outside = dict(refusals.extra["outside"])
    assert {"head_dim=23", "head_dim=201", "heads_per_kv_head=6", "dtype=bfloat16", "causal=False"} <= set(outside)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 3]), st.booleans())
def test_a_choice_is_allowed_exactly_when_some_tie_break_makes_it(seed, groups, biased):
    rng = random.Random(seed)
    top_groups = rng.randint(1, groups)
    spec = hal.RouterSpec(6, 2, scoring="sigmoid", num_groups=groups, top_groups=top_groups, has_selection_bias=biased)
    scores = scores_of(spec, torch.tensor([[rng.choice([0.0, 0.3, 1.0]) for _ in range(6)]]))
    row, members = scores[0].tolist(), torch.arange(6).view(groups, -1).tolist()

    def best_sets(items, value, count):
        least = sorted(map(value, items))[-count]
        total = sum(sorted(map(value, items))[-count:])
        sets = itertools.combinations([item for item in items if value(item) >= least], count)
        return [chosen for chosen in sets if sum(map(value, chosen)) > total - 1e-9]

    def rating(group):
        return sum(sorted(row[expert] for expert in group)[-2 if biased else -1 :])

    right = {
        choice
        for kept in best_sets(members, rating, top_groups)
        for choice in best_sets([expert for group in kept for expert in group], row.__getitem__, 2)
    }
    pairs = list(itertools.combinations(range(6), 2))
    verdicts = allowed_choices(spec, {}, scores.expand(len(pairs), -1), torch.tensor(pairs))
    assert {pair for pair, verdict in zip(pairs, verdicts, strict=True) if verdict} == right


@pytest.mark.parametrize("counts", [(3, 4), (3, 4, 2), (3, 4, 3, 3)])
def test_any_two_extremes_meet_in_few_calls(counts):
    rows = covering_pairs(counts)
    for one, other in itertools.combinations(range(len(counts)), 2):
        assert len({(row[one], row[other]) for row in rows}) == counts[one] * counts[other]
    assert len(rows) <= 16


def test_a_pattern_matches_whole_parts_of_an_id():
    case = "norm/rms/values/12"
    assert all(matches(case, pattern) for pattern in (case, "rms", "rms/values", "val*", "norm/*/12"))
    assert not any(matches(case, pattern) for pattern in ("values/1", "rm", "norm/values"))


def test_the_manual_names_every_check_and_tolerance():
    manual = (Path(__file__).parents[2] / "docs" / "conformance.md").read_text("utf-8")
    assert [name for name in all_checks() if f"`{name}`" not in manual] == []
    assert [
        name for name, entry in TOLERANCES.items() if f"| {name} | {entry.value:.3g} | {entry.reason} |" not in manual
    ] == []
