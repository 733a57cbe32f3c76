"""RMSNorm, with the residual add or the gate fused in."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, overload

from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from hal.core.checks import check, check_rows
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, FLAG, Option, Options, Spec, Weight
from hal.core.types import Count, DType


class NormSpec(Spec["Norm"]):
    """h / sqrt(mean(h * h) + eps) * (offset + weight), and if gated, times silu(gate).

    h is x, or residual + input_scale * x when a residual is given.
    """

    op = "norm"
    sizes = ("size", "max_tokens")
    options: ClassVar[Options] = {
        "dtype": DTYPE,
        "offset": Option(0.0),
        "gated": FLAG,
        "input_scale": Option(1.0),
        "gate_activation": Option("silu", ("silu", "sigmoid"), revision=2),
        "gate_first": Option(False, (False, True), revision=2),
        "num_groups": Option(1, revision=2),
    }
    free = ("eps",)

    size: Count
    dtype: DType
    eps: NonNegativeFloat = 1e-6
    offset: float = 0.0
    gated: bool = False
    input_scale: float = 1.0
    gate_activation: Literal["silu", "sigmoid"] = "silu"
    gate_first: bool = False
    """The gate multiplies h before the norm, as in Mamba-2. The h that is returned is not gated."""
    num_groups: Count = 1
    """The mean is taken within each of this many equal runs of a row."""

    @model_validator(mode="after")
    def _check(self) -> NormSpec:
        if self.size % self.num_groups:
            raise ValueError(f"size is {self.size}; expected a multiple of num_groups, {self.num_groups}")
        if not self.gated and (self.gate_first or self.gate_activation != "silu"):
            raise ValueError("gate_first and gate_activation need gated=True")
        return self

    def tensors(self) -> dict[str, Weight]:
        return {"weight": Weight((self.size,))}


class NormKernel(Kernel[NormSpec]):
    spec_type = NormSpec

    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        """All [rows, size], where a token may have several rows. Returns normed, or with a residual (normed, h)."""
        raise NotImplementedError


class Norm(Op[NormSpec, NormKernel]):
    @overload
    def __call__(self, x: Tensor, *, residual: None = None, gate: Tensor | None = None) -> Tensor: ...
    @overload
    def __call__(self, x: Tensor, *, residual: Tensor, gate: Tensor | None = None) -> tuple[Tensor, Tensor]: ...

    def __call__(self, x: Tensor, *, residual: Tensor | None = None, gate: Tensor | None = None) -> Any:
        """Norm [..., size] over its last axis. With a residual, returns (normed, residual + input_scale * x)."""
        spec = self.spec
        if is_tracing():
            like_x = (x.shape, x.dtype)
            results = [like_x] if residual is None else [like_x, like_x]
            return trace(self._handle, [x, residual, gate], *results)
        rows = check_rows("x", x, spec.size, spec.dtype, self.device)
        if spec.gated != (gate is not None):
            raise InvalidInput(f"gate is {'missing' if spec.gated else 'given'}; the spec has gated={spec.gated}")
        if residual is not None:
            residual = self._like(x, "residual", residual)
        if gate is not None:
            gate = self._like(x, "gate", gate)
        shape = x.shape
        # In [T, heads, size] only the first axis counts tokens.
        self._admit(shape[0] if len(shape) > 1 else 1)
        if 0 in shape:
            return x.new_empty(shape) if residual is None else (x.new_empty(shape), x.new_empty(shape))
        out = self._kernel(rows, residual, gate)
        if len(shape) == 2:
            return out
        return out.reshape(*shape) if isinstance(out, Tensor) else (out[0].reshape(*shape), out[1].reshape(*shape))

    def _like(self, x: Tensor, name: str, value: Tensor) -> Tensor:
        value = check(name, value, x.shape, (self.spec.dtype,), self.device)
        return value if value.dim() == 2 else value.reshape(-1, self.spec.size)

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        return self(inputs[0], residual=inputs[1], gate=inputs[2])
