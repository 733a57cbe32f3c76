"""The portable tier against the reference, eagerly and in its capture-safe form."""

import pytest
import torch

import hal
from hal.testing import compare_samples, run_sample, sample_weights
from hal.vendor import Tape

REFERENCE = hal.get_backend("reference")
PORTABLE = REFERENCE.with_kernel("portable")


def specs(dtype):
    experts = hal.ExpertsSpec(6, 2, 19, 13, dtype)
    router = hal.RouterSpec(6, 2)
    attention = hal.AttentionSpec(6, 2, 12, dtype, block_size=5)
    yarn = hal.YarnScaling(4.0, 64)
    return [
        router,
        hal.RouterSpec(12, 3, scoring="sigmoid", num_groups=4, top_groups=2, has_selection_bias=True, scale=2.5),
        hal.RouterSpec(7, 3, scoring="sqrt_softplus", hashed=True, renormalize=False),
        experts,
        experts.replace(activation="gpt_oss", has_bias=True, num_local_experts=4),
        experts.replace(activation="relu2", gated=False, weight_input=True),
        experts.replace(activation=hal.ActivationSpec("silu", limit=0.5), quant="w8a16"),
        experts.replace(activation="gelu", quant=hal.QuantSpec("w8a8", smooth=True)),
        hal.MoESpec(router, experts.replace(activation="gelu_tanh"), shared=hal.SharedExpertSpec(9, has_gate=True)),
        hal.LinearSpec(19, 7, dtype, has_bias=True),
        hal.LinearSpec(19, 7, dtype, quant="w8a8"),
        hal.NormSpec(19, dtype, offset=1.0, gated=True, input_scale=0.22),
        attention,
        attention.replace(window=7, softcap=3.0, has_sinks=True, cache_layout="key_transposed"),
        attention.replace(causal=False, cache_layout="stacked"),
        hal.QKVSpec(attention, 19, projected=True),
        hal.QKVSpec(
            attention, 19, rope=hal.RopeSpec(pairing="adjacent", rotary_dim=8), qk_norm="across_heads", has_bias=True
        ),
        hal.QKVSpec(
            attention, 19, rope=hal.RopeSpec(sections=(2, 2, 2), scaling=yarn), qk_norm="per_head", output_gate=True
        ),
        hal.DeltaNetSpec(2, 4, 8, 6, dtype),
        hal.DeltaNetSpec(1, 1, 5, 7, dtype, conv_size=1, state_dtype=dtype),
    ]


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("spec", specs("float32") + specs("bfloat16")[3:], ids=lambda spec: spec.op)
def test_matches_the_reference(spec, capture):
    weights = sample_weights(spec)
    op, oracle = PORTABLE.build(spec.replace(capture=capture), **weights), REFERENCE.build(spec, **weights)
    for tokens, decode in [(0, False), (1, False), (5, True), (9, False), (170, False)]:
        got, expected = (run_sample(each, tokens, decode=decode) for each in (op, oracle))
        assert compare_samples(spec, got, expected) is None
        for mode in ("padded", "replayed") if tokens in (5, 9) else ():
            assert compare_samples(spec, run_sample(op, tokens, decode=decode, mode=mode), expected) is None


def test_long_sequences_cross_the_tiles():
    spec = hal.AttentionSpec(2, 1, 8, "float32", window=600)
    got, expected = (run_sample(backend.build(spec), 1700) for backend in (PORTABLE, REFERENCE))
    assert compare_samples(spec, got, expected) is None


def test_experts_cut_into_chunks_give_the_same_result(monkeypatch):
    monkeypatch.setattr("hal.ops.experts.portable.CHUNK_ELEMENTS", 600)
    spec = hal.ExpertsSpec(6, 2, 19, 13, "float32", capture=True)
    got, expected = (run_sample(backend.build(spec, **sample_weights(spec)), 50) for backend in (PORTABLE, REFERENCE))
    assert compare_samples(spec, got, expected) is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_replay_follows_new_data(mode):
    spec = hal.MoESpec(hal.RouterSpec(6, 2), hal.ExpertsSpec(6, 2, 19, 13, "float32"), shared=9)
    op, x = PORTABLE.build(spec, **sample_weights(spec)), torch.randn(7, 19)
    with mode(), Tape() as tape:
        out = op(x)
    x.normal_()
    tape.replay()
    torch.testing.assert_close(out, op(x))


@pytest.mark.parametrize("spec", specs("float32"), ids=lambda spec: spec.op)
def test_a_callers_autocast_changes_nothing(spec):
    op = PORTABLE.build(spec, **sample_weights(spec))
    with torch.autocast("cpu"):
        got = run_sample(op, 5)
    assert compare_samples(spec, got, run_sample(op, 5)) is None


def test_a_sample_notices_a_wrong_router_weight():
    spec = hal.MoESpec(hal.RouterSpec(6, 2), hal.ExpertsSpec(6, 2, 19, 13, "float32"))
    weights = sample_weights(spec)
    right, wrong = (
        REFERENCE.build(spec, **weights | change) for change in ({}, {"router_weight": -weights["router_weight"]})
    )
    assert "its own logits" in compare_samples(spec, run_sample(wrong, 7), run_sample(right, 7))
