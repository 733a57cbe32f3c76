"""Families whose grouped-query attention reads only the keys that an indexer chooses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hal import InvalidInput
from hal.core.files import brief
from hal.models._families.common import NO_DENSE_SIZE, RENORMALIZED, SIGMOID, experts, sizes
from hal.models._family import FULL, INDEXED, LINEAR, STACKED_EXPERTS, Family, IndexerStyle, Names, network

if TYPE_CHECKING:
    from hal.models._config import Config

# By transformers' names, what the published config keeps in `sparse_attention_config`.
_MINIMAX_SPARSE = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}


def _minimax_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    sparse = text.get("sparse_attention_config") or {}
    if not isinstance(sparse, Mapping):
        raise InvalidInput(f"the config's sparse_attention_config is {brief(sparse)}; expected an object")
    fields = {name: sparse[published] for name, published in _MINIMAX_SPARSE.items() if published in sparse}
    for name, level, flags, kinds in (
        ("layer_types", sparse, "sparse_attention_freq", (FULL, INDEXED)),
        ("mlp_layer_types", text, "moe_layer_freq", ("dense", "sparse")),
    ):
        if text.get(name) is None and level.get(flags) is not None:
            if not isinstance(level[flags], list):
                raise InvalidInput(f"the config's {flags} is {brief(level[flags])}; expected a flag for each layer")
            fields[name] = [kinds[bool(flag)] for flag in level[flags]]
    return {**sparse, **fields}


def _qwen_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    """Its attention is always indexed, whatever the config calls it."""
    kinds = text.get("layer_types")
    return {"layer_types": [INDEXED if kind == FULL else kind for kind in kinds]} if isinstance(kinds, list) else {}


def _linear_between_indexed(config: Config, layer: int) -> str:
    return LINEAR if (layer + 1) % config.interval() else INDEXED


def _minimax_module(name: str) -> tuple[str, ...]:
    return f"self_attn.index_{name}", f"self_attn.indexer.{name}"


def _qwen_sizes(index_heads: int | None) -> dict[str, Any]:
    """With None, the indexer's sizes have no defaults."""
    indexer = {"index_n_heads": index_heads, "index_head_dim": 256, "index_topk": 2048, "index_pool_ratio": 4}
    return sizes(248320, 2048, 40, 16, 2, 32768, head_dim=256, attention_bias=False) | {
        **(indexer if index_heads else dict.fromkeys(indexer)),
        "partial_rotary_factor": None,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "output_gate_type": None,
        "hc_mult": 4,
        "hc_lowrank": 320,
    }


_QWEN_EXPERTS = experts(512, 10, 512, shared_expert_intermediate_size=512, norm_topk_prob=True) | {
    "ple_layer_ids": None,
    "ple_embed_dim": None,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "eos_token_id": None,
}
_QWEN4 = Family(
    _qwen_sizes(16) | {"intermediate_size": 12288},
    lacks=("embeddings as inputs, with n-gram embeddings",),
    assumes={"indexer_kv_heads": [1], "attn_output_gate": [True]},
    spellings={
        "hc_mult": ("hc_count",),
        "index_n_heads": ("indexer_n_heads",),
        "index_head_dim": ("indexer_head_dim",),
        "index_topk": ("indexer_budget",),
        "index_pool_ratio": ("indexer_compress_ratio",),
    },
    restated=_qwen_fields,
    names=Names(
        norms={},
        shared=(network("mlp.shared_expert"),),
        streams={
            "mixer_streams": ("attn_hyper_connection",),
            "feed_forward_streams": ("mlp_hyper_connection",),
            "final_streams": ("hyper_connection_mixer",),
        },
    ),
    has_vision_tower=True,
    mixers=(INDEXED, LINEAR),
    layer_type=_linear_between_indexed,
    norm_offset=1.0,
    streams="gated",
    qk_norm="per_head",
    output_gate="in_query",
    mrope_section=(11, 11, 10),
    indexer=IndexerStyle(
        query=("self_attn.indexer.index_qk_proj",),
        key=("self_attn.indexer.index_qk_proj",),
        weights=(),
        query_norm=("self_attn.indexer.q_layernorm",),
        key_norm=("self_attn.indexer.k_layernorm",),
        key_norm_kind="rms",
        eps=None,
        pooling="mean",
    ),
    shared_gate=True,
)

FAMILIES = {
    "minimax_m3_vl": Family(
        sizes(200064, 6144, 60, 64, 4, 524288, head_dim=128, rope_theta=5e6, partial_rotary_factor=None)
        | experts(128, 4, 3072, shared_expert_intermediate_size=3072, routed_scaling_factor=2.0)
        | {"intermediate_size": 12288, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
        | {"layer_types": None, "mlp_layer_types": None, "index_n_heads": 4, "index_head_dim": 128}
        | {"index_block_size": 128, "index_topk": 16, "index_local_blocks": 1},
        title="MiniMax-M3",
        fixed=SIGMOID | RENORMALIZED | {"hidden_act": "gpt_oss"},
        assumes={
            "scoring_func": ["sigmoid"],
            "qk_norm_type": ["per_head"],
            "attention_output_gate": [False],
            "n_shared_experts": [1],
            "sparse_init_block": [0],
            "sparse_score_type": ["max"],
            **{name: [True] for name in ("use_routing_bias", "use_qk_norm", "use_gemma_norm", "use_sparse_attention")},
        },
        spellings=NO_DENSE_SIZE
        | {
            "intermediate_size": ("dense_intermediate_size",),
            "shared_expert_intermediate_size": ("shared_intermediate_size",),
            "index_topk": ("index_topk_blocks",),
        },
        restated=_minimax_fields,
        class_stems=("minimaxm3", "minimaxm3sparse"),
        names=Names(
            router=("block_sparse_moe.gate", "mlp.gate"),
            selection_bias=("block_sparse_moe.e_score_correction_bias", "mlp.gate.e_score_correction_bias"),
            experts=(tuple(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2")), STACKED_EXPERTS),
            shared=(
                network("block_sparse_moe.shared_experts"),
                ("mlp.shared_experts.gate_up_proj", "mlp.shared_experts.down_proj"),
            ),
            dense=(network("mlp"), ("mlp.gate_up_proj", "mlp.down_proj")),
        ),
        has_vision_tower=True,
        mixers=(FULL, INDEXED),
        norm_offset=1.0,
        qk_norm="per_head",
        indexer=IndexerStyle(
            query=_minimax_module("q_proj"),
            key=_minimax_module("k_proj"),
            weights=(),
            query_norm=_minimax_module("q_norm"),
            key_norm=_minimax_module("k_norm"),
            key_norm_kind="rms",
            eps=None,
            per_head=True,
        ),
        selection_bias=True,
        float32_router=True,
    ),
    "qwen4": replace(_QWEN4, title="Qwen4"),
    "qwen4_exp": replace(_QWEN4, title="Qwen4-Exp", defaults=_qwen_sizes(None) | _QWEN_EXPERTS),
    "qwen4_moe": replace(_QWEN4, title="Qwen4-MoE", defaults=_qwen_sizes(4) | _QWEN_EXPERTS),
}
