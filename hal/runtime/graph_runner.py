"""Running a model's step from captured graphs, one per size bucket."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hal.core.batch import Batch, Bucket
from hal.core.errors import FallbackWarning, InvalidInput
from hal.core.graph.state import capturing, state
from hal.core.op import DecodeOnly
from hal.runtime.plugin import Replay

if TYPE_CHECKING:
    from hal.runtime.backend import Backend


@dataclass
class _Graph:
    inputs: list[Tensor]
    batch: Batch | None
    outputs: Any
    replay: Replay


class GraphRunner:
    """Calls `step(*inputs, batch)`, or `step(*inputs)` when there is no batch, from graphs.

    Inputs and outputs have one row per token. A call is padded to the smallest bucket that holds it, and runs eagerly
    if none does. A bucket is captured at its first use, on a batch of nothing but padding, so capture changes no cache
    or state. Outputs last until the next call. Use a runner from one thread at a time.
    """

    def __init__(self, backend: Backend, step: Callable[..., Any], buckets: Iterable[Bucket | int]) -> None:
        """An integer stands for a bucket of that many tokens, for steps without a batch."""
        self._backend = backend
        self._step = step
        found = [b if isinstance(b, Bucket) else Bucket(b, b, 1) for b in buckets]
        self._buckets = sorted(found, key=lambda b: (b.tokens, not b.decode_only, b.table_width, b.sequences))
        self._capture_step = backend._plugin.capture_group(backend.capabilities.target)
        self._graphs: dict[tuple[Any, ...], _Graph | None] = {}

    @property
    def captured(self) -> list[Bucket]:
        """The buckets that have a graph so far."""
        return [key[0] for key, graph in self._graphs.items() if graph is not None]

    def prepare(self, *arguments: Any) -> None:
        """Capture every bucket now, for calls with the form of this one. Ranks that hold different tokens must."""
        inputs, batch, _ = self._read(arguments)
        for bucket in reversed(self._buckets):
            self._graph(bucket, inputs, batch, on_demand=False)

    def close(self) -> None:
        """Free the graphs. NCCL cannot destroy a process group while a graph of its collectives lives."""
        self._graphs.clear()
        self._capture_step = self._backend._plugin.capture_group(self._backend.capabilities.target)

    def __call__(self, *arguments: Any) -> Any:
        """Takes what `step` takes."""
        inputs, batch, tokens = self._read(arguments)
        fitting = (b for b in self._buckets if (tokens <= b.tokens if batch is None else batch._fits(b)))
        bucket = next(fitting, None) if tokens else None
        graph = None if bucket is None else self._graph(bucket, inputs, batch, on_demand=True)
        if graph is None:
            return self._step(*arguments)
        with torch.inference_mode():
            if graph.batch is not None and batch is not None:
                graph.batch._refresh(batch)
            for buffer, value in zip(graph.inputs, inputs, strict=True):
                buffer[:tokens] = value
                buffer[tokens:] = 0
        graph.replay(graph.batch)
        return tree_map_only(Tensor, lambda output: output[:tokens], graph.outputs)

    def _read(self, arguments: tuple[Any, ...]) -> tuple[tuple[Tensor, ...], Batch | None, int]:
        batch = arguments[-1] if arguments and isinstance(arguments[-1], Batch) else None
        inputs = arguments if batch is None else arguments[:-1]
        tokens = None if batch is None else batch.num_tokens
        for position, value in enumerate(inputs):
            if not isinstance(value, Tensor) or value.dim() == 0:
                raise InvalidInput(f"input {position} is {value!r}; expected a tensor with one row per token")
            tokens = len(value) if tokens is None else tokens
            if len(value) != tokens:
                raise InvalidInput(f"input {position} has {len(value)} rows; expected {tokens}, one per token")
            if value.device != self._backend.device:
                raise InvalidInput(f"input {position} is on device {value.device}; expected {self._backend.device}")
        if tokens is None:
            raise InvalidInput("a graph runner needs an input tensor or a batch; it got neither")
        return inputs, batch, tokens

    def _graph(
        self, bucket: Bucket, inputs: tuple[Tensor, ...], batch: Batch | None, *, on_demand: bool
    ) -> _Graph | None:
        key = (bucket, batch and batch._form(), *((value.shape[1:], value.dtype) for value in inputs))
        if key not in self._graphs:
            state.on_demand = on_demand
            try:
                self._graphs[key] = self._capture(bucket, inputs, batch)
            except DecodeOnly as error:
                warnings.warn(f"{bucket} runs eagerly: {error}", FallbackWarning, stacklevel=3)
                self._graphs[key] = None
            finally:
                state.on_demand = False
        return self._graphs[key]

    def _capture(self, bucket: Bucket, inputs: tuple[Tensor, ...], batch: Batch | None) -> _Graph:
        buffers = [value.new_zeros(bucket.tokens, *value.shape[1:]) for value in inputs]
        padding = None if batch is None else batch._padding(bucket)
        outputs: Any = None

        def step() -> None:
            nonlocal outputs
            outputs = self._step(*buffers) if padding is None else self._step(*buffers, padding)

        def check_rows(output: Tensor) -> None:
            if output.shape[:1] != (bucket.tokens,):
                raise InvalidInput(
                    f"step returned shape {list(output.shape)}; expected {bucket.tokens} rows, one per token"
                )

        with torch.no_grad(), capturing():
            replay = self._capture_step(step)
        tree_map_only(Tensor, check_rows, outputs)
        return _Graph(buffers, padding, outputs, replay)
