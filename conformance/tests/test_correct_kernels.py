"""No correct kernel fails: not the built-in ones, and not those that round or order in another way."""

import pytest
from stevedore import ExtensionManager

import hal
import hal_conformance
from hal.testing import run_sample

STYLES = ["staged", "truncating", "reordered"]


@pytest.mark.slow
def test_the_cpu_backend_passes_the_default_tier():
    report = hal_conformance.run("cpu")
    assert report
    assert report.effort == "thorough" and report.target.evidence == "device"
    ran = {(result.op, result.kernel) for result in report.results if result.status == "passed"}
    assert ran == {(claims.op, claims.name) for claims in hal.get_backend("cpu").capabilities.kernels}
    assert len({result.id for result in report.results}) == len(report.results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("style", "seed"),
    [
        pytest.param(style, seed, marks=[] if seed == STYLES.index(style) else [pytest.mark.extended])
        for style in STYLES
        for seed in range(4)
    ],
)
def test_other_roundings_and_orders_pass(run_specimen, style, seed):
    assert run_specimen("sample", {"style": style}, seed=seed, effort="light")


@pytest.mark.slow
def test_staged_rounding_passes_extremes_together_unused_memory_and_near_ties(run_specimen):
    cases = ["sample/crossed-extremes/0", "sample/unused-memory/0", "router/sample/near-ties", "sample/small-scores"]
    assert run_specimen(cases, {"style": "staged", "latent": True, "pooled": True, "indexer": True})


@pytest.mark.slow
def test_a_kernel_whose_bits_change_between_launches_has_no_race(run_specimen):
    assert run_specimen("norm/sample/many-launches/plain", {"style": "atomic"})


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(4, 14))
@pytest.mark.parametrize("style", STYLES)
def test_other_roundings_and_orders_pass_thoroughly(run_specimen, style, seed):
    assert run_specimen("sample", {"style": style}, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_other_roundings_and_orders_pass_in_the_later_formats(run_specimen, style):
    cases = ["formats", "extreme-codes", "extreme-scales", "activation-runs"]
    assert run_specimen([f"sample/{check}" for check in cases], {"style": style, "formats": True}, effort="light")


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("style", STYLES)
def test_other_roundings_and_orders_pass_thoroughly_in_the_later_formats(run_specimen, style, seed):
    cases = ["formats", "extreme-codes", "extreme-scales", "activation-runs", "*/in=*"]
    assert run_specimen([f"sample/{check}" for check in cases], {"style": style, "formats": True}, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_other_roundings_and_orders_pass_in_8_bit_caches(run_specimen, style):
    assert run_specimen("sample/cache-codes", {"style": style, "caches": True})


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("effort", ["light", pytest.param("thorough", marks=pytest.mark.extended)])
def test_other_roundings_and_ties_pass_in_the_indexer(run_specimen, style, effort):
    assert run_specimen("indexer/sample", {"style": style, "indexer": True}, effort=effort)


@pytest.mark.extended
@pytest.mark.parametrize("style", STYLES)
def test_other_roundings_pass_in_attentions_later_options(run_specimen, style):
    cases = ["later/later-options", "merge/later/values", "later/*-parts", "later/*/local", "later/*/spans"]
    assert run_specimen(cases, {"style": style, "later": True}, effort="standard")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("style", "effort"),
    [("staged", "light"), *(pytest.param(s, "thorough", marks=pytest.mark.extended) for s in STYLES)],
)
def test_other_roundings_pass_in_pooling_and_hyper_connections(run_specimen, style, effort):
    cases = [f"{op}/sample" for op in ("pooling", "pooled_attention", "hyper_connection")]
    assert run_specimen(cases, {"style": style, "pooled": True}, effort=effort)


@pytest.mark.slow
def test_a_chunked_rule_that_rounds_its_operands_passes(run_specimen):
    cases = ["extreme-gates", "extreme-steps", "extreme-decays/*bfloat16", "chunk-edges/bfloat16,float32"]
    assert run_specimen(cases, {"style": "chunked", "recurrent": True})


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(1, 9))
def test_a_chunked_rule_passes_on_a_repeated_token(run_specimen, seed):
    assert run_specimen("extreme-gates", {"style": "chunked", "recurrent": True}, seed=seed)


@pytest.mark.extended
@pytest.mark.parametrize("style", ["staged", "chunked"])
def test_other_roundings_pass_in_the_recurrent_mixers(run_specimen, style):
    assert run_specimen("sample", {"style": style, "recurrent": True})


@pytest.mark.slow
@pytest.mark.parametrize("style", ["staged", *(pytest.param(s, marks=pytest.mark.extended) for s in STYLES[1:])])
@pytest.mark.parametrize("effort", ["light", pytest.param("thorough", marks=pytest.mark.extended)])
def test_other_roundings_and_forms_pass_in_latent_attention(run_specimen, style, effort):
    cases = ["latent_attention/sample", "latent_qkv/sample"]
    assert run_specimen(cases, {"style": style, "latent": True}, effort=effort)


@pytest.mark.slow
def test_four_ranks_agree_with_one_process():
    report = hal_conformance.run("cpu", cases="parallel", world_size=4, effort="standard")
    assert report
    grids = {(result.spec.get("tp_size", 1), result.spec.get("ep_size", 1)) for result in report.results}
    assert grids == {(4, 1), (2, 2), (1, 4)}


@pytest.mark.slow
def test_two_ranks_share_blocked_formats():
    report = hal_conformance.run("cpu", cases=["composed/parallel/*fp8", "composed/parallel/*4-bit"], world_size=2)
    assert report and len(report.results) == 4


@pytest.mark.extended
def test_the_cpu_backend_passes_the_full_tier():
    assert hal_conformance.run("cpu", full=True, world_size=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "finite_slots", "passes"),
    [
        ("keys-behind-the-window-times-zero", "sequence", True),
        ("unused-slots-times-zero", "sequence", False),
        ("unused-slots-times-zero", "all", True),
        ("window-one-too-wide", "all", False),
    ],
)
def test_a_kernel_is_spared_the_nan_that_it_declares_and_no_more(run_specimen, fault, finite_slots, passes):
    report = run_specimen("attention/sample/unused-memory", {"fault": fault, "finite_slots": finite_slots})
    assert bool(report) is passes, report


@pytest.mark.parametrize(("finite_slots", "is_finite"), [("sequence", False), ("all", True)])
def test_a_trials_calls_spare_a_kernel_that_needs_zeroed_blocks(run_specimen, monkeypatch, finite_slots, is_finite):
    monkeypatch.setattr(ExtensionManager, "ENTRY_POINT_CACHE", {})
    monkeypatch.setattr("specimen.planted.settings", {})
    backend = hal.get_backend("specimen", emulate={"fault": "unused-slots-times-zero", "finite_slots": finite_slots})
    assert (
        bool(run_sample(backend.build(hal.AttentionSpec(2, 1, 16, "float32")), 7)["out"].isfinite().all()) is is_finite
    )
