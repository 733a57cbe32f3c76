"""For each family that runs, a small config with every kind of layer in it. `hal.models.testing` builds from these."""

from typing import Any

_SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_ROUTED = _SMALL | {"num_experts_per_tok": 2, "pad_token_id": None}
_QWEN = _ROUTED | {"head_dim": 32, "num_experts": 6, "moe_intermediate_size": 48}
_MIXED = _QWEN | {"intermediate_size": 80}
_MIXTRAL = _ROUTED | {"head_dim": 32, "num_local_experts": 6, "intermediate_size": 48}
_OLMO = _ROUTED | {"num_experts": 6, "intermediate_size": 48, "attention_bias": True}
_GROUPS = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
_GLM = _ROUTED | _GROUPS | {"head_dim": 32, "n_routed_experts": 6, "moe_intermediate_size": 48, "intermediate_size": 80}
_GLM |= {"n_shared_experts": 2, "attention_bias": True}
_DELTA = {
    "shared_expert_intermediate_size": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_MULTIPLIERS = {
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_GRANITE = _ROUTED | _MULTIPLIERS | {"num_local_experts": 6, "intermediate_size": 48}
_GRANITE_SHARED = _GRANITE | {"shared_intermediate_size": 32, "attention_bias": True}
_WINDOW = {"sliding_window": 5}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
_HALF_MROPE = {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
# With this many index heads, no score near the top-k ties at 0.
_QWEN4 = _DELTA | _HALF_MROPE | {"full_attention_interval": 2, "hc_count": 3, "hc_lowrank": 8, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_n_heads": 12, "indexer_head_dim": 24, "indexer_budget": 3, "indexer_compress_ratio": 3}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 24, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_NGRAMS |= {"split_ngram_parts": 4, "eos_token_id": 7}
_LATENT = _ROUTED | {"n_routed_experts": 6, "moe_intermediate_size": 48, "intermediate_size": 80}
_LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 8, "v_head_dim": 24, "bos_token_id": None, "eos_token_id": None}
_LATENT_YARN = {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}
_DEEPSEEK = _LATENT | _GROUPS | _LATENT_YARN | {"first_k_dense_replace": 1}
_SPARSE = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 5}
_SHARING = _SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]}

_KDA: dict[str, Any] = _LATENT | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
_KDA |= {"num_experts": 6, "pad_token_id": None}
_KDA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "n_group": 1, "topk_group": 1}

