import pytest
import torch

import hal
from hal import testing


@pytest.fixture(autouse=True)
def _no_tuning_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HAL_CUDA_TUNING", str(tmp_path / "tuning.json"))


@pytest.fixture
def interpreted():
    return hal.get_backend("cuda", emulate=True, strict=True)


@pytest.fixture
def backend(interpreted):
    """The GPU if there is one."""
    try:
        return hal.get_backend("cuda", strict=True)
    except hal.BackendUnavailable:
        return interpreted


@pytest.fixture(scope="session")
def reference():
    return hal.get_backend("reference")


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def router(experts=8, top_k=2, **options):
    return hal.RouterSpec(experts, top_k, **options)


def experts(count=4, top_k=2, hidden=48, intermediate=40, dtype=FP16, **options):
    return hal.ExpertsSpec(count, top_k, hidden, intermediate, dtype, **options)


def attention(heads=6, kv_heads=2, head_dim=24, dtype=FP16, **options):
    return hal.AttentionSpec(heads, kv_heads, head_dim, dtype, **options)


def qkv(attending=None, **options):
    return hal.QKVSpec(attending or attention(), 32, projected=True, **options)


def latent(heads=3, size=40, rotary=8, dtype=FP16, bare=False, **options):
    sizes = {} if bare else {"head_dim": 24, "value_dim": 20}
    return hal.LatentAttentionSpec(heads, size, rotary, dtype, **sizes, **options)


def latent_qkv(attending, **options):
    return hal.LatentQKVSpec(attending, 32, projected=True, **options)


LAST_EIGHT = hal.RopeSpec(rotary_dim=8, pairing="adjacent")
MARKS = {"max_drafts": 3, "saves_state": True}
SMOOTH = hal.QuantSpec(scheme="w8a8", smooth=True)
FP8_BOTH = hal.QuantSpec("fp8_group", activations="fp8")
GATED_SHARED = hal.SharedExpertSpec(intermediate_size=24, has_gate=True)
MROPE = hal.RopeSpec(rotary_dim=12, sections=(2, 2, 2), interleaved_sections=True)
YARN = hal.YarnScaling(factor=4, original_max_position=32)

