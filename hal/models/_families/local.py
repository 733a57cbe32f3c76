"""The families whose local and global layers differ in more than their masks."""

from collections.abc import Mapping
from typing import Any

from hal.models._families.common import RENORMALIZED, ROUTED_COUNT, SIGMOID, experts, routing, sizes, window
from hal.models._family import CHUNKED, FULL, SLIDING, Family, Names, network

_GLOBAL_SIZES = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


def _gemma(text: Mapping[str, Any]) -> dict[str, Any]:
    fields = {
        name: text.get(name, usual)
        for name, usual in (("hidden_size_per_layer_input", 256), ("tie_word_embeddings", True))
    }
    if not text.get("enable_moe_block"):
        fields |= {"num_experts": 0, "moe_intermediate_size": 1}
    if not text.get("attention_k_eq_v"):
        fields["num_global_key_value_heads"] = None
    kinds, by_layer = text.get("layer_types"), text.get("per_layer_config")
    if not (isinstance(kinds, list) and kinds):
        return fields
    kinds = fields["layer_types"] = [*kinds[:-1], FULL]
    # transformers saves the sizes of the full layers once for each of them.
    if isinstance(by_layer, Mapping):
        own: Any = next(iter(by_layer.values()), {})
        numbered = {str(layer).lstrip("0"): changes for layer, changes in by_layer.items()}
        alike = {str(layer).lstrip("0"): own for layer, kind in enumerate(kinds) if kind == FULL and own}
        if isinstance(own, Mapping) and own.keys() <= _GLOBAL_SIZES.keys() and numbered == alike:
            fields |= {"per_layer_config": {}} | {field: own.get(name) for name, field in _GLOBAL_SIZES.items()}
    return fields


def _mimo(text: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if text.get("routed_scaling_factor") is None:
        fields["routed_scaling_factor"] = 1.0
    if type(earlier_keys := text.get("sliding_window_size")) is int:
        fields["sliding_window"] = earlier_keys + 1
    for name, flags, kinds in (
        ("layer_types", "hybrid_layer_pattern", (FULL, SLIDING)),
        ("mlp_layer_types", "moe_layer_freq", ("dense", "sparse")),
    ):
        if text.get(name) is None and isinstance(text.get(flags), list):
            fields[name] = [kinds[bool(flag)] for flag in text[flags]]
    return fields


FAMILIES = {
    "gemma4": Family(
        sizes(262144, 2304, 30, 8, 4, 131072, head_dim=256, hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True)
        | {"intermediate_size": 9216, "num_experts": None, "num_experts_per_tok": None, "moe_intermediate_size": None}
        | window(512, attention_bias=False, attention_k_eq_v=False, final_logit_softcapping=None)
        | {"global_head_dim": 512, "num_global_key_value_heads": None}
        | {
            "rope_parameters": {
                FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
                SLIDING: {"rope_theta": 1e4},
            }
        },
        title="Gemma 4",
        lacks=("per-layer inputs and shared KV caches (the small dense models)", "bidirectional image tokens"),
        fixed=RENORMALIZED | {"attention_multiplier": 1.0, "mup_enabled": True},
        assumes={
            "hidden_size_per_layer_input": [0],
            "num_kv_shared_layers": [0],
            "use_bidirectional_attention": ["vision"],
        },
        spellings={"hidden_act": ("hidden_activation",), "num_experts_per_tok": ("top_k_experts",)},
        restated=_gemma,
        names=Names(
            norms={
                "input_norm": "input_layernorm",
                "mixer_output_norm": "post_attention_layernorm",
                "post_norm": "pre_feedforward_layernorm",
                "feed_forward_output_norm": "post_feedforward_layernorm",
            },
            router=("router.proj",),
            experts=(network("experts.{}"), ("experts.gate_up_proj", "experts.down_proj")),
            layer_scale="layer_scalar",
        ),
        has_vision_tower=True,
        mixers=(FULL, SLIDING),
        layer_type=lambda config, layer: SLIDING if (layer + 1) % 6 and layer + 1 < config.num_hidden_layers else FULL,
        qk_norm="per_head",
        norms_values=True,
        rope_layers="by_type",
        dense_beside_experts=True,
    ),
    "llama4": Family(
        sizes(202048, 5120, 48, 40, 8, 131072, head_dim=128, rms_norm_eps=1e-5, rope_theta=5e5)
        | experts(16, 1, 8192, intermediate_size=16384, decoder_sparse_step=1, moe_layers=None)
        | {"attention_bias": False, "use_qk_norm": True, "layer_types": None, "attention_chunk_size": 8192}
        | {"no_rope_layers": None, "no_rope_layer_interval": 4}
        | {"attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1},
        title="Llama 4",
        lacks=("YaRN",),
        fixed=SIGMOID | {"n_shared_experts": 1},
        spellings={
            "num_experts": ("num_local_experts",),
            "moe_intermediate_size": ("intermediate_size",),
            "intermediate_size": ("intermediate_size_mlp",),
            "decoder_sparse_step": ("interleave_moe_layer_step",),
        },
        names=Names(
            qk_norms=None,
            router=("feed_forward.router",),
            experts=(
                network("feed_forward.experts.{}"),
                ("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"),
            ),
            shared=(network("feed_forward.shared_expert"),),
            dense=(network("feed_forward"),),
            stacks="transposed",
        ),
        has_vision_tower=True,
        text_ties_head=True,
        mixers=(FULL, CHUNKED),
        layer_type=lambda config, layer: CHUNKED if config.rotates(layer) and config.attention_chunk_size else FULL,
        qk_norm="per_head",
        norms_after_rope=True,
        rope_pairing="adjacent",
        weight_input=True,
    ),
    "mimo_v2_flash": Family(
        sizes(152576, 4096, 48, 64, 4, 131072, head_dim=192, rms_norm_eps=1e-5, partial_rotary_factor=0.334)
        | experts(256, 8, 2048, intermediate_size=16384, mlp_layer_types=None)
        | routing(1.0)
        | window(129, rope_parameters={FULL: {"rope_theta": 5e6}, SLIDING: {"rope_theta": 1e4}})
        | {"attention_bias": False, "value_head_dim": 128, "attention_value_scale": 0.707},
        title="MiMo-V2",
        fixed=SIGMOID | {"first_k_dense_replace": 1},
        assumes={
            "rope_theta": [5e6],
            "swa_rope_theta": [1e4],
            "layernorm_epsilon": [1e-5],
            "add_swa_attention_sink_bias": [True],
            "add_full_attention_sink_bias": [False],
            "n_shared_experts": [0],
            "scoring_func": ["sigmoid"],
            "topk_method": ["noaux_tc"],
        },
        spellings=ROUTED_COUNT | {"value_head_dim": ("v_head_dim",)},
        restated=_mimo,
        names=Names(sinks=("self_attn.attention_sink_bias", "self_attn.sinks")),
        mixers=(FULL, SLIDING),
        layer_type=lambda config, layer: SLIDING if layer and (layer + 1) % 6 else FULL,
        sliding_kv_factor=2,
        output_bias=False,
        sinks="sliding",
        rope_layers="by_type",
        selection_bias=True,
        float32_router=True,
    ),
}
