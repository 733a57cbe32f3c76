"""The paged cache of latent attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from hal.core.checks import FLOATS, check, check_divisor
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import allow_pool, is_tracing, trace
from hal.core.host_lists import read_integer
from hal.core.pools import Indices, Pool, check_indices, check_no_overlap, copy_entries, put_rows
from hal.core.types import dtype_name
from hal.ops.attention.cache_codes import CODE_DTYPES, decode, encode_fp8, encode_int8

LatentLayout = Literal["joined", "split", "strided"]
_CACHE_DTYPES = {codes: name for name, codes in CODE_DTYPES.items()}

# A compiled graph that is loaded from a cache may name these before any pool is made.
allow_pool(1)
allow_pool(3)


class LatentCache(Pool):
    """One row for each token, which all heads share. `attention.new_cache` allocates one.

    `latent` and `rotary` are a row's two parts, indexed [block, row, element], and their strides give the layout:

    - joined: they lie side by side in one contiguous tensor, `joined`, which is None in other layouts.
    - split: each is contiguous.
    - strided: anything else. A kernel that takes this takes every layout.

    With a `pool_ratio` r, there is a row for each r tokens. It is addressed by the slot of its group's last token, and
    lies in that block at offset // r. `block_size` counts tokens.

    In an 8-bit cache the parts hold codes, a value is code * scale, and `dtype` is that of `write` and `read`:

    - "fp8": e4m3 codes as uint8. `latent_scale` and `rotary_scale` are float32 [1], and no write changes them.
    - "int8": they are float32 [block, row] with any strides, and are written with the codes.

    Where rows have no rotary part, `rotary` has no elements and `rotary_scale` is None.
    """

    def __init__(
        self,
        latent: Tensor,
        rotary: Tensor | None = None,
        latent_scale: Tensor | float | None = None,
        rotary_scale: Tensor | float | None = None,
        dtype: torch.dtype | None = None,
        block_size: int | None = None,
        pool_ratio: int = 1,
    ) -> None:
        device = getattr(latent, "device", torch.device("cpu"))
        self.latent = latent = check("latent", _as_codes(latent), (None,) * 3, (*FLOATS, *_CACHE_DTYPES), device)
        if latent.numel() == 0:
            raise InvalidInput(f"latent has shape {list(latent.shape)}; expected [blocks, rows, latent_dim], none 0")
        rotary = latent[..., :0] if rotary is None else _as_codes(rotary)
        self.rotary = rotary = check("rotary", rotary, (*latent.shape[:2], None), (latent.dtype,), device)
        self.num_blocks, rows = latent.shape[:2]
        self.pool_ratio = read_integer("pool_ratio", pool_ratio, minimum=1)
        self.block_size = rows * pool_ratio if block_size is None else read_integer("block_size", block_size, minimum=1)
        if rows != (expected := -(-self.block_size // pool_ratio)):
            raise InvalidInput(
                f"latent has {rows} rows in a block; expected {expected}, "
                f"for block_size {self.block_size} and pool_ratio {pool_ratio}"
            )
        self.cache_dtype = _CACHE_DTYPES.get(latent.dtype)
        self.dtype = dtype or latent.dtype
        if self.dtype not in (allowed := FLOATS if self.cache_dtype else (latent.dtype,)):
            names = " or ".join(map(dtype_name, allowed))
            raise InvalidInput(f"dtype is {dtype_name(dtype)}; expected that of the rows that are written, {names}")
        self.latent_scale = _check_part("latent", latent, latent_scale)
        self.rotary_scale = _check_part("rotary", rotary, rotary_scale)

        self._widths = [part.shape[2] for part in (latent, rotary) if part.shape[2]]
        parts = (latent, rotary)[: len(self._widths)]
        self.joined = _joined(latent, rotary)
        found = {"joined": self.joined is not None, "split": all(map(Tensor.is_contiguous, parts)), "strided": True}
        self.layouts = tuple(name for name, holds in found.items() if holds)
        """Every layout that the strides satisfy."""
        sizes = (self.block_size, pool_ratio, latent.shape[2], rotary.shape[2])
        self._form: tuple[Any, ...] = (device, self.dtype, *sizes, self.cache_dtype)
        self._store: Callable[[Tensor, LatentCache, Tensor], None] = store
        row_scales: Any = (self.latent_scale, self.rotary_scale)[: len(parts)] if self.cache_dtype == "int8" else ()
        # A compiler may copy each of a pool's tensors, so joined parts travel as one.
        super().__init__(*(parts if self.joined is None else (self.joined,)), *row_scales)

    def __reduce__(self) -> Any:
        rest = (self.latent_scale, self.rotary_scale, self.dtype, self.block_size, self.pool_ratio)
        if self.joined is None:
            return type(self), (self.latent, self.rotary, *rest)
        return _from_joined, (self.joined, self.latent.shape[2], *rest)  # pickle would copy two views apart

    def write(self, rows: Tensor, slots: Indices) -> None:
        """Store [T, latent_dim + rotary_dim] rows. A negative slot is not written, nor a row past the last slot."""
        device = self.latent.device
        if is_tracing():
            trace(self._handle, [rows, torch.as_tensor(slots, device=device)], ([0], rows.dtype), pool=self._traced)
            return
        slots = check_indices("slots", slots, self.num_blocks * self.block_size, device, skip_negative=True)
        count = slots.shape[0]
        if isinstance(rows, Tensor) and rows.ndim and rows.shape[0] > count:
            rows = rows[:count]  # engines pad these for a graph, and not the slots
        rows = check("rows", rows, (count, sum(self._widths)), (self.dtype,), device)
        if count:
            self._store(rows, self, slots.contiguous())

    def read(self, slots: Indices) -> Tensor:
        """Copies of the rows at `slots`, in `dtype`; zeros for a negative slot."""
        slots = check_indices("slots", slots, self.num_blocks * self.block_size, self.latent.device, skip_negative=True)
        rows = self._decoded(slots)
        if self.cache_dtype is None:
            return rows
        largest = torch.finfo(self.dtype).max  # a value near it may have been rounded up
        return rows.clamp(-largest, largest).to(self.dtype)

    def copy_blocks(self, source: Indices, destination: Indices) -> None:
        """Copy whole blocks, reading every source before any write."""
        copy_entries(self._current(), source, destination)

    def __repr__(self) -> str:
        form = f"{self.layouts[0]}, {self.cache_dtype}" if self.cache_dtype else self.layouts[0]
        return f"<hal.LatentCache of {self.num_blocks} blocks of {self.block_size}, {form}, on {self.latent.device}>"

    def _parts(self, tensors: tuple[Tensor, ...]) -> list[tuple[Tensor, Tensor | None]]:
        """Each part that has elements, with its scales, out of the pool's tensors."""
        count = len(self._widths)
        parts = tensors[:count] if self.joined is None else tensors[0].split(self._widths, 2)
        scales = tensors[-count:] if self.cache_dtype == "int8" else (self.latent_scale, self.rotary_scale)
        return list(zip(parts, scales, strict=False))

    def _locate(self, slots: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        valid = (slots >= 0) & (slots < self.num_blocks * self.block_size)
        slots = torch.where(valid, slots, 0)
        return (slots // self.block_size, slots % self.block_size // self.pool_ratio), valid

    def _decoded(self, slots: Tensor) -> Tensor:
        """`read` without its checks, for slots of any shape, and for an 8-bit cache in float32."""
        index, valid = self._locate(slots)
        parts = [
            decode(part[index], scale[index] if scale is not None and self.cache_dtype == "int8" else scale)
            for part, scale in self._parts(self._current())
        ]
        return torch.where(valid[..., None], torch.cat(parts, -1), 0)

    def _with(self, *tensors: Tensor) -> LatentCache:
        (latent, latent_scale), (rotary, rotary_scale), *_ = *self._parts(tensors), (None, None)
        assert latent is not None
        return type(self)(latent, rotary, latent_scale, rotary_scale, self.dtype, self.block_size, self.pool_ratio)

    def _untraced(self, inputs: list[Tensor], pool: tuple[Tensor, ...]) -> Tensor:
        self._over(*pool).write(*inputs)
        return inputs[0].new_empty(0)


def store(rows: Tensor, cache: LatentCache, slots: Tensor) -> None:
    """The capture-safe write for any layout."""
    index, valid = cache._locate(slots)
    for values, (part, scales) in zip(rows.split(cache._widths, 1), cache._parts(cache._tensors), strict=True):
        if scales is None:
            put_rows(part, index, values, valid)
        elif cache.cache_dtype == "fp8":
            put_rows(part, index, encode_fp8(values, scales), valid)
        else:
            codes, row_scales = encode_int8(values)
            put_rows(part, index, codes, valid)
            put_rows(scales, index, row_scales, valid)


@torch.inference_mode(False)  # or it could be written only in that mode
def allocate(
    layout: LatentLayout, shape: tuple[int, int], widths: dict[str, int], dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """The tensors of a cache's pool, by name. `shape` is blocks and rows, and `dtype` that of the parts in memory."""

    # Zeros, because some SDKs' kernels multiply unused slots by zero.
    def zeros(widths: list[int], dtype: torch.dtype) -> list[Tensor]:
        if layout != "joined":
            return [torch.zeros(*shape, width, dtype=dtype, device=device) for width in widths]
        memory = torch.zeros(*shape, sum(widths), dtype=dtype, device=device)
        return [memory[..., sum(widths[:index]) :][..., :width] for index, width in enumerate(widths)]

    pools = dict(zip(widths, zeros(list(widths.values()), dtype), strict=True))
    if dtype is torch.int8:
        scales = zeros([1] * len(widths), torch.float32)
        pools |= {f"{name}_scale": each[..., 0] for name, each in zip(widths, scales, strict=True)}
    return pools


def _from_joined(joined: Tensor, latent_dim: int, *rest: Any) -> LatentCache:
    return LatentCache(joined[..., :latent_dim], joined[..., latent_dim:], *rest)


def _as_codes(part: Any) -> Any:
    return part.detach().view(torch.uint8) if getattr(part, "dtype", None) is torch.float8_e4m3fn else part


def _check_part(name: str, part: Tensor, scales: Any) -> Tensor | None:
    """Returns the part's scales."""
    if part.shape[2]:
        check_no_overlap(name, part)
        if part.dtype is torch.uint8:
            return check_divisor(f"{name}_scale", scales, (1,), part.device)
        if part.dtype is torch.int8:
            checked = check(f"{name}_scale", scales, part.shape[:2], (torch.float32,), part.device)
            check_no_overlap(f"{name}_scale", checked)
            return checked
    if scales is not None:
        raise InvalidInput(f"{name}_scale is given; only an 8-bit {name} part has scales")
    return None


def _joined(latent: Tensor, rotary: Tensor) -> Tensor | None:
    """The contiguous tensor that holds both parts side by side, if there is one."""
    blocks, rows, size = latent.shape
    width = size + rotary.shape[2]
    if size == width:
        return latent if latent.is_contiguous() else None
    strides = (rows * width, width, 1)
    is_packed = all(
        length == 1 or found == expected
        for part in (latent, rotary)
        for length, found, expected in zip(part.shape, part.stride(), strides, strict=True)
    )
    one_storage = latent.untyped_storage().data_ptr() == rotary.untyped_storage().data_ptr()
    if is_packed and one_storage and rotary.storage_offset() == latent.storage_offset() + size:
        return latent.as_strided((blocks, rows, width), strides)
    return None
