"""The specs of DeepSeek-V4's attention, for one rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hal import InvalidInput, LatentAttentionSpec, LatentQKVSpec, PooledAttentionSpec, PoolingSpec
from hal.models._indexer_layers import indexer_layer, indexer_spec
from hal.models._rope import rope_gaps, rope_spec

if TYPE_CHECKING:
    from hal.models._layer_plan import LayerPlan
    from hal.models._layers import LayerBuilder, Specs


def pooled_layer(builder: LayerBuilder, plan: LayerPlan) -> Specs:
    """A sliding layer sees only its window. The others see pooled rows too: those that an indexer chooses, or all."""
    config, size, rank = builder.config, builder.config.head_dim, builder.config.q_lora_rank
    if not (size and rank and config.sliding_window):
        raise InvalidInput("the config lacks one of head_dim, q_lora_rank and sliding_window; expected all three")
    assert plan.rope
    if gaps := rope_gaps(config, plan.rope, size):
        return builder._gap(*gaps)
    rope = rope_spec(config, plan.rope, size, builder.max_position)
    rope = rope.model_copy(update={"rotary_dim": rope.rotary_dim or size})
    heads = len(builder.shard.heads(config.num_attention_heads))
    rows: dict[str, Any] = {"num_heads": heads, "latent_dim": size, "dtype": builder.dtype, **builder.common}
    rows |= {"window": config.sliding_window, "block_size": builder.block_size, "cache_dtype": builder.cache_dtype}
    window = LatentAttentionSpec(**rows, rotary_dim=0, has_sinks=True)
    qkv = LatentQKVSpec(
        attention=window, hidden_size=config.hidden_size, rope=rope, eps=config.rms_norm_eps, **builder.common
    )
    specs: Specs = {
        "window_input": builder.linear(config.hidden_size, rank + size, builder._joined(plan.quants.qkv, rank)),
        "query_norm": builder.norm().replace(size=rank),
        "query": builder.linear(rank, heads * size, builder._joined(plan.quants.qkv, heads * size)),
        "window_qkv": qkv.replace(projected=True, query_norm=True),
    }
    if (ratio := config.compress_rates.get(plan.mixer)) is None:
        return specs | {"window_attention": window} | _output(builder, plan, heads * size)

    pooling = PoolingSpec(
        head_dim=size, pool_ratio=ratio, dtype=builder.dtype, overlap=plan.indexer is not None, **builder.common
    )
    pooling = pooling.replace(
        normed=True, eps=config.rms_norm_eps, rope=rope, rotates_last=True, **builder.state_options
    )
    # What is pooled is stored in float, even in a quantised checkpoint.
    specs |= {"pooling_input": builder.linear(config.hidden_size, 2 * pooling.width, None), "pooling": pooling}
    specs |= indexer_layer(builder, plan._replace(quants=plan.quants._replace(index_key=None)), rank, rope)
    top_k = indexer_spec(builder).num_indices if plan.indexer else None
    specs["pooled_attention"] = PooledAttentionSpec(**rows, pool_ratio=ratio, top_k=top_k, has_sinks=True)
    return specs | _output(builder, plan, heads * size)


def _output(builder: LayerBuilder, plan: LayerPlan, width: int) -> Specs:
    """Each group of heads has a matrix to a low rank. With more ranks than groups, neighbours share one's columns."""
    config, ranks, quant = builder.config, builder.shard.tp_size, plan.quants.attention_output
    if config.num_attention_heads % config.o_groups:
        raise InvalidInput(
            f"the config's o_groups is {config.o_groups}; expected a divisor of its {config.num_attention_heads} heads"
        )
    if config.o_groups % ranks and ranks % config.o_groups:
        raise InvalidInput(f"tp_size is {ranks}; expected a divisor or multiple of the {config.o_groups} output groups")
    groups = max(config.o_groups // ranks, 1)
    group = builder.linear(width // groups, config.o_lora_rank, builder._joined(quant, config.o_lora_rank))
    specs: Specs = {f"output_group_{index}": group for index in range(groups)}
    return specs | {"output": builder._output(groups * config.o_lora_rank, quant)}
