"""The sequences of a sample call, and where their keys and states live."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from hal.core.batch import Batch, Bucket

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

    def cached_slots(self) -> Tensor:
        """The cache slots of the keys from before this step."""
        assert self.block_size and self.tables is not None
        slots = [torch.zeros(0, dtype=torch.int64)]
        for table, queries, keys in zip(self.tables, self.query_lens, self.kv_lens, strict=True):
            starts = torch.tensor(table, dtype=torch.int64) * self.block_size
            slots.append((starts[:, None] + torch.arange(self.block_size)).flatten()[: keys - queries])
        return torch.cat(slots)

    def written_blocks(self) -> tuple[Tensor, ...]:
        """The block and offset of each token that this step stores."""
        batch = self.create()
        slots = batch.slots[batch.slots >= 0]
        return slots // batch.block_size, slots % batch.block_size

    def written_states(self) -> tuple[Tensor, ...]:
        """The state slots that this step updates."""
        pairs = zip(self.state_slots or (), self.query_lens, strict=True)
        return (torch.tensor([slot for slot, queries in pairs if queries and slot >= 0], dtype=torch.int64),)
