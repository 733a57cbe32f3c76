"""Families with latent attention in every layer, over all keys or over those that an indexer chooses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hal.models._families.common import ROUTED_COUNT, SIGMOID, experts, routing, sizes
from hal.models._family import INDEXED, Family, IndexerStyle, LatentStyle, Names, Network, network


def latents(query_rank: int | None, latent: int, unrotated: int, rotated: int, value: int) -> dict[str, Any]:
    return {
        "q_lora_rank": query_rank,
        "kv_lora_rank": latent,
        "qk_nope_head_dim": unrotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value,
        "attention_bias": False,
    }


def _indexer(heads: int) -> dict[str, Any]:
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": 2048, "layer_types": None}


def _experts(count: int, top_k: int, size: int, dense_size: int, **others: Any) -> dict[str, Any]:
    return experts(count, top_k, size, n_shared_experts=1, intermediate_size=dense_size, **others)


def _hy4_network(module: str) -> tuple[Network, ...]:
    return network(module), (f"{module}.linear_gate", *network(module)[1:])


def _sarvam_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    """Its published config calls YaRN by another name."""
    scaling = text.get("rope_scaling")
    if isinstance(scaling, Mapping) and "deepseek_yarn" in (scaling.get("type"), scaling.get("rope_type")):
        return {"rope_scaling": {**scaling, "rope_type": "yarn"}}
    return {}


def _one_axis(text: Mapping[str, Any]) -> dict[str, Any]:
    """Text has one position on every axis, so sections change nothing. The op refuses a batch with several axes."""
    ropes = {name: text.get(name) for name in ("rope_scaling", "rope_parameters")}
    return {name: {**rope, "mrope_section": None} for name, rope in ropes.items() if isinstance(rope, Mapping) and rope}


_INTERLEAVE = {"rope_interleave": True}
_V3_LATENTS = latents(1536, 512, 128, 64, 128)
_V3_EXPERTS = _experts(256, 8, 2048, 18432, first_k_dense_replace=3) | routing(2.5, 8, 4)
_V3_ASSUMES: dict[str, list[Any]] = {"scoring_func": ["sigmoid"], "moe_layer_freq": [1], "topk_method": ["noaux_tc"]}
_V3 = Family(
    sizes(129280, 7168, 61, 128, 128, 4096) | _V3_LATENTS | _INTERLEAVE | _V3_EXPERTS,
    fixed=SIGMOID,
    assumes=_V3_ASSUMES,
    spellings=ROUTED_COUNT,
    latent=LatentStyle(),
    selection_bias=True,
    float32_router=True,
)
_V32 = replace(
    _V3,
    defaults=sizes(129280, 7168, 61, 128, 128, 163840, mlp_layer_types=None) | _V3_LATENTS | _V3_EXPERTS | _indexer(64),
    assumes=_V3_ASSUMES | {"rope_interleave": [True], "indexer_rope_interleave": [False], "mlp_bias": [False]},
    spellings={"num_experts": (*ROUTED_COUNT["num_experts"], "num_experts")},
    mixers=(INDEXED,),
    layer_type=lambda config, layer: INDEXED,
    indexer=IndexerStyle(),
)
_HY4_FIELDS = {"rms_norm_eps": 1e-5, "swiglu_limit": 10.0, "mlp_layer_types": None, "indexer_types": None}
_HY4_FIELDS |= {"hc_mult": 4, "hc_magnitude": 2.0, "hc_eps": 1e-6} | routing(2.827)
_HY4_GATE = ("linear_gate", "gate_proj")
_HY4 = replace(
    _V32,
    defaults=sizes(120832, 2816, 34, 32, 32, 262144)
    | latents(1536, 512, 192, 64, 256)
    | _experts(256, 8, 768, 6912)
    | _indexer(16)
    | _HY4_FIELDS,
    fixed=SIGMOID | {"first_k_dense_replace": 1, "index_topk_freq": 4, "num_key_value_heads": None},
    assumes={**_V3_ASSUMES, "hidden_act": ["silu"]},  # transformers gives any other to the dense layers alone
    spellings=ROUTED_COUNT,
    # Saving undoes transformers' renamings too broadly, which gives more spellings of some names.
    names=Names(
        shared=_hy4_network("mlp.shared_experts"),
        dense=_hy4_network("mlp"),
        streams={
            "mixer_streams": ("hc_attn_layer.hc_pre.hc_{}", "hc_pre.hc_attn_layer.hc_{}", "attn_hc.{}"),
            "feed_forward_streams": ("hc_mlp_layer.hc_pre.hc_{}", "hc_pre.hc_mlp_layer.hc_{}", "ffn_hc.{}"),
            "final_streams": (
                "hc_head.hc_head_{}",
                "hc_pre.hc_head.hc_head_{}",
                "hc_head.hc_pre.hc_head_{}",
                "hc_head.hc_{}",
            ),
        },
        sinks=("self_attn.learnable_sink_param", "self_attn.sinks"),
    ),
    streams="unmixed",
    sinks=True,
    latent=LatentStyle(gate=_HY4_GATE),
    indexer=IndexerStyle(pairing="adjacent", rotates_last=True, eps=None),
    limits_only_routed=True,
)
_MISTRAL4_ROPE = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192}
_MISTRAL4_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}

FAMILIES = {
    "axk1": replace(
        _V3,
        title="A.X-K1",
        defaults=sizes(163840, 7168, 61, 64, 64, 32768, mlp_layer_types=None)
        | _V3_LATENTS
        | _INTERLEAVE
        | _experts(192, 8, 2048, 18432, first_k_dense_replace=1)
        | routing(2.5, 8, 4),
        names=Names(
            norms={**Names().norms, "feed_forward_output_norm": "post_mlp_layernorm"},
            other_norms={"post_mlp_layernorm": "mlp.post_mlp_layernorm"},
        ),
        norms_only_moe_output=True,
    ),
    "deepseek_v2": Family(
        sizes(102400, 4096, 32, 32, None, 2048)
        | _V3_LATENTS
        | experts(64, None, 1407, n_shared_experts=2, n_group=None, topk_group=None, routed_scaling_factor=1.0)
        | {"intermediate_size": 11008, "first_k_dense_replace": 0, "topk_method": "greedy", "mlp_bias": False},
        title="DeepSeek-V2",
        assumes={"scoring_func": ["softmax"], "moe_layer_freq": [1], "norm_topk_prob": [False]},
        spellings={"num_experts": ("n_routed_experts", "num_experts")},
        latent=LatentStyle(),
        float32_router=True,
    ),
    "deepseek_v3": replace(
        _V3, title="DeepSeek-V3, R1; Kimi K2 to K2.7", wrappers=("kimi_k25",), other_types=("kimi_k2",)
    ),
    "deepseek_v32": replace(_V32, title="DeepSeek-V3.2"),
    "glm4_moe_lite": replace(
        _V3,
        title="GLM-4.7-Flash",
        defaults=sizes(154880, 2048, 47, 20, 20, 202752, rms_norm_eps=1e-5, mlp_layer_types=None)
        | latents(768, 512, 192, 64, 256)
        | _INTERLEAVE
        | _experts(64, 4, 1536, 10240)
        | routing(1.8),
        fixed=SIGMOID | {"first_k_dense_replace": 1},
    ),
    "glm_moe_dsa": replace(
        _V32,
        title="GLM-5",
        defaults=sizes(154880, 6144, 78, 64, 64, 202752, rms_norm_eps=1e-5, mlp_layer_types=None)
        | latents(2048, 512, 192, 64, 256)
        | _experts(256, 8, 2048, 12288, first_k_dense_replace=3)
        | routing(2.5)
        | _indexer(32)
        | {"indexer_types": None, "index_topk_pattern": None, "index_topk_freq": 1, "index_skip_topk_offset": 2},
        assumes={**_V32.assumes, "indexer_rope_interleave": [True]},
        indexer=IndexerStyle(pairing="adjacent"),
    ),
    "hy_v4": replace(_HY4, title="Hy4"),
    "hy_v4_vl": replace(
        _HY4,
        title="Hy4-VL",
        lacks=("M-RoPE positions",),
        defaults=sizes(120832, 6144, 78, 64, 64, 262144)
        | latents(2048, 512, 192, 64, 256)
        | _experts(256, 8, 2048, 18432)
        | _indexer(32)
        | _HY4_FIELDS,
        restated=_one_axis,
        has_vision_tower=True,
        latent=LatentStyle(gate=_HY4_GATE, eps=None),
    ),
    "mistral4": Family(
        sizes(131072, 4096, 36, 32, 32, 1048576, rope_parameters=_MISTRAL4_ROPE)
        | latents(1024, 256, 64, 64, 128)
        | _INTERLEAVE
        | _experts(128, 4, 2048, 12288, first_k_dense_replace=0, routed_scaling_factor=1.0, norm_topk_prob=True),
        title="Mistral Small 4",
        lacks=("groups of experts",),
        assumes={"n_group": [1]},
        spellings=ROUTED_COUNT,
        wrappers=("mistral3",),
        latent=LatentStyle(has_temperature=True),
    ),
    "sarvam_mla": replace(
        _V3,
        title="Sarvam MLA",
        defaults=sizes(262144, 4096, 32, 64, None, 4096)
        | latents(None, 512, 128, 64, 128)
        | _INTERLEAVE
        | _experts(128, 8, 2048, 16384, first_k_dense_replace=1)
        | routing(2.5),
        spellings={**_V32.spellings, "n_shared_experts": ("n_shared_experts", "num_shared_experts")},
        restated=_sarvam_fields,
        borrows="deepseek_v3",
    ),
}
