import sys

import pytest
import torch
from mla_cases import deepseek_kernels
from vendor_cases import assert_right, build, specs

import hal
from hal.testing import compare_samples, run_sample, sample_weights
from hal_backends.corex import _stand_in


@pytest.mark.parametrize(
    ("label", "family"), [("local experts", "w16a16"), ("smooth local experts", "w8a8"), ("int4 experts", "w4a16")]
)
def test_the_gemm_runs_eagerly_and_the_gemv_under_capture(emulated, label, family):
    backend = emulated("corex", strict=True)
    op, calls = build(backend, specs()[label]), _stand_in.installed().calls
    gemm, gemv = f"moe_{family}_group_gemm", f"moe_{family}_group_gemv"
    run_sample(op, 9)
    x = torch.ones(3, op.spec.hidden_size).bfloat16()
    assert (calls[gemm], calls[gemv]) == (2, 0)
    hal.GraphRunner(backend, op, [4])(x, torch.ones(3, 2), torch.ones(3, 2).int())
    assert (calls[gemm], calls[gemv]) == (2, 4)  # the warm-up, then the capture


def test_ixformer_0_6_gets_what_it_can_run(emulated):
    backend, known = emulated("corex", version="0.6.0"), specs()
    assert backend.supports(known["w8a8 experts"]).kernel == "gemm_w8a8"
    assert backend.supports(known["experts"]).kernel == "aligned_blocks"
    assert backend.supports(known["int4 experts"]).kernel == "gemm_w4a16"
    assert backend.supports(known["rope"]).kernel == "norm_rope_store"
    for spec, missing in [
        (known["w8a8 experts"].replace(capture=True), "moe_w8a8_group_gemv"),
        (known["experts"].replace(capture=True), "moe_w16a16_group_gemm"),
        (known["sinks"], "flash_attn_with_kvcache(sinks=)"),
        (known["deltanet"], "chunk_gated_delta_rule"),
    ]:
        support = backend.supports(spec)
        assert support.kernel == "portable" and missing in str(support) and "ixformer 0.6.0 lacks" in str(support)


def test_functions_are_looked_up_once(emulated, monkeypatch):
    op = build(emulated("corex", strict=True), specs()["norm"])
    monkeypatch.delattr(sys.modules["ixformer.inference.functions"], "rms_norm")
    assert run_sample(op, 3)["out"].isfinite().all()


def test_the_shared_expert_runs_on_a_second_stream(emulated):
    backend = emulated("corex", strict=True)
    plugin, streams = backend._plugin, {}
    gemm = plugin.sdk.moe_w16a16_group_gemm

    def watched(*, weight, **arguments):
        streams[len(weight)] = plugin.runtime.current_stream()
        return gemm(weight=weight, **arguments)

    plugin.sdk.moe_w16a16_group_gemm = watched
    run_sample(build(backend, specs()["moe"]), 5)
    assert streams == {1: plugin.side_stream, 6: plugin.runtime.current_stream()} and streams[1] != streams[6]


def test_a_selection_bias_is_never_rounded(emulated):
    spec = hal.RouterSpec(2, 1, scoring="sigmoid", has_selection_bias=True)
    router = emulated("corex", strict=True).build(spec, selection_bias=torch.tensor([7.0, 7.01]))
    assert router(torch.tensor([[0.02, 0.0]]))[1].item() == 1


@pytest.mark.parametrize("last", [-9.0, -1e30])
def test_a_dropped_group_loses_to_negative_biased_scores(emulated, last):
    spec = hal.RouterSpec(6, 2, scoring="sigmoid", num_groups=2, top_groups=1, has_selection_bias=True)
    bias = torch.tensor([-5.0, -5.0, -5.0, -3.0, -3.0, last])
    _, ids = emulated("corex", strict=True).build(spec, selection_bias=bias)(torch.zeros(1, 6))
    assert sorted(ids[0].tolist()) == [3, 4]


@pytest.mark.parametrize(
    ("spec", "kernel"),
    [
        (hal.DeltaNetSpec(2, 4, 16, 16, "bfloat16"), "chunk_and_recurrent"),
        (hal.AttentionSpec(4, 2, 64, "bfloat16", window=5, has_sinks=True), "varlen_and_kvcache"),
    ],
    ids=["float32 state", "gpt-oss attention"],
)
def test_what_models_ask_for_is_native(emulated, spec, kernel):
    backend = emulated("corex", strict=True)
    op = build(backend, spec)
    assert op.support.kernel == kernel
    assert_right(backend, op)


@pytest.mark.parametrize(("largest_zero", "products"), [(15, 2), (16, 4)])
def test_int4_stays_packed_and_takes_every_zero_point(emulated, largest_zero, products):
    spec = hal.ExpertsSpec(3, 2, 128, 256, "bfloat16", quant="int4+g32+zero")
    weights = sample_weights(spec)
    for name in ("w13_zero", "w2_zero"):
        weights[name] = weights[name].clamp(max=15)
        weights[name][:, ::2, 1] = largest_zero
    op, reference = (b.build(spec, **weights) for b in (emulated("corex", strict=True), hal.get_backend("reference")))
    assert compare_samples(spec, run_sample(op, 9), run_sample(reference, 9)) is None
    assert _stand_in.installed().calls["moe_w4a16_group_gemm"] == products
    assert op._kernel._codes["w13"].nbytes == weights["w13"].nbytes and "w13" not in op._kernel.tensors
    torch.testing.assert_close(op.weights(), weights, rtol=0, atol=0)


def test_ixformer_0_6_is_described_without_the_modules_of_0_7(emulated, monkeypatch):
    plugin = emulated("corex", version="0.6.0")._plugin
    monkeypatch.setitem(sys.modules, "ixformer.cuda", None)
    monkeypatch.delattr(sys.modules["ixformer"], "__version__", raising=False)
    target = plugin._describe(sys.modules["ixformer"], "cpu")
    assert (target.chip, target.sdk) == ("Iluvatar BI-V150", "ixformer 0.6.0")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hal.FallbackWarning")
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(("family", "latent"), [("deepseek_v3", "paged_mla"), ("deepseek_v32", "sparse_mla")])
def test_deepseek_matches_transformers(emulated, family, latent, graph):
    kernels = deepseek_kernels(emulated("corex"), family, graph)
    assert kernels["latent_attention"] == {latent} and kernels["router"] == {"grouped_topk"}
    assert kernels["experts"] == {"gemm_and_gemv"}
