"""The gated delta net as a layer's mixer, and the layouts in which checkpoints store its projections."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import hal
from hal.models._runner.loader import Loader, Specs, widened
from hal.models._runner.recurrent import RecurrentMixer
from hal.models._stored_quant.matrix import StoredMatrix


class DeltaNet(RecurrentMixer):
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        spec, name, shard = whole["deltanet"], f"{layer}.linear_attn", load.ranks.shard
        heads = shard.heads(spec.num_value_heads)
        keys, values = widened(shard.heads(spec.num_key_heads), spec.key_dim), widened(heads, spec.value_dim)

        def per_head(vector: str) -> Tensor:
            return load.vector(f"{name}.{vector}", spec.num_value_heads)[heads.start : heads.stop]

        rows = _projections(load, name, spec, whole["output"].out_features)
        self.input = load.projection(f"{name}.input", specs["delta_input"], [b for of in "qkvz" for b in rows[of]])
        gates = [StoredMatrix.of_floats(block.floats()) for of in "ab" for block in rows[of]]
        self.gates = load.projection(f"{name}.gates", specs["delta_gates"], gates)
        conv = load.vector(f"{name}.conv1d.weight", sum(spec.widths), 1, spec.conv_size)[:, 0].split(list(spec.widths))
        own_conv = [part[own.start : own.stop] for part, own in zip(conv, (keys, keys, values), strict=True)]
        self.op = load.backend.build(
            specs["deltanet"], conv_weight=torch.cat(own_conv), a_log=per_head("A_log"), dt_bias=per_head("dt_bias")
        )
        self.norm = load.norm(load.checkpoint.choose(layer, load.family.names.delta_norm), specs["delta_norm"])
        self.output = load.output(f"{name}.out_proj", specs["output"], whole["output"], values)
        self.widths = [2 * len(keys) + len(values), len(values)]

    def __call__(self, x: Tensor, state: Any, batch: hal.Batch, **marks: Tensor) -> Tensor:
        qkv, z = self.input(x).split(self.widths, 1)
        a, b = self.gates(x).chunk(2, 1)
        mixed = self.op(qkv, a, b, state, batch, **marks)
        return self.output(self.norm(mixed, gate=z.unflatten(1, mixed.shape[1:])).flatten(1))


def _projections(load: Loader, name: str, spec: hal.DeltaNetSpec, hidden: int) -> dict[str, list[StoredMatrix]]:
    """This rank's blocks of rows for each of q, k, v, z, b and a."""
    key_width, _, value_width = spec.widths
    heights = (
        dict.fromkeys("qk", key_width) | dict.fromkeys("vz", value_width) | dict.fromkeys("ba", spec.num_value_heads)
    )
    # By module, the parts that it holds. Qwen3-Next stores them in groups, one for each key head.
    grouped = load.checkpoint.holds(f"{name}.in_proj_qkvz")
    if grouped:
        modules = {"in_proj_qkvz": "qkvz", "in_proj_ba": "ba"}
    elif load.checkpoint.holds(f"{name}.in_proj"):
        modules = {"in_proj": "qkvzba"}
    else:
        modules = {"in_proj_qkv": "qkv", "in_proj_z": "z", "in_proj_b": "b", "in_proj_a": "a"}

    groups, own = spec.num_key_heads, load.ranks.shard.heads(spec.num_key_heads)
    rows = {}
    for module, parts in modules.items():
        starts = list(accumulate((heights[part] for part in parts), initial=0))
        matrix = load.checkpoint.matrix(f"{name}.{module}", starts[-1], hidden)
        for part, start in zip(parts, starts, strict=False):
            size = heights[part] // groups
            if grouped:
                rows[part] = [matrix.rows(range(size), (group * starts[-1] + start) // groups) for group in own]
            else:
                rows[part] = [matrix.rows(widened(own, size), start)]
    return rows
