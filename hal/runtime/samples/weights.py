"""Seeded weights for any spec."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hal.core.spec import Spec, Weight

VOCABULARY = 97
_POOL_ELEMENTS = 1 << 20


def sample_weights(spec: Spec[Any], *, seed: int = 0, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Every tensor that `build` takes for `spec`, scaled so that activations stay near 1."""
    random, expected = Random(seed), spec.tensors()
    dtype = getattr(torch, str(spec.traits().get("dtype", "float32")))
    return {name: _sample_weight(name, weight, expected, dtype, random).to(device) for name, weight in expected.items()}


class Random:
    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.device = device

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(dtype).to(self.device)

    def choices(self, rows: int, options: int, count: int) -> Tensor:
        return torch.rand(rows, options, generator=self.generator).argsort(1)[:, :count].int()

    def matrix(self, shape: list[int], dtype: torch.dtype, spread: float) -> Tensor:
        """Large ones repeat a pool of odd length, so rows still differ and a real model's layer takes no time."""
        count = math.prod(shape)
        pool = self.normal(min(count, _POOL_ELEMENTS + 7)) * spread
        pool = (pool.round().clamp(-128, 127) if dtype is torch.int8 else pool).to(dtype)
        return pool.repeat(-(-count // len(pool)))[:count].view(shape)


def _sample_weight(
    name: str, weight: Weight, all_weights: Mapping[str, Weight], dtype: torch.dtype, random: Random
) -> Tensor:
    shape = [length or VOCABULARY for length in weight.shape]
    if weight.index_range:
        count = weight.index_range[1]
        if name == "token_table":
            return random.choices(shape[0], count, shape[1])
        places = random.choices(1, shape[0], shape[0])[0]
        return torch.where(places < count, places, -1)
    if weight.kind == "matrix":
        return random.matrix(shape, weight.dtype or dtype, 48 if weight.dtype is torch.int8 else shape[-1] ** -0.5)
    values = random.normal(*shape)
    if name.endswith("_scale"):
        return (values / 4).exp() / 48 / math.sqrt(all_weights[name.removesuffix("_scale")].shape[-1] or 1)
    if name.endswith(("smooth", "norm")) or name == "weight":
        return (values / 4).exp()
    return values / {"shared_gate": math.sqrt(shape[-1]), "selection_bias": 16, "conv_weight": 2, "sinks": 1}.get(
        name, 4
    )
