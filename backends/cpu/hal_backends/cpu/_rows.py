"""What the kernels over caches of rows share (see csrc/paged_rows.h), and their RoPE."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hal
from hal_backends.cpu import _plans
from hal_backends.cpu._native import rows_of
from hal_backends.cpu._refusals import refuse

NO_POOL = (0,) * 9


def pool_arguments(part: Tensor, scales: Tensor | None) -> tuple[int, ...]:
    """[blocks, rows, width] as a pool of one head. Its scales are one for all, or [blocks, rows]."""
    block_stride, row_stride, step = part.stride()
    if scales is None:
        return part.data_ptr(), block_stride, row_stride, 0, step, 0, 0, 0, 0
    scale_strides = scales.stride() if scales.ndim == 2 else (0, 0)
    return part.data_ptr(), block_stride, row_stride, 0, step, scales.data_ptr(), *scale_strides, 0


def store_rows(store: Callable[..., int], rows: Tensor, slots: Tensor, cache: tuple[int, ...], block_size: int) -> None:
    """`cache` is the arguments of two pools, and then their blocks."""
    rows, rows_at, stride = rows_of(rows)
    if status := store(slots.shape[0], rows_at, stride, slots.data_ptr(), *cache):
        refuse(status, tokens=slots.shape[0], capacity=cache[-1] * block_size, slots=slots)


def plan_rope(plan: Any, rope: hal.RopeSpec | None, size: int) -> None:
    """Fill in `plan.rope`, for one position a token. The tables live as long as the plan that points into them."""
    if rope:
        frequencies = rope.frequencies(size)
        plan.tables = frequencies, torch.zeros_like(frequencies, dtype=torch.int32)
        addresses = map(Tensor.data_ptr, plan.tables)
        plan.rope = _plans.Rope(*addresses, len(frequencies), rope.pairing == "adjacent", rope.amplitude)
