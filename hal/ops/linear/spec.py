"""The dense projection."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from hal.core.checks import check_rows
from hal.core.graph.compiling import is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, FLAG, Options, Spec, Weight
from hal.core.types import Count, DType, Scalar
from hal.formats.quant import QUANT_OPTIONS, QuantSpec, implied_quant, matrix_tensors, quant_traits


class LinearSpec(Spec["Linear"]):
    """x @ weight.T + bias."""

    op = "linear"
    sizes = ("in_features", "out_features", "max_tokens")
    options: ClassVar[Options] = {"dtype": DTYPE, "has_bias": FLAG, **QUANT_OPTIONS}

    in_features: Count
    out_features: Count
    dtype: DType
    has_bias: bool = False
    quant: QuantSpec | None = None

    def traits(self) -> dict[str, Scalar]:
        return super().traits() | quant_traits(self.quant)

    def tensors(self) -> dict[str, Weight]:
        tensors = matrix_tensors("weight", (self.out_features, self.in_features), self.dtype, self.quant)
        return tensors | ({"bias": Weight((self.out_features,))} if self.has_bias else {})

    def _implied_by(self, arguments: Mapping[str, Any]) -> LinearSpec:
        return self.replace(quant=implied_quant(self.quant, arguments, "weight"))


class LinearKernel(Kernel[LinearSpec]):
    spec_type = LinearSpec

    def __call__(self, x: Tensor) -> Tensor:
        """[T, in] to [T, out]."""
        raise NotImplementedError


class Linear(Op[LinearSpec, LinearKernel]):
    def __call__(self, x: Tensor) -> Tensor:
        """[..., in] to [..., out]."""
        spec = self.spec
        if is_tracing():
            return trace(self._handle, [x], ([*x.shape[:-1], spec.out_features], x.dtype))
        rows = check_rows("x", x, spec.in_features, spec.dtype, self.device)
        tokens = rows.shape[0]
        self._admit(tokens)
        out = self._kernel(rows) if tokens else rows.new_empty(0, spec.out_features)
        if x.ndim == 2:
            return out
        *leading, _ = x.shape
        return out.reshape(*leading, spec.out_features)
