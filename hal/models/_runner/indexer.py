"""The part of a mixer that chooses its keys: projections, norms, pooling, rotation, the store and the choice."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.models._indexer_layers import index_rope
from hal.models._runner.handover import Handover
from hal.models._runner.history import Marks
from hal.models._runner.loader import Loader, Specs, widened
from hal.models._stored_quant.matrix import StoredMatrix
from hal.ops.portable_math import tokens_seen
from hal.ops.rotation import Rotation


class IndexCache(NamedTuple):
    keys: hal.IndexerCache
    tail: Any  # of the unfinished group, where keys are pooled
    positions: Any  # likewise


class Indexer:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs, rope: hal.RopeSpec | None) -> None:
        assert load.family.indexer
        style, spec, stored = load.family.indexer, whole["indexer"], load.checkpoint
        self.pools_first = style.pooling == "mean"

        def module(names: tuple[str, ...]) -> str:
            return stored.choose(layer, names)

        def unquantised(role: str, names: tuple[str, ...]) -> Any:
            if role not in specs:
                return None
            linear = specs[role]
            weight = stored.matrix(module(names), linear.out_features, linear.in_features).floats()
            return load.backend.build(linear, weight=load.copy(weight, linear.dtype))

        def norm(role: str, names: tuple[str, ...]) -> hal.Norm | None:
            return load.norm(module(names), specs[role]) if role in specs else None

        query, key = _projections(load, module(style.query), module(style.key), whole)
        if style.per_head:
            query = query.rows(widened(load.ranks.shard.kv_heads(spec.num_heads), spec.head_dim))
        self.query = load.projection(f"{layer}.index_query", specs["index_query"], [query])
        self.key = load.projection(f"{layer}.index_key", specs["index_key"], [key])
        self.weights, self.gate = unquantised("index_weights", style.weights), unquantised("index_gate", style.gate)
        self.query_norm = norm("index_query_norm", style.query_norm)
        self.key_norm: Any = (
            load.layer_norm(module(style.key_norm), specs["index_key_norm"], has_bias=True)
            if style.key_norm_kind == "layer"
            else norm("index_key_norm", style.key_norm)
        )

        self.pooling: Any = None
        if pooling := specs.get("index_pooling"):
            vectors = {}
            if pooling.gated:
                vectors["bias"] = load.vector(module(style.gate_bias), pooling.pool_ratio, pooling.width)
            if pooling.normed:
                vectors["norm"] = load.vector(f"{module(style.key_norm)}.weight", spec.head_dim)
            self.pooling = load.backend.build(pooling, **vectors)
        self.positions: Any = load.backend.build(specs["index_positions"]) if "index_positions" in specs else None
        rope = index_rope(style, rope)
        self.rotation = rope and Rotation(rope, spec.head_dim, load.backend.device, last=style.rotates_last)
        self.indexer: hal.Indexer = load.backend.build(specs["indexer"])

    def new_cache(self, num_blocks: int, num_slots: int) -> IndexCache:
        tails = (op and op.new_state(num_slots) for op in (self.pooling, self.positions))
        return IndexCache(self.indexer.new_cache(num_blocks), *tails)

    def __call__(self, x: Tensor, source: Tensor, cache: IndexCache, batch: hal.Batch, handover: Handover) -> Tensor:
        """Keys and weights come from x, and queries from `source`, which is x or latent attention's query latent."""
        cache.keys.write(*self._keys(x, cache, batch, handover.marks))
        q = self.query(source).unflatten(1, (-1, self.indexer.spec.head_dim))
        q = self._rotated(self.query_norm(q) if self.query_norm else q, batch.positions)
        weights = self.weights(x.float()) if self.weights else None
        handover.indices = self.indexer(q, weights, cache.keys, batch)
        return handover.indices

    def _keys(self, x: Tensor, cache: IndexCache, batch: hal.Batch, marks: Marks) -> tuple[Tensor, Tensor]:
        """The new keys, and their slots."""
        k = self.key(x)
        if self.pooling is None:
            return self._rotated(self._normed(k), batch.positions), batch.slots
        if not self.pools_first:  # any rotation is the pooling's
            return self.pooling(self._normed(k), self.gate(x), cache.tail, batch, **marks)
        k, slots = self.pooling(k, None, cache.tail, batch, **marks)
        positions = self._first_positions(cache, batch, marks) if self.positions else batch.positions
        return self._rotated(self._normed(k), positions), slots

    def _normed(self, k: Tensor) -> Tensor:
        return self.key_norm(k) if self.key_norm else k

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.rotation(x, positions) if self.rotation else x

    def _first_positions(self, cache: IndexCache, batch: hal.Batch, marks: Marks) -> Tensor:
        """[axes, T]: for a token that ends a group, those of the group's first token.

        An earlier step may have had it, and with M-RoPE they do not follow from the last token's. So they are pooled
        too, as a mean in which the other tokens count as 0.
        """
        ratio, axes = self.positions.spec.pool_ratio, self.positions.spec.head_dim
        starts_group = (tokens_seen(batch)[1] - 1) % ratio == 0
        positions = torch.where(starts_group, batch.positions.expand(axes, -1), 0).T.float()
        means, _ = self.positions(positions, None, cache.positions, batch, **marks)
        return (means * ratio).round().long().T


class SharedIndexer:
    """In a layer that attends to the keys that an earlier layer chose."""

    def new_cache(self, num_blocks: int, num_slots: int) -> None:
        return None

    def __call__(self, x: Tensor, source: Tensor, cache: None, batch: hal.Batch, handover: Handover) -> Tensor:
        assert handover.indices is not None
        return handover.indices


def indexer_of(load: Loader, layer: str, specs: Specs, whole: Specs, rope: hal.RopeSpec | None) -> Any:
    """For a layer whose attention takes indices. `rope` is the attention's, with its rotary_dim set."""
    return Indexer(load, layer, specs, whole, rope) if "indexer" in specs else SharedIndexer()


def _projections(load: Loader, query: str, key: str, whole: Specs) -> tuple[StoredMatrix, StoredMatrix]:
    """The matrices of queries and keys, which one module may hold in that order."""
    (queries, query_size), (keys, hidden) = (
        (whole[role].out_features, whole[role].in_features) for role in ("index_query", "index_key")
    )
    if query != key:
        return load.checkpoint.matrix(query, queries, query_size), load.checkpoint.matrix(key, keys, hidden)
    joined = load.checkpoint.matrix(query, queries + keys, hidden)
    return joined.rows(range(queries)), joined.rows(range(keys), queries)
