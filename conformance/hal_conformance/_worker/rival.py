"""A second thread that keeps calling an op."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import hal
from hal.ops.registry import sample_of
from hal_conformance._jobs import Call
from hal_conformance._worker.staging import stage_batch, stage_pool


@contextmanager
def rivalling(call: Call, op: Any, backend: hal.Backend) -> Iterator[None]:
    """Repeat `call` until the block ends, and then raise whatever it raised."""
    inputs = {name: value.to(backend.device) for name, value in call.inputs.items()}
    sample = sample_of(op.spec)
    state = []
    if call.sequences:
        pool = stage_pool(call, op)
        pool.fill(call.pools)
        state = [pool.holder, stage_batch(call, backend.device, True)[0]]
    started, finished = threading.Event(), threading.Event()

    def repeat() -> None:
        started.set()
        while not finished.is_set():
            sample.call(op, inputs, *state)

    interval = sys.getswitchinterval()
    with ThreadPoolExecutor(1) as executor:
        try:
            sys.setswitchinterval(1e-5)  # or a small call would end within one thread's turn
            repeating = executor.submit(repeat)
            started.wait()
            yield
        finally:
            finished.set()
            sys.setswitchinterval(interval)
        repeating.result()
