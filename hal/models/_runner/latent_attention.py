"""Latent attention as a layer's mixer: which tensors go to which op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import hal
from hal.models._latent_layers import query_temperature
from hal.models._runner.attention import cache_scales
from hal.models._runner.handover import Handover
from hal.models._runner.indexer import indexer_of
from hal.models._runner.loader import Loader, Rows, Specs, widened


class LatentAttention:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        assert load.family.latent
        style, spec, stored = load.family.latent, whole["latent_attention"], load.checkpoint
        name, heads = f"{layer}.{style.module}", load.ranks.shard.heads(spec.num_heads)
        matrices, vectors = _front_end(load, name, whole["latent_qkv"], heads)
        self.qkv = load.projections(f"{name}.qkv", specs["latent_qkv"], matrices, **vectors)
        self.returns_latent = whole["latent_qkv"].returns_query_latent
        self.temperature = query_temperature(load.config)
        self.indexer = indexer_of(load, layer, specs, whole, whole["latent_qkv"].rope) if spec.top_k else None

        # Kernels multiply by it from either side, which no quantised format serves, so it is widened.
        up = stored.matrix(f"{name}.kv_b_proj", *spec.tensors()["kv_up"].shape)
        tensors = {"kv_up": load.copy(up.rows(widened(heads, spec.head_dim + spec.value_dim)).floats(), load.dtype)}
        if spec.has_sinks:
            sinks = load.vector(stored.choose(layer, load.family.names.sinks), spec.num_heads)
            tensors["sinks"] = sinks[heads.start : heads.stop]
        if specs["latent_attention"].cache_dtype == "fp8" and (scales := cache_scales(load, name, 1)):
            tensors |= {f"{part}_scale": scales["k_scale"] for part in spec._widths}  # the row is the key
        self.attention: hal.LatentAttention = load.backend.build(specs["latent_attention"], **tensors)

        self.gate = None
        if gate := whole.get("output_gate"):
            matrix = stored.matrix(stored.choose(name, style.gate), gate.out_features, gate.in_features)
            own_rows = matrix.rows(widened(heads, gate.out_features // spec.num_heads))
            self.gate = load.projection(f"{name}.gate", specs["output_gate"], [own_rows])
        output = f"{layer}.{load.family.names.attention_output}"
        self.output = load.output(output, specs["output"], whole["output"], widened(heads, spec.value_dim))

    def new_cache(self, num_blocks: int, num_slots: int) -> Any:
        cache = self.attention.new_cache(num_blocks)
        return cache if self.indexer is None else (cache, self.indexer.new_cache(num_blocks, num_slots))

    def __call__(self, x: Tensor, cache: Any, batch: hal.Batch, handover: Handover | None = None) -> Tensor:
        cache, index_cache = (cache, None) if self.indexer is None else cache
        q, latent = self.qkv(x, cache, batch) if self.returns_latent else (self.qkv(x, cache, batch), None)
        indices = None if self.indexer is None else self.indexer(x, latent, index_cache, batch, handover)
        if self.temperature:
            q = (q * self.temperature.factors(batch.positions)[:, None, None]).to(q.dtype)
        out = self.attention(q, cache, batch, indices=indices)
        if self.gate is not None:
            out = out * self.gate(x).sigmoid().unflatten(1, (out.shape[1], -1))
        return self.output(out.flatten(1))


def _front_end(
    load: Loader, name: str, spec: hal.LatentQKVSpec, heads: range
) -> tuple[dict[str, Rows], dict[str, Tensor]]:
    """This rank's matrices, and its vectors. `spec` is the whole model's."""
    matrix, attention, rank = load.checkpoint.matrix, spec.attention, spec.query_rank
    (query_width, row_width), own = spec.widths, widened(heads, attention.query_dim)
    row = matrix(f"{name}.kv_a_proj_with_mqa", row_width, spec.hidden_size)
    vectors = {"kv_norm": load.vector(f"{name}.kv_a_layernorm.weight", attention.latent_dim)}
    matrices: dict[str, Rows]
    if rank:
        up = matrix(f"{name}.q_b_proj", attention.num_heads * attention.query_dim, rank)
        matrices = {"weight": [matrix(f"{name}.q_a_proj", rank, spec.hidden_size), row], "q_up": [up.rows(own)]}
        vectors["q_norm"] = load.vector(f"{name}.q_a_layernorm.weight", rank)
    else:
        matrices = {"weight": [matrix(f"{name}.q_proj", query_width, spec.hidden_size).rows(own), row]}
    if spec.has_bias:
        row_bias = load.vector(f"{name}.kv_a_proj_with_mqa.bias", row_width)
        query_bias = load.vector(f"{name}.q_a_proj.bias", rank) if rank else row_bias.new_zeros(len(own))
        vectors["bias"] = torch.cat([query_bias, row_bias])
    return matrices, vectors
