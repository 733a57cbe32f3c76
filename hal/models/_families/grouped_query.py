"""Families with ordinary attention, alone or between delta nets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hal.models._families.common import (
    EITHER_COUNT,
    MIXTRAL_NAMES,
    NO_DENSE_SIZE,
    NO_STEP_LIMIT,
    RENORMALIZED,
    ROUTED_COUNT,
    SHARED_COUNT,
    SIGMOID,
    dense_layers,
    experts,
    routing,
    sizes,
    window,
)
from hal.models._family import CONV, FULL, LINEAR, MAMBA, SLIDING, STACKED_EXPERTS, Family, Names, network

if TYPE_CHECKING:
    from hal.models._config import Config


def _sliding_if_on(config: Config, layer: int) -> str:
    return SLIDING if config.use_sliding_window and config.sliding_window is not None else FULL


def _sliding_between_full(config: Config, layer: int) -> str:
    return SLIDING if (layer + 1) % config.interval() else FULL


def _linear_between_full(config: Config, layer: int) -> str:
    return LINEAR if (layer + 1) % config.interval() else FULL


def _qwen2_layer_type(config: Config, layer: int) -> str:
    return _sliding_if_on(config, layer) if layer % 2 == 0 and layer < config.max_window_layers else FULL


def _dots1_layer_type(config: Config, layer: int) -> str:
    return _sliding_if_on(config, layer) if layer >= config.max_window_layers else FULL


def _flint_layer_type(config: Config, layer: int) -> str:
    return FULL if layer < 2 or layer % 4 == 1 or layer == config.num_hidden_layers - 1 else SLIDING


def _cohere_layer_type(config: Config, layer: int) -> str:
    after_dense = layer - (config.first_k_dense_replace or 0)
    return FULL if after_dense < 0 else _sliding_between_full(config, after_dense)


def _cohere_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"norm_kind": "rms"}
    if text.get("rms_norm_eps") is None:
        fields = {"norm_kind": "layer", "rms_norm_eps": text.get("layer_norm_eps", 1e-5)}
    if text.get("prefix_dense_intermediate_size") is None:
        fields["prefix_dense_intermediate_size"] = text.get("intermediate_size", 22528)
    return fields | (RENORMALIZED if text.get("expert_selection_fn", "softmax") == "softmax" else {})


def _hunyuan_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    """Its published config repeats some numbers for each layer, and its "dynamic" RoPE is only a larger theta."""
    lists = {name: text.get(name) for name in ("num_experts", "moe_topk", "num_shared_expert")}
    fields = {
        name: each[0]
        for name, each in lists.items()
        if isinstance(each, list) and each and each == each[:1] * len(each)
    }
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if isinstance(rope, Mapping) and "dynamic" in (rope.get("rope_type"), rope.get("type")):
        theta, alpha = rope.get("rope_theta") or text.get("rope_theta") or 1e4, rope.get("alpha", 0)
        size = text.get("head_dim", 0)
        if all(isinstance(number, int | float) and 0 < number < 2**31 for number in (theta, alpha, size)) and size > 2:
            fields |= {"rope_scaling": None, "rope_parameters": {"rope_theta": theta * alpha ** (size / (size - 2))}}
    return fields


_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN_NAMES = Names(shared=(network("mlp.shared_expert"),))
_DELTA = {
    "attention_bias": False,
    "layer_types": None,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "shared_expert_intermediate_size": 512,
}
_QWEN_DELTA = _DELTA | {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
_GRANITE_COMMON = sizes(32000, 4096, 32, 32, None, 2048, attention_bias=False) | {
    "embedding_multiplier": 1.0,
    "logits_scaling": 1.0,
    "residual_multiplier": 1.0,
    "attention_multiplier": 1.0,
}
_GRANITE_SHARED = (("shared_mlp.input_linear", "shared_mlp.output_linear"),)

_QWEN3_NEXT = Family(
    sizes(151936, 2048, 48, 16, 2, 32768)
    | experts(512, 10, 512, norm_topk_prob=True)
    | dense_layers(5632)
    | _QWEN_DELTA,
    assumes={"attn_output_gate": [True], "output_gate_type": ["silu", "swish"]},
    names=replace(_QWEN_NAMES, delta_input=("linear_attn.in_proj_qkvz",)),
    mixers=(FULL, LINEAR),
    layer_type=_linear_between_full,
    norm_offset=1.0,
    qk_norm="per_head",
    output_gate="in_query",
    shared_gate=True,
)
_GRANITE_MOE = Family(
    _GRANITE_COMMON | experts(8, 2, 11008),
    fixed=RENORMALIZED,
    spellings={
        "num_experts": ("num_local_experts",),
        "moe_intermediate_size": ("intermediate_size",),
        "shared_expert_intermediate_size": ("shared_intermediate_size",),
    },
    names=Names(
        router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        experts=(
            ("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
            ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        ),
        shared=_GRANITE_SHARED,
        dense=_GRANITE_SHARED,
    ),
)
# DeepSeek-V3's router, which many families have taken over.
_BIASED_SIGMOID = Family({}, fixed=SIGMOID, spellings=ROUTED_COUNT, selection_bias=True, float32_router=True)
_GLM4_EXPERTS = (
    experts(128, 8, 1408, n_shared_experts=1, intermediate_size=10944, first_k_dense_replace=1)
    | routing(1.0)
    | {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
)
_SARVAM = replace(
    _BIASED_SIGMOID,
    defaults=sizes(262144, 4096, 19, 64, 4, 131072, head_dim=64, rope_theta=8e6, partial_rotary_factor=1.0)
    | experts(128, 6, 1024, n_shared_experts=1, intermediate_size=8192, first_k_dense_replace=1)
    | routing(2.5)
    | {"attention_bias": False, "use_qk_norm": True},
    assumes={"score_function": ["sigmoid"], "moe_router_enable_expert_bias": [True], "use_bias": [False]},
    spellings={
        "num_experts": ("n_routed_experts", "num_experts", "num_local_experts"),
        "n_shared_experts": ("n_shared_experts", "num_shared_experts"),
        "attention_bias": ("attention_bias", "use_qkv_bias"),
    },
    borrows="glm4_moe",
    names=Names(
        joined_qkv="attention.query_key_value",
        selection_bias=("mlp.gate.expert_bias", "mlp.gate.e_score_correction_bias"),
        published={
            ".embed_tokens": ".word_embeddings",
            ".self_attn.o_proj": ".attention.dense",
            ".self_attn.q_norm": ".attention.query_layernorm",
            ".self_attn.k_norm": ".attention.key_layernorm",
        },
    ),
    qk_norm="per_head",
    output_bias=False,
)

FAMILIES = {
    "afmoe": Family(
        sizes(200192, 2048, 32, 16, None, 16384, head_dim=128, rms_norm_eps=1e-5, attention_bias=False)
        | experts(64, 6, 1408, n_shared_experts=2, routed_scaling_factor=1.0)
        | window(1024, full_attention_interval=4)
        | {"intermediate_size": 6144, "first_k_dense_replace": 1, "mup_enabled": False},
        title="AFMoE",
        fixed=SIGMOID | RENORMALIZED,
        assumes={"score_func": ["sigmoid"], "route_norm": [True], "n_group": [1]},
        spellings=SHARED_COUNT
        | {
            "first_k_dense_replace": ("num_dense_layers",),
            "routed_scaling_factor": ("route_scale",),
            "full_attention_interval": ("global_attn_every_n_layers",),
        },
        names=Names(
            norms={
                "input_norm": "input_layernorm",
                "mixer_output_norm": "post_attention_layernorm",
                "post_norm": "pre_mlp_layernorm",
                "feed_forward_output_norm": "post_mlp_layernorm",
            },
            router=("mlp.router.gate",),
            selection_bias=("mlp.expert_bias",),
        ),
        mixers=(FULL, SLIDING),
        layer_type=_sliding_between_full,
        qk_norm="per_head",
        output_gate="apart",
        rope_layers="sliding",
        selection_bias=True,
    ),
    "aria": Family(
        sizes(32000, 4096, 32, 32, None, 2048, attention_bias=False, mlp_bias=False)
        | experts(8, 2, 4096, n_shared_experts=2),
        title="Aria",
        fixed=RENORMALIZED,
        assumes={"hidden_act": ["silu"]},
        spellings={
            "num_experts": ("moe_num_experts",),
            "num_experts_per_tok": ("moe_topk",),
            "moe_intermediate_size": ("intermediate_size",),
            "n_shared_experts": ("moe_num_shared_experts",),
        },
        names=Names(
            router=("mlp.router",),
            experts=(("mlp.experts.fc1", "mlp.experts.fc2"), STACKED_EXPERTS),
            stacks="transposed",
        ),
        has_vision_tower=True,
    ),
    "cohere2_moe": Family(
        sizes(256000, 8192, 40, 64, None, 8192, head_dim=128, rms_norm_eps=None, tie_word_embeddings=True)
        | experts(8, 2, 22528, n_shared_experts=0, scoring_func="softmax", norm_topk_prob=True)
        | window(4096, full_attention_interval=4, first_k_dense_replace=0, mlp_layer_types=None)
        | {"attention_bias": False, "intermediate_size": None, "logit_scale": 0.0625, "norm_kind": "layer"}
        | {"shared_expert_combination_strategy": "average"},
        title="Cohere2-MoE",
        assumes={"prefix_dense_sliding_window_pattern": [1], "use_parallel_block": [True], "use_qk_norm": [False]},
        spellings=SHARED_COUNT
        | {
            "moe_intermediate_size": ("intermediate_size",),
            "intermediate_size": ("prefix_dense_intermediate_size",),
            "scoring_func": ("expert_selection_fn",),
            "full_attention_interval": ("sliding_window_pattern",),
        },
        restated=_cohere_fields,
        names=Names(norms={"input_norm": "input_layernorm"}),
        mixers=(FULL, SLIDING),
        layer_type=_cohere_layer_type,
        parallel_branches=True,
        rope_layers="sliding_and_dense",
        rope_pairing="adjacent",
    ),
    "dots1": replace(
        _BIASED_SIGMOID,
        title="dots.llm1",
        defaults=sizes(152064, 4608, 62, 32, 32, 2048, attention_bias=False)
        | experts(None, None, 1408, n_shared_experts=None, intermediate_size=10944, first_k_dense_replace=0)
        | routing(1.0, renormalize=False)
        | window(4096, max_window_layers=62),
        assumes={"scoring_func": ["sigmoid"], "moe_layer_freq": [1]},
        mixers=(FULL, SLIDING),
        layer_type=_dots1_layer_type,
        qk_norm="per_head",
    ),
    "ernie4_5_moe": Family(
        sizes(103424, 2560, 28, 20, 4, 131072, rms_norm_eps=1e-5, rope_theta=5e5, tie_word_embeddings=True)
        | experts(64, 6, 1536, n_shared_experts=2, intermediate_size=12288)
        | {"first_k_dense_replace": 1, "decoder_sparse_step": 1, "moe_layer_end_index": -1},
        title="ERNIE 4.5",
        lacks=("`use_bias`",),
        fixed=RENORMALIZED,
        assumes={"use_bias": [False], "moe_norm_min": [1e-12]},
        spellings={
            "num_experts": ("moe_num_experts", "num_experts"),
            "num_experts_per_tok": ("moe_k", "num_experts_per_tok"),
            "n_shared_experts": ("moe_num_shared_experts",),
            "first_k_dense_replace": ("moe_layer_start_index",),
            "decoder_sparse_step": ("moe_layer_interval",),
        },
        names=Names(
            selection_bias=("mlp.moe_statics.e_score_correction_bias", "mlp.gate.moe_statics.e_score_correction_bias")
        ),
        rope_pairing="adjacent",
        selection_bias=True,
        float32_router=True,
    ),
    "exaone_moe": replace(
        _BIASED_SIGMOID,
        title="EXAONE-MoE",
        defaults=sizes(102400, 4096, 32, 32, 32, 2048, rms_norm_eps=1e-5)
        | experts(64, 8, 1024, n_shared_experts=1)
        | routing(2.5)
        | window(4096, full_attention_interval=4)
        | {"intermediate_size": 16384, "first_k_dense_replace": 1, "mlp_layer_types": None},
        assumes={"scoring_func": ["sigmoid"]},
        spellings=SHARED_COUNT | {"full_attention_interval": ("sliding_window_pattern",)},
        names=Names(selection_bias=("mlp.e_score_correction_bias", "mlp.gate.e_score_correction_bias")),
        mixers=(FULL, SLIDING),
        layer_type=_sliding_between_full,
        qk_norm="per_head",
        rope_layers="sliding",
    ),
    "flex_olmo": Family(
        sizes(100352, 4096, 32, 32, None, 4096, rope_theta=5e5, attention_bias=False)
        | experts(7, 5, 11008, norm_topk_prob=False),
        title="FlexOlmo",
        spellings=NO_DENSE_SIZE,
        names=Names(
            norms={
                "mixer_output_norm": "post_attention_layernorm",
                "feed_forward_output_norm": "post_feedforward_layernorm",
            }
        ),
        qk_norm="across_heads",
    ),
    "flint": Family(
        sizes(150144, 2048, 49, 32, 4, 262144, head_dim=128, attention_bias=False)
        | experts(256, 6, 512, shared_expert_intermediate_size=1024, norm_topk_prob=True)
        | dense_layers(6144)
        | window(513, mlp_only_layers=[0, 1]),
        title="Flint",
        fixed=SIGMOID,
        names=replace(_QWEN_NAMES, sinks=("self_attn.softmax_offset", "self_attn.sinks")),
        mixers=(FULL, SLIDING),
        layer_type=_flint_layer_type,
        qk_norm="per_head",
        sinks=True,
        rope_layers="sliding",
        float32_router=True,
    ),
    "glm4_moe": replace(
        _BIASED_SIGMOID,
        title="GLM-4.5",
        defaults=sizes(151552, 4096, 46, 96, 8, 131072, attention_bias=False, use_qk_norm=False) | _GLM4_EXPERTS,
        qk_norm="per_head",
        output_bias=False,
    ),
    "glm4v_moe": replace(
        _BIASED_SIGMOID,
        title="GLM-4.5V",
        defaults=sizes(151424, 4096, 46, 96, 8, 65536, attention_bias=True) | _GLM4_EXPERTS,
        assumes={"use_qk_norm": [False]},
        has_vision_tower=True,
        output_bias=False,
        mrope_section=(8, 12, 12),
        mrope_interleaved=False,
    ),
    "gpt_oss": Family(
        sizes(201088, 2880, 36, 64, 8, 131072, head_dim=64, attention_bias=True, rms_norm_eps=1e-5, rope_theta=1.5e5)
        | experts(128, 4, 2880, swiglu_alpha=1.702, swiglu_limit=7.0)
        | window(128)
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        title="GPT-OSS",
        fixed=RENORMALIZED | {"hidden_act": "gpt_oss", "full_attention_interval": 2},
        spellings=NO_DENSE_SIZE,
        names=Names(router=("mlp.router",), stacks="interleaved"),
        mixers=(FULL, SLIDING),
        layer_type=_sliding_between_full,
        sinks=True,
        expert_bias=True,
    ),
    "granite": Family(_GRANITE_COMMON | {"intermediate_size": 11008, "mlp_bias": False}, title="Granite"),
    "granitemoe": replace(_GRANITE_MOE, title="Granite MoE"),
    "granitemoe_swa": replace(
        _GRANITE_MOE,
        title="Granite MoE SWA",
        defaults={**_GRANITE_MOE.defaults, **window(128, shared_expert_intermediate_size=0, layer_rope_theta=None)},
        mixers=(FULL, SLIDING),
        layer_type=lambda config, layer: SLIDING if layer % 4 else FULL,
        sinks=True,
    ),
    "granitemoehybrid": replace(
        _GRANITE_MOE,
        title="Granite 4-H",
        lacks=("`time_step_limit`", "`mamba_proj_bias`"),
        defaults={
            **_GRANITE_MOE.defaults,
            "shared_expert_intermediate_size": 1024,
            "layer_types": None,
            "position_embedding_type": None,
            "mamba_n_heads": 128,
            "mamba_d_head": "auto",
            "mamba_expand": 2,
            "mamba_n_groups": 1,
            "mamba_d_state": 256,
            "linear_conv_kernel_dim": 4,
            "mamba_conv_bias": True,
        },
        assumes={**_GRANITE_MOE.assumes, "mamba_proj_bias": [False], "time_step_limit": NO_STEP_LIMIT},
        spellings={
            **_GRANITE_MOE.spellings,
            "layer_types": ("layer_types", "layers_block_type"),
            "linear_conv_kernel_dim": ("mamba_d_conv",),
        },
        mixers=(FULL, MAMBA),
        layer_type=lambda config, layer: MAMBA,
    ),
    "granitemoeshared": replace(
        _GRANITE_MOE,
        title="Granite MoE Shared",
        defaults={**_GRANITE_MOE.defaults, "shared_expert_intermediate_size": 0},
    ),
    "hunyuan_v1_moe": Family(
        sizes(290943, 4096, 32, 32, None, 2048, rms_norm_eps=1e-5, attention_bias=False) | experts(1, 1, 11008),
        title="Hunyuan-MoE",
        lacks=("YaRN",),
        fixed=RENORMALIZED | {"n_shared_experts": 1},
        assumes={"use_qk_norm": [True], "use_mixed_mlp_moe": [True], "num_shared_expert": [1], "use_cla": [False]},
        spellings=NO_DENSE_SIZE | {"num_experts_per_tok": ("moe_topk", "num_experts_per_tok")},
        restated=_hunyuan_fields,
        class_stems=("hunyuanmoev1",),
        names=Names(
            qk_norms=("self_attn.query_layernorm", "self_attn.key_layernorm"),
            router=("mlp.gate.wg",),
            shared=(network("mlp.shared_mlp"),),
        ),
        qk_norm="per_head",
        norms_after_rope=True,
        float32_router=True,
    ),
    "hy_v3": Family(
        sizes(120832, 4096, 80, 64, 8, 131072, head_dim=128, rms_norm_eps=1e-5, rope_theta=11158840.0)
        | experts(192, 8, 1536, n_shared_experts=1, routed_scaling_factor=2.826)
        | {"attention_bias": False, "intermediate_size": 13312, "mlp_bias": False, "mlp_layer_types": None},
        title="Hy3",
        fixed=SIGMOID | RENORMALIZED | {"first_k_dense_replace": 1},
        assumes={"first_k_dense_replace": [1], "num_shared_experts": [1], "qk_norm": [True], "route_norm": [True]},
        spellings=EITHER_COUNT | SHARED_COUNT | {"routed_scaling_factor": ("router_scaling_factor",)},
        names=Names(
            router=("mlp.router.gate", "mlp.gate"),
            selection_bias=("mlp.expert_bias", "mlp.e_score_correction_bias"),
            shared=(network("mlp.shared_mlp"), network("mlp.shared_experts")),
        ),
        qk_norm="per_head",
        selection_bias=True,
        float32_router=True,
    ),
    "kolibri1": Family(
        sizes(128000, 2560, 50, 48, 4, 262144, head_dim=128)
        | experts(384, 6, 512, shared_expert_intermediate_size=512, norm_topk_prob=False)
        | window(513),
        title="Kolibri-1",
        fixed=SIGMOID | {"full_attention_interval": 5},
        spellings=EITHER_COUNT,
        names=Names(
            norms={
                "input_norm": "input_layernorm",
                "mixer_output_norm": "post_self_attn_layernorm",
                "post_norm": "post_attention_layernorm",
                "feed_forward_output_norm": "post_mlp_layernorm",
            },
            published={".post_self_attn_layernorm": ".post_attn_norm", ".post_mlp_layernorm": ".post_ffn_norm"},
            selection_bias=("moe.router.expert_bias", "mlp.gate.e_score_correction_bias"),
        ),
        mixers=(FULL, SLIDING),
        layer_type=_sliding_between_full,
        qk_norm="per_head",
        rope_layers="sliding",
        own_routing="biased_logits",
    ),
    "laguna": Family(
        sizes(100352, 2048, 40, 48, 8, 131072, head_dim=128, attention_bias=False, partial_rotary_factor=None)
        | experts(256, 8, 512, shared_expert_intermediate_size=512, routed_scaling_factor=1.0)
        | {"intermediate_size": 8192, "mlp_layer_types": None, "num_attention_heads_per_layer": None, "gating": True}
        | window(
            512,
            rope_parameters={FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, SLIDING: {"rope_theta": 1e4}},
        ),
        title="Laguna",
        lacks=("a soft-capped router",),
        fixed=SIGMOID | RENORMALIZED | {"first_k_dense_replace": 1},
        assumes={"moe_apply_router_weight_on_input": [False], "moe_router_logit_softcapping": [0]},
        spellings={"routed_scaling_factor": ("moe_routed_scaling_factor",)},
        names=Names(
            selection_bias=("mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias"),
            shared=(network("mlp.shared_expert"), network("mlp.shared_experts")),
        ),
        mixers=(FULL, SLIDING),
        qk_norm="per_head",
        softplus_gate=True,
        rope_layers="by_type",
        selection_bias=True,
    ),
    "lara_mini": Family(
        sizes(151936, 1024, 34, 16, 4, 131072, head_dim=128, tie_word_embeddings=True)
        | experts(128, 4, 512, norm_topk_prob=True)
        | _DELTA
        | window(512, linear_num_key_heads=8, linear_num_value_heads=16),
        title="Lara Mini",
        names=replace(
            _QWEN_NAMES, delta_input=("linear_attn.in_proj",), delta_norm=("linear_attn.out_norm", "linear_attn.norm")
        ),
        mixers=(FULL, SLIDING, LINEAR),
        layer_type=lambda config, layer: (LINEAR, SLIDING, LINEAR, FULL, SLIDING)[layer % 5],
        qk_norm="per_head",
        rope_layers="sliding",
        float32_router=True,
    ),
    "lfm2_moe": Family(
        sizes(65536, 2048, 32, 32, 8, 128000, rms_norm_eps=1e-5, rope_theta=1e6, tie_word_embeddings=True)
        | experts(32, 4, 1792, norm_topk_prob=True, routed_scaling_factor=1.0)
        | {"intermediate_size": 7168, "first_k_dense_replace": 2, "layer_types": None, "linear_conv_kernel_dim": 3},
        title="LFM2-MoE",
        lacks=("`conv_bias`",),
        fixed=SIGMOID | {"hidden_act": "silu"},
        assumes={"conv_bias": [False], "use_expert_bias": [True]},
        spellings={
            "rms_norm_eps": ("norm_eps",),
            "tie_word_embeddings": ("tie_word_embeddings", "tie_embedding"),
            "first_k_dense_replace": ("num_dense_layers",),
            "linear_conv_kernel_dim": ("conv_L_cache",),
        },
        names=Names(
            norms={"input_norm": "operator_norm", "post_norm": "ffn_norm"},
            qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
            attention_output="self_attn.out_proj",
            router=("feed_forward.gate",),
            selection_bias=("feed_forward.expert_bias",),
            experts=(
                tuple(f"feed_forward.experts.{{}}.{name}" for name in ("w1", "w3", "w2")),
                ("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"),
            ),
            dense=(tuple(f"feed_forward.{name}" for name in ("w1", "w3", "w2")),),
            final_norm="embedding_norm",
        ),
        mixers=(FULL, CONV),
        qk_norm="per_head",
        selection_bias=True,
    ),
    "mellum": Family(
        sizes(98304, 2304, 28, 32, 4, 131072, head_dim=128, attention_bias=False)
        | experts(64, 8, 896, norm_topk_prob=True, intermediate_size=7168, mlp_layer_types=None)
        | window(1024, rope_parameters={FULL: {"rope_theta": 5e5}, SLIDING: {"rope_theta": 1e4}}),
        title="Mellum",
        spellings=EITHER_COUNT,
        mixers=(FULL, SLIDING),
        qk_norm="per_head",
        rope_layers="by_type",
    ),
    "minicpm5_moe": replace(
        _BIASED_SIGMOID,
        title="MiniCPM5-MoE",
        defaults=sizes(130560, 2048, 28, 32, 2, 524288, head_dim=128, rope_theta=5e6, attention_bias=False)
        | experts(160, 16, 512, n_shared_experts=1)
        | routing(3.66)
        | {"intermediate_size": 8192, "first_k_dense_replace": 1, "mlp_layer_types": None},
        assumes={"use_gated_attention": [True]},
        names=Names(query=("self_attn.q_proj", "self_attn.q_gate_proj")),
        output_gate="in_query",
    ),
    "minimax_m2": Family(
        sizes(200064, 3072, 62, 48, 8, 196608, head_dim=128, rope_theta=5e6)
        | experts(256, 8, 1536)
        | {"rotary_dim": None, "partial_rotary_factor": None},
        title="MiniMax-M2",
        fixed=SIGMOID | RENORMALIZED,
        assumes={
            "scoring_func": ["sigmoid"],
            "use_routing_bias": [True],
            "use_qk_norm": [True],
            "qk_norm_type": ["per_layer"],
            "shared_intermediate_size": [0],
        },
        spellings=NO_DENSE_SIZE,
        names=MIXTRAL_NAMES,
        qk_norm="across_heads",
        selection_bias=True,
        float32_router=True,
    ),
    "mixtral": Family(
        sizes(32000, 4096, 32, 32, 8, 131072, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
        | experts(8, 2, 14336),
        title="Mixtral",
        fixed=RENORMALIZED,
        spellings=NO_DENSE_SIZE,
        names=MIXTRAL_NAMES,
        mixers=(FULL, SLIDING),
        layer_type=_sliding_if_on,
    ),
    "olmoe": Family(
        sizes(50304, 2048, 16, 16, None, 4096, attention_bias=False, clip_qkv=None, rms_norm_eps=1e-5)
        | experts(64, 8, 2048, norm_topk_prob=False),
        title="OLMoE",
        lacks=("`clip_qkv`",),
        spellings=NO_DENSE_SIZE,
        qk_norm="across_heads",
    ),
    "param2moe": replace(
        _SARVAM,
        title="Param2",
        defaults=sizes(128000, 2048, 21, 32, 8, 32768, head_dim=64, rope_theta=5e5, partial_rotary_factor=1.0)
        | experts(64, 6, 2048, n_shared_experts=2, intermediate_size=9216, first_k_dense_replace=1)
        | routing(2.5)
        | {"attention_bias": False, "use_qk_norm": True, "tie_word_embeddings": True},
    ),
    "phimoe": Family(
        sizes(32064, 4096, 32, 32, 8, 131072, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
        | experts(16, 2, 6400, router_jitter_noise=0.01, attention_bias=False, lm_head_bias=False),
        title="PhiMoE",
        lacks=("scaled RoPE, which Phi-3.5-MoE has",),
        fixed={"norm_kind": "biased_layer", "num_experts_per_tok": 2},
        assumes={"num_experts_per_tok": [2]},
        spellings=NO_DENSE_SIZE | {"num_experts": ("num_local_experts",)},
        names=replace(MIXTRAL_NAMES, router=("block_sparse_moe.gate", "mlp.router")),
        mixers=(FULL, SLIDING),
        layer_type=_sliding_if_on,
        scales_rope=False,
        own_routing="sparse_mixer",
    ),
    "qwen2_moe": Family(
        sizes(151936, 2048, 24, 16, 16, 32768, attention_bias=True)
        | experts(60, 4, 1408, norm_topk_prob=False, shared_expert_intermediate_size=5632)
        | dense_layers(5632)
        | _QWEN_WINDOW
        | {"max_window_layers": 28, "layer_types": None},
        title="Qwen2-MoE",
        spellings={"attention_bias": ("qkv_bias",)},
        names=_QWEN_NAMES,
        mixers=(FULL, SLIDING),
        layer_type=_qwen2_layer_type,
        output_bias=False,
        shared_gate=True,
    ),
    "qwen3_5_moe": replace(
        _QWEN3_NEXT,
        title="Qwen3.5-MoE",
        defaults=sizes(248320, 2048, 40, 16, 2, 32768) | experts(256, 8, 512) | _QWEN_DELTA,
        fixed=RENORMALIZED,
        assumes={**_QWEN3_NEXT.assumes, "mlp_only_layers": [[]], "norm_topk_prob": [True]},
        names=_QWEN_NAMES,
        has_vision_tower=True,
        mrope_section=(11, 11, 10),
    ),
    "qwen3_moe": Family(
        sizes(151936, 2048, 24, 32, 4, 32768, attention_bias=False)
        | experts(128, 8, 768, norm_topk_prob=False)
        | dense_layers(6144)
        | _QWEN_WINDOW,
        title="Qwen3-MoE",
        spellings=EITHER_COUNT,
        mixers=(FULL, SLIDING),
        layer_type=_sliding_if_on,
        qk_norm="per_head",
    ),
    "qwen3_next": replace(_QWEN3_NEXT, title="Qwen3-Next"),
    "qwen3_vl_moe": Family(
        sizes(151936, 2048, 24, 16, 16, 128000, attention_bias=False, rope_theta=5e5, tie_word_embeddings=True)
        | experts(60, 4, 1408)
        | dense_layers(5632),
        title="Qwen3-VL-MoE",
        lacks=("DeepStack features",),
        fixed=RENORMALIZED,
        spellings=EITHER_COUNT,
        names=Names(stacks="either"),
        has_vision_tower=True,
        qk_norm="per_head",
        mrope_section=(24, 20, 20),
    ),
    "sarvam_moe": replace(_SARVAM, title="Sarvam MoE"),
    "solar_open": replace(
        _BIASED_SIGMOID,
        title="Solar Open",
        defaults=sizes(196608, 4096, 48, 64, 8, 131072, head_dim=128, rms_norm_eps=1e-5, rope_theta=1e6)
        | experts(128, 8, 1280, n_shared_experts=1, attention_bias=False)
        | routing(1.0),
        assumes={"first_k_dense_replace": [0]},
        output_bias=False,
    ),
}
