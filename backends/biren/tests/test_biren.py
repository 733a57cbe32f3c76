import sys

import pytest
import torch
from mla_cases import deepseek_kernels
from vendor_cases import assert_right, build, specs

import hal
from hal.ops.indexer.sample import IndexerSample
from hal.testing import compare_samples, run_sample, sample_weights
from hal.vendor import Tape
from hal_backends.biren._stand_in import stock_ops

ATTENTION = hal.AttentionSpec(2, 1, 16, "bfloat16")


def front_end(**rope):
    return hal.QKVSpec(ATTENTION, 16, rope=hal.RopeSpec(max_position=600, **rope), qk_norm="per_head")


def spy(backend, name):
    calls, function = [], getattr(backend._plugin.sdk, name)
    setattr(backend._plugin.sdk, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@pytest.mark.parametrize(
    ("rope", "small", "large"),
    [
        ({}, "br_qwen3_prefix_attn_infer", "br_fused_rms_rope_kvstore_infer"),
        (
            {"sections": (4, 2, 2), "interleaved_sections": True},
            "br_qwen3_vl_prefix_attn_infer",
            "br_fused_rms_mrope_kvstore_infer",
        ),
    ],
)
@pytest.mark.parametrize("quant", [None, "w8a16"])
def test_the_op_changes_after_512_tokens(emulated, rope, small, large, quant):
    backend, spec = emulated("biren", strict=True), front_end(**rope).replace(quant=quant, has_bias=True)
    op, reference = build(backend, spec), build(hal.get_backend("reference"), spec)
    calls = spy(backend, small), spy(backend, large)
    for tokens in (512, 513):
        assert compare_samples(spec, run_sample(op, tokens), run_sample(reference, tokens)) is None
    assert [[call[0].shape for call in made] for made in calls] == [[(1, 512, 16)], [(1, 513, 64)]]


def test_two_dies_get_the_halves_of_q_k_and_v_in_turn(emulated):
    backend, spec = emulated("biren", chip="br166m", strict=True), front_end().replace(quant="w8a16", has_bias=True)
    op, weights = build(backend, spec), sample_weights(spec, seed=3)
    calls, reference = spy(backend, "br_qwen3_prefix_attn_infer"), build(hal.get_backend("reference"), spec)
    for tokens in (3, 513):
        assert compare_samples(spec, run_sample(op, tokens), run_sample(reference, tokens)) is None
    rows = [*range(16), *range(32, 40), *range(48, 56), *range(16, 32), *range(40, 48), *range(56, 64)]
    assert torch.equal(calls[0][1], weights["weight"][rows])
    torch.testing.assert_close(op.weights(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("reading", ["with_new", "without_new"])
def test_either_reading_of_context_lens_is_served(emulated, reading):
    backend = emulated("biren", context_lens=reading, strict=True)
    assert_right(backend, build(backend, specs()["rope"]))


def test_a_missing_package_costs_only_its_kernels(emulated, monkeypatch):
    plugin = emulated("biren", chip="br2xx")._plugin
    for name in ("flash_mla", "vllm_supa._moe_C_stable_libtorch"):
        monkeypatch.setitem(sys.modules, name, None)
    target = plugin._describe(sys.modules["torch_supa"], "cpu")
    assert {offer.claims.op for offer in plugin.kernels(target)} == {"attention", "linear"}
    assert "needs topk_softmax" in target.gaps["router"] and "flash_mla_sparse_fwd" in target.gaps["latent_attention"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hal.FallbackWarning")
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(
    ("chip", "family", "latent", "router"),
    [
        ("br2xx", "deepseek_v3", "flash_mla", "grouped_topk"),
        ("br2xx", "deepseek_v32", "flash_mla_sparse", "grouped_topk"),
        pytest.param("br166m", "deepseek_v3", "portable", "portable", marks=pytest.mark.extended),
        pytest.param("br166m", "deepseek_v32", "portable", "portable", marks=pytest.mark.extended),
    ],
)
def test_deepseek_matches_transformers(emulated, chip, family, latent, router, graph):
    kernels = deepseek_kernels(emulated("biren", chip=chip), family, graph)
    assert kernels["latent_attention"] == {latent} and kernels["router"] == {router}


@pytest.mark.parametrize("sections", [(3, 3, 2), (4, 4), (2, 2, 2, 2)])
def test_mrope_needs_three_sections_with_the_last_two_equal(emulated, sections):
    support = emulated("biren").supports(front_end(sections=sections, interleaved_sections=True))
    assert support.parts["rope_store"].kernel == "portable" and "last_sections_equal is False" in str(support)


def test_a_callers_cache_reaches_the_op_as_it_is(emulated):
    backend = emulated("biren")
    calls, op = spy(backend, "br_qwen3_prefix_attn_infer"), build(backend, front_end())
    batch, x = hal.Batch.create([2], [2], [[1]], 128), torch.ones(2, 16, dtype=torch.bfloat16)
    own = torch.zeros(2, 3, 128, 1, 16, dtype=torch.bfloat16)
    op(x, hal.KVCache(own[0], own[1]), batch)
    assert calls[0][9] is own and own[:, 1, :2].all()

    layers = torch.zeros(3, *own.shape, dtype=own.dtype)
    op(x, hal.KVCache(layers[1, 0], layers[1, 1]), batch)
    assert torch.equal(layers[1], own) and not layers[::2].any()
    with pytest.raises(hal.InvalidInput, match="cache_layout='token_major'"):
        op(x, hal.KVCache(own[0], own[1].clone()), batch)


def test_float16_is_refused_on_br1xx_only(emulated):
    half = [spec for spec in specs("float16").values() if spec.op != "router"]
    backend = emulated("biren")
    for spec in half:
        for tier in (backend, backend.with_kernel("portable")):
            with pytest.raises(hal.Unsupported, match="dtype is float16; supported on br106m: bfloat16, float32"):
                build(tier, spec)
    assert all(map(emulated("biren", chip="br2xx").supports, half))


def test_a_float16_router_never_reaches_a_matmul(emulated):
    backend, spec = emulated("biren").with_kernel("portable"), specs()["moe"].replace(router_dtype="float16")
    weights = sample_weights(spec)
    op = backend.build(spec, **weights | {"router_weight": weights["router_weight"].half()})
    with Tape() as tape:
        op(torch.ones(3, 64, dtype=torch.bfloat16))
    operands = {x.dtype for step in tape.steps if "mm" in step.name for x in step.args if torch.is_tensor(x)}
    assert operands == {torch.bfloat16, torch.float32}


@pytest.mark.parametrize("capture", [False, True])
def test_the_portable_tier_keeps_to_the_torch_ops_of_br1xx(emulated, capture, monkeypatch):
    def on_the_host(*arguments, scores=IndexerSample.scores):
        with torch._C.DisableTorchFunction():
            return scores(*arguments)

    monkeypatch.setattr(IndexerSample, "scores", on_the_host)  # it judges the op's choice, in float64
    backend = emulated("biren", version="1.7.0").with_kernel("portable")
    more = [
        hal.RouterSpec(8, 2, hashed=True, scoring="sqrt_softplus"),
        hal.ExpertsSpec(6, 2, 16, 16, "bfloat16", quant="w8a16", activation="gelu", weight_input=True),
        hal.AttentionSpec(4, 2, 16, "bfloat16", has_sinks=True),
    ]
    for spec in [*specs().values(), *more]:
        with stock_ops():
            op = build(backend, spec.replace(capture=capture))
            found = [run_sample(op, tokens, decode=decode) for tokens, decode in ((9, False), (1, True))]
        reference = build(hal.get_backend("reference"), spec)
        assert compare_samples(spec, found[0], run_sample(reference, 9)) is None
        assert compare_samples(spec, found[1], run_sample(reference, 1, decode=True)) is None
    with stock_ops(), pytest.raises(RuntimeError):
        torch.zeros(2).scatter_add(0, torch.tensor([0]), torch.ones(1))


@pytest.mark.slow
def test_the_fused_op_writes_its_stacked_cache_under_torch_compile(emulated):
    backend = emulated("biren")
    op, attention = build(backend, front_end()), build(backend, ATTENTION)
    eager, compiled = attention.new_cache(2), attention.new_cache(2)
    batch, x = hal.Batch.create([3], [3], [[1]], 128), torch.randn(3, 16).bfloat16()
    step = torch.compile(lambda x, cache, batch: op(x, cache, batch), backend="aot_eager", fullgraph=True)
    assert torch.equal(step(x, compiled, batch), op(x, eager, batch))
    assert torch.equal(compiled.k, eager.k) and torch.equal(compiled.v, eager.v) and eager.v.any()
