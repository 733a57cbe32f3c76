"""An SDK that behaves otherwise than assumed gives right numbers, if need be from a later kernel with a reason."""

import importlib
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from vendor_cases import CHIPS, assert_right, build, native_cases, specs, specs_for

import hal
from hal.runtime.trial import child, worker
from hal.testing import compare_samples, run_sample

PORTABLE = "portable"
FUSED, PAGED, CHUNKED = "fused_infer_attention", "varlen_and_paged", "chunk_and_recurrent"
FLOAT16_EXPERTS = specs("float16")["experts"]
DEEPSEEK_ROUTER = hal.RouterSpec(256, 8, scoring="sigmoid", num_groups=8, top_groups=4, has_selection_bias=True)

# For each reading: a spec that it concerns, then the kernel that runs under each value but the default.
OUTCOMES = {
    "ascend": [
        ("window_band", "window", PORTABLE),
        ("paged_kv_lengths", "attention", PORTABLE),
        ("tnd_head_dims", "attention", PORTABLE, FUSED, PORTABLE),
        ("tnd_head_dims", "wide attention", FUSED, FUSED, PORTABLE),
        ("tnd_paging", "attention", PORTABLE),
        ("block_sizes", "attention", FUSED),
        ("empty_sequence", "attention", FUSED),
        ("negative_slot", "attention", PORTABLE, PORTABLE),
        ("negative_slot", "rope", "rotary_mul", "rotary_mul"),
        ("unpermute_negative", "local experts", "routing_v2", "routing_v2"),
        ("unpermute_dtypes", FLOAT16_EXPERTS, "routing_v2", "routing_v1"),
        ("routing_totals", "experts", "routing_v2"),
        ("group_offsets", "int4 experts", "routing_v2_int4"),
        ("a2_only_ops", "experts", "routing_v2"),
        ("mrope_interleave", "mrope", "rotary_mul"),
        ("chunk_delta_rule", "deltanet", "recurrent"),
        ("chunk_decay", "deltanet", "recurrent"),
        ("quant_ties", "smooth local experts", "routing_v2_w8a8"),
        ("zero_row", "smooth local experts", "routing_v2_w8a8"),
        ("zero_row", "w8a8 linear", "matmul_w8a8"),
        ("swiglu_310p", FLOAT16_EXPERTS, "argsort"),
        ("nnal", "attention", FUSED),
    ],
    "corex": [
        ("top_k_ties", "softmax", "topk_softmax"),
        ("pair_order", "smooth local experts", "gemm_and_gemv_w8a8"),
        ("group_rating", "raw sigmoid groups", "grouped_topk"),
        ("group_rating", "biased groups", PORTABLE),
        ("group_rating", DEEPSEEK_ROUTER, PORTABLE),
        ("grouped_dtypes", "raw sigmoid groups", "grouped_topk", "grouped_topk", PORTABLE),
        ("grouped_dtypes", "biased sigmoid", PORTABLE, PORTABLE, PORTABLE),
        ("foreign_ids", "local experts", "gemm_and_gemv"),
        ("dropped_rows", "local experts", "gemm_and_gemv"),
        ("lone_scaling", "experts", "gemm_and_gemv"),
        ("gemm_bias", "gpt-oss experts", "gemm_and_gemv", "gemm_and_gemv"),
        ("tn_alignment", "narrow experts", "aligned_blocks"),
        ("gemv_rows", "experts", "gemm"),
        ("smooth_table", "smooth local experts", "gemm_and_gemv_w8a8"),
        ("quant_ties", "w8a8 experts", "gemm_and_gemv_w8a8"),
        ("zero_row", "w8a8 experts", "gemm_and_gemv_w8a8"),
        ("norm_weight", "norm", "rms_norm"),
        ("partial_rope", "partial rope", "norm_store"),
        ("negative_slot", "attention", PORTABLE, PORTABLE),
        ("negative_slot", "rope", PORTABLE, PORTABLE),
        ("empty_sequence", "attention", PAGED),
        ("graph_flag", "attention", PAGED),
        ("sinks_dtype", "sinks", PORTABLE),
        ("state_dtype", "deltanet", CHUNKED),
        ("state_dtype", hal.DeltaNetSpec(2, 4, 16, 16, "bfloat16"), PORTABLE),
        ("null_slot", "deltanet", CHUNKED),
    ],
    "biren": [
        ("cache_layout", "rope", PORTABLE, PORTABLE),
        ("block_size", "qkv", "prefix_attn"),
        ("weight_layout", "qkv", "composed", "composed"),
        ("scales_layout", "qkv w8a16", "composed"),
        ("table_layout", "rope", PORTABLE),
        ("combined_table", "mrope", PORTABLE),
        ("table_dtype", "rope", PORTABLE),
        ("index_dtype", "rope", PORTABLE),
        ("pairing", "qkv", "composed"),
        ("mrope", "qkv mrope", "composed"),
        ("context_lens", "qkv", "prefix_attn"),
        ("result_shape", "qkv", "prefix_attn", "prefix_attn"),
        ("head_sizes", "rope", PORTABLE),
        ("token_limit", "qkv", "prefix_attn"),
        ("negative_slot", "qkv", "composed", "composed"),
        ("capture_query", "norm", "rmsnorm_infer"),
        ("unused_slots", "attention", PORTABLE),
        ("dense_schedule", "latent", PORTABLE),
    ],
}
CHIP_FOR_READING = {"swiglu_310p": "310p", "a2_only_ops": "a3", "unused_slots": "br2xx", "dense_schedule": "br2xx"}
# The first is in Ascend's own tests, with ranks. The second concerns an op that the adapter does not call.
NOT_HERE = {"hccl_limits", "dense_causal"}


