"""The residual between a model's branches: one row for each token, or several streams."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hal
from hal.models._runner.depth_attention import BlockSums, DepthAttention
from hal.models._runner.loader import Loader, Specs


class Streams(NamedTuple):
    values: Tensor  # [T, streams, hidden]
    gains: Tensor  # with which the running branch's output is to be added


Residual = Tensor | Streams | BlockSums | None  # None before the first branch
Connection = Callable[[Tensor, Any], tuple[Tensor, Residual]]


def add_and_norm(
    norm: hal.Norm | None, x: Tensor, residual: Any, streams: Connection | None = None
) -> tuple[Tensor, Residual]:
    """From the last branch's output, the next one's input and the new residual."""
    if streams is not None:
        x, residual = streams(x, residual)
        return x if norm is None else norm(x), residual
    if norm is not None:
        return (norm(x), x) if residual is None else norm(x, residual=residual)
    total = x if residual is None else x + residual
    return total, total


def load_streams(load: Loader, prefix: str, specs: Specs, role: str) -> Connection | None:
    """`prefix` is a layer's name with its dot, or empty. None for a model with one stream."""
    if block_size := load.config.attn_res_block_size:
        return DepthAttention(load, prefix, role, block_size)
    if role in specs:
        return HyperConnection(load, prefix, specs[role], role)
    return GatedConnection(load, prefix, specs, role) if f"{role}_down" in specs else None


class HyperConnection:
    def __init__(self, load: Loader, prefix: str, spec: hal.HyperConnectionSpec, role: str) -> None:
        shapes: dict[str, Any] = {name: weight.shape for name, weight in spec.tensors().items()}
        if spellings := load.family.names.streams.get(role):
            stored = next((each for each in spellings if prefix + each.format("fn") in load.checkpoint), spellings[0])
            names = {"weight": "fn", "bias": "base", "scale": "scale"}
            tensors = {name: load.vector(prefix + stored.format(names[name]), *shapes[name]) for name in names}
        else:  # the mean of the streams
            tensors = {name: torch.zeros(shape, device=load.backend.device) for name, shape in shapes.items()}
            tensors["bias"] = (tensors["bias"] + 1 / spec.num_streams).logit()
        self.op = load.backend.build(spec, **tensors)

    def __call__(self, x: Tensor, residual: Streams | None) -> tuple[Tensor, Residual]:
        if residual is None:
            values = x[:, None].expand(-1, self.op.spec.num_streams, -1)
            x, gains = self.op(values)
            return x, Streams(values, gains)
        result = self.op(residual.values, update=x, gains=residual.gains)
        if self.op.spec.final:
            return result, None
        x, gains, values = result
        return x, Streams(values, gains)


class GatedConnection:
    """Qwen's form: a branch reads the mean of the normed streams, each channel gated through a low-rank pair."""

    def __init__(self, load: Loader, prefix: str, specs: Specs, role: str) -> None:
        module = prefix + load.family.names.streams[role][0]
        norm, down, up = (specs[f"{role}_{part}"] for part in ("norm", "down", "up"))
        width, self.rank, matrix = up.out_features, up.in_features, load.checkpoint.matrix
        self.count = width // norm.size
        # Each stream has its own weights, so they follow the op.
        self.norm = load.backend.build(norm, weight=torch.ones(norm.size, device=load.backend.device))
        self.norm_weight = load.vector(f"{module}.hc_norm.weight", width).float() + load.family.norm_offset
        rows = [matrix(f"{module}.input_mix_weight_down", self.rank, width)]
        if down.out_features > self.rank:
            rows.append(matrix(f"{module}.block_inject_weight", self.count, width))
        self.down = load.projection(f"{module}.down", down, rows)
        self.up = load.projection(f"{module}.up", up, [matrix(f"{module}.input_mix_weight_up", width, self.rank)])

    def updated(self, x: Tensor, residual: Streams | None) -> Tensor:
        """The streams, with the last branch's output added."""
        if residual is None:
            return x[:, None].expand(-1, self.count, -1)
        return residual.values + residual.gains[..., None] * x[:, None]

    def read(self, values: Tensor) -> tuple[Tensor, Streams]:
        normed = (self.norm(values).flatten(1) * self.norm_weight).to(values.dtype)
        low = self.down(normed) / self.count
        gated = self.up(F.silu(low[:, : self.rank])).sigmoid() * normed
        return gated.unflatten(1, (self.count, -1)).mean(1), Streams(values, 2 * low[:, self.rank :].sigmoid())

    def __call__(self, x: Tensor, residual: Streams | None) -> tuple[Tensor, Residual]:
        return self.read(self.updated(x, residual))
