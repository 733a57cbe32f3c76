"""The gated delta net of Qwen3-Next and Qwen3.5, over a pool of per-sequence states."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import torch
from pydantic import model_validator
from torch import Tensor

from hal.core.batch import Batch, check_batch
from hal.core.checks import FLOATS, check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.pools import Indices, copy_entries
from hal.core.spec import DTYPE, Option, Options, Spec, Weight
from hal.core.types import Count, DType, Scalar, dtype_name


class DeltaNetSpec(Spec["DeltaNet"]):
    """A causal depthwise convolution with SiLU over [q, k, v], then for each token and value head:

        q, k = q / sqrt(sum(q * q) + 1e-6) / sqrt(key_dim),  k / sqrt(sum(k * k) + 1e-6)
        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = q @ S

    Consecutive value heads share a key head. A sequence whose kv_len equals its query_len starts from zero. One with
    no tokens or a negative state slot touches no state, and its rows may hold anything.
    """

    op = "deltanet"
    sizes = ("num_key_heads", "num_value_heads", "key_dim", "value_dim", "conv_size", "max_tokens")
    options: ClassVar[Options] = {"dtype": DTYPE, "state_dtype": Option("float32", DTYPE.choices)}

    num_key_heads: Count
    num_value_heads: Count
    key_dim: Count
    value_dim: Count
    dtype: DType
    conv_size: Count = 4
    state_dtype: DType | None = None
    """Of the recurrent state. None is float32."""

    @model_validator(mode="after")
    def _check(self) -> DeltaNetSpec:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(f"num_value_heads is {self.num_value_heads}; expected a multiple of {self.num_key_heads}")
        return self

    @property
    def widths(self) -> list[int]:
        """The widths of q, k and v in `qkv`."""
        keys = self.num_key_heads * self.key_dim
        return [keys, keys, self.num_value_heads * self.value_dim]

    def traits(self) -> dict[str, Scalar]:
        return super().traits() | {"state_dtype": dtype_name(self.state_dtype or torch.float32)}

    def tensors(self) -> dict[str, Weight]:
        per_head = Weight((self.num_value_heads,))
        return {"conv_weight": Weight((sum(self.widths), self.conv_size)), "a_log": per_head, "dt_bias": per_head}

    def _settled(self, capabilities: Any) -> DeltaNetSpec:
        return self.replace(state_dtype=self.state_dtype or torch.float32)


class DeltaNetState:
    """A pool of states, made by `new_state`.

    `conv` is [slots, conv_size - 1, channels]: the latest inputs, oldest first. `recurrent` is indexed
    [slot, value head, key, value], and lies in memory as its kernel chose.
    """

    def __init__(self, conv: Tensor, recurrent: Tensor) -> None:
        self.conv = conv
        self.recurrent = recurrent

    @property
    def num_slots(self) -> int:
        return self.recurrent.shape[0]

    def copy_slots(self, source: Indices, destination: Indices) -> None:
        """Copy whole states, reading every source before any write."""
        copy_entries((self.conv, self.recurrent), source, destination)


class DeltaNetKernel(Kernel[DeltaNetSpec]):
    spec_type = DeltaNetSpec

    state_layout: ClassVar[Literal["key_major", "value_major"]] = "key_major"
    """With "value_major", `state.recurrent.transpose(2, 3)` is the contiguous one."""

    def __call__(self, qkv: Tensor, a: Tensor, b: Tensor, state: DeltaNetState, batch: Batch) -> Tensor:
        """`a` and `b` have any float dtype. `batch.state_slots` is set."""
        raise NotImplementedError


class DeltaNet(Op[DeltaNetSpec, DeltaNetKernel]):
    def __init__(self, kernel: DeltaNetKernel, *args: Any) -> None:
        super().__init__(kernel, *args)
        spec = self.spec
        self._conv_shape = (spec.conv_size - 1, sum(spec.widths))
        self._recurrent_shape = (spec.num_value_heads, spec.key_dim, spec.value_dim)
        self._state_dtype = spec.state_dtype or torch.float32
        self._value_major = kernel.state_layout == "value_major"

    def __call__(self, qkv: Tensor, a: Tensor, b: Tensor, state: DeltaNetState, batch: Batch) -> Tensor:
        """qkv [T, channels], and a and b [T, value heads], to [T, value heads, value_dim]. Updates the state."""
        spec, device = self.spec, self.device
        if is_tracing():
            result = ([qkv.shape[0], spec.num_value_heads, spec.value_dim], qkv.dtype)
            return trace(self._handle, [qkv, a, b, batch._handle], result, pool=(state.conv, state.recurrent))
        check_batch(batch, device)
        tokens = batch.num_tokens
        qkv = check("qkv", qkv, (tokens, self._conv_shape[1]), (spec.dtype,), device)
        a = check("a", a, (tokens, spec.num_value_heads), FLOATS, device)
        b = check("b", b, (tokens, spec.num_value_heads), FLOATS, device)
        self._check_state(state)
        if batch.state_slots is None:
            raise InvalidInput("batch has no state_slots; expected one for each sequence")
        batch._check_below("state slot", state.num_slots)
        self._admit(tokens, batch)
        if tokens and batch.num_sequences:
            return self._kernel(qkv, a, b, state, batch)
        return qkv.new_zeros(tokens, spec.num_value_heads, spec.value_dim)

    @torch.inference_mode(False)  # or it could be written only in that mode
    def new_state(self, num_slots: int) -> DeltaNetState:
        """A zeroed pool."""
        if not isinstance(num_slots, int) or num_slots < 1:
            raise InvalidInput(f"num_slots is {num_slots!r}; expected a positive integer")
        heads, keys, values = self._recurrent_shape
        shape = (heads, values, keys) if self._value_major else (heads, keys, values)
        recurrent = torch.zeros(num_slots, *shape, dtype=self._state_dtype, device=self.device)
        conv = torch.zeros(num_slots, *self._conv_shape, dtype=self.spec.dtype, device=self.device)
        return DeltaNetState(conv, recurrent.transpose(2, 3) if self._value_major else recurrent)

    def _check_state(self, state: Any) -> None:
        if not isinstance(state, DeltaNetState):
            raise InvalidInput(f"state is {type(state).__name__}; expected the result of new_state")
        slots = state.num_slots
        shape = (slots, *self._recurrent_shape)
        recurrent = check("state.recurrent", state.recurrent, shape, (self._state_dtype,), self.device)
        conv = check("state.conv", state.conv, (slots, *self._conv_shape), (self.spec.dtype,), self.device)
        if not (conv.is_contiguous() and (recurrent.mT if self._value_major else recurrent).is_contiguous()):
            raise InvalidInput(
                f"state is not laid out as kernel {self.support.kernel} expects; use this op's new_state"
            )

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        qkv, a, b, batch = inputs
        return self(qkv, a, b, DeltaNetState(*pool), find(batch))
