"""Running a model's step from captured graphs, one per size bucket."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hal.core.batch import Batch, Bucket
from hal.core.collectives import in_step
from hal.core.errors import FallbackWarning, InvalidInput
from hal.core.graph.compiling import is_tracing
from hal.core.graph.state import Uses, Verifiable, capturing, is_capturing, state
from hal.core.graph.tracers import foreign_tracer
from hal.core.host_lists import read_integers
from hal.core.memory import Held, plain
from hal.core.op import DecodeOnly, Op
from hal.runtime.graph_outputs import Outputs, Rows
from hal.runtime.plugin import Replay

if TYPE_CHECKING:
    from hal.runtime.backend import Backend

Argument = Tensor | Batch


@dataclass
class _Graph:
    arguments: list[Argument]  # padded to the bucket
    written: list[int]  # the positions of the inputs that the step changes in place
    outputs: Outputs
    memory: Collection[Verifiable]
    replay: Replay


class GraphRunner:
    """Calls `step` from graphs. Its arguments are tensors and batches, in any order.

    Tensors have one row per token or per sequence. A call is padded to the smallest bucket that holds it, and runs
    eagerly if none does. A bucket is captured at its first use, on batches of nothing but padding, so capture changes
    no cache or state. Outputs last until the next call. Use a runner from one thread at a time.
    """

    def __init__(
        self,
        backend: Backend,
        step: Callable[..., Any],
        buckets: Iterable[Bucket | int],
        *,
        per_sequence: Iterable[int] = (),
    ) -> None:
        """An integer stands for a bucket of that many tokens, for steps without a batch.

        `per_sequence` gives the positions, among the step's arguments, of the inputs with one row per sequence.
        """
        self._backend = backend
        self._step = step
        self._per_sequence = frozenset(read_integers("per_sequence", per_sequence))
        found = [b if isinstance(b, Bucket) else Bucket(b, b, 1) for b in buckets]
        self._buckets = sorted(found, key=lambda b: (b.tokens, not b.decode_only, b.table_width, b.sequences))
        self._capture_step = backend._plugin.capture_group(backend.capabilities.target)
        self._graphs: dict[tuple[Any, ...], _Graph | None] = {}
        self._groups: set[Any] = set(step._groups if isinstance(step, Op) else ())  # that the step is seen to use

    @property
    def captured(self) -> list[Bucket]:
        """The buckets that have a graph so far."""
        return [key[0] for key, graph in self._graphs.items() if graph is not None]

    def prepare(self, *arguments: Any) -> None:
        """Capture every bucket now, for calls with the form of this one. Ranks that hold different tokens must."""
        with in_step(self._groups):
            checked, _, _ = self._read(arguments)
            for bucket in reversed(self._buckets):
                self._graph(bucket, checked, on_demand=False)

    def close(self) -> None:
        """Free the graphs. NCCL cannot destroy a process group while a graph of its collectives lives."""
        self._graphs.clear()
        self._groups.clear()
        self._capture_step = self._backend._plugin.capture_group(self._backend.capabilities.target)

    def __call__(self, *arguments: Any) -> Any:
        """Takes what `step` takes."""
        if is_tracing() or is_capturing() or foreign_tracer():
            return self._step(*arguments)  # whoever is recording would not see a replay
        with in_step(self._groups):
            checked, batches, rows = self._read(arguments)
            bucket = self._bucket(batches, rows.tokens)
            graph = None if bucket is None else self._graph(bucket, checked, on_demand=True)
            if bucket is None or graph is None:
                return self._step(*arguments)
            if not graph.outputs.is_known_for(rows):
                if self._groups:  # other ranks would take a run on padding for this call
                    outputs = self._step(*arguments)
                    graph.outputs.learn(outputs, rows)
                    return outputs
                with torch.no_grad():
                    graph.outputs.learn(self._step(*self._padding(Bucket(*rows, bucket.table_width), checked)), rows)
            self._replay(graph, checked)
            return graph.outputs.of(rows)

    def _read(self, arguments: Sequence[Any]) -> tuple[list[Argument], list[Batch], Rows]:
        batches = [value for value in arguments if isinstance(value, Batch)]
        rows = Rows(batches[0].num_tokens, batches[0].num_sequences) if batches else None
        for batch in batches:
            batch._verify()
            batch._check_lengths()
            if (batch.num_tokens, batch.num_sequences) != rows:
                raise InvalidInput(f"one batch is {batches[0]} and another {batch}; expected the same counts")
        if self._per_sequence and not batches:
            raise InvalidInput("per_sequence is set, and the call has no batch to count the sequences")
        checked = [plain(f"input {position}", value) for position, value in enumerate(arguments)]
        for position in self._per_sequence:
            if position >= len(checked) or not isinstance(checked[position], Tensor):
                raise InvalidInput(f"per_sequence holds {position}; expected the position of a tensor argument")
        for position, value in enumerate(checked):
            if not isinstance(value, Batch):
                rows = self._check_input(position, value, rows)
        if rows is None:
            raise InvalidInput("a graph runner needs an input tensor or a batch; it got neither")
        return checked, batches, rows

    def _check_input(self, position: int, value: Any, rows: Rows | None) -> Rows:
        if not isinstance(value, Tensor) or value.dim() == 0:
            raise InvalidInput(f"input {position} is {value!r}; expected a tensor with one row per token")
        found = value.shape[0]
        rows = rows or Rows(found, found)
        if position in self._per_sequence:
            if found != rows.sequences:
                raise InvalidInput(f"input {position} has {found} rows; expected {rows.sequences}, one per sequence")
        elif found != rows.tokens:
            hint = "; list it in per_sequence if it has one per sequence" if found == rows.sequences else ""
            raise InvalidInput(f"input {position} has {found} rows; expected {rows.tokens}, one per token{hint}")
        if value.device != self._backend.device:
            raise InvalidInput(f"input {position} is on device {value.device}; expected {self._backend.device}")
        return rows

    def _bucket(self, batches: Sequence[Batch], tokens: int) -> Bucket | None:
        if not tokens or (batches and not batches[0].num_sequences):
            return None
        fitting = (b for b in self._buckets if tokens <= b.tokens and all(batch._fits(b) for batch in batches))
        return next(fitting, None)

    def _graph(self, bucket: Bucket, arguments: Sequence[Argument], *, on_demand: bool) -> _Graph | None:
        key = (bucket, *(a._form() if isinstance(a, Batch) else (a.shape[1:], a.dtype) for a in arguments))
        if key not in self._graphs:
            try:
                with self._watching(on_demand) as uses:
                    self._graphs[key] = self._capture(bucket, arguments, uses)
            except DecodeOnly as error:
                warnings.warn(f"{bucket} runs eagerly: {error}", FallbackWarning, stacklevel=3)
                self._graphs[key] = None
        return self._graphs[key]

    @contextmanager
    def _watching(self, on_demand: bool) -> Iterator[Uses]:
        before = state.on_demand, state.uses
        state.on_demand, state.uses = on_demand, Uses(groups=self._groups)
        try:
            yield state.uses
        finally:
            state.on_demand, state.uses = before

    def _padding(self, bucket: Bucket, arguments: Sequence[Argument]) -> list[Argument]:
        def zeros(position: int, like: Tensor) -> Tensor:
            with torch.inference_mode(False):  # so that it counts the writes to it
                count = bucket.sequences if position in self._per_sequence else bucket.tokens
                return like.new_zeros(count, *like.shape[1:])

        return [a._padding(bucket) if isinstance(a, Batch) else zeros(i, a) for i, a in enumerate(arguments)]

    def _capture(self, bucket: Bucket, arguments: Sequence[Argument], uses: Uses) -> _Graph:
        padding = self._padding(bucket, arguments)
        for batch in padding:
            if isinstance(batch, Batch):
                batch.is_refreshed = True
        inputs = {position: value for position, value in enumerate(padding) if isinstance(value, Tensor)}
        versions = {position: value._version for position, value in inputs.items()}
        buffers = Held({f"input {position}": value for position, value in inputs.items()})
        outputs: Any = None

        def step() -> None:
            nonlocal outputs
            # The next call may be given an output, and would overwrite a view of an input before reading it.
            outputs = tree_map_only(
                Tensor, lambda out: out.clone() if buffers.holds(out) else out, self._step(*padding)
            )

        with torch.no_grad(), capturing():
            replay = self._capture_step(step)
        written = [position for position, value in inputs.items() if value._version != versions[position]]
        rows = Rows(bucket.tokens, bucket.sequences if len(inputs) < len(padding) else bucket.tokens)
        return _Graph(padding, written, Outputs(outputs, rows, list(inputs.values())), uses.memory, replay)

    def _replay(self, graph: _Graph, arguments: Sequence[Any]) -> None:
        for held in graph.memory:
            held.verify()
        batches = [batch for batch in graph.arguments if isinstance(batch, Batch)]
        with torch.inference_mode():
            for padded, value in zip(graph.arguments, arguments, strict=True):
                if isinstance(padded, Batch):
                    padded._refresh(value)
                else:
                    padded[: len(value)] = value
                    padded[len(value) :] = 0
        # A replay is told of one batch, which stands for the others only if their lengths agree.
        graph.replay(batches[0] if batches and all(batch.host == batches[0].host for batch in batches) else None)
        for position in graph.written:
            with torch.inference_mode():
                arguments[position].copy_(graph.arguments[position][: len(arguments[position])])  # type: ignore[index]
