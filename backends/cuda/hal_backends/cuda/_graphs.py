"""Capturing CUDA graphs, so that each survives the end of any other."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from hal.vendor import Replay

_ONE_CAPTURE = threading.RLock()  # torch allows a process one at a time


class Graphs:
    """Graphs that never run at once, and so share their scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._first: torch.cuda.CUDAGraph | None = None  # a pool may be joined only while one of its graphs lives

    def capture(self, step: Callable[[], None]) -> Replay:
        with _ONE_CAPTURE, torch.cuda.device(self._device):
            caller, stream = torch.cuda.current_stream(), _capture_stream(self._device)
            stream.wait_stream(caller)
            try:
                with torch.cuda.stream(stream):  # around all: a failed capture does not restore the stream itself
                    step()  # compiles the kernels
                    self._drop_workspace(stream)
                    graph = _record(step, stream, self._first and self._first.pool())
            finally:
                caller.wait_stream(stream)
        self._first = self._first or graph
        return lambda batch: graph.replay()

    def _drop_workspace(self, stream: torch.cuda.Stream) -> None:
        """Make the next graph take a cuBLAS workspace from its own pool, which stays mapped as long as it lives.

        torch frees a stream's workspace when any graph that was captured there ends, and has no other call that
        spares the other streams. A torch that does not free it then never does.
        """
        flag = torch.empty(1, device=self._device)
        _record(flag.zero_, stream, None).reset()  # an empty graph would warn


def _record(step: Callable[[], object], stream: torch.cuda.Stream, pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # Only this thread is held to the rules of capture: NCCL's watchdog queries events meanwhile.
    with _no_collection(), torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        step()
    return graph


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying a graph ends a capture with an error, and the collector may come upon an old one at any time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: the allocator reuses a block only on the stream that it was made for."""
    return torch.cuda.Stream(device)
