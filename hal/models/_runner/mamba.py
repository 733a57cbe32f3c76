"""Mamba-2 as a layer's mixer."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hal
from hal.models._runner.loader import Loader, Specs, widened
from hal.models._runner.recurrent import RecurrentMixer


class Mamba(RecurrentMixer):
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        spec, name, shard = whole["mamba2"], f"{layer}.{load.family.names.mamba}", load.ranks.shard
        (width, key_width, _), channels = spec.widths, sum(spec.widths)
        heads, groups = shard.heads(spec.num_heads), shard.kv_heads(spec.num_groups)
        own, keys = widened(heads, spec.head_dim), widened(groups, spec.state_size)
        # This rank's channels of x, B and C, each with where that part starts.
        convolved = [(own, 0), (keys, width), (keys, width + key_width)]

        def own_channels(tensor: Tensor) -> Tensor:
            return torch.cat([tensor[start + part.start : start + part.stop] for part, start in convolved])

        def per_head(vector: str) -> Tensor:
            return load.vector(f"{name}.{vector}", spec.num_heads)[heads.start : heads.stop]

        stored = whole["mamba_input"]
        matrix = load.checkpoint.matrix(f"{name}.in_proj", stored.out_features, stored.in_features)
        rows = [matrix.rows(own), *(matrix.rows(part, width + start) for part, start in convolved)]
        rows.append(matrix.rows(heads, width + channels))
        self.input = load.projection(f"{name}.input", specs["mamba_input"], rows)
        self.widths = [len(own), len(own) + 2 * len(keys), len(heads)]

        weight = load.vector(f"{name}.conv1d.weight", channels, 1, spec.conv_size)[:, 0]
        has_bias = load.config.mamba_conv_bias
        bias = load.vector(f"{name}.conv1d.bias", channels) if has_bias else weight.new_zeros(channels)
        self.op = load.backend.build(
            specs["mamba2"],
            conv_weight=own_channels(weight),
            conv_bias=own_channels(bias),
            a_log=per_head("A_log"),
            dt_bias=per_head("dt_bias"),
            skip=per_head("D"),
        )
        gains = load.vector(f"{name}.norm.weight", width)[own.start : own.stop]
        if "mamba_norm" in specs:
            self.norm: Any = load.backend.build(specs["mamba_norm"], weight=gains)
        else:
            self.norm = _NormAcrossRanks(load, gains, groups.start, whole["mamba_norm"])
        self.output = load.output(f"{name}.out_proj", specs["output"], whole["output"], own)

    def __call__(self, x: Tensor, state: Any, batch: hal.Batch, **marks: Tensor) -> Tensor:
        z, xbc, dt = self.input(x).split(self.widths, 1)
        return self.output(self.norm(self.op(xbc, dt, state, batch, **marks).flatten(1), gate=z))


class _NormAcrossRanks:
    """The gated norm, where this rank holds only a part of one group."""

    def __init__(self, load: Loader, weight: Tensor, group: int, whole: hal.NormSpec) -> None:
        self.weight, self.group, self.spec, self.ranks = weight.float(), group, whole, load.ranks

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        gated, groups = x.float() * F.silu(gate.float()), self.spec.num_groups
        squares = gated.new_zeros(len(x), groups)
        squares[:, self.group] = gated.square().sum(1)
        mean = self.ranks.sum(squares)[:, self.group, None] * (groups / self.spec.size)
        return (gated * torch.rsqrt(mean + self.spec.eps) * self.weight).to(x.dtype)
