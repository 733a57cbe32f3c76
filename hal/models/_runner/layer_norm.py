"""LayerNorm, as the RMSNorm op on rows whose mean has been taken off."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import hal


@dataclass
class LayerNorm:
    """Called as the op is."""

    op: hal.Norm
    bias: Tensor | None

    def __call__(self, x: Tensor, *, residual: Tensor | None = None) -> Any:
        total = x if residual is None else x + residual
        normed = self.op(total - total.mean(-1, keepdim=True))
        if self.bias is not None:
            normed = normed + self.bias
        return normed if residual is None else (normed, total)
