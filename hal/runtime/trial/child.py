"""The trial's two child processes, kept for a few seconds because a model builds many ops in a row."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hal.core import children
from hal.core.errors import InvalidInput
from hal.runtime.trial.blame import blames_the_environment

_IDLE_SECONDS = 10
_LONGEST_WAIT = 2e6  # seconds; what poll(2) can take


class Inconclusive(Exception):
    """The trial failed in a way that says nothing lasting about the kernel."""


def read_timeout() -> float:
    text = os.environ.get("HAL_TRIAL_TIMEOUT") or "600"
    with suppress(ValueError):
        if float(text) > 0:
            return min(float(text), _LONGEST_WAIT)
    raise InvalidInput(f"HAL_TRIAL_TIMEOUT is {text!r}; expected a positive number of seconds")


class Child:
    def __init__(self, *, is_oracle: bool) -> None:
        self._is_oracle = is_oracle
        self._process: subprocess.Popen[bytes] | None = None
        self._started_with: Any = None

    def start(self) -> None:
        environment = os.environ | {"HAL_TRIAL": "0"}
        if self._is_oracle:
            environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        setting = (children.import_path(), environment)
        if self._process and self._process.poll() is None and setting == self._started_with:
            return
        self.stop()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._process, self._connection = children.start("hal.runtime.trial.worker", environment, self._log)
        self._started_with = setting

    def ask(self, request: dict[str, Any], timeout: float) -> str | None:
        """Why the task failed, or None."""
        assert self._process
        try:
            self._connection.send(request)
            if not self._connection.poll(timeout):
                raise Inconclusive(f"it gave no answer in {timeout:g} s (HAL_TRIAL_TIMEOUT)")
            failure, inconclusive = self._connection.recv()
        except (EOFError, ConnectionError):
            return self._death(self._process.wait())
        except BaseException:
            self.stop()  # or a late answer would be taken for the next request's
            raise
        if inconclusive:
            self.stop()
            raise Inconclusive(failure)
        return failure

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with self._log, self._connection, process:
                process.kill()

    def _death(self, status: int) -> str:
        self._log.seek(0)
        printed = self._log.read().decode(errors="replace").strip().splitlines()
        cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        subject = "reference" if self._is_oracle else "kernel"
        message = ": ".join([f"the {subject} ended its process with {cause}", *printed[-1:]])
        # An ordinary exit may be a child that could not start, and other signals come from outside or from a limit.
        crashed = -status in (signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL)
        if self._is_oracle or not crashed or blames_the_environment(" ".join(printed[-5:])):
            raise Inconclusive(message)
        return message


class _Pair:
    def __init__(self) -> None:
        self.children = (Child(is_oracle=False), Child(is_oracle=True))
        self.lock = threading.RLock()
        self.timer: threading.Timer | None = None


# By process: a fork inherits neither its parent's children nor a lock that another thread held.
_pairs: dict[int, _Pair] = {}


@contextmanager
def pair() -> Iterator[tuple[Child, Child]]:
    """The child on the device, and the oracle."""
    own = _pairs.setdefault(os.getpid(), _Pair())
    with own.lock:
        if own.timer:
            own.timer.cancel()
        try:
            for child in own.children:
                child.start()
            yield own.children
        finally:
            # An idle child would keep holding device memory.
            own.timer = threading.Timer(_IDLE_SECONDS, stop_all)
            own.timer.daemon = True
            own.timer.start()


@atexit.register
def stop_all() -> None:
    if own := _pairs.get(os.getpid()):
        with own.lock:
            for child in own.children:
                child.stop()
