"""Attention as a layer's mixer: which tensors go to which op."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hal
from hal.models._indexer_layers import rope_of
from hal.models._runner.handover import Handover
from hal.models._runner.indexer import indexer_of
from hal.models._runner.loader import Loader, Specs, widened

# Where checkpoints keep the static scales of an fp8 cache. `{}` is k or v; old files have one for both.
_CACHE_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_cache.scale", "attn.{0}_scale", "kv_scale")


class Attention:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        spec, shard, name = whole["qkv"], load.ranks.shard, f"{layer}.self_attn"
        heads, size = shard.heads(spec.attention.num_heads), spec.attention.head_dim
        heights, blocks = _projections(load, layer, spec)
        matrices = {module: load.checkpoint.matrix(module, rows, spec.hidden_size) for module, rows in heights.items()}
        vectors = {}
        if spec.qk_norm and load.family.names.qk_norms is None:
            vectors = dict.fromkeys(("q_norm", "k_norm"), torch.ones(size, device=load.backend.device))
        elif spec.qk_norm and load.family.names.qk_norms:
            shapes = spec.tensors()
            norms = zip(("q_norm", "k_norm"), load.family.names.qk_norms, strict=True)
            vectors = {norm: load.vector(f"{layer}.{module}.weight", *shapes[norm].shape) for norm, module in norms}
        self.query_gain = None
        if load.family.norms_after_rope and load.family.names.qk_norms:
            # Rotation keeps a head's RMS, so only the weights have to follow it, and in q . k both can go on q.
            self.query_gain = vectors["q_norm"].float() * vectors["k_norm"]
            vectors = {norm: torch.ones_like(weight) for norm, weight in vectors.items()}
        if spec.has_bias:
            biases = {module: _bias(load, module, rows) for module, rows in heights.items()}
            vectors["bias"] = torch.cat([biases[module][own.start : own.stop] for module, own in blocks])
        rows = [matrices[module].rows(own) for module, own in blocks]
        self.qkv = load.projection(f"{name}.qkv", specs["qkv"], rows, **vectors)

        sinks = None
        if spec.attention.has_sinks:
            stored_name = load.checkpoint.choose(layer, load.family.names.sinks)
            sinks = load.vector(stored_name, spec.attention.num_heads)[heads.start : heads.stop]
        scales = (
            cache_scales(load, name, spec.attention.num_kv_heads) if specs["attention"].cache_dtype == "fp8" else {}
        )
        self.attention: hal.Attention = load.backend.build(specs["attention"], sinks=sinks, **scales)
        output = f"{layer}.{load.family.names.attention_output}"
        self.output = load.output(output, specs["output"], whole["output"], widened(heads, spec.attention.value_size))
        self.value_scale = load.config.attention_value_scale
        self.indexer = indexer_of(load, layer, specs, whole, rope_of(spec)) if spec.attention.top_k else None
        self.softplus_gate = None
        if gate := whole.get("output_gate"):
            matrix = load.checkpoint.matrix(f"{name}.g_proj", gate.out_features, gate.in_features)
            own_rows = matrix.rows(widened(heads, gate.out_features // spec.attention.num_heads))
            self.softplus_gate = load.projection(f"{name}.gate", specs["output_gate"], [own_rows])
        self.gated = spec.output_gate

    def new_cache(self, num_blocks: int, num_slots: int) -> Any:
        cache = self.attention.new_cache(num_blocks)
        return cache if self.indexer is None else (cache, self.indexer.new_cache(num_blocks, num_slots))

    def __call__(self, x: Tensor, cache: Any, batch: hal.Batch, handover: Handover | None = None) -> Tensor:
        indices = None
        if self.indexer is not None:
            cache, index_cache = cache
            indices, span = self.indexer(x, x, index_cache, batch, handover), self.attention.spec.index_span
            if self.indexer.indexer.spec.expands:  # to tokens, of which attention needs only each group's first
                indices = indices[..., ::span] // span
        q, gate = self.qkv(x, cache, batch) if self.gated else (self.qkv(x, cache, batch), None)
        if self.query_gain is not None:
            q = (q * self.query_gain).to(q.dtype)
        out = self.attention(q, cache, batch, indices=indices)
        if self.value_scale is not None:
            out = out * self.value_scale
        if gate is not None:
            out = out * gate.sigmoid()
        if self.softplus_gate is not None:
            out = out * F.softplus(self.softplus_gate(x)).unflatten(1, (out.shape[1], -1))
        return self.output(out.flatten(1))


def _projections(load: Loader, layer: str, spec: hal.QKVSpec) -> tuple[dict[str, int], list[tuple[str, range]]]:
    """Each stored module's height, and this rank's blocks of rows in the op's order: q, k, v and any gate."""
    attention, shard, size = spec.attention, load.ranks.shard, spec.attention.head_dim
    own, own_kv = widened(shard.heads(attention.num_heads), size), widened(shard.kv_heads(attention.num_kv_heads), size)
    query = load.checkpoint.choose(layer, load.family.names.query)
    key, value, gate = (f"{layer}.self_attn.{of}_proj" for of in ("k", "v", "gate"))
    heights = {query: attention.num_heads * size, key: attention.num_kv_heads * size}
    values = []
    if not spec.keys_as_values:
        heights[value] = attention.num_kv_heads * attention.value_size
        values = [(value, widened(shard.kv_heads(attention.num_kv_heads), attention.value_size))]
    queries, gates = [(query, own)], []
    if load.family.output_gate == "apart":
        heights[gate] = heights[query]
        gates = [(gate, own)]
    elif load.family.output_gate == "in_query":  # stored head by head, each head's query followed by its gate
        heights[query] *= 2
        queries = [(query, range(2 * start, 2 * start + size)) for start in own[::size]]
        gates = [(query, range(rows.stop, rows.stop + size)) for _, rows in queries]
    blocks = [*queries, (key, own_kv), *values, *gates]
    if load.family.names.joined_qkv and load.checkpoint.holds(joined := f"{layer}.{load.family.names.joined_qkv}"):
        starts = dict(zip(heights, accumulate(heights.values(), initial=0), strict=False))
        moved = [(joined, range(starts[module] + rows.start, starts[module] + rows.stop)) for module, rows in blocks]
        return {joined: sum(heights.values())}, moved
    return heights, blocks


def cache_scales(load: Loader, attention: str, kv_heads: int) -> dict[str, Tensor]:
    """For this rank's KV heads. With none stored, they are 1."""
    stored, own, scales = load.checkpoint, load.ranks.shard.kv_heads(kv_heads), {}
    for spelling in _CACHE_SCALES:
        names = {f"{of}_scale": f"{attention}.{spelling.format(of)}" for of in "kv"}
        if not any(name in stored for name in names.values()):
            continue
        for role, name in names.items():
            scale = stored.floats(name, *stored.peek(name).shape).flatten()
            if len(scale) not in (1, kv_heads) or not (scale.isfinite() & (scale > 0)).all():
                raise hal.InvalidInput(f"{name} is {scale[:8].tolist()}; expected 1 or {kv_heads} positive scales")
            scales[role] = load.copy(scale.expand(kv_heads)[own.start : own.stop], torch.float32)
        break
    return scales


def _bias(load: Loader, module: str, rows: int) -> Tensor:
    if module.endswith(".gate_proj"):  # which never has one
        return torch.zeros(rows, dtype=load.dtype, device=load.backend.device)
    return load.vector(f"{module}.bias", rows)
