"""The indexer's paged cache of keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hal.core.checks import FLOATS, check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing, trace
from hal.core.host_lists import read_integer
from hal.core.pools import Indices, Pool, check_indices, copy_entries, put_rows


class IndexerCache(Pool):
    """One key for each token, or for each `pool_ratio` tokens. `indexer.new_cache` allocates one.

    `k` is contiguous [block, row, dim]. It is addressed by the slots and block tables of tokens: a block of
    `block_size` tokens has ceil(block_size / pool_ratio) rows, and a pooled key lives with its group's last token, in
    row offset // pool_ratio of that token's block.
    """

    def __init__(self, k: Tensor, block_size: int | None = None, pool_ratio: int = 1) -> None:
        self.k = check("k", k, (None,) * 3, FLOATS, getattr(k, "device", torch.device("cpu")))
        if k.numel() == 0:
            raise InvalidInput(f"k has shape {list(k.shape)}; expected [blocks, rows, head_dim], none 0")
        if not k.is_contiguous():
            raise InvalidInput(f"k has strides {k.stride()}; expected a contiguous tensor")
        self.num_blocks, rows, head_dim = k.shape
        self.pool_ratio = read_integer("pool_ratio", pool_ratio, minimum=1)
        self.block_size = rows * pool_ratio if block_size is None else read_integer("block_size", block_size, minimum=1)
        if rows != (needed := rows_per_block(self.block_size, pool_ratio)):
            raise InvalidInput(
                f"k has {rows} rows in a block; expected {needed}, for block_size {block_size} and "
                f"pool_ratio {pool_ratio}"
            )
        self._form = (k.device, k.dtype, head_dim, self.block_size, self.pool_ratio)
        self._store: Callable[[Tensor, IndexerCache, Tensor], None] = store
        super().__init__(self.k)

    def __reduce__(self) -> Any:
        return type(self), (self.k, self.block_size, self.pool_ratio)

    def write(self, k: Tensor, slots: Indices) -> None:
        """Store [T, D] keys. A negative slot is not written: so give one for each token that ends no pooled group."""
        device, dtype, head_dim, *_ = self._form
        if is_tracing():
            trace(self._handle, [k, torch.as_tensor(slots, device=device)], ([0], k.dtype), pool=self._traced)
            return
        slots = self._checked(slots)
        k = check("k", k, (slots.shape[0], head_dim), (dtype,), device)
        if slots.shape[0]:
            self._store(k, self, slots.contiguous())

    def read(self, slots: Indices) -> Tensor:
        """Copies of the keys at `slots`; zeros for a negative slot."""
        return self._keys(self._checked(slots))

    def copy_blocks(self, source: Indices, destination: Indices) -> None:
        """Copy whole blocks, reading every source before any write."""
        copy_entries(self._current(), source, destination)

    def __repr__(self) -> str:
        return f"<hal.IndexerCache of {self.num_blocks} blocks of {self.block_size}, on {self.k.device}>"

    def _checked(self, slots: Indices) -> Tensor:
        return check_indices("slots", slots, self.num_blocks * self.block_size, self.k.device, skip_negative=True)

    def _locate(self, slots: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        valid = (slots >= 0) & (slots < self.num_blocks * self.block_size)
        slots = torch.where(valid, slots, 0)
        return (slots // self.block_size, slots % self.block_size // self.pool_ratio), valid

    def _keys(self, slots: Tensor) -> Tensor:
        index, valid = self._locate(slots)
        return torch.where(valid[..., None], self._current()[0][index], 0)

    def _with(self, *tensors: Tensor) -> IndexerCache:
        return type(self)(tensors[0], self.block_size, self.pool_ratio)

    def _untraced(self, inputs: list[Tensor], pool: tuple[Tensor, ...]) -> Tensor:
        self._over(*pool).write(*inputs)
        return inputs[0].new_empty(0)


def rows_per_block(block_size: int, pool_ratio: int) -> int:
    return -(-block_size // pool_ratio)


def store(k: Tensor, cache: IndexerCache, slots: Tensor) -> None:
    """The capture-safe write."""
    index, valid = cache._locate(slots)
    put_rows(cache.k, index, k, valid)
