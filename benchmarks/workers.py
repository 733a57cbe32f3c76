"""Contenders in processes of their own, which read one JSON request a line and answer each with one line.

A process is stopped while the others run, so that its threads do not spin. This file needs only the standard library,
as every contender's environment imports it.
"""

import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ENVIRONMENT = {
    # Unbound threads that wake together often land on one core.
    "OMP_PROC_BIND": "spread",
    # Or glibc hands the peers' large temporaries back after each call, and page faults make up much of their time.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


class Failed(Exception):
    """Why a contender cannot run, or how its output is wrong."""


@contextmanager
def attempt(name: str, failures: dict[str, str]) -> Iterator[None]:
    """A failure costs only that contender's row."""
    try:
        yield
    except Failed as cause:
        failures[name] = str(cause)


def how_it_ended(status: int) -> str:
    return f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"


class Worker:
    """Runs `script`, whose `serve` gets the options. The process starts at once; `wait_until_ready` waits for it."""

    def __init__(self, python: str | Path, script: str | Path, **options: Any) -> None:
        command, pipe = [python, script, json.dumps(options)], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=ENVIRONMENT | os.environ)
        self._ended: str | None = None
        self.version: str | None = None

    @classmethod
    def of_floors(cls, threads: int, *operands: str) -> "Worker":
        """Start it once the others are ready: it chooses its probes by timing them."""
        worker = cls(sys.executable, Path(__file__).with_name("floors.py"), threads=threads, operands=operands)
        worker.wait_until_ready()
        return worker

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._end("closed")

    def wait_until_ready(self) -> None:
        """If it could not start, every `ask` says why."""
        try:
            self.version = self._reply()
        except Failed as cause:
            self._end(str(cause))

    def ask(self, **request: Any) -> Any:
        if self._process.poll() is not None:
            self._end(f"cannot run: {how_it_ended(self._process.returncode)}")
            raise Failed(self._ended)
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise Failed(f"cannot run: {how_it_ended(self._process.wait())}")
        self._process.send_signal(signal.SIGSTOP)
        reply = json.loads(line)
        if "error" in reply:
            raise Failed(f"cannot run: {reply['error']}")
        return reply["result"]

    def _end(self, cause: str) -> None:
        if self._ended is None:
            self._ended = cause
            self._process.kill()
            self._process.communicate()


def serve(start: Callable[..., tuple[str, Callable[..., Any]]]) -> None:
    """`start` takes the worker's options, and returns the contender's version and what answers a request."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries log to stdout

    @contextmanager
    def errors_as_replies() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, Failed):
                traceback.print_exc()
            cause = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
            print(json.dumps({"error": cause.partition("\n")[0]}), file=replies)

    with errors_as_replies():
        version, answer = start(**json.loads(sys.argv[1]))
        print(json.dumps({"result": version}), file=replies)
        for line in sys.stdin:
            with errors_as_replies():
                print(json.dumps({"result": answer(**json.loads(line))}), file=replies)
