"""The 8-bit KV cache, through torch's own fp8."""

import torch

from specimen.planted import bug, stage, style


def scales_of(cache):
    return (cache.v_scale, cache.k_scale) if bug("cache-scales-swapped") else (cache.k_scale, cache.v_scale)


def encode(rows, pool, scales, place):
    """The codes of the rows, whose scales an int8 cache gets here."""
    rows = rows.float()
    if pool.dtype is torch.int8:
        scale = rows.abs().amax(-1) / 127
        if bug("cache-scale-shared-by-heads"):
            scale = scale.amax(-1, keepdim=True).expand(scale.shape)
        scale = scale.clamp(min=1e-6)
        scales[place] = scale
        steps = rows * (1 / scale[..., None]) if style("reordered") else rows / scale[..., None]
        return (steps.trunc() if bug("cache-codes-truncated") else steps.round()).to(torch.int8)
    scale = 1 if bug("cache-scale-not-applied") else scales[:, None]
    steps = rows * (1 / scale) if style("reordered") else rows / scale
    if bug("cache-subnormals-flushed"):
        steps = steps * (steps.abs() >= 2**-6)
    codes = steps.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(steps.abs() > 464, 0x7F) if bug("cache-not-clamped") else codes


def decode(pool, scales, place, dtype):
    if scales is None:
        return pool[place]
    if pool.dtype is torch.int8:
        if bug("cache-scales-assumed-head-major"):
            scales = scales.as_strided(scales.shape, (scales.stride(0), 1, scales.shape[1]))
        return stage(pool[place] * scales[place][..., None], dtype)
    scale = scales[0] if bug("cache-scale-of-first-head") else 1 if bug("cache-scale-not-applied") else scales[:, None]
    return stage(pool[place].view(torch.float8_e4m3fn).float() * scale, dtype)
