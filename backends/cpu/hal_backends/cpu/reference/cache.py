"""Reading and writing the KV cache, in float or in 8 bits."""

from typing import Any

import torch
from torch import Tensor

import hal
from hal_backends.cpu.reference.formats import e4m3, e4m3_codes


def _pools(cache: hal.KVCache) -> list[tuple[Tensor, Any]]:
    return [(cache.k, cache.k_scale), (cache.v, cache.v_scale)]


def read(cache: hal.KVCache, places: tuple[Tensor, Tensor]) -> list[Tensor]:
    """Keys and values as float64 [token, head, dim]. `places` are blocks, and offsets in them."""
    match cache.cache_dtype:
        case "fp8":
            return [e4m3(pool[places]) * scale.double()[:, None] for pool, scale in _pools(cache)]
        case "int8":
            return [pool[places].double() * scale[places].double()[..., None] for pool, scale in _pools(cache)]
    return [pool[places].double() for pool, _ in _pools(cache)]


def write(cache: hal.KVCache, k: Tensor, v: Tensor, slots: Tensor) -> None:
    for row, slot in enumerate(slots.tolist()):
        if not 0 <= slot < cache.num_blocks * cache.block_size:
            continue
        place = divmod(slot, cache.block_size)
        for (pool, scale), x in zip(_pools(cache), (k[row].double(), v[row].double()), strict=True):
            if cache.cache_dtype == "fp8":
                x = e4m3_codes(x / scale.double()[:, None])
            elif cache.cache_dtype == "int8":
                scale[place] = (x.abs().amax(-1) / 127).clamp(min=1e-6)
                x = (x / scale[place].double()[:, None]).round().to(torch.int8)
            pool[place] = x
