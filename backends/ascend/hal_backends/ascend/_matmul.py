"""The grouped matmul, and the tiled weight format that it prefers."""

from typing import Any

import torch
from torch import Tensor

_ORDINARY, _FRACTAL_NZ = 2, 29


def grouped_matmul(
    sdk: Any, rows: Tensor, weight: Tensor, ends: Tensor, dtype: torch.dtype | None = None, **vectors: Tensor | None
) -> Tensor:
    """Rows sorted by expert times [E, in, out] weights. Rows past `ends[-1]` come out as garbage.

    `ends` holds int64 running totals, since the op refuses plain counts for a single group.
    """
    lists = {name: [vector] for name, vector in vectors.items() if vector is not None}
    return sdk.npu_grouped_matmul(
        [rows], [weight], group_list=ends, split_item=2, group_type=0, group_list_type=0, output_dtype=dtype, **lists
    )[0]


def weight_scale(scale: Tensor, output_dtype: torch.dtype) -> Tensor:
    return scale.to(torch.bfloat16) if output_dtype is torch.bfloat16 else scale


def to_nz(plugin: Any, weight: Tensor, **options: Any) -> Tensor:
    """A stack of matrices of the same shape, which only the matmuls and `from_nz` can read."""
    plugin.runtime.config.allow_internal_format = True
    return plugin.sdk.npu_format_cast(weight.contiguous(), _FRACTAL_NZ, **options)


def from_nz(plugin: Any, packed: Tensor) -> Tensor:
    return plugin.sdk.npu_format_cast(packed, _ORDINARY)
