"""The sequences of a sample call, and where their keys and states live."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from hal.core.batch import Batch, Bucket
from hal.core.random import Random

# Of no sequence, so that a stray read or write can show.
SPARE_ENTRIES = 2


@dataclass
class Sequences:
    """A batch, as `Batch.create` takes it."""

    query_lens: list[int]
    kv_lens: list[int]
    block_size: int | None = None
    tables: list[list[int]] | None = None
    positions: Tensor | None = None
    state_slots: list[int] | None = None
    pad_to: Bucket | None = None

    def create(self, device: torch.device | str = "cpu") -> Batch:
        return Batch.create(
            self.query_lens,
            self.kv_lens,
            self.tables,
            self.block_size,
            device,
            positions=self.positions,
            state_slots=self.state_slots,
            pad_to=self.pad_to,
        )

    def deal_blocks(self, rng: random.Random, at_least: int = 0) -> int:
        """Give each sequence shuffled blocks. Returns how many the cache has."""
        assert self.block_size
        counts = [math.ceil(keys / self.block_size) for keys in self.kv_lens]
        total = max(at_least, sum(counts) + SPARE_ENTRIES)
        free = list(range(total))
        rng.shuffle(free)
        self.tables = [[free.pop() for _ in range(count)] for count in counts]
        return total

    def deal_state_slots(self, rng: random.Random, at_least: int = 0) -> int:
        """Give each sequence a state slot. Returns how many the pool has."""
        total = max(at_least, len(self.kv_lens) + SPARE_ENTRIES)
        self.state_slots = rng.sample(range(total), len(self.kv_lens))
        return total

    def free_behind(self, first_key: Callable[[int], int], pools: Collection[Tensor]) -> None:
        """Keys behind a sequence's first query become NaN, and every other sequence gives up the blocks of them."""
        assert self.block_size and self.tables is not None
        for index, table in enumerate(self.tables):
            whole, rest = divmod(first_key(self.kv_lens[index] - self.query_lens[index]), self.block_size)
            for pool in pools:
                pool[table[:whole]] = math.nan
                pool[table[whole : whole + 1], :rest] = math.nan
            if index % 2 == 0:
                table[:whole] = [-1] * whole

    def draw_indices(self, values: Random, top_k: int, pool_ratio: int = 1) -> Tensor:
        """For each new token, up to `top_k` of the rows that it sees, in any order and then -1. Some get fewer."""
        chosen = [torch.zeros(0, top_k, dtype=torch.int64, device=values.device)]
        for queries, keys in zip(self.query_lens, self.kv_lens, strict=True):
            seen = torch.arange(keys - queries + 1, keys + 1, device=values.device)[:, None] // pool_ratio
            rows = torch.arange(max(keys // pool_ratio, top_k), device=values.device)
            order = (values.uniform(queries, len(rows)) + (rows >= seen)).topk(top_k, largest=False).indices
            fewer = values.integers(8 * top_k, queries, 1)
            chosen.append(torch.where(rows[:top_k] < torch.minimum(seen, fewer), order, -1))
        return torch.cat(chosen).int()

    def cached_slots(self, pool_ratio: int = 1) -> Tensor:
        """The cache slots of the keys from before this step. With a ratio, only those that end a group."""
        assert self.block_size and self.tables is not None
        slots = [torch.zeros(0, dtype=torch.int64)]
        for table, queries, keys in zip(self.tables, self.query_lens, self.kv_lens, strict=True):
            starts = torch.tensor(table, dtype=torch.int64) * self.block_size
            slots.append(
                (starts[:, None] + torch.arange(self.block_size)).flatten()[
                    pool_ratio - 1 : keys - queries : pool_ratio
                ]
            )
        return torch.cat(slots)

    def written_blocks(self, pool_ratio: int = 1) -> tuple[Tensor, ...]:
        """The block and row of each token that this step stores. With a ratio, of those that end a group."""
        batch, pairs = self.create(), zip(self.query_lens, self.kv_lens, strict=True)
        lengths = [length for queries, keys in pairs for length in range(keys - queries + 1, keys + 1)]
        slots = batch.slots[: len(lengths)][torch.tensor(lengths) % pool_ratio == 0]
        slots = slots[slots >= 0]
        return slots // batch.block_size, slots % batch.block_size // pool_ratio

    def written_states(self) -> tuple[Tensor, ...]:
        """The state slots that this step updates."""
        pairs = zip(self.state_slots or (), self.query_lens, strict=True)
        return (torch.tensor([slot for slot, queries in pairs if queries and slot >= 0], dtype=torch.int64),)
