"""Objects that live in a child process, so that a crash or a hang there is an exception here.

Children are forked from a server that has imported torch and has run nothing, so starting one is cheap and safe.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import tempfile
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import hal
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
        context = _context()
        self.connection, theirs = context.Pipe()
        descriptor, self._log = tempfile.mkstemp(prefix="hal-conform-", suffix=".log")
        os.close(descriptor)
        self._process = context.Process(target=_serve, args=(theirs, dict(os.environ), self._log))
        self._process.start()
        theirs.close()
        self._closed = False
        self.send(factory, *arguments)

    def send(self, method: str, *arguments: Any) -> None:
        os.truncate(self._log, 0)
        with suppress(OSError):  # `receive` reports a dead child
            self.connection.send((method, arguments))

    def receive(self, *, waited: float | None = None) -> Any:
        """Wait for the answer. A caller that has `waited` already finds it ready, or the child hung."""
        if waited is not None and not self.connection.poll():
            os.kill(self._process.pid, signal.SIGUSR1)  # it prints where it is stuck
            self._process.join(0.2)
            raise self._died(f"it hung, and was stopped after {waited:g} s", hung=True)
        try:
            error, value = self.connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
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
            self._closed = True
            self._process.kill()
            self._process.join()
            self.connection.close()
            os.unlink(self._log)

    def _died(self, what: str, *, hung: bool = False) -> Died:
        printed = Path(self._log).read_text(errors="replace").splitlines()
        ours = (f"{os.sep}hal_conformance{os.sep}", f"{os.sep}multiprocessing{os.sep}", "Extension modules", "<string>")
        lines = [line[:300] for line in printed if line.strip() and not any(mark in line for mark in ours)]
        self.close()
        return Died("\n".join([what, *lines[-_LOG_LINES:]]), hung=hung)


def _context() -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    before = {name: os.environ.get(name) for name in _SERVER_ENVIRONMENT}
    os.environ.update(_SERVER_ENVIRONMENT)
    try:
        forkserver.ensure_running()
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
    return context


def _serve(connection: Connection, environment: dict[str, str], log: str) -> None:
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its children
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):  # what an SDK prints must not end up in a JSON report
        os.dup2(output, stream)
    faulthandler.enable(output, all_threads=False)
    faulthandler.register(signal.SIGUSR1, output, all_threads=False)
    served: Any = None
    with suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            try:
                if served is None:
                    module, name = method.split(":")
                    served, value = getattr(import_module(module), name)(*arguments), None
                else:
                    value = getattr(served, method)(*arguments)
                connection.send((None, value))
            except Exception as error:
                is_ours = type(error).__module__ == hal.HalError.__module__
                connection.send((error if is_ours else RuntimeError(traceback.format_exc()), None))