def readings(name):
    return importlib.import_module(f"hal_backends.{name}._stand_in").READINGS


@pytest.fixture
def trials(monkeypatch, tmp_path):
    monkeypatch.setenv("HAL_TRIAL", "1")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))


@pytest.fixture
def trials_in_process(trials, monkeypatch):
    """The same trial without its child processes, which cost seconds after each failure."""

    def ask(request, timeout):
        if request["task"] == "compare":
            return worker._compare(request)
        try:
            return worker._run(request)
        except Exception as error:
            return repr(error)

    here = SimpleNamespace(ask=ask, stop=lambda: None)
    monkeypatch.setattr(child, "pair", lambda: nullcontext((here, here)))


@pytest.mark.parametrize("name", OUTCOMES)
def test_every_reading_has_an_outcome(name):
    assert {row[0] for row in OUTCOMES[name]} == set(readings(name)) - NOT_HERE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reading", "value", "spec", "kernel"),
    [
        (name, reading, value, spec, kernel)
        for name, rows in OUTCOMES.items()
        for reading, spec, *kernels in rows
        for value, kernel in zip(readings(name)[reading][1:], kernels, strict=True)
    ],
)
def test_each_reading_ends_in_right_numbers(emulated, trials_in_process, name, reading, value, spec, kernel):
    chip = {"chip": CHIP_FOR_READING[reading]} if reading in CHIP_FOR_READING else {}
    backend = emulated(name, **chip, **{reading: value})
    spec = specs().get(spec, spec)
    first_choice = backend.supports(spec).kernel
    op = build(backend, spec)
    assert op.support.kernel == kernel, op.support
    if kernel != first_choice:
        assert any(f"{first_choice}: failed its trial" in reason for reason in op.support.reasons)
    assert_right(backend, op)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["ascend-a2", "corex-ivcore30", "biren-br1xx", "biren-br2xx"])
def test_the_trial_reaches_every_function_that_the_adapter_calls(emulated, trials_in_process, chip):
    """Each function in turn silently returns zeros, and some kernel that needs it must then be stopped."""
    name = chip.split("-")[0]
    sound = emulated(name, **CHIPS[chip])
    cases = [(claims, spec, sound._offers[claims.op, claims.name].kernel) for claims, _, spec in native_cases(sound)]
    for function in sound.capabilities.target.features:
        # Transports get no trial; a keyword or a class cannot be made to return zeros.
        if "distribute" not in function and function.isidentifier() and function.islower():
            backend = emulated(name, **CHIPS[chip], faults={function: "zeros"})
            users = [(claims, spec) for claims, spec, kernel in cases if function in getattr(kernel, "needs", ())]
            verdicts = (_judge(backend, claims, spec) for claims, spec in users)
            assert any(verdict.failure for verdict in verdicts), function


