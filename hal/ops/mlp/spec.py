"""The dense feed-forward network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator
from torch import Tensor

from hal.core.checks import check_rows
from hal.core.graph.compiling import is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import Options, Spec, Weight
from hal.core.types import Count, DType, Scalar
from hal.formats.quant import QuantSpec, implied_quant, matrix_tensors
from hal.ops.experts.spec import ActivationSpec, ExpertsSpec, check_gate


class MLPSpec(Spec["MLP"]):
    """w2 @ activation(w13 @ x + b13) + b2. The rows of `w13` are the gates, if any, and then the ups."""

    op = "mlp"
    sizes = ("hidden_size", "intermediate_size", "max_tokens")
    options: ClassVar[Options] = {
        name: option for name, option in ExpertsSpec.options.items() if name not in ("weight_input", "has_expert_map")
    }
    free = ExpertsSpec.free

    hidden_size: Count
    intermediate_size: Count
    dtype: DType
    activation: ActivationSpec = ActivationSpec(kind="silu")
    gated: bool = True
    has_bias: bool = False
    quant: QuantSpec | None = None

    @model_validator(mode="after")
    def _check(self) -> MLPSpec:
        check_gate(self.gated, self.activation)
        return self

    def traits(self) -> dict[str, Scalar]:
        return {name: value for name, value in self._expert().traits().items() if name in (*self.sizes, *self.options)}

    def tensors(self) -> dict[str, Weight]:
        shapes = self._expert()._matrix_shapes(self.intermediate_size)
        tensors: dict[str, Weight] = {}
        for name, shape in shapes.items():
            tensors |= matrix_tensors(name, shape, self.dtype, self.quant)
        if self.has_bias:
            tensors |= {"b13": Weight(shapes["w13"][:1]), "b2": Weight((self.hidden_size,))}
        return tensors

    def parts(self) -> dict[str, Spec[Any]]:
        return {"expert": self._expert()}

    def _expert(self) -> ExpertsSpec:
        """The same network, as the only expert. Its fields are valid already."""
        return ExpertsSpec.model_construct(num_experts=1, top_k=1, **dict(self))

    def _implied_by(self, arguments: Mapping[str, Any]) -> MLPSpec:
        return self.replace(quant=implied_quant(self.quant, arguments, "w13", "w2"))


class MLPKernel(Kernel[MLPSpec]):
    spec_type = MLPSpec

    def __call__(self, x: Tensor) -> Tensor:
        """[T, H] in and out."""
        raise NotImplementedError


class MLP(Op[MLPSpec, MLPKernel]):
    def __call__(self, x: Tensor) -> Tensor:
        """[..., H] in and out."""
        spec = self.spec
        if is_tracing():
            return trace(self._handle, [x], (x.shape, x.dtype))
        rows = check_rows("x", x, spec.hidden_size, spec.dtype, self.device)
        tokens = rows.shape[0]
        self._admit(tokens)
        out = self._kernel(rows) if tokens else rows.new_empty(rows.shape)
        return out if x.ndim == 2 else out.reshape(x.shape)
