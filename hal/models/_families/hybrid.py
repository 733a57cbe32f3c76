"""Families with Mamba-2 or Kimi delta attention in most layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hal import InvalidInput
from hal.core.files import brief
from hal.models._families.common import MIXTRAL_NAMES, NO_STEP_LIMIT, ROUTED_COUNT, SIGMOID, experts, routing, sizes
from hal.models._families.latent import latents
from hal.models._family import FULL, KDA, MAMBA, NONE, Family, LatentStyle, Names, network

# A Nemotron layer has a mixer or a feed-forward, and is named by a word or by a letter of a pattern.
_NEMOTRON_LAYERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), (MAMBA, NONE)),
    **dict.fromkeys(("*", "attention", FULL), (FULL, NONE)),
    **dict.fromkeys(("E", "moe"), (NONE, "moe")),
    **dict.fromkeys(("-", "mlp"), (NONE, "dense")),
}


def _nemotron_layers(text: Mapping[str, Any]) -> dict[str, Any]:
    name = next(filter(text.get, ("layers_block_type", "layer_types", "hybrid_override_pattern")), None)
    kinds = text[name] if name else "ME*-"
    if not isinstance(kinds, str | list) or not all(str(kind) in _NEMOTRON_LAYERS for kind in kinds):
        raise InvalidInput(f"the config's {name} is {brief(kinds)}; expected layers of {', '.join(_NEMOTRON_LAYERS)}")
    mixers, feed_forwards = zip(*(_NEMOTRON_LAYERS[kind] for kind in kinds), strict=True)
    return {"num_hidden_layers": len(kinds), "layer_types": list(mixers), "mlp_layer_types": list(feed_forwards)}


def _ungated(module: str) -> tuple[str, str]:
    return f"{module}.up_proj", f"{module}.down_proj"


def _kimi_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    """Published configs nest the delta net's fields, and list its layers, counted from 1."""
    nested = text.get("linear_attn_config") or {}
    if not isinstance(nested, Mapping):
        raise InvalidInput(f"the config's linear_attn_config is {brief(nested)}; expected an object")
    fields = {name: nested[key] for key, name in _KIMI_NESTED.items() if key in nested}
    if text.get("hidden_act") == "situ":  # which is for the feed-forward layers alone
        fields["conv_act"] = "silu"
    delta, full = nested.get("kda_layers"), nested.get("full_attn_layers")
    if text.get("layer_types") is None and isinstance(delta, list) and isinstance(full, list):
        layers = range(1, len(delta) + len(full) + 1)
        if not all(layer in delta or layer in full for layer in layers[:4096]):
            raise InvalidInput("the config's kda_layers and full_attn_layers do not name each layer once, from 1")
        fields["layer_types"] = [KDA if layer in delta else FULL for layer in layers[:4096]]
    return fields


def _ling_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    """The delta net has attention's number of heads, and the head_dim of a published config is its own."""
    fields = {name: text[key] for key, name in _LING_DELTA.items() if key in text and name not in text}
    if not text.get("kda_safe_gate", True):
        fields["kda_lower_bound"] = None
    # A list of zeros means no limit. Any other is applied after the activation, which the experts do not do.
    return fields | {key: None for key in _LING_LIMITS if isinstance(text.get(key), list) and not any(text[key])}


_KIMI_NESTED = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
    "use_full_rank_gate": "use_full_rank_gate",
}
_LING_DELTA = {
    "head_dim": "linear_head_dim",
    "num_attention_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
_LING_LIMITS = ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list")
_KDA_FIELDS: dict[str, Any] = {"linear_num_key_heads": 32, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}
_KDA_FIELDS |= {"layer_types": None, "mlp_layer_types": None, "n_shared_experts": 1}
_KIMI_SPELLINGS = {
    "linear_num_key_heads": ("linear_num_heads",),
    "linear_key_head_dim": ("linear_head_dim",),
    "max_position_embeddings": ("max_position_embeddings", "model_max_length"),
    "norm_topk_prob": ("norm_topk_prob", "moe_renormalize"),
    "n_group": ("n_group", "num_expert_group"),
    "num_experts": ("num_experts", "num_local_experts"),
    "num_experts_per_tok": ("num_experts_per_tok", "num_experts_per_token"),
    "n_shared_experts": ("n_shared_experts", "num_shared_experts"),
}
# transformers has none of these. They are read as vLLM reads them.
K3_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("linear_lower_bound", "attn_res_block_size", "moe_latent_size", "conv_act")),
    **dict.fromkeys(("use_full_rank_gate", "mla_use_output_gate", "latent_moe_use_norm"), False),
    **dict.fromkeys(("activation_situ_beta", "activation_situ_linear_beta")),
}

