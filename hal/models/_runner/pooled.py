"""DeepSeek-V4's attention as a layer's mixer: which tensors go to which op."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.models._runner.handover import Handover
from hal.models._runner.indexer import indexer_of
from hal.models._runner.loader import Loader, Specs, widened
from hal.ops.rotation import Rotation

# What transformers calls the published modules and tensors in memory.
_LOADED_NAMES = {
    "wq_a": "q_a_proj",
    "q_norm": "q_a_norm",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "kv_norm": "kv_norm",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "compressor.wkv": "compressor.kv_proj",
    "compressor.wgate": "compressor.gate_proj",
    "compressor.ape": "compressor.position_bias",
    "compressor.norm": "compressor.kv_norm",
}


class PooledCache(NamedTuple):
    window: hal.LatentCache
    pooled: Any = None
    tail: Any = None
    index: Any = None


class PooledAttention:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        def module(name: str) -> str:
            resaved = ["attn.norm"] if name == "kv_norm" else []  # as transformers writes it back
            return load.checkpoint.choose(layer, [f"attn.{name}", f"self_attn.{_LOADED_NAMES[name]}", *resaved])

        config, matrix, spec = load.config, load.checkpoint.matrix, whole["window_qkv"]
        hidden, size, self.rank = config.hidden_size, spec.attention.latent_dim, whole["query_norm"].size
        heads = load.ranks.shard.heads(config.num_attention_heads)
        rows = [matrix(module("wq_a"), self.rank, hidden), matrix(module("wkv"), size, hidden)]
        self.input = load.projection(f"{layer}.window_input", specs["window_input"], rows)
        self.query_norm = load.norm(module("q_norm"), specs["query_norm"])
        query = matrix(module("wq_b"), config.num_attention_heads * size, self.rank).rows(widened(heads, size))
        self.query = load.projection(f"{layer}.query", specs["query"], [query])
        self.qkv = load.backend.build(specs["window_qkv"], kv_norm=load.vector(f"{module('kv_norm')}.weight", size))

        self.pooling: Any = None
        if pooling := specs.get("pooling"):
            rows = [matrix(module(f"compressor.{name}"), pooling.width, hidden) for name in ("wkv", "wgate")]
            self.pooling_input = load.projection(f"{layer}.pooling_input", specs["pooling_input"], rows)
            bias = load.vector(module("compressor.ape"), pooling.pool_ratio, pooling.width)
            norm = load.vector(f"{module('compressor.norm')}.weight", size)
            self.pooling = load.backend.build(pooling, bias=bias, norm=norm)
        self.indexer = indexer_of(load, layer, specs, whole, spec.rope) if "indexer" in specs else None
        sinks = load.vector(load.checkpoint.choose(layer, load.family.names.sinks), config.num_attention_heads)
        attention = specs["pooled_attention" if pooling else "window_attention"]
        self.attention: Any = load.backend.build(attention, sinks=sinks[heads.start : heads.stop])
        self.rotation = Rotation(spec.rope, size, load.backend.device, last=True)

        groups, rank = load.ranks.shard.kv_heads(config.o_groups), config.o_lora_rank
        width = whole["output_group_0"].in_features
        stored = matrix(module("wo_a"), config.o_groups * rank, width)
        self.groups = []
        for index, group in enumerate(groups):
            role, first = f"output_group_{index}", heads.start * size % width
            weight = stored.rows(range(rank), group * rank).columns(range(first, first + specs[role].in_features))
            self.groups.append(load.projection(f"{layer}.{role}", specs[role], [weight]))
        self.output = load.output(module("wo_b"), specs["output"], whole["output"], widened(groups, rank))

    def new_cache(self, num_blocks: int, num_slots: int) -> PooledCache:
        window = self.attention.new_cache(num_blocks)
        if self.pooling is None:
            return PooledCache(window)
        index = self.indexer and self.indexer.new_cache(num_blocks, num_slots)
        return PooledCache(
            window, self.attention.new_pooled_cache(num_blocks), self.pooling.new_state(num_slots), index
        )

    def commit(self, cache: PooledCache, batch: hal.Batch, accepted: Tensor) -> None:
        if self.pooling is not None:
            self.pooling.commit(cache.tail, batch, accepted)

    def __call__(
        self, x: Tensor, cache: PooledCache, batch: hal.Batch, handover: Handover | None = None, **marks: Tensor
    ) -> Tensor:
        """A layer with an indexer finds the step's marks in `handover`."""
        projected = self.input(x)
        latent = self.query_norm(projected[:, : self.rank])
        q = self.qkv(self.query(latent), cache.window, batch, kv=projected[:, self.rank :])
        if self.pooling is None:
            out = self.attention(q, cache.window, batch)
        else:
            values, gates = self.pooling_input(x).chunk(2, 1)
            cache.pooled.write(
                *self.pooling(values, gates, cache.tail, batch, **(handover.marks if handover else marks))
            )
            indices = self.indexer and self.indexer(x, latent, cache.index, batch, handover)
            out = self.attention(q, cache.window, cache.pooled, batch, indices=indices)
        # The rows are the values too, and they were rotated.
        parts = self.rotation(out, -batch.positions).flatten(1).chunk(len(self.groups), 1)
        return self.output(torch.cat([group(part) for group, part in zip(self.groups, parts, strict=True)], 1))
