"""Pooling: one row for each group of tokens, over a pool of per-sequence tails."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from hal.core.batch import Batch, check_batch
from hal.core.checks import check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import find, is_tracing, trace
from hal.core.host_lists import read_count
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.pools import Indices, Pool, copy_entries
from hal.core.spec import DTYPE, FLAG, Option, Options, Spec, Weight
from hal.core.speculation import STATE_OPTIONS, MaxDrafts, check_accepted, check_marks
from hal.core.types import Count, DType, Scalar
from hal.ops.qkv.rope import RopeSpec
from hal.ops.rotation import (
    ROTATION_FREE,
    ROTATION_OPTIONS,
    ROTATION_SIZES,
    check_positions,
    check_rotation,
    rotation_traits,
)


class PoolingSpec(Spec["Pooling"]):
    """Each `pool_ratio` tokens of a sequence, counted from its first, are a group, which its last token turns to a row:

        row = sum over the group of softmax(gate + bias[offset in the group]) * value

    Each channel has its own softmax. Unless it is `gated`, the row is the mean. With `overlap`, values and gates are
    twice as wide, and one softmax spans the first halves of the group before, if any, and this group's second halves.
    If `normed`, an RMSNorm follows. `rope` then turns the row's first elements, or with `rotates_last` its last, to the
    last token's position - (pool_ratio - 1).

    A sequence with no tokens or a negative state slot touches no state, and ends no group.
    """

    op = "pooling"
    sizes = ("head_dim", "pool_ratio", *ROTATION_SIZES, "max_tokens")
    options: ClassVar[Options] = {
        "dtype": DTYPE,
        "gated": Option(True, (True, False)),
        "overlap": FLAG,
        "normed": FLAG,
        **ROTATION_OPTIONS,
        "rotates_last": FLAG,
        **STATE_OPTIONS,
    }
    free = ("eps", *ROTATION_FREE)

    head_dim: Count
    pool_ratio: Count
    dtype: DType
    gated: bool = True
    overlap: bool = False
    normed: bool = False
    eps: NonNegativeFloat = 1e-6
    rope: RopeSpec | None = None
    rotates_last: bool = False
    max_drafts: MaxDrafts = 0
    saves_state: bool = False

    @model_validator(mode="after")
    def _check(self) -> PoolingSpec:
        check_rotation(self.rope, self.head_dim)
        return self

    @property
    def width(self) -> int:
        """Of a token's values, and of its gates."""
        return 2 * self.head_dim if self.overlap else self.head_dim

    @property
    def span(self) -> int:
        """How many tokens make a row."""
        return 2 * self.pool_ratio if self.overlap else self.pool_ratio

    @property
    def tail_shape(self) -> tuple[int, int]:
        return self.span + self.max_drafts, 2 * self.width if self.gated else self.width

    def traits(self) -> dict[str, Scalar]:
        return super().traits() | rotation_traits(self.rope, self.head_dim)

    def tensors(self) -> dict[str, Weight]:
        tensors = {"bias": Weight((self.pool_ratio, self.width))} if self.gated else {}
        return tensors | ({"norm": Weight((self.head_dim,))} if self.normed else {})


class PoolingState(Pool):
    """A pool of tails, made by `new_state`.

    `tail` is contiguous [slots, *spec.tail_shape]. It is a ring of each sequence's latest tokens as they came, values
    and then gates: token t is in row t % rows. A rejected draft is simply overwritten.
    """

    def __init__(self, tail: Tensor) -> None:
        self.tail = tail
        super().__init__(tail)

    @property
    def num_slots(self) -> int:
        return self.tail.shape[0]

    def copy_slots(self, source: Indices, destination: Indices) -> None:
        """Copy whole tails, reading every source before any write."""
        copy_entries(self._current(), source, destination)


class PoolingKernel(Kernel[PoolingSpec]):
    spec_type = PoolingSpec

    def __call__(
        self, values: Tensor, gates: Tensor | None, state: PoolingState, batch: Batch, **saving: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`batch.state_slots` is set, and `batch.positions` is [T]. Rows of the ring that hold no token may be NaN.

        `saving` is `save_lens` and `save_slots`, if the caller gave them. A saved slot gets the ring's rows for the
        tokens before `save_lens`, as many as fit, whether they are new or in the sequence's own slot.
        """
        raise NotImplementedError


class Pooling(Op[PoolingSpec, PoolingKernel]):
    def __call__(
        self,
        values: Tensor,
        gates: Tensor | None,
        state: PoolingState,
        batch: Batch,
        *,
        drafts: Tensor | None = None,
        save_lens: Tensor | None = None,
        save_slots: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Values and gates [T, spec.width] to (rows [T, head_dim], slots [T]), for a pooled cache's `write`.

        A token that ends a group has the group's row and its own slot of `batch.slots`. Any other, padding included,
        has zeros and -1. Updates the state.
        """
        spec, device = self.spec, self.device
        if is_tracing():
            inputs = [values, gates, batch._handle, drafts, save_lens, save_slots]
            results = ([values.shape[0], spec.head_dim], values.dtype), ([values.shape[0]], torch.int64)
            return trace(self._handle, inputs, *results, pool=state._traced)
        self._check_step(state, batch)
        tokens = batch.num_tokens
        values = check("values", values, (tokens, spec.width), (spec.dtype,), device)
        if spec.gated != (gates is not None):
            raise InvalidInput(f"gates are {'missing' if spec.gated else 'given'}; the spec has gated={spec.gated}")
        if gates is not None:
            gates = check("gates", gates, (tokens, spec.width), (spec.dtype,), device)
        check_positions(spec.rope, batch)
        saving = check_marks(spec, batch, state.num_slots, drafts, save_lens, save_slots)
        saving.pop("drafts", None)  # the ring has room for them
        self._admit(tokens, batch)
        if tokens and batch.num_sequences:
            return self._kernel(values, gates, state, batch, **saving)
        return values.new_zeros(tokens, spec.head_dim), torch.full_like(batch.slots, -1)

    def commit(self, state: PoolingState, batch: Batch, accepted: Tensor) -> None:
        """Check the arguments. A ring needs no more: the next step's lengths say which drafts were accepted."""
        if not is_tracing():
            self._check_step(state, batch)
            check_accepted(self.spec, batch, accepted)

    @torch.inference_mode(False)  # or it could be written only in that mode
    def new_state(self, num_slots: int) -> PoolingState:
        """A zeroed pool."""
        num_slots = read_count("num_slots", num_slots)
        return PoolingState(torch.zeros(num_slots, *self.spec.tail_shape, dtype=self.spec.dtype, device=self.device))

    def _check_step(self, state: Any, batch: Batch) -> None:
        check_batch(batch, self.device)
        if not isinstance(state, PoolingState):
            raise InvalidInput(f"state is {type(state).__name__}; expected the result of new_state")
        tail = check("state.tail", state.tail, (None, *self.spec.tail_shape), (self.spec.dtype,), self.device)
        if not tail.is_contiguous():
            raise InvalidInput("state.tail is not contiguous; use this op's new_state")
        if batch.state_slots is None:
            raise InvalidInput("batch has no state_slots; expected one for each sequence")
        batch._check_below("state slot", state.num_slots)

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        values, gates, batch, drafts, save_lens, save_slots = inputs
        marks = {"drafts": drafts, "save_lens": save_lens, "save_slots": save_slots}
        return self(values, gates, PoolingState(*pool), find(batch), **marks)
