"""The families that cache pooled rows and carry hyper-connections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hal import InvalidInput
from hal.core.files import brief
from hal.models._families.common import RENORMALIZED, ROUTED_COUNT, SIGMOID, experts, routing, sizes, window
from hal.models._families.latent import latents
from hal.models._family import (
    FULL,
    INDEXED,
    KDA,
    SLIDING,
    STACKED_EXPERTS,
    Family,
    IndexerStyle,
    LatentStyle,
    Names,
    network,
)

if TYPE_CHECKING:
    from hal.models._config import Config

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RATES = {_SPARSE: 4, _HEAVY: 128}
_TYPE_OF_RATIO = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}
_GLM_LINEAR_FIELDS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
_STREAM_FIELDS = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
_STREAMS = {"mixer_streams": ("hc_attn_{}", "attn_hc.{}"), "feed_forward_streams": ("hc_ffn_{}", "ffn_hc.{}")}


def _v4_layer_type(config: Config, layer: int) -> str:
    return _SPARSE if layer > 2 and layer % 2 else _HEAVY


def _v4_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    """Published configs give each layer a ratio, and one RoPE scaling. transformers writes types, and two RoPEs."""
    rates = text.get("compress_rates") or _RATES
    if not isinstance(rates, Mapping) or not rates.keys() >= {_SPARSE, _HEAVY}:
        raise InvalidInput(
            f"the config's compress_rates is {brief(rates)}; expected a ratio for {_SPARSE} and {_HEAVY}"
        )
    sparse, heavy = text.get("compress_rate_csa", rates[_SPARSE]), text.get("compress_rate_hca", rates[_HEAVY])
    fields: dict[str, Any] = {"compress_rates": {_SPARSE: sparse, _HEAVY: heavy}, "index_pool_ratio": sparse}
    fields |= {"rope_scaling": None, "rope_parameters": _v4_ropes(text)}
    if text.get("partial_rotary_factor") is None and text.get("qk_rope_head_dim") is None:
        fields["partial_rotary_factor"] = 1 / 8
    if text.get("layer_types") is None and (ratios := text.get("compress_ratios")) is not None:
        if not isinstance(ratios, list) or any(ratio not in list(_TYPE_OF_RATIO) for ratio in ratios):
            raise InvalidInput(f"the config's compress_ratios is {brief(ratios)}; expected a list of 0, 4 and 128")
        layers = text.get("num_hidden_layers", 43)  # the list goes on into the prediction layers
        fields["layer_types"] = [_TYPE_OF_RATIO[ratio] for ratio in ratios][: layers if type(layers) is int else None]
    return fields


def _v4_ropes(text: Mapping[str, Any]) -> Any:
    """Only layers that pool are scaled, and YaRN puts no factor on their cos and sin."""
    given = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        return given
    if {"main", "compress"} <= given.keys():
        plain, pooled = given["main"], given["compress"]
    else:
        plain, pooled = {}, {"attention_factor": 1.0, **given, "rope_theta": text.get("compress_rope_theta", 1.6e5)}
    return {SLIDING: plain, _SPARSE: pooled, _HEAVY: pooled}


def _numbered(module: str) -> tuple[str, ...]:
    return tuple(f"{module}.{name}" for name in ("w1", "w3", "w2"))


def _v4_indexer(published: str, loaded: str) -> tuple[str, ...]:
    return f"attn.indexer.{published}", f"self_attn.compressor.indexer.{loaded}"


def _glm_fields(text: Mapping[str, Any]) -> dict[str, Any]:
    """Published configs nest the sizes of linear attention, and call the other layers full."""
    fields: dict[str, Any] = {"head_dim": None}  # written as 0, the size of the rotary part
    if isinstance(types := text.get("layer_types"), list):
        fields["layer_types"] = [INDEXED if kind == FULL else kind for kind in types]
    if (linear := text.get("linear_attn_config")) is None:
        return fields
    if not isinstance(linear, Mapping):
        raise InvalidInput(f"the config's linear_attn_config is {brief(linear)}; expected an object")
    fields |= {name: linear[key] for key, name in _GLM_LINEAR_FIELDS.items() if key in linear}
    if linear.get("safe_gate", True) and {**text, **fields}.get("linear_lower_bound") is None:
        fields["linear_lower_bound"] = -5.0
    return fields


FAMILIES = {
    "deepseek_v4": Family(
        sizes(129280, 4096, 43, 64, 1, 1048576, head_dim=512, q_lora_rank=1024, o_groups=8, o_lora_rank=1024)
        | window(128, rotary_dim=None, partial_rotary_factor=None, index_n_heads=64, index_head_dim=128, index_topk=512)
        | experts(256, 6, 2048, routed_scaling_factor=1.5, scoring_func="sqrtsoftplus", swiglu_limit=10.0)
        | {"compress_rates": _RATES, "index_pool_ratio": 4}
        | {"mlp_layer_types": None, "num_hash_layers": 3, "mlp_bias": False}
        | _STREAM_FIELDS,
        title="DeepSeek-V4",
        lacks=("embeddings as inputs",),
        fixed=RENORMALIZED | {"n_shared_experts": 1},
        assumes={"n_shared_experts": [1], "norm_topk_prob": [True]},
        spellings=ROUTED_COUNT | {"rotary_dim": ("qk_rope_head_dim",)},
        restated=_v4_fields,
        names=Names(
            published={".embed_tokens.": ".embed.", ".lm_head.": ".head."}
            | {".input_layernorm.": ".attn_norm.", ".post_attention_layernorm.": ".ffn_norm."},
            streams=_STREAMS | {"final_streams": ("hc_head_{}", "hc_head.hc_{}")},
            query=("attn.wq_b",),
            attention_output="attn.wo_b",
            sinks=("attn.attn_sink", "self_attn.sinks"),
            token_table=("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
            router=("ffn.gate", "mlp.gate"),
            selection_bias=("ffn.gate.bias", "mlp.gate.e_score_correction_bias"),
            experts=(_numbered("ffn.experts.{}"), STACKED_EXPERTS),
            shared=(_numbered("ffn.shared_experts"), network("mlp.shared_experts")),
        ),
        mixers=(SLIDING, _SPARSE, _HEAVY),
        layer_type=_v4_layer_type,
        streams="mixed",
        pools_rows=True,
        rope_layers="by_type",
        rope_pairing="adjacent",
        indexer=IndexerStyle(
            layer_types=(_SPARSE,),
            query=_v4_indexer("wq_b", "q_b_proj"),
            key=_v4_indexer("compressor.wkv", "kv_proj"),
            weights=_v4_indexer("weights_proj", "scorer.weights_proj"),
            key_norm=_v4_indexer("compressor.norm", "kv_norm"),
            key_norm_kind="rms",
            eps=None,
            pairing="adjacent",
            rotates_last=True,
            pooling="overlapping",
            gate=_v4_indexer("compressor.wgate", "gate_proj"),
            gate_bias=_v4_indexer("compressor.ape", "position_bias"),
        ),
        selection_bias=True,
    ),
    "glm5_next": Family(
        sizes(154880, 4096, 45, 64, 64, 1048576, rms_norm_eps=1e-5, layer_types=None, mlp_layer_types=None)
        | latents(1536, 512, 256, 0, 256)
        | experts(288, 8, 2048, n_shared_experts=1, intermediate_size=12288, swiglu_limit=10.0)
        | routing(2.5)
        | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_pool_ratio": 16}
        | {"indexer_types": None, "index_topk_pattern": None, "index_topk_freq": 1, "index_skip_topk_offset": 2}
        | {
            "linear_num_key_heads": 64,
            "linear_key_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "linear_lower_bound": -5.0,
        }
        | _STREAM_FIELDS,
        title="GLM-5.3-Flash",
        lacks=("`index_kpool_always_select_tail` turned off",),
        fixed=SIGMOID | {"first_k_dense_replace": 3, "position_embedding_type": None},
        assumes={"index_kpool_always_select_tail": [True], "qk_rope_head_dim": [0]},
        spellings=ROUTED_COUNT
        | {
            "index_pool_ratio": ("index_kpool",),
            "linear_num_key_heads": ("linear_num_heads",),
            "linear_key_head_dim": ("linear_head_dim",),
        },
        restated=_glm_fields,
        names=Names(streams=_STREAMS),
        has_vision_tower=True,
        mixers=(KDA, INDEXED),
        layer_type=lambda config, layer: INDEXED if layer % 4 == 3 else KDA,
        streams="mixed",
        latent=LatentStyle(eps=None),
        indexer=IndexerStyle(
            pairing=None,
            pooling="gated",
            gate=("self_attn.indexer.index_kpool_compress_gate",),
            gate_bias=("self_attn.indexer.index_kpool_compress_ape",),
        ),
        selection_bias=True,
        float32_router=True,
    ),
}