FAMILIES = {
    "bailing_hybrid": Family(
        sizes(157184, 2560, 42, 32, 32, 262144, rope_theta=6e6, full_attention_interval=6, linear_lower_bound=-5.0)
        | latents(None, 512, 128, 64, 128)
        | experts(512, 8, 768, intermediate_size=6144, first_k_dense_replace=2)
        | routing(2.5, 8, 4)
        | _KDA_FIELDS,
        title="Ling 3",
        lacks=("SwiGLU limits",),
        fixed=SIGMOID | {"full_rank_decay": True, "use_full_rank_gate": True, "partial_rotary_factor": 1.0},
        assumes={key: [] for key in _LING_LIMITS} | {"rope_interleave": [True], "score_function": ["sigmoid"]},
        spellings=_KIMI_SPELLINGS
        | {"full_attention_interval": ("layer_group_size",), "linear_lower_bound": ("kda_lower_bound",)},
        restated=_ling_fields,
        class_stems=("bailingmoev3",),
        names=Names(
            selection_bias=("mlp.gate.expert_bias", "mlp.gate.e_score_correction_bias"),
            published={
                ".embed_tokens": ".word_embeddings",
                ".self_attn.o_proj": ".attention.dense",
                ".self_attn.": ".attention.",
            },
        ),
        mixers=(FULL, KDA),
        layer_type=lambda config, layer: KDA if (layer + 1) % config.interval() else FULL,
        latent=LatentStyle(gate=("g_proj",), gate_per_head=True),
        selection_bias=True,
        float32_router=True,
    ),
    "kimi_linear": Family(
        sizes(163840, 2304, 27, 32, 32, 1048576, rms_norm_eps=1e-5)
        | latents(None, 512, 128, 64, 128)
        | experts(256, 8, 1024, intermediate_size=9216, first_k_dense_replace=1)
        | routing(2.446)
        | _KDA_FIELDS
        | K3_FIELDS,
        title="Kimi Linear, K3",
        fixed=SIGMOID | {"position_embedding_type": None},
        assumes={"mla_use_nope": [True], "moe_layer_freq": [1], "moe_router_activation_func": ["sigmoid"]},
        spellings=_KIMI_SPELLINGS | {"moe_latent_size": ("routed_expert_hidden_size",)},
        restated=_kimi_fields,
        wrappers=("kimi_k3",),
        untested_wrappers=("kimi_k3",),
        names=replace(
            MIXTRAL_NAMES,
            selection_bias=("block_sparse_moe.gate.e_score_correction_bias", "mlp.gate.e_score_correction_bias"),
            shared=(network("block_sparse_moe.shared_experts"), network("mlp.shared_experts")),
            dense=(network("mlp"), network("block_sparse_moe")),
            latent_experts=("block_sparse_moe.routed_expert_down_proj", "block_sparse_moe.routed_expert_up_proj"),
            latent_experts_norm="block_sparse_moe.routed_expert_norm",
        ),
        mixers=(FULL, KDA),
        layer_type=lambda config, layer: KDA if layer % 4 or not layer else FULL,
        latent=LatentStyle(gate=("g_proj",)),
        selection_bias=True,
        float32_router=True,
    ),
    "nemotron_h": Family(
        sizes(131072, 4096, 4, 32, 8, 4096, head_dim=128, rms_norm_eps=1e-5, hidden_act="relu2", conv_act="silu")
        | experts(8, 2, 7688, shared_expert_intermediate_size=7688, moe_latent_size=None)
        | routing(1.0)
        | {"layer_types": None, "mlp_layer_types": None, "intermediate_size": 21504, "mlp_bias": False}
        | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_n_groups": 8, "mamba_d_state": 128}
        | {"linear_conv_kernel_dim": 4, "mamba_conv_bias": True},
        title="Nemotron 3",
        lacks=("`time_step_limit`", "`use_bias`"),
        fixed=SIGMOID | {"position_embedding_type": None},
        assumes={"use_bias": [False], "time_step_limit": NO_STEP_LIMIT, "mamba_dt_limit": NO_STEP_LIMIT},
        spellings=ROUTED_COUNT
        | {
            "rms_norm_eps": ("layer_norm_epsilon",),
            "hidden_act": ("mlp_hidden_act",),
            "conv_act": ("mamba_hidden_act",),
            "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size",),
            "mamba_n_heads": ("mamba_num_heads",),
            "mamba_d_head": ("mamba_head_dim",),
            "mamba_n_groups": ("n_groups", "mamba_n_groups"),
            "mamba_d_state": ("ssm_state_size",),
            "linear_conv_kernel_dim": ("conv_kernel", "mamba_d_conv"),
            "mamba_conv_bias": ("use_conv_bias", "mamba_conv_bias"),
        },
        restated=_nemotron_layers,
        names=Names(
            norms={"input_norm": "norm", "post_norm": "norm"},
            mamba="mixer",
            router=("mixer.gate",),
            selection_bias=("mixer.gate.e_score_correction_bias",),
            experts=(_ungated("mixer.experts.{}"), _ungated("mixer.experts")),
            shared=(_ungated("mixer.shared_experts"),),
            dense=(_ungated("mixer"),),
            latent_experts=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
            final_norm="norm_f",
            published={f".self_attn.{of}_proj": f".mixer.{of}_proj" for of in "qkvo"}
            | {".embed_tokens": ".embeddings", "model.": "backbone."},
        ),
        mixers=(FULL, MAMBA, NONE),
        gated_experts=False,
        selection_bias=True,
        float32_router=True,
    ),
}
