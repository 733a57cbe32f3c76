"""The specs of a layer's indexer, for one rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from hal import IndexerSpec, InvalidInput, PoolingSpec, QKVSpec, RopeSpec
from hal.models._family import IndexerStyle

if TYPE_CHECKING:
    from hal.models._layer_plan import LayerPlan
    from hal.models._layers import LayerBuilder, Specs


def indexer_spec(builder: LayerBuilder) -> IndexerSpec:
    """Every rank holds the whole indexer, and so chooses alike. Heads that each choose go with their KV heads."""
    config, style = builder.config, _style(builder)
    expands = style.pooling in ("mean", "gated")  # after overlapping pooling, attention reads pooled rows too
    budget_ratio = config.index_pool_ratio if expands else 1
    if config.index_topk < budget_ratio:
        raise InvalidInput(f"the config's indexer keeps {config.index_topk} tokens; expected a group, {budget_ratio}")
    top_k = config.index_topk // budget_ratio
    return IndexerSpec(
        num_heads=len(builder.shard.kv_heads(config.index_n_heads)) if style.per_head else config.index_n_heads,
        head_dim=config.index_head_dim,
        top_k=top_k,
        dtype=builder.dtype,
        block_size=builder.block_size,
        pool_ratio=config.index_pool_ratio,
        group_size=config.index_block_size,
        local_groups=config.index_local_blocks,
        per_head=style.per_head,
        expands=expands,
        **builder.common,
    )


def indexer_layer(builder: LayerBuilder, plan: LayerPlan, query_size: int, rope: RopeSpec | None) -> Specs:
    """Nothing for a layer that shares an earlier one's indices. `rope` is the attention's, with its rotary_dim set."""
    if plan.indexer != "own":
        return {}
    config, style, indexer = builder.config, _style(builder), indexer_spec(builder)
    hidden, size, quants = config.hidden_size, indexer.head_dim, plan.quants
    if style.pairing and rope and (rope.rotary_dim or 0) > size:
        raise InvalidInput(f"the config's index heads are {size} wide; expected at least RoPE's {rope.rotary_dim}")
    eps = config.rms_norm_eps if style.eps is None else style.eps
    offset = 0.0 if style.key_norm_kind == "layer" else config.family.norm_offset
    norm = builder.norm().replace(size=size, eps=eps, offset=offset, input_scale=1.0)
    width = 2 * size if style.pooling == "overlapping" else size

    specs: Specs = {"index_query": builder.linear(query_size, indexer.num_heads * size, quants.index_query)}
    if style.query_norm:
        specs["index_query_norm"] = norm
    specs["index_key"] = builder.linear(hidden, width, quants.index_key)
    if style.pooling != "overlapping":
        specs["index_key_norm"] = norm
    if style.pooling:
        pooling = PoolingSpec(
            head_dim=size,
            pool_ratio=indexer.pool_ratio,
            dtype=builder.dtype,
            gated=style.pooling != "mean",
            **builder.state_options,
            **builder.common,
        )
        if pooling.gated:
            specs["index_gate"] = builder.linear(hidden, width, None)
        if style.pooling == "overlapping":
            turned = {"rope": index_rope(style, rope), "rotates_last": style.rotates_last}
            pooling = pooling.replace(overlap=True, normed=True, eps=eps, **turned)
        specs["index_pooling"] = pooling
        if style.pooling == "mean" and rope:
            specs["index_positions"] = pooling.replace(head_dim=len(rope.sections or [0]), dtype=torch.float32)
    if style.weights:  # few rows, and they decide near-ties: never quantised or narrowed
        specs["index_weights"] = builder.linear(hidden, indexer.num_heads, None).replace(dtype=torch.float32)
    return specs | {"indexer": indexer}


def chosen_keys(builder: LayerBuilder, all_kv_heads: int) -> dict[str, Any]:
    """The fields of an `AttentionSpec` that takes this indexer's choice, as one index for each group of tokens."""
    indexer, index_heads = indexer_spec(builder), builder.config.index_n_heads
    if indexer.per_head and index_heads != all_kv_heads:
        raise InvalidInput(
            f"the config has {index_heads} index heads; expected one for each of {all_kv_heads} KV heads"
        )
    span = indexer.tokens_per_candidate
    return {"top_k": -(-indexer.num_indices // span) if indexer.expands else indexer.top_k, "index_span": span}


def rope_of(qkv: QKVSpec) -> RopeSpec | None:
    """With its rotary_dim set, for index heads of another size."""
    return qkv.rope and qkv.rope.model_copy(update={"rotary_dim": qkv.rope.rotary_dim or qkv.attention.head_dim})


def index_rope(style: IndexerStyle, rope: RopeSpec | None) -> RopeSpec | None:
    return rope.model_copy(update={"pairing": style.pairing}) if rope and style.pairing else None


def _style(builder: LayerBuilder) -> IndexerStyle:
    assert builder.config.family.indexer
    return builder.config.family.indexer
