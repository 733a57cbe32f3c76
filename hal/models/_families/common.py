"""The config fields, spellings and tensor names that many families share."""

import math
from typing import Any

from hal.models._family import STACKED_EXPERTS, Names

EITHER_COUNT = {"num_experts": ("num_experts", "num_local_experts")}
NO_DENSE_SIZE = EITHER_COUNT | {"moe_intermediate_size": ("intermediate_size",)}
ROUTED_COUNT = {"num_experts": ("n_routed_experts", "num_local_experts")}
SHARED_COUNT = {"n_shared_experts": ("num_shared_experts",)}
RENORMALIZED = {"norm_topk_prob": True}
# Of Mamba's time step: none, as a config's dict has it and as transformers saves it.
NO_STEP_LIMIT: list[Any] = [[0, math.inf], (0, math.inf), [0, {"__float__": "Infinity"}]]
SIGMOID = {"scoring_func": "sigmoid"}
MIXTRAL_NAMES = Names(
    router=("block_sparse_moe.gate", "mlp.gate"),
    selection_bias=("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"),
    experts=(tuple(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2")), STACKED_EXPERTS),
)


def sizes(
    vocab: int, hidden: int, layers: int, heads: int, kv_heads: int | None, positions: int, **others: Any
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
        "head_dim": None,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
        **others,
    }


def experts(count: int | None, top_k: int | None, size: int, **others: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": size, **others}


def routing(scale: float, groups: int = 1, top_groups: int = 1, renormalize: bool = True) -> dict[str, Any]:
    return {"routed_scaling_factor": scale, "n_group": groups, "topk_group": top_groups, "norm_topk_prob": renormalize}


def dense_layers(size: int) -> dict[str, Any]:
    return {"intermediate_size": size, "decoder_sparse_step": 1, "mlp_only_layers": None}


def window(size: int | None, **others: Any) -> dict[str, Any]:
    return {"sliding_window": size, "layer_types": None, **others}
