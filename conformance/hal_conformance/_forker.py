"""A server that has imported torch and has run nothing, so that forking a child from it is cheap and safe.

multiprocessing's fork server would import the caller's main script and its working folder's modules, and needs a
short TMPDIR for its socket.
"""

from __future__ import annotations

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import Any

import hal


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its children
    started: dict[int | None, BaseProcess] = {}
    try:
        for module in connection.recv():
            import_module(module)
        gc.freeze()  # or each child's collections would walk all of torch's objects, and copy their pages
        connection.send(None)
        while True:
            command, *arguments = connection.recv()
            if command == "start":
                with Connection(recv_handle(connection)) as theirs:
                    context = multiprocessing.get_context("fork")
                    process: BaseProcess = context.Process(target=_be_child, args=(connection, theirs, *arguments))
                    process.start()
                started[process.pid] = process
                connection.send(process.pid)
            else:
                pid, patience = arguments
                connection.send(_end(started.pop(pid), patience))
    except (EOFError, ConnectionError):
        for process in started.values():
            _end(process, 0)
        os._exit(0)


def _end(process: BaseProcess, patience: float) -> int | None:
    process.join(patience)
    process.kill()
    process.join()
    return process.exitcode


def _be_child(
    servers: Connection, connection: Connection, environment: dict[str, str], path: list[str], folder: str, log: str
) -> None:
    servers.close()
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    with suppress(OSError):
        os.chdir(folder)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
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
