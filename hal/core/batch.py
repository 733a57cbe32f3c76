"""The description of one step's sequences, on the device and on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hal.core.block_tables import Integers, find_slots, read_tables
from hal.core.checks import INTEGERS, check
from hal.core.errors import InvalidInput
from hal.core.graph import compiling
from hal.core.graph.state import can_read
from hal.core.host_lists import (
    INT32_MAX,
    first_repeated,
    read_device,
    read_integer,
    read_integers,
    read_positions,
)
from hal.core.pools import FixedTensors

FirstKey = Callable[[int], int]  # the first key that an op reads for the query at an index of its sequence


def _every_key(index: int) -> int:
    return 0


@dataclass(frozen=True)
class Bucket:
    """The fixed shapes of one graph."""

    tokens: int
    sequences: int
    table_width: int
    decode_only: bool = False

    def __post_init__(self) -> None:
        for name in ("tokens", "sequences", "table_width"):
            read_integer(name, getattr(self, name), minimum=1)
        if self.decode_only and self.tokens != self.sequences:
            raise InvalidInput(
                f"a decode-only bucket has {self.tokens} tokens; expected {self.sequences}, one a sequence"
            )


@dataclass(frozen=True)
class HostLengths:
    """A batch's lengths as Python values, padding sequences included. A graph freezes whatever reads them."""

    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Batch(FixedTensors):
    """Which rows belong to which sequence, and where their keys and states live. Make one with `create`.

    Sequence i owns rows `query_start[i]` to `query_start[i + 1]`; later rows are padding. Treat it as read-only.
    """

    query_start: Tensor  # [B + 1] int32
    kv_lens: Tensor  # [B] int32, the new tokens included
    block_table: Tensor  # [B, width] int32
    slots: Tensor  # [T] int64, block * block_size + offset; -1 for padding
    positions: Tensor  # [T] or [axes, T] int64
    state_slots: Tensor | None  # [B] int32; -1 for padding
    block_size: int
    decode_only: bool  # row i is sequence i, and padding sequences come last
    max_query_len: int  # upper bounds, which hold for every replay of a graph
    max_kv_len: int
    host: HostLengths | None
    _highest: dict[str, int] = field(default_factory=dict)  # of each kind of index, where the host knows it
    _freed: tuple[tuple[int, int, int], ...] = ()  # (sequence, keys in its freed blocks, index of its first new token)

    def __post_init__(self) -> None:
        self.num_tokens = self.slots.shape[0]
        self.num_sequences = self.kv_lens.shape[0]
        self.device = self.slots.device
        self.is_refreshed = False
        """A graph runner overwrites this very object, `host` included, before each replay."""
        self._is_wrapped = False
        self._capacity: dict[str, int] = {}
        self._first_keys: set[FirstKey] = set()
        self._handle = compiling.register(self)
        self._check_tensors()
        self._fix("batch")

    def __repr__(self) -> str:
        return f"<hal.Batch of {self.num_tokens} tokens in {self.num_sequences} sequences on {self.device}>"

    def __reduce__(self) -> Any:
        return Batch, tuple(getattr(self, each.name) for each in fields(self))  # a copy needs a handle of its own

    @classmethod
    def create(
        cls,
        query_lens: Sequence[int] | Integers | Tensor,
        kv_lens: Sequence[int] | Integers | Tensor,
        block_tables: Sequence[Sequence[int] | Integers | Tensor] | Integers | Tensor | None = None,
        block_size: int | None = None,
        device: torch.device | str = "cpu",
        *,
        positions: Sequence[int] | Sequence[Sequence[int]] | Tensor | None = None,
        state_slots: Sequence[int] | Integers | Tensor | None = None,
        pad_to: Bucket | int | None = None,
        num_blocks: int | None = None,
    ) -> Batch:
        """Check a step on the host and copy it to the device.

        `kv_lens` count the new tokens. `positions` default to each token's index in its sequence; M-RoPE takes one
        row per axis. `pad_to` is a bucket or a token count. Blocks are checked against `num_blocks` if it is given,
        and in any case against the cache when an op is called. A batch for the delta net alone needs no tables.
        Tables are read fastest as one 2-D array or CPU tensor. Blocks that were freed behind a window are -1.
        """
        queries = read_integers("query_lens", query_lens)
        keys = read_integers("kv_lens", kv_lens, count=len(queries))
        for i, (query_len, kv_len) in enumerate(zip(queries, keys, strict=True)):
            if query_len > kv_len:
                raise InvalidInput(f"query_lens[{i}] is {query_len}; expected at most kv_lens[{i}], which is {kv_len}")
        query_array, key_array = np.array(queries, np.int64), np.array(keys, np.int64)
        starts = np.array([0, *accumulate(queries)], np.int64)
        tokens = read_integer("the sum of query_lens", starts[-1])
        owners = np.repeat(np.arange(len(queries)), query_array)
        places = np.arange(tokens) + (key_array - starts[1:])[owners]  # each new token's index in its sequence
        highest, freed = {}, []
        table: Integers
        slots: Integers
        if block_tables is None:
            size, table, slots = 0, np.zeros((len(queries), 1), np.int32), np.full(tokens, -1)
        else:
            size = read_integer("block_size", block_size, minimum=1)
            capacity = None if num_blocks is None else read_integer("num_blocks", num_blocks)
            table, gone, highest["block"] = read_tables(block_tables, query_array, key_array, size, capacity)
            slots = find_slots(table, owners, places, size)
            freed = [(i, n * size, keys[i] - queries[i]) for i, n in enumerate(gone.tolist()) if n and queries[i]]
        states = None
        if state_slots is not None:
            states = read_integers("state_slots", state_slots, count=len(queries), minimum=-INT32_MAX)
            used = [slot for slot, query in zip(states, queries, strict=True) if query and slot >= 0]
            if (slot := first_repeated(used)) is not None:
                raise InvalidInput(f"state_slots holds {slot} twice; expected a slot of its own for each sequence")
            highest["state slot"] = max(states, default=0)
        where = read_positions(torch.from_numpy(places) if positions is None else positions, tokens)
        if where.is_cpu and where.numel():
            highest["position"] = int(where.max())

        device = read_device(device)

        def send(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.from_numpy(values).to(device, dtype, copy=True)

        batch = cls(
            query_start=send(starts),
            kv_lens=send(key_array),
            block_table=send(table),
            slots=send(slots, torch.int64),
            positions=where.to(device, copy=True),
            state_slots=None if states is None else send(np.array(states, np.int64)),
            block_size=size,
            decode_only=set(queries) == {1},
            max_query_len=max(queries, default=0),
            max_kv_len=max(keys, default=0),
            host=HostLengths(tuple(queries), tuple(keys)),
            _highest=highest,
            _freed=tuple(freed),
        )
        return batch if pad_to is None else batch._padded(pad_to)

    @classmethod
    def from_tensors(
        cls,
        *,
        query_start: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        slots: Tensor,
        positions: Tensor,
        block_size: int,
        state_slots: Tensor | None = None,
        decode_only: bool = False,
        max_query_len: int | None = None,
        max_kv_len: int | None = None,
        host: HostLengths | None = None,
    ) -> Batch:
        """Wrap an engine's device tensors without a sync, so on an accelerator without checking their values.

        Contiguous tensors of the fields' own dtypes are shared, and others copied. Give `host` if the lengths are at
        hand: some kernels need it.
        """
        device = slots.device if isinstance(slots, Tensor) else torch.device("cpu")

        def take(name: str, value: Tensor, shape: tuple[int | None, ...], dtype: torch.dtype = torch.int32) -> Tensor:
            return check(name, value, shape, INTEGERS, device).to(dtype).contiguous()

        slots, kv_lens = take("slots", slots, (None,), torch.int64), take("kv_lens", kv_lens, (None,))
        tokens, sequences = len(slots), len(kv_lens)
        block_table = take("block_table", block_table, (sequences, None))
        if block_table.shape[1] == 0:
            raise InvalidInput("block_table has no columns; expected at least one")
        if decode_only and tokens != sequences:
            raise InvalidInput(f"decode_only is set for {tokens} tokens; expected {sequences}, one a sequence")
        if host is not None and not len(host.query_lens) == len(host.kv_lens) == sequences:
            raise InvalidInput(f"host has {len(host.query_lens)} and {len(host.kv_lens)} lengths; expected {sequences}")
        axes = (None,) if isinstance(positions, Tensor) and positions.dim() == 2 else ()
        block_size = read_integer("block_size", block_size, minimum=1)
        room = block_table.shape[1] * block_size
        if decode_only:
            max_query_len = 1
        elif max_query_len is None:
            max_query_len = tokens
        batch = cls(
            query_start=take("query_start", query_start, (sequences + 1,)),
            kv_lens=kv_lens,
            block_table=block_table,
            slots=slots,
            positions=take("positions", positions, (*axes, tokens), torch.int64),
            state_slots=None if state_slots is None else take("state_slots", state_slots, (sequences,)),
            block_size=block_size,
            decode_only=decode_only,
            max_query_len=read_integer("max_query_len", max_query_len),
            max_kv_len=room if max_kv_len is None else min(room, read_integer("max_kv_len", max_kv_len)),
            host=host,
        )
        batch._is_wrapped = True
        batch._check_lengths()
        return batch

    def _check_lengths(self) -> None:
        """Refuse what an engine says of its lengths if they show otherwise, wherever looking takes no sync."""
        if not self._is_wrapped:
            return
        lengths = [] if self.host is None else list(zip(self.host.query_lens, self.host.kv_lens, strict=True))
        if can_read(self.kv_lens):
            found = list(zip(self.query_start.diff().tolist(), self.kv_lens.tolist(), strict=True))
            for i, (said, actual) in enumerate(zip(lengths, found, strict=False)):
                if said != actual and all(actual):
                    raise InvalidInput(f"host has the query and KV lengths {said} for sequence {i}; expected {actual}")
            lengths = found
        # Lengths that pass the tensors' own sizes are no matter of bounds: the kernels deal with them.
        room, tokens = self.block_table.shape[1] * self.block_size, self.num_tokens
        for i, (query_len, kv_len) in enumerate(lengths):
            if query_len > 0 and self.max_kv_len < min(kv_len, room):
                raise InvalidInput(f"max_kv_len is {self.max_kv_len}; expected at least kv_lens[{i}], {kv_len}")
            if kv_len > 0 and self.max_query_len < min(query_len, tokens):
                bound = "decode_only is set" if self.decode_only else f"max_query_len is {self.max_query_len}"
                raise InvalidInput(f"{bound}, and sequence {i} has {query_len} new tokens")

    def _check_tensors(self) -> None:
        tokens, sequences = self.num_tokens, self.num_sequences
        for name, shape, dtype in (
            ("query_start", (sequences + 1,), torch.int32),
            ("kv_lens", (sequences,), torch.int32),
            ("block_table", (sequences, *self.block_table.shape[-1:]), torch.int32),
            ("slots", (tokens,), torch.int64),
            ("positions", (*self.positions.shape[-2:-1], tokens), torch.int64),
            ("state_slots", (sequences,), torch.int32),
        ):
            tensor = getattr(self, name)
            if tensor is not None and not check(name, tensor, shape, (dtype,), self.device).is_contiguous():
                raise InvalidInput(f"{name} is not contiguous; use Batch.from_tensors, which converts it")

    def _check_below(self, kind: str, capacity: int, first_key: FirstKey = _every_key) -> None:
        """Refuse an index past `capacity`, and remember the bound for replays, which skip the ops' checks.

        Blocks may be freed only before `first_key`.
        """
        if kind == "block":
            self._first_keys.add(first_key)
            if self._freed:
                self._check_freed(first_key)
        self._check_highest(kind, capacity)
        if capacity < self._capacity.get(kind, capacity + 1):
            self._capacity[kind] = capacity

    def _check_highest(self, kind: str, capacity: int) -> None:
        if self._highest.get(kind, 0) >= capacity:
            raise InvalidInput(
                f"batch uses {kind} {self._highest[kind]}, which is out of range; expected 0 to {capacity - 1}"
            )

    def _check_freed(self, first_key: FirstKey) -> None:
        for sequence, freed_keys, first_new in self._freed:
            if (first := first_key(first_new)) < freed_keys:
                raise InvalidInput(
                    f"block_tables[{sequence}][{first // self.block_size}] is -1, and its key {first} is needed; "
                    "only a spec with frees_blocks=True takes freed blocks, behind its window or chunk"
                )

    def _form(self) -> tuple[Any, ...]:
        """What, beside the bucket, two batches must share to replay one graph."""
        return self.device, self.block_size, self.positions.shape[:-1], self.state_slots is None, self.host is None

    def _fits(self, bucket: Bucket) -> bool:
        return (
            self.num_tokens <= bucket.tokens
            and self.num_sequences <= bucket.sequences
            and self._used_width() <= bucket.table_width
            and (not bucket.decode_only or self._decodes())
        )

    def _decodes(self) -> bool:
        """Whether row i is sequence i, once there is a row for each padding sequence."""
        if self.decode_only or self.host is None:
            return self.decode_only
        return self.max_query_len == 1 and 0 not in self.host.query_lens[: sum(self.host.query_lens)]

    def _used_width(self) -> int:
        return -(-self.max_kv_len // self.block_size) if self.block_size else 0

    def _padding(self, bucket: Bucket) -> Batch:
        """A batch of this form and the bucket's shapes that holds nothing but padding."""
        nothing = (0,) * bucket.sequences
        return Batch(
            query_start=self.query_start.new_zeros(bucket.sequences + 1),
            kv_lens=self.kv_lens.new_zeros(bucket.sequences),
            block_table=self.block_table.new_zeros(bucket.sequences, bucket.table_width),
            slots=self.slots.new_full((bucket.tokens,), -1),
            positions=self.positions.new_zeros(*self.positions.shape[:-1], bucket.tokens),
            state_slots=None if self.state_slots is None else self.state_slots.new_full((bucket.sequences,), -1),
            block_size=self.block_size,
            decode_only=bucket.decode_only,
            max_query_len=1 if bucket.decode_only else bucket.tokens,
            max_kv_len=bucket.table_width * self.block_size,
            host=self.host and HostLengths(nothing, nothing),
        )

    def _refresh(self, source: Batch) -> None:
        """Overwrite this padded batch in place, every tail included."""
        for kind, capacity in self._capacity.items():
            source._check_highest(kind, capacity)
        for first_key in self._first_keys if source._freed else ():
            source._check_freed(first_key)
        # Every column that fits, since a `max_kv_len` that could not be checked may be too low.
        sequences, width = source.num_sequences, min(source.block_table.shape[1], self.block_table.shape[1])
        self.query_start[: sequences + 1] = source.query_start
        self.query_start[sequences + 1 :] = source.query_start[-1]
        self.block_table.zero_()[:sequences, :width] = source.block_table[:, :width]
        self.kv_lens.zero_()[:sequences] = source.kv_lens
        self.slots.fill_(-1)[: source.num_tokens] = source.slots
        self.positions.zero_()[..., : source.num_tokens] = source.positions
        if self.state_slots is not None and source.state_slots is not None:
            self.state_slots.fill_(-1)[:sequences] = source.state_slots
        if source.host is not None:
            tail = (0,) * (self.num_sequences - sequences)
            self.host = HostLengths((*source.host.query_lens, *tail), (*source.host.kv_lens, *tail))
        self._highest, self._freed = source._highest, source._freed

    def _padded(self, size: Bucket | int) -> Batch:
        if not isinstance(size, Bucket):
            tokens = read_integer("pad_to", size, minimum=max(self.num_tokens, 1))
            sequences = tokens if self.decode_only else max(self.num_sequences, 1)
            size = Bucket(tokens, sequences, self.block_table.shape[1], self.decode_only)
        if not self._fits(size):
            needed = (self.num_tokens, self.num_sequences, self._used_width(), self.decode_only)
            raise InvalidInput(
                f"pad_to is {size}; this batch needs (tokens, sequences, table_width, decode_only) {needed}"
            )
        padded = self._padding(size)
        padded._refresh(self)
        return padded


def check_batch(batch: Any, device: torch.device) -> None:
    if not isinstance(batch, Batch):
        raise InvalidInput(f"batch is {type(batch).__name__}; expected a hal.Batch")
    if batch.device != device:
        raise InvalidInput(f"batch is on device {batch.device}; expected {device}")
