"""The paged KV cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hal.core.checks import FLOATS, check, check_divisor
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing, trace
from hal.core.graph.state import can_read
from hal.core.memory import plain
from hal.core.pools import Indices, Pool, check_indices, check_no_overlap, copy_entries, put_rows
from hal.core.types import CacheLayout, dtype_name
from hal.ops.attention.cache_codes import CODE_DTYPES, decode, encode_fp8, encode_int8

# How K and V lie in memory, as orders of (block, token, head, dim).
_MEMORY_ORDERS = {
    "token_major": ((0, 1, 2, 3), (0, 1, 2, 3)),
    "head_major": ((0, 2, 1, 3), (0, 2, 1, 3)),
    "key_transposed": ((0, 2, 3, 1), (0, 2, 1, 3)),
}
_SCALE_ORDER = (0, 2, 1)  # attention takes the scales of one head's keys together
_CACHE_DTYPES = {codes: name for name, codes in CODE_DTYPES.items()}
SCALES = ("k_scale", "v_scale")


class KVCache(Pool):
    """Keys and values in blocks. `attention.new_cache` allocates one; `KVCache(k, v)` wraps an engine's.

    `k` and `v` are always indexed [block, token, head, dim], and their strides give the layout:

    - token_major: each is contiguous.
    - head_major: each is [block, head, token, dim] in memory.
    - key_transposed: K is [block, head, dim, token] in memory, and V is head-major.
    - stacked: token-major, and the two halves of one [2, ...] tensor.
    - strided: anything else. A kernel that takes this takes every layout.

    In an 8-bit cache they hold codes, a value is code * scale, and `dtype` is that of `write` and `read`:

    - "fp8": e4m3 codes as uint8. `k_scale` and `v_scale` are float32 [head], and no write changes them.
    - "int8": `k_scale` and `v_scale` are float32 [block, token, head] with any strides, and are written with the codes.
    """

    def __init__(
        self,
        k: Tensor,
        v: Tensor,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        k, v = _fp8_as_bytes(plain("k", k)), _fp8_as_bytes(plain("v", v))
        self.k = check("k", k, (None,) * 4, (*FLOATS, *_CACHE_DTYPES), getattr(k, "device", torch.device("cpu")))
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
        self.cache_dtype = _CACHE_DTYPES.get(k.dtype)
        self.k_scale, self.v_scale = _check_scales("k_scale", k_scale, k), _check_scales("v_scale", v_scale, k)
        self.dtype = dtype or k.dtype
        if self.dtype not in (allowed := FLOATS if self.cache_dtype else (k.dtype,)):
            expected = " or ".join(map(dtype_name, allowed))
            raise InvalidInput(f"dtype is {dtype_name(dtype)}; expected that of the keys that are written, {expected}")
        self._form: tuple[Any, ...] = (k.device, self.dtype, *k.shape[1:], v.shape[3], self.cache_dtype)
        self._store: Callable[[Tensor, Tensor, KVCache, Tensor], None] = store
        row_scales: Any = (self.k_scale, self.v_scale) if self.cache_dtype == "int8" else ()
        super().__init__(self.k, self.v, *row_scales)

    def __reduce__(self) -> Any:
        return type(self), (self.k, self.v, self.k_scale, self.v_scale, self.dtype)

    def write(self, k: Tensor, v: Tensor, slots: Indices) -> None:
        """Store [T, kv_heads, D] keys and values. A negative slot is not written, nor a row past the last slot."""
        device, dtype, _, heads, key_dim, value_dim, _ = self._form
        if is_tracing():
            trace(self._handle, [k, v, torch.as_tensor(slots, device=device)], ([0], k.dtype), pool=self._traced)
            return
        slots = check_indices("slots", slots, self.num_blocks * self.block_size, device, skip_negative=True)
        count = slots.shape[0]
        if isinstance(k, Tensor) and isinstance(v, Tensor) and k.ndim and v.ndim and k.shape[0] == v.shape[0] > count:
            k, v = plain("k", k)[:count], plain("v", v)[:count]  # engines pad these for a graph, and not the slots
        k = check("k", k, (count, heads, key_dim), (dtype,), device)
        v = check("v", v, (count, heads, value_dim), (dtype,), device)
        if self._is_aliased and can_read(k) and not torch.allclose(k[..., :value_dim], v[..., :key_dim], 0, 0, True):
            raise InvalidInput("k and v differ, and this cache keeps both in the same memory; expected separate ones")
        if count:
            self._store(k, v, self, slots.contiguous())

    def read(self, slots: Indices) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values at `slots`, in `dtype`; zeros for a negative slot."""
        slots = check_indices("slots", slots, self.num_blocks * self.block_size, self.k.device, skip_negative=True)
        k, v = self._decoded(slots)
        if self.cache_dtype is None:
            return k, v
        largest = torch.finfo(self.dtype).max  # a value near it may have been rounded up
        return k.clamp(-largest, largest).to(self.dtype), v.clamp(-largest, largest).to(self.dtype)

    def copy_blocks(self, source: Indices, destination: Indices) -> None:
        """Copy whole blocks, reading every source before any write."""
        copy_entries(self._current(), source, destination)

    def __repr__(self) -> str:
        form = f"{self.layouts[0]}, {self.cache_dtype}" if self.cache_dtype else self.layouts[0]
        return f"<hal.KVCache of {self.num_blocks} blocks of {self.block_size}, {form}, on {self.k.device}>"

    def _decoded(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """`read` without its checks, and for an 8-bit cache in float32."""
        index, valid = _locate(self, slots)
        valid = valid[:, None, None]
        k, v, *row_scales = (pool[index] for pool in self._current())
        k_scale, v_scale = row_scales or (self.k_scale, self.v_scale)
        return torch.where(valid, decode(k, k_scale), 0), torch.where(valid, decode(v, v_scale), 0)

    def _with(self, *tensors: Tensor) -> KVCache:
        k, v, *row_scales = tensors
        k_scale, v_scale = row_scales or (self.k_scale, self.v_scale)
        return type(self)(k, v, k_scale, v_scale, self.dtype)

    def _untraced(self, inputs: list[Tensor], pool: tuple[Tensor, ...]) -> Tensor:
        self._over(*pool).write(*inputs)
        return inputs[0].new_empty(0)


def store(k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
    """The capture-safe write for any layout."""
    index, valid = _locate(cache, slots)
    for pool, scales, rows in ((cache.k, cache.k_scale, k), (cache.v, cache.v_scale, v)):
        if scales is None:
            put_rows(pool, index, rows, valid)
        elif cache.cache_dtype == "fp8":
            put_rows(pool, index, encode_fp8(rows, scales), valid)
        else:
            codes, row_scales = encode_int8(rows)
            put_rows(pool, index, codes, valid)
            put_rows(scales, index, row_scales, valid)


@torch.inference_mode(False)  # or it could be written only in that mode
def allocate(
    layout: CacheLayout,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    value_dim: int | None = None,
) -> dict[str, Tensor]:
    """The tensors of a cache's pool, by name. `dtype` is that of K and V in memory."""
    v_shape = (*shape[:3], value_dim or shape[3])

    # Zeros, because some SDKs' kernels multiply unused slots by zero.
    def zeros(order: tuple[int, ...], dtype: torch.dtype, shape: tuple[int, ...] = shape) -> Tensor:
        memory = torch.zeros([shape[axis] for axis in order], dtype=dtype, device=device)
        return memory.permute([order.index(axis) for axis in range(len(order))])

    if layout == "stacked":
        both = torch.zeros(2, *shape, dtype=dtype, device=device)
        pools = {"k": both[0], "v": both[1]}
    else:
        k_order, v_order = _MEMORY_ORDERS.get(layout, _MEMORY_ORDERS["token_major"])
        pools = {"k": zeros(k_order, dtype), "v": zeros(v_order, dtype, v_shape)}
    if dtype is torch.int8:
        pools |= {name: zeros(_SCALE_ORDER, torch.float32) for name in SCALES}
    return pools


def _fp8_as_bytes(pool: Any) -> Any:
    return pool.detach().view(torch.uint8) if getattr(pool, "dtype", None) is torch.float8_e4m3fn else pool


def _check_scales(name: str, scales: Any, k: Tensor) -> Tensor | None:
    if k.dtype is torch.uint8:
        return check_divisor(name, scales, k.shape[2:3], k.device)
    if k.dtype is torch.int8:
        checked = check(name, scales, k.shape[:3], (torch.float32,), k.device)
        check_no_overlap(name, checked)
        return checked
    if scales is not None:
        raise InvalidInput(f"{name} is given, but k is {dtype_name(k.dtype)}; only an 8-bit cache has scales")
    return None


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