# By name: the spec, and the token counts to run. A negative count is a decode batch.
CASES = {
    "softmax": (router(60, 4), [1, 9]),
    "many experts": (router(512, 10, renormalize=False, scale=2.5), [3]),
    "groups by best": (router(24, 3, num_groups=3, top_groups=2), [9]),
    "groups by best two": (router(30, 4, scoring="sigmoid", num_groups=5, top_groups=2, has_selection_bias=True), [9]),
    "hashed": (router(12, 3, scoring="sqrt_softplus", hashed=True), [9]),
    "every tile": (experts(), [1, 2, 30, 40, 150]),
    "several steps": (experts(2, 1, 300, 260, BF16), [1, 7]),
    "unsorted tokens": (experts(48, 3, 16, 16, BF16, has_bias=True), [4, 5]),
    "more choices than a tile": (experts(20, 17, 16, 8), [1]),
    "float32": (experts(dtype=FP32, activation="gelu"), [1, 3, 50]),
    "gpt_oss": (experts(activation="gpt_oss", has_bias=True), [1, 6]),
    "clamped": (experts(activation=hal.ActivationSpec(kind="silu", limit=0.5)), [1, 6]),
    "ungated": (experts(activation="relu2", gated=False, weight_input=True, has_bias=True), [1, 6]),
    "expert map": (experts(6, 3, num_local_experts=2, activation="gelu_tanh"), [1, 9]),
    "w8a8": (experts(quant="w8a8", has_bias=True), [1, 6, 40]),
    "w8a8 smoothed": (experts(6, 3, num_local_experts=4, dtype=BF16, quant=SMOOTH, weight_input=True), [1, 6]),
    "w8a16": (experts(dtype=BF16, quant="w8a16"), [1, 6, 40]),
    "fp8, short blocks": (experts(2, 2, 144, 72, BF16, quant="fp8", has_bias=True), [1, 20]),
    "fp8 activations": (experts(3, 2, 144, 24, num_local_experts=2, quant=FP8_BOTH, weight_input=True), [1, 6]),
    "mxfp4": (experts(dtype=BF16, quant="mxfp4", activation="gpt_oss", has_bias=True), [1, 6]),
    "nvfp4 and a shared fp8": (
        hal.MoESpec(router(4), experts(quant="nvfp4"), shared={"intermediate_size": 24, "quant": "fp8_tensor"}),
        [1, 3],
    ),
    "int4": (experts(2, 1, 80, 40, FP32, quant=hal.QuantSpec("int4", group_size=32, zero_point=True)), [1, 3]),
    "shared expert": (hal.MoESpec(router(4), experts(), shared=GATED_SHARED), [1, 20]),
    "int8 shared expert": (
        hal.MoESpec(router(4), experts(), shared=hal.SharedExpertSpec(intermediate_size=24, quant=SMOOTH)),
        [1, 3],
    ),
    "cublas": (hal.LinearSpec(40, 24, BF16, has_bias=True), [3]),
    "float32 linear": (hal.LinearSpec(40, 24, FP32, has_bias=True), [3]),
    "w8a8 linear": (hal.LinearSpec(2100, 70, FP16, has_bias=True, quant=SMOOTH), [1, 18]),
    "w8a16 linear": (hal.LinearSpec(70, 150, FP32, quant="w8a16"), [1, 70]),
    "split sums": (hal.LinearSpec(1600, 40, BF16, has_bias=True, quant="w8a16"), [2, 40]),
    "split blocks": (hal.LinearSpec(1700, 24, FP16, quant=hal.QuantSpec("int4", group_size=32, zero_point=True)), [20]),
    "split fp8 runs": (hal.LinearSpec(1100, 24, BF16, has_bias=True, quant=FP8_BOTH), [3]),
    "norm": (hal.NormSpec(100, BF16, offset=1.0, input_scale=0.5), [1, 19]),
    "gated norm": (hal.NormSpec(1500, FP32, gated=True), [2]),
    "attention": (attention(), [-3, 5, 110]),
    "window and sinks": (attention(2, 1, 16, window=150, has_sinks=True, block_size=5), [-2, 330]),
    "narrow window": (attention(dtype=FP32, window=3, softcap=2.0, cache_layout="head_major"), [-2, 20]),
    "not causal": (attention(dtype=BF16, causal=False, has_sinks=True, cache_layout="key_transposed"), [-2, 30]),
    "wide group": (attention(20, 1, 136, BF16), [-2, 9]),
    "chunks": (attention(chunk=20, frees_blocks=True, value_dim=40, returns_lse=True, has_sinks=True), [-3, 12, 70]),
    "whole pages": (attention(2, 1, 16, block_size=128), [210]),
    "chosen keys": (attention(top_k=50, index_span=3, value_dim=8, returns_lse=True, window=90), [-2, 7]),
    "merge": (hal.MergeSpec(3, 24, BF16), [5]),
    "keys as values": (qkv(keys_as_values=True, qk_norm=hal.QKNormSpec(norms_values=True), rope=hal.RopeSpec()), [3]),
    "tempered": (qkv(attention(value_dim=40), temperature=hal.QueryTemperature(0.3, 1, offset=1)), [3]),
    "fp8 cache": (attention(dtype=BF16, cache_dtype="fp8", softcap=2.0, has_sinks=True), [-3, 40]),
    "int8 cache": (attention(cache_dtype="int8", window=9, block_size=5, cache_layout="head_major"), [-3, 40]),
    "storing fp8": (qkv(attention(cache_dtype="fp8", cache_layout="key_transposed"), rope=hal.RopeSpec()), [3]),
    "storing int8": (qkv(attention(dtype=FP32, cache_dtype="int8"), qk_norm="per_head"), [3]),
    "store alone": (qkv(attention(cache_layout="key_transposed")), [3]),
    "norm and rope": (qkv(attention(36, 18, 16, BF16), rope=hal.RopeSpec(), qk_norm="per_head"), [3]),
    "across heads": (qkv(rope=hal.RopeSpec(pairing="adjacent", scaling=YARN), qk_norm="across_heads"), [3]),
    "m-rope": (qkv(attention(dtype=FP32), rope=MROPE, qk_norm=hal.QKNormSpec(offset=1.0)), [3]),
    "delta net": (hal.DeltaNetSpec(1, 2, 24, 40, FP16), [-3, 3, 170]),
    "float32 delta net": (hal.DeltaNetSpec(2, 2, 8, 8, FP32, conv_size=2), [-2, 50]),
    "no convolution state": (hal.DeltaNetSpec(1, 1, 16, 16, BF16, conv_size=1, state_dtype=BF16), [-2, 9]),
    "latent": (latent(returns_lse=True), [-2, 50]),
    "latent, more heads than a tile": (latent(70, bare=True, dtype=BF16, cache_dtype="fp8", has_sinks=True), [-1, 2]),
    "latent window": (latent(2, rotary=0, dtype=FP32, bare=True, window=21, block_size=5), [30]),
    "latent, chosen pooled rows": (latent(top_k=20, pool_ratio=3, block_size=5, cache_dtype="int8"), [-2, 4]),
    "latent front end": (latent_qkv(latent(20, cache_dtype="int8"), rope=hal.RopeSpec()), [2]),
    "rotated latent": (latent_qkv(latent(rotary=0, bare=True), rope=LAST_EIGHT, query_norm=True), [2]),
    "indexer": (hal.IndexerSpec(3, 24, 70, BF16), [-2, 7]),
    "indexer of groups": (
        hal.IndexerSpec(3, 8, 4, FP16, group_size=3, local_groups=1, per_head=True, expands=True),
        [4],
    ),
    "indexer of pooled keys": (hal.IndexerSpec(2, 8, 4, FP32, pool_ratio=3, expands=True), [-2]),
    "pooling": (hal.PoolingSpec(24, 2, BF16, overlap=True, normed=True, rope=LAST_EIGHT, rotates_last=True), [-3, 7]),
    "pooling in steps": (hal.PoolingSpec(600, 6, FP32), [-2]),
    "hyper-connection": (hal.HyperConnectionSpec(150, 3, BF16), [2]),
    "delta net with marks": (hal.DeltaNetSpec(1, 2, 24, 40, FP16, **MARKS), [-3, 90]),
    "kda": (hal.DeltaNetSpec(1, 2, 24, 40, BF16, decay_per_channel=True, decay_bound=-5.0, **MARKS), [-3, 9, 90]),
    "mamba2": (hal.Mamba2Spec(4, 40, 2, 24, FP16, **MARKS), [-3, 9]),
    "float32 mamba2": (hal.Mamba2Spec(2, 8, 1, 8, FP32), [50]),
    "norm in groups": (hal.NormSpec(60, BF16, gated=True, gate_first=True, num_groups=3), [5]),
    "situ": (experts(activation="situ"), [6]),
    # Triton turns an integer argument of 1 into a constant, which has fewer methods.
    "one expert of size 1": (hal.MoESpec(router(1, 1), experts(1, 1, 1, 1, quant="w8a8"), shared=1), [1, 2]),
    "norm of size 1": (hal.NormSpec(1, FP32), [1]),
    "attention of size 1": (attention(1, 1, 1, window=1, block_size=1), [-1, 2]),
    "qkv of size 1": (qkv(attention(1, 1, 1, block_size=1), qk_norm="across_heads"), [1]),
    "latent of size 1": (
        hal.LatentAttentionSpec(1, 1, 1, FP16, head_dim=1, value_dim=1, window=1, block_size=1),
        [-1, 2],
    ),
    "latent front end of size 1": (latent_qkv(latent(1, 1, 0, bare=True, block_size=1)), [1]),
    "indexer of size 1": (hal.IndexerSpec(1, 1, 1, FP16, block_size=1), [-1, 2]),
    "pooling of size 1": (hal.PoolingSpec(1, 1, FP16), [-1, 2]),
    "hyper-connection of size 1": (hal.HyperConnectionSpec(1, 1, FP16), [1]),
    "delta net of size 1": (hal.DeltaNetSpec(1, 1, 1, 1, FP32), [-1, 2]),
}


@pytest.fixture(params=[pytest.param((spec, n), id=f"{name}, {n}") for name, (spec, ns) in CASES.items() for n in ns])
def sample(request):
    """A spec at an odd shape, and a function that builds it on a backend and returns one call's results."""
    spec, tokens = request.param

    def run(backend):
        op = backend.build(spec, **testing.sample_weights(spec, device=backend.device))
        return testing.run_sample(op, abs(tokens), decode=tokens < 0)

    return spec, run
