"""Families with Mamba-2 or Kimi delta attention in most layers."""

from collections.abc import Mapping
from typing import Any

from hal import InvalidInput
from hal.core.files import brief
from hal.models._families.common import NO_STEP_LIMIT, ROUTED_COUNT, SIGMOID, experts, routing, sizes
from hal.models._family import FULL, MAMBA, NONE, Family, Names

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


FAMILIES = {
    "nemotron_h": Family(
        sizes(131072, 4096, 4, 32, 8, 4096, head_dim=128, rms_norm_eps=1e-5, hidden_act="relu2", conv_act="silu")
        | experts(8, 2, 7688, shared_expert_intermediate_size=7688, moe_latent_size=None)
        | routing(1.0)
        | {"layer_types": None, "mlp_layer_types": None, "intermediate_size": 21504, "mlp_bias": False}
        | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_n_groups": 8, "mamba_d_state": 128}
        | {"linear_conv_kernel_dim": 4, "mamba_conv_bias": True},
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
