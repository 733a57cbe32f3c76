"""The specs of a layer's latent attention, for one rank."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hal import InvalidInput, LatentAttentionSpec, LatentQKVSpec, QueryTemperature, RopeSpec
from hal.models._config import Config, RopeParameters
from hal.models._indexer_layers import indexer_layer, indexer_spec
from hal.models._rope import rope_gaps, rope_spec

if TYPE_CHECKING:
    from hal.models._layer_plan import LayerPlan
    from hal.models._layers import LayerBuilder, Specs


def latent_layer(builder: LayerBuilder, plan: LayerPlan) -> Specs:
    """Ranks divide the heads. Each holds the whole cache, and the projections down to the latents."""
    config, style = builder.config, builder.config.family.latent
    assert style
    if config.num_key_value_heads not in (None, config.num_attention_heads):
        return builder._gap("latent attention whose num_key_value_heads is not its num_attention_heads")
    if plan.indexer and not config.q_lora_rank:
        raise InvalidInput("the config's q_lora_rank is null; expected a size, as the indexer reads the query latent")
    heads = len(builder.shard.heads(config.num_attention_heads))
    attention = LatentAttentionSpec(
        num_heads=heads,
        latent_dim=config.kv_lora_rank,
        rotary_dim=config.qk_rope_head_dim,
        dtype=builder.dtype,
        head_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim or config.qk_nope_head_dim,
        block_size=builder.block_size,
        scale=_scale(config, plan.rope),
        has_sinks=config.family.sinks,
        top_k=indexer_spec(builder).num_indices if plan.indexer else None,
        cache_dtype=builder.cache_dtype,
        **builder.common,
    )
    # The ranks' outputs are summed, so only the first one adds the bias.
    has_bias = config.attention_bias and config.family.output_bias and builder.shard.tp_rank == 0
    output = builder._output(heads * attention.output_dim, plan.quants.attention_output, has_bias)

    rope = None
    if plan.rope and attention.rotary_dim:
        given = _for_rotary_part(config, plan.rope)
        if gaps := rope_gaps(config, given, attention.rotary_dim):
            return builder._gap(*gaps) | {"latent_attention": attention, "output": output}
        rope = _rope(builder, given)
    query_rows = heads * attention.query_dim
    cuts = [config.q_lora_rank or query_rows, *([query_rows] if builder.shard.tp_size > 1 else [])]
    qkv = LatentQKVSpec(
        attention=attention,
        hidden_size=config.hidden_size,
        query_rank=config.q_lora_rank,
        rope=rope,
        eps=config.rms_norm_eps if style.eps is None else style.eps,
        has_bias=config.attention_bias,
        quant=builder._joined(plan.quants.qkv, *cuts),
        returns_query_latent=plan.indexer == "own",
        deinterleaved=None,
        **builder.common,
    )
    specs: Specs = {"latent_qkv": qkv} | indexer_layer(builder, plan, config.q_lora_rank or 0, rope)
    specs["latent_attention"] = attention
    if style.gate and config.mla_use_output_gate:
        width = heads if style.gate_per_head else output.in_features
        specs["output_gate"] = builder.linear(
            config.hidden_size, width, builder._joined(plan.quants.output_gate, width)
        )
    return specs | {"output": output}


def query_temperature(config: Config) -> QueryTemperature | None:
    """Mistral 4's factor on queries, which grows with their position."""
    given, style = config.rope_parameters, config.family.latent
    if not (style and style.has_temperature and given.llama_4_scaling_beta):
        return None
    period = given.original_max_position_embeddings or config.max_position_embeddings
    return QueryTemperature(strength=given.llama_4_scaling_beta, period=period)


def _scale(config: Config, given: RopeParameters | None) -> float:
    """YaRN's factor on cos and sin reaches only the rotary part, so these models put theirs on the whole score."""
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if not (given and given.mscale_all_dim) or (given.rope_type or given.type or "default") == "default":
        return scale
    if given.factor is None:
        raise InvalidInput("the config's RoPE scaling has mscale_all_dim, and its factor is missing")
    return scale * (1 + 0.1 * given.mscale_all_dim * math.log(max(given.factor, 1.0))) ** 2


def _for_rotary_part(config: Config, given: RopeParameters) -> RopeParameters:
    """Some configs give the rotary part as a share of the whole head."""
    share = config.qk_rope_head_dim / (config.qk_nope_head_dim + config.qk_rope_head_dim)
    is_whole_part = math.isclose(given.partial_rotary_factor or config.partial_rotary_factor or share, share)
    return given.model_copy(update={"partial_rotary_factor": 1.0}) if is_whole_part else given


def _rope(builder: LayerBuilder, given: RopeParameters) -> RopeSpec:
    config = builder.config
    rope = rope_spec(config, given, config.qk_rope_head_dim, builder.max_position)
    pairing = "adjacent" if config.rope_interleave else "half"
    return rope.model_copy(update={"rotary_dim": config.qk_rope_head_dim, "pairing": pairing})
