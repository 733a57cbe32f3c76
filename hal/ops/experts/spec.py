"""The experts: each token through its chosen feed-forward networks, summed with the routing weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import model_validator
from torch import Tensor

from hal.core.checks import FLOATS, INTEGERS, check
from hal.core.graph.compiling import is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, FLAG, Option, Options, Spec, Weight
from hal.core.types import Count, DType, Model, Positive, Scalar
from hal.formats.quant import QUANT_OPTIONS, QuantSpec, implied_quant, matrix_tensors, quant_traits
from hal.ops.router.spec import check_top_k

_NAMED_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "swish": {"kind": "silu"},
    "swiglu": {"kind": "silu"},
    "gelu_pytorch_tanh": {"kind": "gelu_tanh"},
    "gelu_new": {"kind": "gelu_tanh"},
    "gpt_oss": {"kind": "gpt_oss", "limit": 7.0},
}


class ActivationSpec(Model):
    """f(gate) * up, or f(up) for ungated experts. Also given by name; "gpt_oss" by name has that model's limit of 7.

    With a limit L, gates are first clamped above at L and ups to [-L, L]: silu with a limit is DeepSeek-V4's clamped
    SwiGLU. gpt_oss is (up + 1) * gate * sigmoid(alpha * gate). situ, Kimi K3's, is
    cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap), where cap(x, c) is c * tanh(x / c); it takes no limit.
    """

    kind: Literal["silu", "gelu", "gelu_tanh", "relu2", "gpt_oss", "situ"]
    limit: Positive | None = None
    alpha: Positive = 1.702
    gate_cap: Positive = 4.0
    up_cap: Positive = 25.0

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return _NAMED_ACTIVATIONS.get(value, {"kind": value}) if isinstance(value, str) else value


def check_gate(gated: bool, activation: ActivationSpec) -> None:
    if not gated and (activation.kind == "gpt_oss" or activation.limit):
        raise ValueError("gated is False; the gpt_oss activation and a limit both need a gate")
    if activation.kind == "situ" and (activation.limit or not gated):
        raise ValueError("the situ activation needs a gate, and takes no limit")


class ExpertsSpec(Spec["Experts"]):
    """sum over choices of weight * (w2 @ activation(w13 @ x + b13) + b2). With `weight_input`, x is weighted instead.

    Ids are global. One outside [0, E), or absent from `expert_map`, contributes nothing, whatever its weight; a
    repeated one contributes each time. Sizes are those of this rank's tensors.
    """

    op = "experts"
    sizes = ("num_experts", "num_local_experts", "top_k", "hidden_size", "intermediate_size", "max_tokens")
    options: ClassVar[Options] = {
        "dtype": DTYPE,
        "activation": Option("silu", ("silu", "gelu", "gelu_tanh", "relu2", "gpt_oss", "situ"), added={"situ": 2}),
        "clamped": FLAG,
        "gated": Option(True, (True, False)),
        "weight_input": FLAG,
        "has_bias": FLAG,
        "has_expert_map": FLAG,
        **QUANT_OPTIONS,
    }
    free = ("activation.alpha", "activation.gate_cap", "activation.up_cap")

    num_experts: Count
    top_k: Count
    hidden_size: Count
    intermediate_size: Count
    dtype: DType
    activation: ActivationSpec = ActivationSpec(kind="silu")
    gated: bool = True
    weight_input: bool = False
    has_bias: bool = False
    quant: QuantSpec | None = None
    num_local_experts: Count | None = None
    """How many experts the weights hold when there is an `expert_map`. `build` sets it when it gets one."""

    @model_validator(mode="after")
    def _check(self) -> ExpertsSpec:
        check_top_k(self.top_k, self.num_experts)
        if (self.num_local_experts or 0) > self.num_experts:
            raise ValueError(f"num_local_experts is {self.num_local_experts}; expected at most {self.num_experts}")
        check_gate(self.gated, self.activation)
        return self

    def traits(self) -> dict[str, Scalar]:
        return super().traits() | {
            "num_local_experts": self.num_local_experts or self.num_experts,
            "activation": self.activation.kind,
            "clamped": self.activation.limit is not None,
            "has_expert_map": self.num_local_experts is not None,
            **quant_traits(self.quant),
        }

    def tensors(self) -> dict[str, Weight]:
        experts = self.num_local_experts or self.num_experts
        shapes = self._matrix_shapes(self.intermediate_size)
        tensors: dict[str, Weight] = {}
        for name, shape in shapes.items():
            tensors |= matrix_tensors(name, (experts, *shape), self.dtype, self.quant)
        if self.has_bias:
            tensors |= {"b13": Weight((experts, shapes["w13"][0])), "b2": Weight((experts, self.hidden_size))}
        if self.num_local_experts is not None:
            tensors["expert_map"] = Weight((self.num_experts,), "index", index_range=(-1, experts))
        return tensors

    def _matrix_shapes(self, intermediate_size: int) -> dict[str, tuple[int, int]]:
        """Of one expert."""
        rows = 2 * intermediate_size if self.gated else intermediate_size
        return {"w13": (rows, self.hidden_size), "w2": (self.hidden_size, intermediate_size)}

    def _implied_by(self, arguments: Mapping[str, Any]) -> ExpertsSpec:
        local = self.num_local_experts
        if local is None and "expert_map" in arguments:
            shape: Any = getattr(arguments.get("w13"), "shape", ())
            local = shape[0] if len(shape) == 3 and 0 < shape[0] <= self.num_experts else self.num_experts
        return self.replace(num_local_experts=local, quant=implied_quant(self.quant, arguments, "w13", "w2"))


class ExpertsKernel(Kernel[ExpertsSpec]):
    spec_type = ExpertsSpec

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """`weights` is float32; `ids` is int32 or int64, and may hold any value."""
        raise NotImplementedError


class Experts(Op[ExpertsSpec, ExpertsKernel]):
    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """x [T, H], with [T, k] weights of any float dtype and int32 or int64 ids, to [T, H]."""
        spec = self.spec
        if is_tracing():
            return trace(self._handle, [x, weights, ids], (x.shape, x.dtype))
        x = check("x", x, (None, spec.hidden_size), (spec.dtype,), self.device)
        tokens = x.shape[0]
        weights, ids = check_routing(weights, ids, (tokens, spec.top_k), self.device)
        self._admit(tokens)
        return self._kernel(x, weights, ids) if tokens else x.new_empty(x.shape)


def check_routing(weights: Any, ids: Any, shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    weights = check("weights", weights, shape, FLOATS, device)
    if weights.dtype is not torch.float32:
        weights = weights.float()
    return weights, check("ids", ids, shape, INTEGERS, device)
