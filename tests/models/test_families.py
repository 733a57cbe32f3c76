"""Every family that runs, against transformers on a small checkpoint that transformers saved."""

import dataclasses

import pytest
import torch

import hal

pytest.importorskip("transformers")
import transformers
from huggingface_hub.errors import StrictDataclassClassValidationError

from hal.models import check, load
from hal.models._families import FAMILIES
from hal.models.testing import (
    SIZES,
    assert_close,
    assert_matches_transformers,
    random_checkpoint,
    row_errors,
    stepped_logits,
)

IDS = torch.arange(20) * 37 % 96
SPREAD = ("granitemoe", "qwen3_5_moe", "qwen3_moe", "gpt_oss")
ALL = [pytest.param(family, marks=() if family in SPREAD else pytest.mark.extended) for family in SIZES]


def test_hal_check_says_yes_to_exactly_the_families_that_are_tested(cpu):
    small = {"num_experts_per_tok": 2, "n_routed_experts": 8}
    accepted = {family for family in FAMILIES if check({"model_type": family, **SIZES.get(family, small)}, cpu)}
    assert accepted == set(SIZES) and len(accepted) >= 26


@pytest.mark.parametrize("family", SIZES)
def test_each_family_matches_transformers_from_graphs(cpu, family):
    supports = assert_matches_transformers(cpu, family, steps=4, graph=True)
    assert all(support.native for support in supports)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("family", ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_logits_match_transformers_in_prefill_and_32_decode_steps(cpu, family, dtype, graph):
    assert_matches_transformers(cpu, family, dtype=dtype, graph=graph)


@pytest.mark.parametrize("family", ALL)
@torch.no_grad()
def test_the_names_that_transformers_uses_in_memory_load_too(cpu, tmp_path, family):
    stock = random_checkpoint(family, tmp_path, stacked=True)
    assert_close(stepped_logits(load(tmp_path, cpu), [IDS], [17])[0], stock(IDS[None]).logits[0], torch.float32)


@pytest.mark.extended
@pytest.mark.parametrize("family", SIZES)
def test_each_switch_of_a_config_is_followed_or_refused(cpu, family):
    """transformers' config class lists the switches, so one that the table forgot is found."""
    config = transformers.AutoConfig.for_model(family).get_text_config()
    switches = [field.name for field in dataclasses.fields(config) if isinstance(field.default, bool)]
    changes = [
        {name: not SIZES[family].get(name, getattr(config, name))}
        for name in switches
        if not name.startswith(("output_", "return_", "is_encoder", "use_cache"))
    ]
    counts = [name for name in vars(config) if name.endswith("shared_experts")]
    for change in [*changes, *({name: 0} for name in counts), {"hidden_act": "gelu"}, {"rms_norm_eps": 0.1}]:
        try:
            assert_matches_transformers(cpu, family, sizes=change, steps=1)
        except hal.Unsupported as refusal:
            assert not check({"model_type": family, **SIZES[family], **change}, cpu), refusal
        except (NotImplementedError, StrictDataclassClassValidationError):  # transformers refuses it
            assert not check({"model_type": family, **SIZES[family], **change}, cpu), change
        except AssertionError as error:
            raise AssertionError(f"with {change}") from error


@pytest.mark.parametrize("family", ["qwen3_5_moe", "granitemoe"])
def test_the_reference_and_the_portable_tier_run_the_models_too(cpu, family):
    assert_matches_transformers(hal.get_backend("reference"), family, steps=3)
    supports = assert_matches_transformers(cpu.with_kernel("portable"), family, steps=3, graph=True)
    assert supports and not any(support.native for support in supports)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0], "attention_bias": True, "tie_word_embeddings": True}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "norm_topk_prob": False}),
        ("glm4_moe", {"head_dim": 42}),  # half of it, 21, is odd
        ("glm4_moe", {"head_dim": 42, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}}),
        ("glm4_moe", {"n_shared_experts": 0}),  # saved as empty tensors
        ("afmoe", {"attention_bias": True}),
        ("nemotron_h", {"moe_latent_size": 24, "use_conv_bias": False}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("qwen3_5_moe", {"attention_bias": True, "num_key_value_heads": 1, "linear_conv_kernel_dim": 3}),
    ],
)
def test_variants_of_the_configs(cpu, family, sizes):
    assert_matches_transformers(cpu, family, sizes=sizes, steps=3, block_size=4)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "granitemoe"])
@torch.no_grad()
def test_embeddings_may_stand_for_token_ids(cpu, tmp_path, family):
    stock, embeddings = random_checkpoint(family, tmp_path), torch.randn(9, 64, generator=torch.manual_seed(0))
    (found,) = stepped_logits(load(tmp_path, cpu, capture=True), [embeddings], [6], graph=True)
    assert_close(found, stock(inputs_embeds=embeddings[None]).logits[0], torch.float32)


@pytest.mark.parametrize("quant", ["w8a8", "w8a16"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "granitemoe", "gpt_oss"])
def test_quantising_while_loading(cpu, family, quant):
    assert_matches_transformers(cpu, family, quant=quant, steps=8, graph=True)


@torch.no_grad()
def test_calibration_tames_an_outlier_channel(cpu, tmp_path):
    stock = random_checkpoint("qwen3_moe", tmp_path, mlp_only_layers=[1])
    for layer in stock.model.layers:  # the same function, with one input channel of every projection 200 times larger
        attention = layer.self_attn
        layer.input_layernorm.weight[3] *= 200
        layer.post_attention_layernorm.weight[3] *= 200
        readers = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        for weight in readers + [weight for name, weight in layer.mlp.named_parameters() if "down" not in name]:
            weight[..., 3] /= 200
    stock.save_pretrained(tmp_path)

    def error(**options):
        (found,) = stepped_logits(load(tmp_path, cpu, quant="w8a8", **options), [IDS], [20])
        return row_errors(found, stock(IDS[None]).logits[0]).median()

    assert error(calibration=range(96)) < 0.08 < error() / 2


@pytest.mark.parametrize("family", ["gpt_oss", "hy_v3", "granite"])
def test_calibration_works_with_biases(cpu, family):
    assert_matches_transformers(cpu, family, quant="w8a8", calibration=range(96), steps=8)
