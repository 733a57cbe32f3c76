"""Attention as a layer's mixer: which tensors go to which op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import hal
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
        if spec.qk_norm:
            shapes = spec.tensors()
            vectors = {norm: load.vector(f"{name}.{norm}.weight", *shapes[norm].shape) for norm in ("q_norm", "k_norm")}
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
            _cache_scales(load, name, spec.attention.num_kv_heads) if specs["attention"].cache_dtype == "fp8" else {}
        )
        self.attention: hal.Attention = load.backend.build(specs["attention"], sinks=sinks, **scales)
        self.output = load.output(f"{name}.o_proj", specs["output"], whole["output"], widened(heads, size))
        self.gated = spec.output_gate

    def new_cache(self, num_blocks: int, num_slots: int) -> hal.KVCache:
        return self.attention.new_cache(num_blocks)

    def __call__(self, x: Tensor, cache: Any, batch: hal.Batch) -> Tensor:
        if not self.gated:
            return self.output(self.attention(self.qkv(x, cache, batch), cache, batch).flatten(1))
        q, gate = self.qkv(x, cache, batch)
        return self.output((self.attention(q, cache, batch) * gate.sigmoid()).flatten(1))


def _projections(load: Loader, layer: str, spec: hal.QKVSpec) -> tuple[dict[str, int], list[tuple[str, range]]]:
    """Each stored module's height, and this rank's blocks of rows in the op's order: q, k, v and any gate."""
    attention, shard, size = spec.attention, load.ranks.shard, spec.attention.head_dim
    own, own_kv = widened(shard.heads(attention.num_heads), size), widened(shard.kv_heads(attention.num_kv_heads), size)
    query = load.checkpoint.choose(layer, load.family.names.query)
    key, value, gate = (f"{layer}.self_attn.{of}_proj" for of in ("k", "v", "gate"))
    heights = {query: attention.num_heads * size} | dict.fromkeys((key, value), attention.num_kv_heads * size)
    queries, gates = [(query, own)], []
    if load.family.output_gate == "apart":
        heights[gate] = heights[query]
        gates = [(gate, own)]
    elif load.family.output_gate == "in_query":  # stored head by head, each head's query followed by its gate
        heights[query] *= 2
        queries = [(query, range(2 * start, 2 * start + size)) for start in own[::size]]
        gates = [(query, range(rows.stop, rows.stop + size)) for _, rows in queries]
    return heights, [*queries, (key, own_kv), (value, own_kv), *gates]


def _cache_scales(load: Loader, attention: str, kv_heads: int) -> dict[str, Tensor]:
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
