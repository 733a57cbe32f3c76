"""Decodes through all the layers of a plain MoE model in one graph replay, on the CPU.

Between two streams of weights Python runs from cold caches, at several times its usual cost. So the first layer's call
replays every layer, on the guess that the model only chains them. Each layer's own call then checks that guess: if it
got the input and the arguments that were assumed, and its ops are still the graph's, it returns its result and admits
the new token to its cache. Otherwise it runs as usual, since the replay wrote only past the end of each cache.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.integrations.transformers._appending import Buffer, whole_buffer
from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._paging import wrapped
from hal.integrations.transformers._versions import CACHE

PATIENCE = 8
"""Steps before a cache gets a graph, and the least that must still fit. Short answers would not repay the capture."""


class LayerOps(NamedTuple):
    """Both norms add the last sublayer's output to the residual."""

    first_norm: hal.Norm
    projections: list[hal.Linear]
    head_norms: list[hal.Norm]
    attention: hal.Attention
    output: hal.Linear
    second_norm: hal.Norm
    moe: hal.MoE


class Graph:
    """It belongs to the first layer's buffer, and holds the addresses of every layer's."""

    def __init__(self) -> None:
        self.runner: hal.GraphRunner | None = None
        self.layers: list[LayerOps] = []
        self.memory: list[Tensor] = []

    def release(self) -> None:
        """For good: this buffer gets no other graph."""
        self.runner, self.layers, self.memory = None, [], []

    def capture(self, buffers: list[Buffer], x: Tensor) -> None:
        owners = [buffer.owner() for buffer in buffers]
        if None in owners:
            raise Declined("a layer is not plain")
        layers = [owner.ops(x) for owner in owners]
        attention: Any = layers[0].attention.spec
        if len({(layer.attention.spec, layer.second_norm.spec.input_scale) for layer in layers}) > 1:
            raise Declined("its layers differ")
        caches = [wrapped(layer.attention, buffer, 0) for layer, buffer in zip(layers, buffers, strict=True)]
        rows, capacity, backend = buffers[0].rows, buffers[0].capacity, owners[0].site.backend
        if None in caches or any(buffer.capacity != capacity for buffer in buffers):
            raise Declined("its caches cannot be read in place")
        rope = hal.RopeSpec(theta=owners[0].rope_theta())
        front = backend.build(hal.QKVSpec(attention=attention, hidden_size=x.shape[2], rope=rope, projected=True))
        self._frequencies, self._block_size = rope.frequencies(attention.head_dim).repeat(2), attention.block_size
        self._tables = torch.arange(rows * capacity // self._block_size, device="cpu").view(rows, -1)
        bucket = hal.Bucket(rows, rows, self._tables.shape[1], decode_only=True)
        self.runner = hal.GraphRunner(backend, partial(_step, layers, front, caches), [bucket])
        self.layers, self.memory = layers, [buffer.k for buffer in buffers]
        for owner in owners:
            owner.lend_to(self)

    def replay(self, x: Tensor, length: int, positions: Any, angles: Any) -> list[Tensor]:
        """Each layer's output, which lasts until the next replay."""
        rows = len(x)
        if not isinstance(positions, Tensor) or positions.shape not in ((1, 1), (rows, 1)):
            raise Declined("its positions are not one for each row")
        if not isinstance(angles, tuple) or len(angles) != 2:
            raise Declined("it got no cos and sin")
        turns = positions[:, :, None] * self._frequencies
        for ours, theirs in zip((turns.cos(), turns.sin()), angles, strict=True):
            if theirs.shape != ours.shape or not (ours - theirs).abs().max() <= torch.finfo(x.dtype).eps + 1e-4:
                raise Declined("its RoPE is not the plain one")
        lengths = ([1] * rows, [length + 1] * rows)
        batch = hal.Batch.create(
            *lengths, self._tables, self._block_size, "cpu", positions=positions[:, 0].expand(rows)
        )
        if (runner := self.runner) is None:
            raise Declined("another thread has released the graph")
        return runner(x[:, 0], batch)


def _step(layers: list[LayerOps], front: hal.QKV, caches: list[hal.KVCache], h: Tensor, batch: hal.Batch) -> Any:
    outputs, update = [], None
    for layer, cache in zip(layers, caches, strict=True):
        if update is None:
            x = layer.first_norm(h)
        else:
            x, h = layer.first_norm(update, residual=h)
            outputs.append(h)
        parts = [projection(x) for projection in layer.projections]
        for at, norm in enumerate(layer.head_norms):
            parts[at] = norm(parts[at].unflatten(1, (-1, norm.spec.size))).flatten(1)
        mixed = layer.attention(front(torch.cat(parts, 1), cache, batch), cache, batch)
        x, h = layer.second_norm(layer.output(mixed.flatten(1)), residual=h)
        update = layer.moe(x)
    assert update is not None
    return [*outputs, torch.add(h, update, alpha=layers[-1].second_norm.spec.input_scale)]


class _Guess(NamedTuple):
    """A replay whose results the layers have yet to take."""

    graph: Graph
    arguments: dict[str, Any]
    states: list[Tensor]  # the input of each layer, and the last one's output
    length: int


def decode(owner: Any, index: int, x: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """The output of layer `index` for one new token in each row, or None if the layer has to run as usual."""
    cache, scratch = kwargs[CACHE], vars(owner.site.scratch)
    if index == 0:
        if unfinished := scratch.pop("guess", None):
            unfinished.graph.release()
        scratch["guess"] = _guess(x, kwargs)
    guess, buffer = scratch.pop("guess", None), whole_buffer(cache, index)
    if buffer is not None:
        buffer.owner = weakref.ref(owner)
    if guess is None:
        return None
    graph = guess.graph
    try:
        holds = (
            buffer is not None
            and index < len(graph.layers)
            and buffer.k is graph.memory[index]
            and buffer.length == guess.length
            and kwargs.keys() == guess.arguments.keys()
            and all(value is guess.arguments[name] for name, value in kwargs.items())
            and graph.layers[index] == owner.ops(x)  # in this order: new ops release the graph
            and torch.equal(x[:, 0], guess.states[index])
        )
    except Declined:
        holds = False
    if buffer is None or not holds:
        graph.release()
        return None
    if index + 1 < len(graph.layers):
        scratch["guess"] = guess
    buffer.length += 1
    cache.layers[index].keys, cache.layers[index].values = buffer.since(0)
    return guess.states[index + 1][:, None].clone()


def _guess(x: Tensor, kwargs: dict[str, Any]) -> _Guess | None:
    cache = kwargs[CACHE]
    first = whole_buffer(cache, 0)
    if first is None or first.rows != len(x):
        return None
    first.steps += 1
    is_new, room = first.graph is None, first.capacity - first.length
    if not (min(first.steps, room) > PATIENCE if is_new else first.graph.runner and room):
        return None
    graph = first.graph = first.graph or Graph()
    buffers: list[Any] = [whole_buffer(cache, index) for index in range(len(cache.layers))]
    try:
        if any(buffer is None or buffer.length != first.length for buffer in buffers):
            raise Declined("a layer has another kind of cache")
        if is_new:
            graph.capture(buffers, x)
        if [id(buffer.k) for buffer in buffers] != list(map(id, graph.memory)):
            raise Declined("a layer has a new buffer")
        outputs = graph.replay(x, first.length, kwargs["position_ids"], kwargs["position_embeddings"])
    except (Declined, hal.HalError):
        graph.release()
        return None
    return _Guess(graph, kwargs, [x[:, 0], *outputs], first.length)
