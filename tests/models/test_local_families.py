"""What the configs of MiMo-V2, Gemma 4 and Llama 4 can change, against transformers."""

import pytest

pytest.importorskip("transformers")

from hal.models import model_specs
from hal.models.testing import assert_matches_transformers


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gemma4", {"head_dim": 256, "global_head_dim": 512}),
        ("gemma4", {"enable_moe_block": False, "attention_k_eq_v": False, "attention_bias": True}),
        ("gemma4", {"layer_types": ["full_attention", "sliding_attention"], "global_head_dim": 8}),
        ("llama4", {"no_rope_layers": [0, 1, 1], "attention_chunk_size": None, "num_experts_per_tok": 1}),
        ("llama4", {"moe_layers": None, "interleave_moe_layer_step": 2}),
        (
            "mimo_v2_flash",
            {"head_dim": 192, "v_head_dim": 128, "sliding_window_size": 3, "attention_value_scale": None},
        ),
    ],
)
def test_variants_of_the_configs(cpu, family, sizes):
    assert_matches_transformers(cpu, family, sizes=sizes, steps=6, block_size=4)


def test_gemmas_full_layers_have_sizes_of_their_own():
    sizes = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
    specs = model_specs({"model_type": "gemma4_text", **sizes})
    sliding, full = (specs.layers[index]["qkv"] for index in (4, 5))
    assert (sliding.widths, full.widths) == ([2048, 1024, 1024], [4096, 1024, 0])
    assert full.rope.frequencies(512).count_nonzero() == 64 and not specs.not_covered


def test_sizes_that_differ_among_gemmas_full_layers_are_not_covered():
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "hidden_size_per_layer_input": 0}
    sizes = {"0": {"head_dim": 64}, "1": {"head_dim": 32}}
    (gap,) = model_specs({"model_type": "gemma4_text", "per_layer_config": sizes, **layers}).not_covered
    assert "per_layer_config" in gap


def test_mimos_published_fields_give_its_layers():
    published = {"hybrid_layer_pattern": [1, 0], "moe_layer_freq": [1, 0], "sliding_window_size": 128}
    first, second = model_specs({"model_type": "mimo_v2_flash", "num_hidden_layers": 2, **published}).layers
    assert (first["attention"].window, first["attention"].num_kv_heads, "moe" in first) == (129, 8, True)
    assert (second["attention"].window, second["attention"].has_sinks, "mlp" in second) == (None, False, True)
