"""Norms, RoPE and the KV store."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import FLOAT, HALF, INDEX, absent, check, in_range, one_of, require
from hal_backends._stand_in_kit.maths import rms, rotate_widened, write_slots
from hal_backends._stand_in_kit.maths import rotate as rotate_pairs

from ._sdk import A2_A3, EXCEPT_310P, OPS, Ascend

_SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16])


def _norm(sdk: Ascend, x: Tensor, gamma: Tensor, epsilon: float, offset: int = 0) -> tuple[Tensor, Tensor]:
    check("input", x, FLOAT)
    check("gamma", gamma, (x.dtype, torch.float32), x.shape[-max(gamma.dim(), 1) :])
    if sdk.chip == "310p":
        check("gamma", gamma, x.dtype)
        require(x.shape[-1] * x.itemsize >= 32, "310P needs a last axis of 32 bytes or more")
    y, inverse = rms(x, gamma.float() + offset, epsilon)
    return y.to(x.dtype), inverse


@OPS.op()
def npu_rms_norm(sdk: Ascend, input: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor]:
    return _norm(sdk, input, gamma, epsilon)


@OPS.op(chips=A2_A3)
def npu_gemma_rms_norm(sdk: Ascend, input: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor]:
    return _norm(sdk, input, gamma, epsilon, 1)


@OPS.op()
def npu_add_rms_norm(
    sdk: Ascend, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor, Tensor]:
    require(x1.numel(), "the inputs may not be empty")
    total = x1 + check("x2", x2, x1.dtype, x1.shape)
    return *_norm(sdk, total, check("gamma", gamma, x1.dtype), epsilon), total


def _rope(name: str, x: Tensor, rows: Tensor, head_size: int, adjacent: bool) -> Tensor:
    """`rows` holds each token's cosines and then its sines."""
    check(name, x, rows.dtype, (len(rows), None))
    require(x.shape[1] % head_size == 0 and rows.shape[1] <= head_size, f"{name} or the table does not fit head_size")
    cos, sin = rows.float()[:, None].chunk(2, -1)
    return rotate_pairs(x.unflatten(1, (-1, head_size)), cos, sin, adjacent=adjacent).flatten(1).to(x.dtype)


