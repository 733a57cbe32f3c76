"""The pool of per-sequence states that the delta net and Mamba-2 keep."""

from typing import NamedTuple

from torch import Tensor

from hal.core.pools import Indices, copy_entries


class StateSizes(NamedTuple):
    """Each head has a matrix S [key_dim, value_dim]. A token decays it and adds outer(key, update)."""

    channels: int  # of the convolution
    key_heads: int  # consecutive heads share a key
    heads: int
    key_dim: int
    value_dim: int
    decays: int  # for each head: 1, or key_dim

    @property
    def update_widths(self) -> list[int]:
        """Of a token's keys, updates and log decays."""
        return [self.key_heads * self.key_dim, self.heads * self.value_dim, self.heads * self.decays]


class RecurrentState:
    """A pool of states, made by `new_state`.

    `conv` is [slots, conv_size - 1, channels]: the latest inputs, oldest first. `recurrent` is indexed
    [slot, head, key, value], and lies in memory as its kernel chose.

    With `max_drafts`, a verifying call leaves in the other two what `commit` needs. `draft_inputs` is
    [slots, max_drafts, channels]: the convolution's inputs. `draft_updates` is float32 [slots, max_drafts, width]:
    each draft's keys, updates and log decays, joined.
    """

    def __init__(
        self, conv: Tensor, recurrent: Tensor, draft_inputs: Tensor | None = None, draft_updates: Tensor | None = None
    ) -> None:
        self.conv = conv
        self.recurrent = recurrent
        self.draft_inputs = draft_inputs
        self.draft_updates = draft_updates

    @property
    def num_slots(self) -> int:
        return self.recurrent.shape[0]

    def copy_slots(self, source: Indices, destination: Indices) -> None:
        """Copy whole states with their drafts, reading every source before any write."""
        copy_entries(self._tensors(), source, destination)

    def _tensors(self) -> tuple[Tensor, ...]:
        if self.draft_inputs is None or self.draft_updates is None:
            return self.conv, self.recurrent
        return self.conv, self.recurrent, self.draft_inputs, self.draft_updates