def _judge(backend, claims, spec):
    offer = backend._offers[claims.op, claims.name]
    return hal.runtime.trial.judge(backend.capabilities, offer, spec._settled(backend.capabilities), (), run=True)


@pytest.mark.parametrize(
    ("chip", "function", "label", "kernel"),
    [
        ("ascend-a2", "npu_moe_gating_top_k_softmax_v2", "softmax", "gating_top_k"),
        ("ascend-a2", "npu_moe_token_unpermute", "experts", "routing_v1"),
        ("ascend-a2", "npu_grouped_matmul", "experts", PORTABLE),
        ("ascend-a2", "npu_scatter_pa_kv_cache", "rope", "rotary_mul"),
        ("ascend-a2", "npu_fused_infer_attention_score", "attention", PORTABLE),
        ("ascend-a2", "npu_fused_infer_attention_score", "latent", PORTABLE),
        ("ascend-a2", "npu_lightning_indexer", "indexer", PORTABLE),
        ("ascend-a2", "npu_recurrent_gated_delta_rule", "deltanet", PORTABLE),
        ("corex-0.7", "moe_topk_softmax", "softmax", "grouped_topk"),
        ("corex-0.7", "moe_w16a16_group_gemv", "experts", "gemm"),
        ("corex-0.7", "moe_output_reduce_sum", "w8a8 experts", PORTABLE),
        ("corex-0.7", "vllm_paged_attention", "attention", PORTABLE),
        ("corex-0.7", "flash_attn_varlen_func", "attention", PORTABLE),
        ("corex-0.7", "chunk_gated_delta_rule", "deltanet", PORTABLE),
        ("biren-br1xx", "br_fused_rms_mrope_kvstore_infer", "qkv mrope", "composed"),
        ("biren-br2xx", "flash_attn_with_kvcache", "attention", PORTABLE),
        ("biren-br2xx", "flash_mla_with_kvcache", "latent", PORTABLE),
        ("biren-br2xx", "flash_mla_sparse_fwd", "sparse latent", PORTABLE),
    ],
)
def test_a_wrong_index_convention_is_stopped(emulated, trials_in_process, chip, function, label, kernel):
    backend = emulated(chip.split("-")[0], **CHIPS[chip], faults={function: "index"})
    assert_falls_back(backend, specs()[label], kernel, "failed its trial")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "faults"),
    [
        (
            "ascend",
            [
                ("npu_add_rms_norm", "signature", "norm", "rms_norm"),
                ("npu_moe_init_routing_v2", "index", "experts", "routing_v1"),
                ("npu_fused_infer_attention_score", "abort", "attention", PORTABLE),
            ],
        ),
        (
            "corex",
            [
                ("rms_norm", "signature", "norm", PORTABLE),
                ("moe_compute_token_index_for_decode", "index", "experts", "gemm"),
                ("moe_topk_softmax", "abort", "softmax", "grouped_topk"),
            ],
        ),
        (
            "biren",
            [
                ("br_qwen3_vl_prefix_attn_infer", "signature", "qkv mrope", "composed"),
                ("br_qwen3_prefix_attn_infer", "index", "qkv", "composed"),
                ("supa_rmsnorm_infer", "abort", "norm", "rmsnorm"),
            ],
        ),
    ],
)
def test_real_trials_survive_a_signature_an_index_and_an_abort(emulated, trials, name, faults):
    backend = emulated(name, faults={function: fault for function, fault, _, _ in faults})
    for _, fault, label, kernel in faults:
        cause = {"signature": "TypeError", "index": "failed its trial", "abort": "signal 6"}[fault]
        assert_falls_back(backend, specs_for(backend)[label], kernel, cause)


def assert_falls_back(backend, spec, kernel, cause):
    op = build(backend, spec)
    assert op.support.kernel == kernel and op.support.verified, op.support
    assert any(cause in reason for reason in backend.supports(spec).reasons), op.support
    reference = build(hal.get_backend("reference"), op.spec)
    assert compare_samples(spec, run_sample(op, 11, seed=2), run_sample(reference, 11, seed=2)) is None
