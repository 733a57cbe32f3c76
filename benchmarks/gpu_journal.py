"""Runs tasks in child processes and keeps each result in a file, so that a crash, a hang or a stop loses one."""

import json
import multiprocessing
import os
import re
import signal
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Tasks = Callable[[], Iterable[tuple[str, Callable[[], Record]]]]
"""Names and functions, best first. A function raises, or returns what to keep; a "problem" in that is a failure."""

_RESTART = 3  # a worker's exit status after an exception, which may have left the CUDA context unusable


@dataclass(frozen=True)
class Journal:
    folder: Path
    stamp: str
    """What the results hold for: the chip, the software and the kernels' source."""
    only: tuple[str, ...] = ()
    part: tuple[int, int] = (1, 1)
    task_seconds: float = 120
    start_method: str = "spawn"

    def records(self) -> list[Record]:
        """The finished tasks that this run selects, oldest first."""
        found = [json.loads(path.read_text()) for path in self.folder.glob("*.json")]
        return sorted((record for record in found if self._selects(record["name"])), key=lambda record: record["time"])

    def run(self, tasks: Tasks, workers: int, deadline: float) -> bool:
        """Run what has not passed yet, until `deadline` by `time.time`. Returns whether every task has had its turn."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for record in self.records():
            if record["stamp"] != self.stamp or record.get("problem"):
                self._path(record["name"], "json").unlink()
        context: Any = multiprocessing.get_context(self.start_method)
        running: list[Any] = []
        wanted, complete = workers, True
        self._release_claims()
        try:
            while (wanted or running) and time.time() < deadline:
                for _ in range(wanted):
                    running.append(context.Process(target=self._work, args=(tasks,)))
                    running[-1].start()
                wait([worker.sentinel for worker in running], min(1.0, max(deadline - time.time(), 0)))
                wanted = 0
                for worker in list(running):
                    claim = self._claim_of(worker.pid)
                    hangs = claim is not None and time.time() - claim["time"] > self.task_seconds
                    if worker.is_alive() and not hangs:
                        continue
                    running.remove(worker)
                    _stop(worker)
                    if claim := self._claim_of(worker.pid):
                        cause = f"no result in {self.task_seconds:g} s" if hangs else f"exit status {worker.exitcode}"
                        self._finish(claim["name"], {"problem": f"its process ended with {cause}"})
                    if claim or worker.exitcode == _RESTART:
                        wanted += 1
                    elif worker.exitcode:  # outside any task, so another would fail alike
                        complete = False
            return complete and not wanted and not running
        finally:
            for worker in running:
                _stop(worker)
            self._release_claims()

    def _work(self, tasks: Tasks) -> None:
        os.setpgid(0, 0)  # so that its children end with it
        for name, task in tasks():
            if not self._selects(name) or not self._claim(name):
                continue
            try:
                record = task()
            except Exception:
                self._finish(name, {"problem": traceback.format_exc(-3)})
                sys.exit(_RESTART)
            self._finish(name, record)

    def _selects(self, name: str) -> bool:
        in_part = zlib.crc32(name.encode()) % self.part[1] == self.part[0] - 1
        return in_part and any(fnmatchcase(name, f"*{pattern}*") for pattern in self.only or ["*"])

    def _claim(self, name: str) -> bool:
        """A link is made whole or not at all, and by one worker only."""
        mine = self.folder / f"{os.getpid()}.pending"
        mine.write_text(json.dumps({"name": name, "pid": os.getpid(), "time": time.time()}))
        try:
            self._path(name, "claim").hardlink_to(mine)
        except FileExistsError:
            return False
        finally:
            mine.unlink()
        if is_done := self._path(name, "json").exists():
            self._path(name, "claim").unlink()
        return not is_done

    def _claim_of(self, pid: int) -> Record | None:
        for path in self.folder.glob("*.claim"):
            with suppress(FileNotFoundError):
                if (claim := json.loads(path.read_text()))["pid"] == pid:
                    return dict(claim)
        return None

    def _release_claims(self) -> None:
        for path in self.folder.glob("*.claim"):
            path.unlink()

    def _finish(self, name: str, record: Record) -> None:
        record = {"format_version": 1, "name": name, "stamp": self.stamp, "time": time.time(), **record}
        self._path(name, "pending").write_text(json.dumps(record, indent=1) + "\n")
        self._path(name, "pending").replace(self._path(name, "json"))
        self._path(name, "claim").unlink()
        if problem := record.get("problem"):
            print(f"FAILED {name}\n{problem}", flush=True)

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{re.sub(r'[^a-zA-Z0-9]+', '-', name)[:100]}-{zlib.crc32(name.encode()):08x}.{suffix}"


def _stop(worker: Any) -> None:
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.kill()  # it may not have made its group yet
    worker.join()
