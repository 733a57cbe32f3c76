"""Starting a Python child that depends on nothing of its parent's but the import path and the environment."""

import os
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import IO

# Nothing is imported before the path is set, since `-c` puts the working folder first on it.
_START = """
import sys
module, descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from importlib import import_module
from multiprocessing.connection import Connection
import_module(module).serve(Connection(int(descriptor)))
"""


def import_path() -> list[str]:
    """`sys.path` with its relative entries last, so that a stray file in the working folder hides no module."""
    return sorted(map(str, sys.path), key=lambda entry: not os.path.isabs(entry))


def start(module: str, environment: Mapping[str, str], log: IO[bytes]) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run `module.serve(connection)` in a new interpreter. Whatever it prints goes to `log`."""
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-c", _START, module, str(theirs.fileno()), *import_path()]
        process = subprocess.Popen(
            command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    return process, ours
