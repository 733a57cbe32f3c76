"""The processes that hold the backend under test: one, or one for each rank."""

from __future__ import annotations

import time
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hal
from hal_conformance._options import Options
from hal_conformance._processes import Died, Remote

_START_TIMEOUT = 600.0


class Ranks:
    def __init__(self, options: Options, count: int = 1, target_device: str = "cpu") -> None:
        kind = "cpu" if options.emulate is not False else target_device.partition(":")[0]
        devices = [options.device] * count if count == 1 or kind == "cpu" else [f"{kind}:{n}" for n in range(count)]
        self._folder = TemporaryDirectory(prefix="hal-conform-")
        self._remotes = [
            Remote("hal_conformance._worker.subject:Subject", options.backend, options.emulate, device)
            for device in devices
        ]
        self.jobs_run = 0
        try:
            self.receive(_START_TIMEOUT)
            if count > 1:
                for rank, remote in enumerate(self._remotes):
                    remote.send("join", str(Path(self._folder.name, "store")), rank, count, _START_TIMEOUT)
                self.receive(_START_TIMEOUT)
        except (Died, RuntimeError) as error:
            self.close()
            raise hal.BackendUnavailable(f"backend {options.backend!r} could not start: {error}") from None
        except BaseException:
            self.close()
            raise

    def capabilities(self) -> hal.Capabilities:
        return self._remotes[0].call("capabilities")

    def start(self, jobs: list[bytes]) -> None:
        self.jobs_run += 1
        for remote, job in zip(self._remotes, jobs, strict=True):
            remote.send("run", job)

    def receive(self, timeout: float) -> dict[int, Any]:
        """Each rank's answer. After one that raised, the others may never answer, and are left out."""
        answers: dict[int, Any] = {}
        waiting = {remote.connection: rank for rank, remote in enumerate(self._remotes)}
        deadline = time.monotonic() + timeout
        while waiting and not any(getattr(answer, "raised", False) for answer in answers.values()):
            ready = wait(list(waiting), max(0.0, deadline - time.monotonic())) or list(waiting)
            rank = waiting.pop(ready[0])  # type: ignore[call-overload]
            try:
                answers[rank] = self._remotes[rank].receive(waited=timeout)
            except Died as died:
                where = f"rank {rank}: " if len(self._remotes) > 1 else ""
                raise Died(where + str(died), hung=died.hung) from None
        return answers

    def close(self) -> None:
        for remote in self._remotes:
            remote.close()
        self._folder.cleanup()
