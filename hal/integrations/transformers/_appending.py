"""Appends to transformers' dynamic cache without copying it.

The cache and its layers stay transformers' own. Only a layer's `keys` and `values` become views of a buffer that has
room to grow, and that attention reads in place. Nothing that was handed out is ever overwritten: after a crop or a
reorder, and in a copy of a cache, the next update starts a new buffer.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hal.integrations.transformers._versions import is_recording_past

ALIGNMENT = 128
"""Of a row's capacity. Attention reads in place with any block size that divides it."""
_SPARE = 512  # tokens, for a sequence that has outgrown a buffer: each new one needs a new graph


class Buffer:
    """`k` and `v` are [slots, heads, size]: each row's tokens in turn, and a spare block for a shifted view."""

    def __init__(self, writer: Any, k: Tensor, v: Tensor, tokens: int, spare: int) -> None:
        self.writer = weakref.ref(writer)  # the one cache layer that may append: a copy may be in another thread
        self.rows, self.length = k.shape[0], 0
        self.capacity = -(-(tokens + max(tokens // 4, spare)) // ALIGNMENT) * ALIGNMENT
        slots = self.rows * self.capacity
        with torch.inference_mode(False):  # or it could be written only in that mode
            self.k, self.v = (x.new_zeros(slots + ALIGNMENT, x.shape[1], x.shape[3]) for x in (k, v))
            self._grids = [x[:slots].unflatten(0, (self.rows, -1)).transpose(1, 2) for x in (self.k, self.v)]
        self.form = _form(k, v)
        self.caches: dict[Any, Any] = {}  # attention's, over this memory
        # For decoding from a graph: the decoder layer that fills it, the steps so far, and the first layer's graph.
        self.owner: Callable[[], Any] = lambda: None
        self.steps = 0
        self.graph: Any = None

    def append(self, k: Tensor, v: Tensor) -> None:
        (keys, values), count = self._grids, k.shape[2]
        keys.narrow(2, self.length, count).copy_(k)
        values.narrow(2, self.length, count).copy_(v)
        self.length += count

    def since(self, start: int) -> tuple[Tensor, Tensor]:
        """The latest tokens, as transformers indexes them: [rows, heads, tokens, size]."""
        (keys, values), count = self._grids, self.length - start
        keys, values = keys.narrow(2, start, count), values.narrow(2, start, count)
        key = id(keys)
        watch = weakref.ref(keys, lambda _: _spans.pop(key, None))
        _spans[key] = Span(self, start, self.length, values, watch, (keys.data_ptr(), values.data_ptr()))
        return keys, values


class Span(NamedTuple):
    buffer: Buffer
    start: int
    stop: int
    values: Tensor
    keys: weakref.ref[Tensor]
    addresses: tuple[int, int]  # assigning to `.data` moves a tensor out of the buffer


_spans: dict[int, Span] = {}
"""By the id of the keys, while they live. torch's weak dictionary takes several times as long."""


def span_of(keys: Tensor, values: Tensor) -> Span | None:
    """Where these lie, if they are views of a buffer."""
    span = _spans.get(id(keys))
    if span is None or span.values is not values:
        return None
    return span if span.addresses == (keys.data_ptr(), values.data_ptr()) else None


def whole_buffer(cache: Any, index: int) -> Buffer | None:
    """The buffer of a plain layer of a dynamic cache, if the layer holds all of it and may append."""
    if type(cache) is not DynamicCache or cache.offloading or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    span = span_of(layer.keys, layer.values) if type(layer) is DynamicLayer else None
    is_whole = span and span.start == 0 and span.stop == span.buffer.length
    return span.buffer if span and is_whole and span.buffer.writer() is layer else None


class AppendingCache(DynamicCache):
    """A dynamic cache as one attention call sees it."""

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        update = getattr(type(layer), "update", None)
        slides = update is DynamicSlidingWindowLayer.update and not is_recording_past(layer)
        span = _append(layer, key_states, value_states) if slides or update is DynamicLayer.update else None
        if span is None:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        buffer, start = span
        visible = layer.keys, layer.values = buffer.since(start)
        if slides:
            layer.cumulative_length += key_states.shape[2]
            layer.keys, layer.values = buffer.since(max(start, buffer.length - layer.sliding_window + 1))
        return visible


def appending(cache: Any) -> Any:
    """A view that shares all the state of a dynamic cache. Any other cache comes back as it is."""
    if type(cache) is not DynamicCache or cache.offloading:
        return cache
    view = object.__new__(AppendingCache)
    view.__dict__ = cache.__dict__
    return view


def _append(layer: Any, k: Tensor, v: Tensor) -> tuple[Buffer, int] | None:
    """The buffer that now holds the layer's tokens and the new ones, and where they start. None changes nothing."""
    if not (type(k) is type(v) is Tensor and k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]):
        return None
    if not layer.is_initialized:
        layer.lazy_initialization(k, v)
    keys, values, form = layer.keys, layer.values, _form(k, v)
    held = keys.shape[2] if keys.ndim == 4 else 0
    tokens = held + k.shape[2]
    if span := span_of(keys, values):
        buffer = span.buffer
        # A window leaves most of a long prompt's buffer behind.
        is_wasteful = span.start and buffer.capacity > 2 * tokens + 2 * ALIGNMENT
        has_room = span.start + tokens <= buffer.capacity and not is_wasteful
        if has_room and buffer.writer() is layer and span.stop == buffer.length and buffer.form == form:
            buffer.append(k, v)
            return buffer, span.start
    if keys.numel() and not (held and type(keys) is Tensor and _form(keys, values) == form):
        return None
    buffer = Buffer(layer, k, v, tokens, _SPARE if span and not span.start else 1)
    if span:
        buffer.owner, buffer.steps = span.buffer.owner, span.buffer.steps
    if held:
        buffer.append(keys, values)
    buffer.append(k, v)
    return buffer, 0


def _form(k: Tensor, v: Tensor) -> tuple[Any, ...]:
    rows, heads, _, size = k.shape
    return rows, heads, size, v.shape[3], k.dtype, v.dtype, k.device
