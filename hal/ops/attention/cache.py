"""The paged KV cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hal.core.checks import FLOATS, check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing, trace
from hal.core.pools import Indices, Pool, check_indices, check_no_overlap, copy_entries, put_rows
from hal.core.types import CacheLayout

# How K and V lie in memory, as orders of (block, token, head, dim).
_MEMORY_ORDERS = {
    "token_major": ((0, 1, 2, 3), (0, 1, 2, 3)),
    "head_major": ((0, 2, 1, 3), (0, 2, 1, 3)),
    "key_transposed": ((0, 2, 3, 1), (0, 2, 1, 3)),
}


class KVCache(Pool):
    """Keys and values in blocks. `attention.new_cache` allocates one; `KVCache(k, v)` wraps an engine's.

    `k` and `v` are always indexed [block, token, head, dim], and their strides give the layout:

    - token_major: each is contiguous.
    - head_major: each is [block, head, token, dim] in memory.
    - key_transposed: K is [block, head, dim, token] in memory, and V is head-major.
    - stacked: token-major, and the two halves of one [2, ...] tensor.
    - strided: anything else. A kernel that takes this takes every layout.
    """

    def __init__(self, k: Tensor, v: Tensor) -> None:
        self.k = check("k", k, (None,) * 4, FLOATS, getattr(k, "device", torch.device("cpu")))
        self.v = check("v", v, (*k.shape[:3], None), (k.dtype,), k.device)
        if self.k.numel() == 0 or self.v.numel() == 0:
            raise InvalidInput(
                f"k has shape {list(k.shape)}; expected [blocks, block_size, kv_heads, head_dim], none 0"
            )
        check_no_overlap("k", self.k)
        check_no_overlap("v", self.v)
        self.num_blocks, self.block_size = k.shape[:2]
        self.layouts = _layouts(self.k, self.v)
        """Every layout that the strides satisfy."""
        self._form: tuple[Any, ...] = (k.device, k.dtype, *k.shape[1:], v.shape[3])
        self._store: Callable[[Tensor, Tensor, KVCache, Tensor], None] = store
        super().__init__(self.k, self.v)

    def write(self, k: Tensor, v: Tensor, slots: Indices) -> None:
        """Store [T, kv_heads, D] keys and values. A negative slot is not written, nor a row past the last slot."""
        device, dtype, _, heads, key_dim, value_dim = self._form
        if is_tracing():
            trace(self._handle, [k, v, torch.as_tensor(slots, device=device)], ([0], k.dtype), pool=self._traced)
            return
        slots = check_indices("slots", slots, self.num_blocks * self.block_size, device, skip_negative=True)
        count = slots.shape[0]
        if isinstance(k, Tensor) and isinstance(v, Tensor) and k.ndim and v.ndim and k.shape[0] == v.shape[0] > count:
            k, v = k[:count], v[:count]  # engines pad these for a graph, and not the slots
        k = check("k", k, (count, heads, key_dim), (dtype,), device)
        v = check("v", v, (count, heads, value_dim), (dtype,), device)
        if count:
            self._store(k, v, self, slots.contiguous())

    def read(self, slots: Indices) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values at `slots`; zeros for a negative slot."""
        slots = check_indices("slots", slots, self.num_blocks * self.block_size, self.k.device, skip_negative=True)
        index, valid = _locate(self, slots)
        valid = valid[:, None, None]
        k, v = self._current()
        return torch.where(valid, k[index], 0), torch.where(valid, v[index], 0)

    def copy_blocks(self, source: Indices, destination: Indices) -> None:
        """Copy whole blocks, reading every source before any write."""
        copy_entries(self._current(), source, destination)

    def __repr__(self) -> str:
        return f"<hal.KVCache of {self.num_blocks} blocks of {self.block_size}, {self.layouts[0]}, on {self.k.device}>"

    def _untraced(self, inputs: list[Tensor], pool: tuple[Tensor, ...]) -> Tensor:
        self._over(*pool).write(*inputs)
        return inputs[0].new_empty(0)


def store(k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
    """The capture-safe write for any layout."""
    index, valid = _locate(cache, slots)
    put_rows(cache.k, index, k, valid)
    put_rows(cache.v, index, v, valid)


@torch.inference_mode(False)  # or it could be written only in that mode
def allocate(
    layout: CacheLayout, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
) -> KVCache:
    # Zeros, because some SDKs' kernels multiply unused slots by zero.
    if layout == "stacked":
        both = torch.zeros(2, *shape, dtype=dtype, device=device)
        return KVCache(both[0], both[1])
    pools = []
    for order in _MEMORY_ORDERS.get(layout, _MEMORY_ORDERS["token_major"]):
        memory = torch.zeros([shape[axis] for axis in order], dtype=dtype, device=device)
        pools.append(memory.permute([order.index(axis) for axis in range(4)]))
    return KVCache(*pools)


def _locate(cache: KVCache, slots: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    blocks, size = cache.k.shape[:2]
    valid = (slots >= 0) & (slots < blocks * size)
    slots = torch.where(valid, slots, 0)
    return (slots // size, slots % size), valid


def _layouts(k: Tensor, v: Tensor) -> tuple[str, ...]:
    found = [
        name
        for name, (k_order, v_order) in _MEMORY_ORDERS.items()
        if k.permute(k_order).is_contiguous() and v.permute(v_order).is_contiguous()
    ]
    one_storage = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    if "token_major" in found and one_storage and v.storage_offset() == k.storage_offset() + k.numel():
        found.insert(0, "stacked")
    return (*found, "strided")