@OPS.op(chips=EXCEPT_310P)
def npu_mrope(
    sdk: Ascend,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: list[int] | None = None,
    rotary_mode: str = "half",
    cache_mode: str = "default",
) -> tuple[Tensor, Tensor]:
    tokens = len(check("query", query, FLOAT, (None, None)))
    width = check("cos_sin_cache", cos_sin_cache, query.dtype, (None, None)).shape[1]
    step = 16 if query.dtype == torch.float32 else 32
    require(head_size % step == 0 and width % step == 0, f"head_size and the rotary width must be multiples of {step}")
    one_of("rotary_mode", rotary_mode, ("half", "interleave"))
    recent = sdk.readings["mrope_interleave"] == "supported"
    one_of("cache_mode", cache_mode, ("default", "interleave") if recent else ("default",))
    sections = list(mrope_section or [0, 0, 0])
    plain = sections == [0, 0, 0]
    check("positions", positions, INDEX, (tokens,) if plain else (len(sections), tokens))
    rows = cos_sin_cache[in_range("positions", positions, len(cos_sin_cache))]
    if not plain:
        one_of("mrope_section", sections, _SECTIONS)
        require(2 * sum(sections) == width, "mrope_section must sum to half the rotary width")
        if cache_mode == "interleave":
            axes = [j % 3 if j < 3 * sections[1] else 0 for j in range(width // 2)]
        else:
            axes = [axis for axis, size in enumerate(sections) for _ in range(size)]
        rows = rows.gather(0, torch.tensor(axes * 2).expand(1, tokens, width))[0]
    adjacent = rotary_mode == "interleave"
    return _rope("query", query, rows, head_size, adjacent), _rope("key", key, rows, head_size, adjacent)


@OPS.op()
def npu_rotary_mul(
    sdk: Ascend, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    compiled = sdk.chip == "310p"
    one_of("the rank of input", check("input", input, FLOAT).dim(), (4,) if compiled else (3, 4))
    size = input.shape[-1]
    if input.dim() == 3:
        check("r1", r1, input.dtype, (len(input), 1, size))
    else:
        # A table that varies along one axis only suits every layout and mode.
        shapes = [(*(n if axis == kept else 1 for axis, n in enumerate(input.shape[:3])), size) for kept in range(3)]
        one_of("the shape of r1", tuple(check("r1", r1, input.dtype).shape), shapes)
    check("r2", r2, input.dtype, r1.shape)
    absent(rotate=rotate)
    one_of("rotary_mode", rotary_mode, ("half",) if compiled else ("half", "interleave"))
    require(size % 2 == 0 and size < 896, "the head size must be even and below 896")
    require(not compiled or size == 128, "310P needs a head size of 128")
    return rotate_widened(input, r1, r2, adjacent=rotary_mode == "interleave").to(input.dtype)


@OPS.op(writes=("query", "key"))
def npu_apply_rotary_pos_emb(
    sdk: Ascend, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    newer = sdk.chip == "950"
    one_of("layout", layout, ("BSND", "TND"))
    one_of("rotary_mode", rotary_mode, ("half", "interleave") if newer else ("half",))
    *tokens, _, size = check("query", query, FLOAT, (None,) * len(layout)).shape
    check("key", key, query.dtype, (*tokens, None, size))
    check("cos", cos, query.dtype, (*tokens, 1, size))
    check("sin", sin, query.dtype, cos.shape)
    fits = size % 2 == 0 and size <= 1024 if newer else size in (64, 128) and query.numel()
    require(fits, "the head size must be 64 or 128, and query not empty; on 950, any even size up to 1024")
    for x in (query, key):
        x.copy_(rotate_widened(x, cos, sin, adjacent=rotary_mode == "interleave"))
    return query, key


@OPS.op(writes=("query", "key"), syncs="copies from the host whenever the token count changes (107030)")
def _npu_rotary_embedding(
    sdk: Ascend,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    if sdk.first_rotary_table is None:
        sdk.first_rotary_table = check("cos_sin_cache", cos_sin_cache, HALF, (None, None)).clone()
    table = sdk.first_rotary_table
    rows = table[in_range("positions", check("positions", positions, INDEX, (None,)), len(table))]
    query.copy_(_rope("query", query, rows, head_size, not is_neox_style))
    key.copy_(_rope("key", key, rows, head_size, not is_neox_style))


def by_token(sdk: Ascend, name: str, cache: Tensor, dtype: torch.dtype, heads: int, size: int) -> Tensor:
    """A cache as [blocks, block_size, ...]. On 310P the two last axes are tiles of 16 channels, not heads."""
    if sdk.chip != "310p":
        return check(name, cache, dtype, (None, None, heads, size), contiguous=True)
    require(heads * size % 16 == 0, "kv_heads * D must be a multiple of 16")
    check(name, cache, dtype, (None, heads * size // 16, None, 16), contiguous=True)
    one_of("the block size", cache.shape[2], (64, 128))
    return cache.transpose(1, 2)


def store_rows(sdk: Ascend, op: str, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    where = torch.where(slots > 0, slots - 1, slots) if sdk.misindexed(op) else slots
    write_slots(cache, rows, where, negative=sdk.readings["negative_slot"])


def _store(sdk: Ascend, op: str, slots: Tensor, **stores: tuple[Tensor, Tensor]) -> None:
    dtype = stores["key"][0].dtype
    writes = []
    for name, (rows, cache) in stores.items():
        check(name, rows, (*FLOAT, torch.int8), (len(slots), None, None), contiguous=True)
        view = by_token(sdk, f"{name}_cache", cache, dtype, *rows.shape[1:])
        writes.append((view, check(name, rows, dtype).view(len(rows), *view.shape[2:])))
    for view, rows in writes:
        store_rows(sdk, op, view, rows, slots)


@OPS.op(chips=EXCEPT_310P, writes=("key_cache", "value_cache"), indexed=True)
def npu_scatter_pa_kv_cache(
    sdk: Ascend,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str = "PA_NZ",
) -> None:
    one_of("cache_mode, for a cache that is not tiled,", cache_mode, ("Norm",))
    check("slot_mapping", slot_mapping, INDEX, (None,), contiguous=True)
    _store(sdk, "npu_scatter_pa_kv_cache", slot_mapping, key=(key, key_cache), value=(value, value_cache))


@OPS.op(writes=("key_cache", "value_cache"), indexed=True)
def _npu_reshape_and_cache(
    sdk: Ascend, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    check("slot_indices", slot_indices, INDEX, (None,), contiguous=True)
    _store(sdk, "_npu_reshape_and_cache", slot_indices, key=(key, key_cache), value=(value, value_cache))


@OPS.op(writes=("input",))
def npu_scatter_nd_update_(sdk: Ascend, input: Tensor, indices: Tensor, updates: Tensor, /) -> Tensor:
    dtypes = (*FLOAT, torch.bool, *(() if sdk.chip == "310p" else (torch.int64, torch.int8)))
    check("input", input, dtypes)
    require(check("indices", indices, INDEX).dim() >= 2, "indices must have at least 2 dims")
    one_of("the last axis of indices", indices.shape[-1], (1,))
    check("updates", updates, input.dtype, (*indices.shape[:-1], *input.shape[1:]))
    write_slots(input[None], updates.flatten(0, indices.dim() - 2), indices.flatten(), negative="error")
    return input
