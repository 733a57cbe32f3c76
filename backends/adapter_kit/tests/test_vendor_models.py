"""Whole models through each adapter."""

import pytest
import torch
from vendor_cases import CHIPS

import hal

# The ops that stay portable in both models, and in Qwen3.5 alone.
PORTABLE = {
    "ascend-a2": (set(), set()),
    "ascend-310p": ({"router", "attention"}, {"deltanet", "qkv"}),  # its RoPE rotates 64 or 128, not 32
    "corex-0.7": (set(), set()),
    "corex-0.6": ({"experts"}, {"deltanet"}),
    "biren-br1xx": ({"router", "experts", "attention"}, {"deltanet", "qkv"}),
    "biren-br2xx": ({"experts", "norm", "qkv"}, {"deltanet"}),
}


def portable_ops(supports):
    leaves = [support for support in supports if not support.parts]
    parts = [part for support in supports for part in support.parts.values()]
    return {leaf.op for leaf in leaves if not leaf.native} | (portable_ops(parts) if parts else set())


@pytest.mark.parametrize("chip", PORTABLE)
def test_qwen3_30b_is_native_wherever_the_sdk_is_known(emulated, chip):
    backend = emulated(chip.split("-")[0], **CHIPS[chip])
    dtype = "float16" if chip == "ascend-310p" else "bfloat16"
    attention = hal.AttentionSpec(32, 4, 128, dtype)
    specs = [
        hal.MoESpec(hal.RouterSpec(128, 8), hal.ExpertsSpec(128, 8, 2048, 768, dtype)),
        hal.QKVSpec(attention, 2048, rope=hal.RopeSpec(theta=1e6, max_position=40960), qk_norm="per_head"),
        attention,
        hal.LinearSpec(4096, 2048, dtype),
        hal.NormSpec(2048, dtype),
    ]
    supports = [backend.supports(spec.replace(capture=True)) for spec in specs]
    assert all(supports) and portable_ops(supports) == PORTABLE[chip][0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hal.FallbackWarning")
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("chip", PORTABLE)
def test_small_models_match_transformers(emulated, chip, family, graph):
    pytest.importorskip("transformers")
    from hal.models.testing import assert_matches_transformers

    sizes = {"head_dim": 64}
    if family == "qwen3_5_moe":
        rope = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]}
        sizes |= {"rope_parameters": rope, "mamba_ssm_dtype": "bfloat16"}
    backend = emulated(chip.split("-")[0], **CHIPS[chip])
    dtype = torch.float16 if chip == "ascend-310p" else torch.bfloat16
    if chip == "ascend-310p":
        sizes.pop("mamba_ssm_dtype", None)
    supports = assert_matches_transformers(backend, family, dtype=dtype, sizes=sizes, steps=6, graph=graph)
    both, hybrid_only = PORTABLE[chip]
    if chip == "corex-0.6" and not graph:  # its 16-bit experts cannot be captured
        both = both - {"experts"}
    assert portable_ops(supports) == both | (hybrid_only if family == "qwen3_5_moe" else set())
