"""The trial's two child processes, kept for a few seconds because a model builds many ops in a row."""

from __future__ import annotations

import atexit
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_IDLE_SECONDS = 10
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from hal.runtime.trial.worker import main; main()"


class Inconclusive(Exception):
    """The trial failed in a way that says nothing lasting about the kernel."""


class Child:
    def __init__(self, *, is_oracle: bool) -> None:
        self._is_oracle = is_oracle
        self._process: subprocess.Popen[bytes] | None = None
        self._started_with: Any = None

    def start(self) -> None:
        environment = os.environ | {"HAL_TRIAL": "0"}
        if self._is_oracle:
            environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        setting = (os.getpid(), list(map(str, sys.path)), environment)
        if self._process and self._process.poll() is None and setting == self._started_with:
            return
        self.stop()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        command = [sys.executable, "-c", _START, json.dumps(setting[1])]
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        self._started_with = setting

    def ask(self, request: dict[str, Any]) -> str | None:
        """Why the task failed, or None."""
        process = self._process
        assert process and process.stdin and process.stdout
        patience = float(os.environ.get("HAL_TRIAL_TIMEOUT") or 600)
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
            if not select.select([process.stdout], [], [], patience)[0]:
                raise Inconclusive(f"it gave no answer in {patience:g} s (HAL_TRIAL_TIMEOUT)")
            line = process.stdout.readline()
            if not line:
                return self._death(process.wait())
            reply = json.loads(line)
            if reply["inconclusive"]:
                raise Inconclusive(reply["failure"])
            return reply["failure"]
        except BaseException:
            self.stop()  # or a late answer would be taken for the next request's
            raise

    def stop(self) -> None:
        process, self._process = self._process, None
        if process and self._started_with[0] == os.getpid():
            with suppress(BrokenPipeError), self._log, process:
                process.kill()

    def _death(self, status: int) -> str:
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        subject = "reference" if self._is_oracle else "kernel"
        message = ": ".join([f"the {subject} ended its process with {cause}", *last_words])
        # An ordinary exit may be a child that could not start.
        if self._is_oracle or status >= 0 or -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
            raise Inconclusive(message)
        return message


_children = (Child(is_oracle=False), Child(is_oracle=True))
_lock = threading.RLock()
_timer: threading.Timer | None = None


@contextmanager
def pair() -> Iterator[tuple[Child, Child]]:
    """The child on the device, and the oracle."""
    global _timer
    with _lock:
        if _timer:
            _timer.cancel()
        try:
            for child in _children:
                child.start()
            yield _children
        finally:
            # An idle child would keep holding device memory.
            _timer = threading.Timer(_IDLE_SECONDS, _stop_all)
            _timer.daemon = True
            _timer.start()


@atexit.register
def _stop_all() -> None:
    with _lock:
        for child in _children:
            child.stop()
