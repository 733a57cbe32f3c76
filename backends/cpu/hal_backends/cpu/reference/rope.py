"""Rotary position embeddings."""

from torch import Tensor

import hal


def rotate(x: Tensor, rope: hal.RopeSpec, positions: Tensor, *, last: bool = False) -> Tensor:
    """Turn the first elements of float64 [T, heads, D], or the `last`. `positions` is [T] or [axes, T]."""
    out, size = x.clone(), x.shape[-1]
    frequencies = rope.frequencies(size).tolist()
    start = size - 2 * len(frequencies) if last else 0
    for pair, (frequency, axis) in enumerate(zip(frequencies, rope.axes(size), strict=True)):
        angle = (positions if positions.dim() == 1 else positions[axis]).double()[:, None] * frequency
        cos, sin = angle.cos() * rope.amplitude, angle.sin() * rope.amplitude
        first, second = (pair, pair + len(frequencies)) if rope.pairing == "half" else (2 * pair, 2 * pair + 1)
        out[..., start + first] = x[..., start + first] * cos - x[..., start + second] * sin
        out[..., start + second] = x[..., start + second] * cos + x[..., start + first] * sin
    return out