SIZES: dict[str, dict[str, Any]] = {
    "afmoe": _MIXED | _WINDOW | {"global_attn_every_n_layers": 2, "route_scale": 1.5, "mup_enabled": True},
    "aria": _SMALL | {"intermediate_size": 48, "moe_num_experts": 6, "attention_bias": True, "pad_token_id": None},
    "axk1": _DEEPSEEK,
    "cohere2_moe": _OLMO
    | _WINDOW
    | {"head_dim": 32, "num_hidden_layers": 3, "first_k_dense_replace": 1, "sliding_window_pattern": 2}
    | {"prefix_dense_intermediate_size": 80, "num_shared_experts": 2, "bos_token_id": None, "eos_token_id": None},
    "deepseek_v4": _ROUTED
    | _WINDOW
    | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "compress_rate_csa": 2, "compress_rate_hca": 3}
    | {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 16,
    }
    | {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 4, "compress_rope_theta": 300.0}
    | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, "rope_theta": 100.0}
    | {"n_routed_experts": 6, "moe_intermediate_size": 48, "num_hash_layers": 1, "swiglu_limit": 1.5},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | _SPARSE,
    "bailing_hybrid": _KDA | {"head_dim": 16, "num_mtp_layers": 0},
    "dots1": _GLM | _WINDOW | {"first_k_dense_replace": 1, "max_window_layers": 1},
    "ernie4_5_moe": _SMALL
    | {"num_hidden_layers": 3, "moe_layer_end_index": 1, "moe_num_experts": 6, "moe_k": 2}
    | {"moe_intermediate_size": 48, "intermediate_size": 80},
    "exaone_moe": _MIXED | _GROUPS | _WINDOW | {"sliding_window_pattern": 2},
    "flex_olmo": _OLMO,
    "flint": _MIXED | _WINDOW | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 32},
    "gemma4": _SMALL
    | _WINDOW
    | {"head_dim": 8, "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}
    | {"intermediate_size": 80, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 20.0},
    "glm4_moe": _GLM | {"use_qk_norm": True},
    "glm4_moe_lite": _LATENT | {"attention_bias": True},
    "glm4v_moe": _GLM | _HALF_MROPE,
    "glm5_next": _LATENT
    | _SHARING
    | _GROUPS
    | {"layer_types": ["linear_attention", "full_attention", "indexed_attention"], "index_topk": 6, "index_kpool": 2}
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "qk_rope_head_dim": 0, "swiglu_limit": 1.5}
    | {"linear_attn_config": {"num_heads": 4, "head_dim": 16, "gate_lower_bound": -3.0}},
    "glm_moe_dsa": _LATENT | _SHARING | {"first_k_dense_replace": 1},
    "gpt_oss": _MIXTRAL | _WINDOW | {"swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    "granite": _SMALL | _MULTIPLIERS | {"intermediate_size": 80, "mlp_bias": True},
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE_SHARED | _WINDOW | {"num_hidden_layers": 3, "layer_rope_theta": [0, 100.0, 1000.0]},
    "granitemoehybrid": _GRANITE_SHARED
    | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 16},
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": _SMALL
    | {"head_dim": 32, "num_experts": 6, "moe_topk": [2, 2], "intermediate_size": 48, "pad_token_id": None}
    | {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 10.0, "alpha": 5.0, "factor": 1.0}},
    "hy_v3": _MIXED | {"attention_bias": True},
    "hy_v4": _LATENT | _SHARING | {"hc_mult": 3, "swiglu_limit": 1.0},
    "hy_v4_vl": _LATENT | _SHARING | {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [2, 1, 1]}},
    "kolibri1": _QWEN
    | _WINDOW
    | {"layer_types": ["sliding_attention", "full_attention"], "shared_expert_intermediate_size": 32},
    "laguna": _MIXED
    | _WINDOW
    | {"layer_types": ["full_attention", "sliding_attention"], "num_attention_heads_per_layer": [4, 8]}
    | {"shared_expert_intermediate_size": 32, "moe_routed_scaling_factor": 1.5},
    "kimi_linear": _KDA | {"linear_num_heads": 4, "linear_head_dim": 16, "q_lora_rank": None},
    "lara_mini": _QWEN | _DELTA | _WINDOW | {"num_hidden_layers": 4},
    "lfm2_moe": _ROUTED
    | {"num_experts": 6, "moe_intermediate_size": 48, "intermediate_size": 80, "num_dense_layers": 1}
    | {"layer_types": ["conv", "full_attention"]},
    "llama4": _MIXTRAL
    | {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "moe_layers": [0, 2], "intermediate_size_mlp": 80}
    | {"attention_chunk_size": 5, "floor_scale": 3, "attn_scale": 0.5}
    | {"rope_parameters": _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 1.0}},
    "mellum": _MIXED
    | _WINDOW
    | {"layer_types": ["sliding_attention", "full_attention"], "mlp_layer_types": ["sparse", "dense"]}
    | {"rope_parameters": {"full_attention": _YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}},
    "mimo_v2_flash": _GLM
    | _WINDOW
    | {"num_key_value_heads": 1, "n_shared_experts": None, "head_dim": 48, "v_head_dim": 32},
    "minicpm5_moe": _GLM,
    "minimax_m2": _MIXTRAL | {"rotary_dim": 16},
    "minimax_m3_vl": _MIXTRAL
    | {"dense_intermediate_size": 80, "shared_intermediate_size": 32, "swiglu_limit": 1.5, "moe_layer_freq": [0, 1]}
    | {"partial_rotary_factor": 0.5, "bos_token_id": None, "eos_token_id": None}
    | {
        "sparse_attention_config": {"sparse_attention_freq": [0, 1], "sparse_num_index_heads": 2}
        | {"sparse_index_dim": 24, "sparse_block_size": 3, "sparse_topk_blocks": 2}
    },
    "mistral4": _LATENT
    | {
        "rope_parameters": _YARN
        | {"factor": 64.0, "original_max_position_embeddings": 4, "mscale": 1.0, "mscale_all_dim": 1.0}
        | {"llama_4_scaling_beta": 0.3}
    },
    "mixtral": _MIXTRAL | _WINDOW,
    "nemotron_h": _SMALL
    | {"num_hidden_layers": 5, "layers_block_type": ["mamba", "moe", "attention", "mamba", "mlp"], "head_dim": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 4, "ssm_state_size": 16, "intermediate_size": 80}
    | {"n_routed_experts": 6, "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 32},
    "olmoe": _OLMO,
    "param2moe": _GLM | {"attention_bias": False},
    "phimoe": _MIXTRAL | _WINDOW | {"attention_bias": True, "lm_head_bias": True, "router_jitter_noise": 0.2},
    "qwen2_moe": _MIXED | _WINDOW | {"use_sliding_window": True, "shared_expert_intermediate_size": 32},
    "qwen3_5_moe": _QWEN | _DELTA | _HALF_MROPE | {"full_attention_interval": 2},
    "qwen3_moe": _MIXED | {"norm_topk_prob": True},
    "qwen3_next": _MIXED | _DELTA | {"full_attention_interval": 2},
    "qwen3_vl_moe": _QWEN | {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [6, 5, 5]}},
    "qwen4": _SMALL | _QWEN4 | {"head_dim": 32, "intermediate_size": 80, "output_gate_type": "sigmoid"},
    "qwen4_exp": _QWEN | _QWEN4 | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "qwen4_moe": _QWEN | _QWEN4 | _NGRAMS,
    "sarvam_mla": _DEEPSEEK | {"q_lora_rank": None, "attention_bias": True},
    "sarvam_moe": _GLM,
    "solar_open": _GLM,
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8}
# The families that are saved whole, with the fields beside their text_config.
TOWERS: dict[str, dict[str, Any]] = {
    "aria": {
        "vision_config": _TOWER | {"model_type": "idefics3_vision", "num_hidden_layers": 1, "num_attention_heads": 1}
    },
    "gemma4": {},
    "glm4v_moe": {"vision_config": _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 8}},
    "glm5_next": {
        "vision_config": _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 8, "projection_intermediate_size": 8}
    },
    "llama4": {
        "vision_config": _TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28, "vision_output_dim": 8}
        | {"projector_input_dim": 8, "projector_output_dim": 8}
    },
    "hy_v4_vl": {"vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "out_hidden_size": 8}},
    "minimax_m3_vl": {
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1},
        "projector_hidden_size": 8,
    },
    "qwen3_vl_moe": {"vision_config": _TOWER | {"depth": 1, "num_heads": 1, "deepstack_visual_indexes": []}},
}
