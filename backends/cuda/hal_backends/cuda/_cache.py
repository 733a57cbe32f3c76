"""The KV cache as the host wrappers take it."""

from typing import Any, NamedTuple

import torch


class Cache(NamedTuple):
    k: torch.Tensor  # [pages, page size, KV heads, D], with any strides
    v: torch.Tensor
    k_scale: torch.Tensor | None = None  # [KV heads] for e4m3, and [pages, page size, KV heads] for int8
    v_scale: torch.Tensor | None = None

    def layout(self) -> dict[str, Any]:
        """A kernel's constants. Four strides for the values are followed by those of their scales."""
        k_strides, v_strides = (
            values.stride() + (() if scale is None else scale.stride())
            for values, scale in ((self.k, self.k_scale), (self.v, self.v_scale))
        )
        sizes = {"PAGE": self.k.shape[1], "HEAD": self.k.shape[3], "VALUE": self.v.shape[3]}
        return {"K_STRIDES": k_strides, "V_STRIDES": v_strides, **sizes}
