"""Objects that live in a child process, so that a crash or a hang there is an exception here."""

from __future__ import annotations

import os
import pkgutil
import signal
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import hal
from hal.core import children
from hal_conformance import ops

_SERVER_ENVIRONMENT = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # or `import torch` imports every installed SDK, into the oracle too
    "OMP_WAIT_POLICY": "PASSIVE",  # the oracle needs the cores that idle threads would spin on
}
_PRELOADED = ["hal_conformance._oracle.judge", "hal_conformance._worker.subject"]
_PRELOADED += [f"{ops.__name__}.{module.name}" for module in pkgutil.iter_modules(ops.__path__)]
_LOG_LINES = 14


class Died(Exception):
    """The child crashed, or hung and was killed."""

    def __init__(self, message: str, *, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


class Remote:
    """`factory(*arguments)` in a child, with `factory` as "module:name". Each `send` is answered by one `receive`."""

    def __init__(self, factory: str, *arguments: Any) -> None:
        self._server = _running_server()
        self.connection, theirs = Pipe()
        descriptor, self._log = tempfile.mkstemp(prefix="hal-conform-", suffix=".log")
        os.close(descriptor)
        with theirs:
            self._pid = self._server.start(theirs, self._log)
        self._closed = False
        self.send(factory, *arguments)

    def send(self, method: str, *arguments: Any) -> None:
        os.truncate(self._log, 0)
        with suppress(OSError):  # `receive` reports a dead child
            self.connection.send((method, arguments))

    def receive(self, *, waited: float | None = None) -> Any:
        """Wait for the answer. A caller that has `waited` already finds it ready, or the child hung."""
        if waited is not None and not self.connection.poll():
            os.kill(self._pid, signal.SIGUSR1)  # it prints where it is stuck
            self._server.end(self._pid, 0.2)
            raise self._died(f"it hung, and was stopped after {waited:g} s", hung=True)
        try:
            error, value = self.connection.recv()
        except (EOFError, OSError):
            code = self._server.end(self._pid, 5) or 0
            ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise self._died(f"its process {ending}") from None
        if error:
            raise error
        return value

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        if not self._closed:
            self._server.end(self._pid, 0)
            self._forget()

    def _forget(self) -> None:
        self._closed = True
        self.connection.close()
        os.unlink(self._log)

    def _died(self, what: str, *, hung: bool = False) -> Died:
        printed = Path(self._log).read_text(errors="replace").splitlines()
        ours = (f"{os.sep}hal_conformance{os.sep}", f"{os.sep}multiprocessing{os.sep}", "Extension modules", "<string>")
        lines = [line[:300] for line in printed if line.strip() and not any(mark in line for mark in ours)]
        self._forget()
        return Died("\n".join([what, *lines[-_LOG_LINES:]]), hung=hung)


class _Server:
    """Our end of _forker.py."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        with tempfile.TemporaryFile() as log:
            environment = os.environ | _SERVER_ENVIRONMENT
            self.process, self._connection = children.start("hal_conformance._forker", environment, log)
            try:
                self._connection.send(_PRELOADED)
                self._connection.recv()
            except (EOFError, ConnectionError):
                log.seek(0)
                last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise hal.BackendUnavailable(f"conformance could not start a child process: {last_words}") from None

    def start(self, theirs: Connection, log: str) -> int:
        folder = os.sep
        with suppress(OSError):  # it may have been deleted
            folder = os.getcwd()
        return self._ask("start", dict(os.environ), children.import_path(), folder, log, descriptor=theirs.fileno())

    def end(self, pid: int, patience: float) -> int | None:
        """The child's exit code. It is killed if it has not ended after `patience` seconds."""
        with suppress(EOFError, OSError):
            return self._ask("end", pid, patience)
        return None

    def _ask(self, *request: Any, descriptor: int | None = None) -> Any:
        with self._lock:
            try:
                self._connection.send(request)
                if descriptor is not None:
                    send_handle(self._connection, descriptor, self.process.pid)
                return self._connection.recv()
            except BaseException:
                self._connection.close()  # or a late answer would be taken for the next request's
                raise

    @property
    def is_running(self) -> bool:
        return not self._connection.closed and self.process.poll() is None


# By process, since a fork must not talk over its parent's connection.
_servers: dict[int, _Server] = {}


def _running_server() -> _Server:
    server = _servers.get(os.getpid())
    if server is None or not server.is_running:
        server = _servers[os.getpid()] = _Server()
    return server
