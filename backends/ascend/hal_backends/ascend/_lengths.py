"""The lengths that fused attention takes as host lists, which a graph has to refresh."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from hal import Batch, CaptureError, InvalidInput
from hal.vendor import is_capturing

MAX_SEQUENCES = 4096
_MAX_DECODE_KEYS = 262144

_watched: ContextVar[list[Batch] | None] = ContextVar("watched", default=None)


def note_attention(plugin: Any, batch: Batch) -> None:
    """Comes first in each call of a kernel that passes host lengths."""
    if batch.num_sequences > MAX_SEQUENCES:
        raise InvalidInput(f"batch has {batch.num_sequences} sequences; Ascend takes up to {MAX_SEQUENCES}")
    if (watched := _watched.get()) is not None:
        watched.append(batch)
    elif plugin.runtime.is_current_stream_capturing() and not is_capturing():  # an engine's graph
        raise CaptureError(
            "Ascend's attention takes its lengths from the host, and this graph would freeze them; "
            "capture with hal.GraphRunner or backend.capture, or keep attention outside the graph"
        )


def decode_lengths(batch: Batch) -> dict[str, list[int]]:
    """Attention's host arguments for a decode batch. A padding row is a sequence with one key."""
    assert batch.host
    if (longest := max(batch.host.kv_lens)) > _MAX_DECODE_KEYS:
        raise InvalidInput(f"batch has a sequence of {longest} keys; Ascend decodes up to {_MAX_DECODE_KEYS}")
    return {
        "actual_seq_lengths": list(range(1, batch.num_sequences + 1)),
        "actual_seq_lengths_kv": [max(length, 1) for length in batch.host.kv_lens],
    }


@contextmanager
def watch_attention() -> Iterator[list[Batch]]:
    """Collects the batch of each attention call, whose lengths the caller is then to refresh."""
    batches: list[Batch] = []
    token = _watched.set(batches)
    try:
        yield batches
    finally:
        _watched.reset(token)
