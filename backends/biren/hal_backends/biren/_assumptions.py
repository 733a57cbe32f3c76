"""Every guess about the fused front-end ops, of which only the argument order is known.

The trial at build tests them all. If it fails on a card, this is the file to correct; docs/biren.md lists the guesses.
"""

from typing import Final

import torch
from torch import Tensor

from hal import Batch, KVCache, QKVSpec
from hal.vendor import one_of, rope_table

TWO_DIES: Final = "br166m"
CACHE_LAYOUT: Final = "stacked"
LIMITS = {
    "cache_layout": one_of(CACHE_LAYOUT, note="the ops take K and V as one tensor"),
    "rope": one_of("half", note="assumed: no argument selects the pairing"),
    "partial_rotary": one_of(False, note="no argument gives a rotary width"),
    "mrope": one_of(None, "interleaved", note="assumed: no argument selects the kind"),
}


def kv_cache(cache: KVCache) -> Tensor:
    """[2, blocks, block_size, kv_heads, D], K first."""
    keys, whole = cache.k, cache.k._base
    shape = (2, *keys.shape)
    # A Biren tensor has a layout that strides do not show, so a caller's own tensor goes in as it is.
    if whole is not None and whole.shape == shape and whole.is_contiguous() and whole.data_ptr() == keys.data_ptr():
        return whole
    return keys.as_strided(shape, torch.empty(shape, device="meta").stride())


def by_die(x: Tensor, dim: int, spec: QKVSpec) -> Tensor:
    """From [q k v] along `dim` to the [q0 k0 v0 | q1 k1 v1] of a card with two dies, where 0 and 1 are halves."""
    halves = [part.chunk(2, dim) for part in x.split(spec.widths, dim)]
    return torch.cat([part[die] for die in (0, 1) for part in halves], dim)


def by_part(weight: Tensor, spec: QKVSpec) -> Tensor:
    """The inverse of `by_die`, for a matrix's rows."""
    dies = [die.split([width // 2 for width in spec.widths]) for die in weight.chunk(2)]
    return torch.cat([half for part in zip(*dies, strict=True) for half in part])


def projection(tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """An ordinary [out, in] weight, bfloat16 or int8, with a float32 [out] bias and scales."""
    return tensors["weight"].contiguous(), tensors.get("bias"), tensors.get("weight_scale")


def tables(spec: QKVSpec, device: torch.device) -> list[Tensor]:
    """Float32 [positions, D]. RoPE takes sin and cos, each written twice; M-RoPE takes one table, cosines first."""
    assert spec.rope
    if spec.rope.sections:
        return [rope_table(spec, torch.float32, device)]
    return [rope_table(spec, torch.float32, device, form) for form in (_sin_twice, _cos_twice)]


def indices(spec: QKVSpec, batch: Batch) -> tuple[Tensor, Tensor]:
    """Int32 positions, [T] or for M-RoPE [3, T], and int32 slots, of which a negative one is skipped."""
    assert spec.rope and spec.rope.max_position
    positions = batch.positions.clamp(0, spec.rope.max_position - 1).int()  # a padding row's may be anything
    if spec.rope.sections:
        positions = positions.expand(3, -1).contiguous()
    return positions, batch.slots.int()


def sequences(batch: Batch, counts_new_tokens: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Int32 block_table, query_start_loc and context_lens."""
    context = batch.kv_lens if counts_new_tokens else (batch.kv_lens - batch.query_start.diff()).clamp(min=0)
    return batch.block_table, batch.query_start, context


def queries(results: tuple[Tensor, ...], spec: QKVSpec) -> Tensor:
    """The first result holds q in [T, heads, D] order, whatever its shape."""
    return results[0].reshape(-1, spec.attention.num_heads, spec.attention.head_dim)


def _sin_twice(cos: Tensor, sin: Tensor) -> Tensor:
    return sin.repeat(1, 2)


def _cos_twice(cos: Tensor, sin: Tensor) -> Tensor:
    return cos.repeat(1, 2)
