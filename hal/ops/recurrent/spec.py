"""What the delta net and Mamba-2 share: a convolution and a matrix state for each sequence, drafts, and saving."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from hal.core.batch import Batch, check_batch
from hal.core.checks import FLOATS, check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.host_lists import read_count
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, OpT, Option, Options, Spec
from hal.core.speculation import STATE_OPTIONS, MaxDrafts, check_accepted, check_marks
from hal.core.types import Count, DType, Scalar, dtype_name
from hal.ops.recurrent.state import RecurrentState, StateSizes

RecurrentSpecT = TypeVar("RecurrentSpecT", bound="RecurrentSpec[Any]")
RecurrentKernelT = TypeVar("RecurrentKernelT", bound="RecurrentKernel[Any]")
_MARKS = ("drafts", "save_lens", "save_slots")


class RecurrentSpec(Spec[OpT]):
    """A subclass adds `dtype` after its sizes, as fields are also taken by position."""

    options: ClassVar[Options] = {"dtype": DTYPE, "state_dtype": Option("float32", DTYPE.choices), **STATE_OPTIONS}

    conv_size: Count = 4
    state_dtype: DType | None = None
    """Of the recurrent state. None is float32."""
    max_drafts: MaxDrafts = 0
    """The most tokens of a sequence that a call may hold back for `commit`."""
    saves_state: bool = False
    """Whether a call may also write the state at some length to another slot."""

    @property
    def state_sizes(self) -> StateSizes:
        raise NotImplementedError

    def traits(self) -> dict[str, Scalar]:
        return super().traits() | {"state_dtype": dtype_name(self.state_dtype or torch.float32)}

    def _settled(self: RecurrentSpecT, capabilities: Any) -> RecurrentSpecT:
        return self.replace(state_dtype=self.state_dtype or torch.float32)


class RecurrentKernel(Kernel[RecurrentSpecT]):
    """A call gets the caller's marks as keywords: `drafts` only if the spec has `max_drafts`, and `save_lens` with
    `save_slots` only if it has `saves_state`. Each is contiguous int32 [B], and its values may be unchecked: clamp
    counts to their range, and skip a save whose length or slot is out of range.
    """

    state_layout: ClassVar[Literal["key_major", "value_major"]] = "key_major"
    """With "value_major", `state.recurrent.transpose(2, 3)` is the contiguous one."""

    def commit(self, state: RecurrentState, batch: Batch, accepted: Tensor) -> None:
        """Only for a kernel that claims `max_drafts`."""
        raise NotImplementedError


class RecurrentOp(Op[RecurrentSpecT, RecurrentKernelT]):
    _input_names: ClassVar[tuple[str, ...]]
    """The convolution's input, and then the gates."""

    def __init__(self, kernel: RecurrentKernelT, *args: Any) -> None:
        super().__init__(kernel, *args)
        spec: Any = self.spec
        sizes, self._dtype = spec.state_sizes, spec.dtype
        self._channels, self._out_shape = sizes.channels, (sizes.heads, sizes.value_dim)
        self._gates = list(zip(self._input_names[1:], (sizes.heads * sizes.decays, sizes.heads), strict=False))
        self._value_major = kernel.state_layout == "value_major"
        self._entries = {
            "conv": ((spec.conv_size - 1, sizes.channels), spec.dtype),
            "recurrent": ((sizes.heads, sizes.key_dim, sizes.value_dim), spec.state_dtype or torch.float32),
        }
        if spec.max_drafts:
            self._entries["draft_inputs"] = ((spec.max_drafts, sizes.channels), spec.dtype)
            self._entries["draft_updates"] = ((spec.max_drafts, sum(sizes.update_widths)), torch.float32)

    def commit(self, state: RecurrentState, batch: Batch, accepted: Tensor) -> None:
        """Advance each sequence's state by the first `accepted[i]` drafts of the last call that verified its drafts.

        `batch` only names the slots, so it may be that call's batch or the next one's.
        """
        if is_tracing():
            trace(self._handle, [accepted, batch._handle], ([0], accepted.dtype), pool=state._tensors())
            return
        check_batch(batch, self.device)
        accepted = check_accepted(self.spec, batch, accepted)
        self._check_state(state, batch)
        self._admit(0, batch)
        if batch.num_sequences:
            self._kernel.commit(state, batch, accepted)

    @torch.inference_mode(False)  # or it could be written only in that mode
    def new_state(self, num_slots: int) -> RecurrentState:
        """A zeroed pool."""
        num_slots = read_count("num_slots", num_slots)
        tensors = {}
        for name, (shape, dtype) in self._entries.items():
            tensor = torch.zeros(num_slots, *shape, dtype=dtype, device=self.device)
            if name == "recurrent" and self._value_major:
                tensor = tensor.view(num_slots, shape[0], shape[2], shape[1]).transpose(2, 3)
            tensors[name] = tensor
        return RecurrentState(**tensors)

    def _advance(self, x: Tensor, gates: list[Tensor], state: RecurrentState, batch: Batch, *marks: Any) -> Tensor:
        """The call. `marks` are its three keywords, each None if it was not given."""
        device = self.device
        if is_tracing():
            result = ([x.shape[0], *self._out_shape], x.dtype)
            return trace(self._handle, [x, *gates, batch._handle, *marks], result, pool=state._tensors())
        check_batch(batch, device)
        tokens = batch.num_tokens
        x = check(self._input_names[0], x, (tokens, self._channels), (self._dtype,), device)
        for index, (name, width) in enumerate(self._gates):
            gates[index] = check(name, gates[index], (tokens, width), FLOATS, device)
        self._check_state(state, batch)
        keywords = check_marks(self.spec, batch, state.num_slots, *marks)
        self._admit(tokens, batch)
        if tokens and batch.num_sequences:
            kernel: Any = self._kernel
            return kernel(x, *gates, state, batch, **keywords)
        return x.new_zeros(tokens, *self._out_shape)

    def _check_state(self, state: Any, batch: Batch) -> None:
        if not isinstance(state, RecurrentState):
            raise InvalidInput(f"state is {type(state).__name__}; expected the result of new_state")
        slots = state.num_slots
        for name, (shape, dtype) in self._entries.items():
            tensor = check(f"state.{name}", getattr(state, name), (slots, *shape), (dtype,), self.device)
            if not (tensor.mT if self._value_major and name == "recurrent" else tensor).is_contiguous():
                raise InvalidInput(
                    f"state is not laid out as kernel {self.support.kernel} expects; use this op's new_state"
                )
        if batch.state_slots is None:
            raise InvalidInput("batch has no state_slots; expected one for each sequence")
        batch._check_below("state slot", slots)

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        state = RecurrentState(*pool)
        if len(inputs) == 2:
            accepted, batch = inputs
            self.commit(state, find(batch), accepted)
            return accepted.new_empty(0)  # a custom op has to return something
        *tensors, batch = inputs[: -len(_MARKS)]
        return self(*tensors, state, find(batch), **dict(zip(_MARKS, inputs[-len(_MARKS) :], strict=True)))
