"""Calls a paged attention op on transformers' dense tensors: in place where they lie in a buffer, and else on a copy.

For latent attention, `k` and `v` are the two parts of a row, each with one head.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.integrations.transformers import _masks
from hal.integrations.transformers._appending import ALIGNMENT, Buffer, span_of
from hal.integrations.transformers._declining import Declined
from hal.vendor import is_capturing


class Sizes(NamedTuple):
    rows: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    causal: bool  # if there is no mask
    sparse: bool
    device: torch.device


@dataclass
class Step:
    """A mask as a batch, worked out by the first layer that meets it."""

    mask: Callable[[], Tensor | None]
    sizes: tuple[Sizes, bool]
    layout: Any  # a string is the reason why there is none
    pages: dict[Any, Any] = field(default_factory=dict)
    readers: set[str] = field(default_factory=set)

    @property
    def top_k(self) -> int | None:
        return None if self.layout.indices is None else self.layout.indices.shape[-1]


def step_of(scratch: Any, reader: str, mask: Any, sizes: Sizes) -> Step:
    """A layer that meets a mask for the second time reads it again: it may have been refilled in place."""
    if is_capturing():
        raise Declined("a graph is being captured, and reading the mask would sync")
    steps: list[Step] = vars(scratch).setdefault("steps", [])
    key = (sizes, mask is None)
    for step in steps:
        if step.sizes == key and step.mask() is mask and reader not in step.readers:
            break
    else:
        layout: Any
        try:
            if mask is None:
                layout = _masks.unmasked(*sizes[:3], causal=sizes.causal)
            else:
                layout = _masks.read(mask, *sizes[:5], sparse=sizes.sparse)
        except Declined as reason:
            layout = str(reason)
        step = Step((lambda: None) if mask is None else weakref.ref(mask), key, layout)
        steps[:] = [step, *[other for other in steps if other.mask() is not None or other.sizes[1]][:3]]
    step.readers.add(reader)
    if isinstance(step.layout, str):
        raise Declined(step.layout)
    return step


def attend(scratch: Any, op: Any, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[rows, heads, queries, size] to [rows, queries, heads, size]."""
    (rows, heads, queries, size), live = q.shape, step.layout.queries
    flat = (q if queries == 1 else q.transpose(1, 2)).reshape(-1, heads, size)
    flat = flat if live is None else flat[live]
    out = _in_place(op, step, flat, k, v)
    if out is None:
        out = _on_a_copy(scratch, op, step, flat, k, v)
    if live is not None:
        out = out.new_zeros(rows * queries, *out.shape[1:]).index_copy_(0, live, out)
    return out.reshape(rows, queries, heads, -1).contiguous()


def _in_place(op: Any, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    span, block_size = span_of(k, v), op.spec.block_size
    if span is None or ALIGNMENT % block_size:
        return None
    buffer, indices = span.buffer, step.layout.indices
    where = (buffer.rows, buffer.capacity, span.start)
    if (block_size, where) not in step.pages:
        step.pages[block_size, where] = step.layout.page_in_place(block_size, op.device, *where)
    out = None
    for shift, batch, own in step.pages[block_size, where] or ():
        if (cache := wrapped(op, buffer, shift)) is None:
            return None
        if own is None:
            return op(q, cache, batch, indices=indices)
        part = op(q[own], cache, batch, indices=None if indices is None else indices[own])
        out = (part.new_empty(len(q), *part.shape[1:]) if out is None else out).index_copy_(0, own, part)
    return out


def wrapped(op: Any, buffer: Buffer, shift: int) -> Any:
    """The buffer as the op's cache, with blocks that begin at slot `shift`. None if the kernel needs another layout."""
    key = (type(op), op.support.kernel, op.spec.block_size, shift)
    if key not in buffer.caches:
        slots = slice(shift, shift + buffer.rows * buffer.capacity)
        parts = [x[slots].unflatten(0, (-1, op.spec.block_size)) for x in (buffer.k, buffer.v)]
        try:
            cache = op.wrap_cache(*(parts if isinstance(op, hal.Attention) else (x[:, :, 0] for x in parts)))
        except hal.InvalidInput:
            cache = None
        buffer.caches[key] = cache
    return buffer.caches[key]


def _on_a_copy(scratch: Any, op: Any, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    spec, layout = op.spec, step.layout
    if spec.block_size not in step.pages:
        step.pages[spec.block_size] = layout.page(spec.block_size, op.device)
    batch, slots, blocks = step.pages[spec.block_size]

    # One cache serves all the layers of a form.
    form = (
        type(op),
        op.support.kernel,
        k.shape[1],
        k.shape[3],
        v.shape[3],
        k.dtype,
        spec.block_size,
        spec.cache_layout,
    )
    caches = vars(scratch).setdefault("caches", {})
    if form not in caches or not blocks <= caches[form].num_blocks <= 4 * blocks + 64:
        caches.pop(form, None)
        with torch.inference_mode(False):
            caches[form] = op.new_cache(blocks + blocks // 4 + 4)
    for keys, where in zip(layout.keys, slots, strict=True):
        parts = [x[keys.row].transpose(0, 1)[keys.columns] for x in (k, v)]
        caches[form].write(*(parts if isinstance(op, hal.Attention) else [torch.cat(parts, 2)[:, 0]]), where)
    return op(q, caches[form], batch, indices=layout.indices)
