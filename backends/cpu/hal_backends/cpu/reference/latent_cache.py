"""Reading and writing the latent cache, in float or in 8 bits."""

from typing import Any

import torch
from torch import Tensor

import hal
from hal_backends.cpu.reference.formats import e4m3, e4m3_codes


def _parts(cache: hal.LatentCache) -> list[tuple[Tensor, Any]]:
    parts = [(cache.latent, cache.latent_scale), (cache.rotary, cache.rotary_scale)]
    return [(part, scale) for part, scale in parts if part.numel()]


def read(cache: hal.LatentCache, places: tuple[Tensor, Tensor]) -> Tensor:
    """Whole rows as float64. `places` are blocks, and rows in them."""
    match cache.cache_dtype:
        case "fp8":
            parts = [e4m3(part[places]) * scale.double() for part, scale in _parts(cache)]
        case "int8":
            parts = [part[places].double() * scale[places].double()[:, None] for part, scale in _parts(cache)]
        case _:
            parts = [part[places].double() for part, _ in _parts(cache)]
    return torch.cat(parts, 1)


def write(cache: hal.LatentCache, rows: Tensor, slots: Tensor) -> None:
    stored = (slots >= 0) & (slots < cache.num_blocks * cache.block_size)
    places = (slots[stored] // cache.block_size, slots[stored] % cache.block_size // cache.pool_ratio)
    values = rows[stored].double().tensor_split([cache.latent.shape[2]], 1)
    for (part, scale), x in zip(_parts(cache), values, strict=False):
        if cache.cache_dtype == "fp8":
            x = e4m3_codes(x / scale.double())
        elif cache.cache_dtype == "int8":
            scale[places] = (x.abs().amax(-1) / 127).clamp(min=1e-6).float()
            x = (x / scale[places].double()[:, None]).round()
        part[places] = x.to(part.dtype)
