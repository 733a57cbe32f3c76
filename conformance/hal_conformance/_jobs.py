"""What the oracle asks of a backend's process, and what comes back. All tensors are on the CPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

import hal
from hal.ops import sample_sequences

Tensors = dict[str, Tensor]
# How a tensor lies in memory. "mixed" gives each tensor of a call another one; "far" ends past element 2^31.
View = Literal["plain", "offset", "rows", "inner", "columns", "transposed", "broadcast", "mixed", "far"]
Mode = Literal["eager", "replay", "trace", "refused build", "refused call", "refused capture"]


@dataclass(eq=False)
class Build:
    spec: Any
    kernel: str | None  # None leaves the choice to the backend
    weights: dict[str, Tensor]
    view: View = "plain"
    only: str | None = None  # the one tensor that has the view
    grid: tuple[int, int] = (1, 1)  # tensor-parallel and expert-parallel ranks
    enlarged: Any = None  # the backend builds this spec, and the weights are the last rows of its longer ones


@dataclass
class Sequences(sample_sequences.Sequences):
    """A batch, with what an engine may do to one."""

    query_bound: int | None = None  # in place of the bucket's, so that it does not follow the token count
    unstored_rows: list[int] = field(default_factory=list)  # their slot is -1
    spare_block: int | None = None  # makes it an engine's batch: loose bounds, and tables that end in this block

    def create(self, device: torch.device | str = "cpu") -> hal.Batch:
        batch = super().create(device)
        batch.slots[self.unstored_rows] = -1
        return batch

    def shifted(self, entries: int) -> Sequences:
        """The same, this many blocks or state slots further into a pool."""
        tables = self.tables and [
            [block + entries if block >= 0 else block for block in table] for table in self.tables
        ]
        slots = self.state_slots and [slot + entries if slot >= 0 else slot for slot in self.state_slots]
        return replace(self, tables=tables, state_slots=slots)


@dataclass(eq=False)
class Call:
    build: Build
    label: str
    inputs: Tensors
    sequences: Sequences | None = None
    pools: Tensors = field(default_factory=dict)  # the cache or state before the call
    ignored_rows: list[int] = field(default_factory=list)  # their results may hold anything
    mode: Mode = "eager"
    view: View = "plain"
    only: str | None = None  # the one input that has the view
    rival: Call | None = None  # another thread repeats it meanwhile
    bucket: hal.Bucket | None = None  # of a replay
    reuses_memory: bool = False  # the inputs, and a batch of the same shapes, overwrite those of the call before
    inference_mode: bool = False
    chained: tuple[str, ...] = ()  # its only inputs are these results of the call before, whose pool it gets too
    keywords: dict[str, Any] = field(default_factory=dict)  # the op's arguments that are no tensors
    offsets: dict[str, int] = field(default_factory=dict)  # added to these inputs, for an enlarged build
    cancels: bool = False  # large terms cancel exactly, so jitter would overstate what rounding can do
    rounds_scores: bool = False  # its scores are huge, so a rounded scale moves a log-sum-exp by a unit of its size
    repeats: bool = False  # its rows are one token, so their roundings agree and add up
    holds_state: bool = False  # the state must keep its own dtype's precision
    same_bits_as: tuple[Call, int] | None = None  # its rows are those of another call, from this row on
    copies: int = 1  # the backend gets the rows this many times over, and returns the last copy
    first_block: int = 0  # the pools lie this far into a larger cache or state
    rank_rows: list[int] | None = None  # how many of the rows each expert-parallel rank holds
    launches: int = 1  # after a job's last call, those with more are launched again and again, in turn

    @property
    def tokens(self) -> int:
        return len(next(iter(self.inputs.values()))) if self.inputs else 0

    def rows_of_rank(self, rank: int) -> slice:
        """Rank r is tensor-parallel rank r % tp of expert-parallel shard r // tp."""
        if self.rank_rows is None:
            return slice(None)
        shard = rank // self.build.grid[0]
        return slice(sum(self.rank_rows[:shard]), sum(self.rank_rows[: shard + 1]))


@dataclass
class Outcome:
    """What one call produced, and what the backend's process saw go wrong around it."""

    results: Tensors = field(default_factory=dict)
    pools: Tensors = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    trace: list[tuple[str, list[Any], dict[str, Any]]] = field(default_factory=list)  # name, shapes, scalars
    stray: tuple[int, Outcome] | None = None  # the later launch that differs most from this one, and its number


def view_of(owner: Build | Call, name: str) -> View:
    return owner.view if owner.only in (None, name) else "plain"
