import copy
import functools

import pytest
import torch

OLDEST = "5.19."
COMMON = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 24,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
    "shared_intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
SPECIAL = {
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "q_lora_rank": 16,
        "o_lora_rank": 8,
        "o_groups": 2,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_topk": 2,
        "sliding_window": 5,
        "swiglu_limit": 1.5,
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, "swiglu_limit": 1.5},
    "granitemoe": {"tie_word_embeddings": True, "attention_multiplier": 0.3, "residual_multiplier": 0.5},
    "llama4_text": {"intermediate_size_mlp": 24, "attention_chunk_size": 4},
    "mixtral": {"sliding_window": 6},
    "nemotron_h": {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 40},
    "olmo_hybrid": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "qwen3_next": HYBRID,
}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
INDEXED = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 5}
INKLING = {
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "sliding_window_size": 5,
    "unpadded_vocab_size": 61,
}
# The families that hal.models has no sizes for.
SPECIAL |= {
    "axk2": LATENT | INDEXED,
    "beam": WINDOWED,
    "dots3_note_text": LATENT | INDEXED | {"shared_experts_intermediate_size": 24},
    "ergo": WINDOWED | {"first_dense_intermediate_size": 40},
    "inkling2_text": INKLING,
    "inkling_text": INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "longcat_flash": LATENT
    | {"num_layers": 1, "ffn_hidden_size": 40, "expert_ffn_hidden_size": 24, "moe_topk": 2, "zero_expert_num": 2},
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 16},
}


@functools.cache
def _config_class(family):
    from transformers import CONFIG_MAPPING, __version__

    if family not in CONFIG_MAPPING and __version__.startswith(OLDEST):
        pytest.skip(f"transformers {__version__} has no {family}")
    return CONFIG_MAPPING[family]


def tiny_config(family, *, every_layer=False, **changes):
    """With `every_layer`, hal.models' sizes where it has them, which have each kind of layer in the family."""
    from hal.models._tiny_sizes import SIZES

    config_class = _config_class(family)
    if every_layer and (sizes := SIZES.get(family.removesuffix("_text"))):
        tokens = {f"{name}_token_id": COMMON[f"{name}_token_id"] for name in ("pad", "bos", "eos")}
        return config_class(**tokens | copy.deepcopy(sizes) | {"pad_token_id": 0} | changes)
    known = {name: value for name, value in COMMON.items() if name in config_class.__dataclass_fields__}
    return config_class(**known | SPECIAL.get(family, {}) | changes)


def randomize(module, seed=0):
    """Default weights are so small, and norms so plain, that most mistakes would not show."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 4, generator=generator).argsort()[:, : tensor.shape[1]])
            elif tensor.is_floating_point():
                values = torch.randn(tensor.shape, generator=generator)
                is_matrix = tensor.dim() > 1
                tensor.copy_(values * tensor.shape[-1] ** -0.5 if is_matrix else 0.3 * values + ("norm" in name))
    return module.eval()


def tiny_model(family, *, attention="eager", dtype=torch.float32, seed=0, **changes):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    config = tiny_config(family, **changes)
    # Mistral 4 is listed only with the models that take images.
    auto = AutoModelForImageTextToText if family == "mistral4" else AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation=attention, dtype=dtype)
    model.set_experts_implementation("eager")
    return randomize(model, seed)


@pytest.fixture(name="tiny_model", scope="session")
def _tiny_model():
    pytest.importorskip("transformers")
    return tiny_model


@pytest.fixture(name="tiny_config")
def _tiny_config():
    pytest.importorskip("transformers")
    return tiny_config


@pytest.fixture(scope="session")
def is_oldest_transformers():
    """5.19, which vLLM brings. docs/integrations.md lists what stays in transformers there."""
    return pytest.importorskip("transformers").__version__.startswith(OLDEST)


@pytest.fixture(name="randomize")
def _randomize():
    return randomize
