"""Attention over two sets of keys, from the results for each."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from hal.core.checks import check
from hal.core.graph.compiling import is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, Options, Spec, Weight
from hal.core.types import Count, DType


class MergeSpec(Spec["Merge"]):
    """lse = log(exp(lse1) + exp(lse2)), and out = exp(lse1 - lse) * out1 + exp(lse2 - lse) * out2.

    A part whose lse is -inf is empty, and adds nothing even if its out is NaN. Two empty parts give zeros and -inf.
    """

    op = "merge"
    sizes = ("num_heads", "value_dim", "max_tokens")
    options: ClassVar[Options] = {"dtype": DTYPE}

    num_heads: Count
    value_dim: Count
    dtype: DType

    def tensors(self) -> dict[str, Weight]:
        return {}


class MergeKernel(Kernel[MergeSpec]):
    spec_type = MergeSpec

    def __call__(self, out1: Tensor, lse1: Tensor, out2: Tensor, lse2: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class Merge(Op[MergeSpec, MergeKernel]):
    def __call__(self, out1: Tensor, lse1: Tensor, out2: Tensor, lse2: Tensor) -> tuple[Tensor, Tensor]:
        """Each out is [T, heads, value_dim], and each lse a natural logarithm, float32 [T, heads]."""
        spec = self.spec
        if is_tracing():
            return trace(self._handle, [out1, lse1, out2, lse2], (out1.shape, out1.dtype), (lse1.shape, lse1.dtype))
        out1 = check("out1", out1, (None, spec.num_heads, spec.value_dim), (spec.dtype,), self.device)
        shape = out1.shape
        lse1 = check("lse1", lse1, shape[:2], (torch.float32,), self.device)
        out2 = check("out2", out2, shape, (spec.dtype,), self.device)
        lse2 = check("lse2", lse2, shape[:2], (torch.float32,), self.device)
        self._admit(shape[0])
        return self._kernel(out1, lse1, out2, lse2) if shape[0] else (out1.new_empty(shape), lse1.new_empty(shape[:2]))
