"""The backend under test, as one rank."""

from __future__ import annotations

import os
import pickle
import sys
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import hal
from hal_conformance._pickling import dumps
from hal_conformance._worker.job import Job
from hal_conformance._worker.memory import NoRoom


@dataclass
class Reply:
    outcomes: bytes = b""
    raised: bool = False  # the device may be in a bad state now
    no_room: str | None = None


class Subject:
    def __init__(self, name: str, emulate: Any, device: str | None) -> None:
        # A trial would hide a broken part of a composed kernel behind the fallback.
        os.environ["HAL_TRIAL"] = "0"
        warnings.simplefilter("ignore", hal.FallbackWarning)
        self._backend = hal.get_backend(name, device=device, emulate=emulate)
        self._grids: dict[tuple[int, int], dict[str, Any]] = {(1, 1): {}}

    def capabilities(self) -> hal.Capabilities:
        return self._backend.capabilities

    def join(self, store: str, rank: int, world_size: int, timeout: float) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
        if self._backend.device.type == "cuda":
            torch.cuda.set_device(self._backend.device)  # NCCL refuses two ranks on one GPU
        dist.init_process_group(
            self._backend.capabilities.target.collective,
            store=dist.FileStore(store, world_size),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout),
        )

    def run(self, calls: bytes) -> Reply:
        job = Job(self._backend, self._groups)
        try:
            return Reply(dumps(job.run(pickle.loads(calls))), job.raised)
        except NoRoom as error:
            return Reply(no_room=str(error))

    def _groups(self, grid: tuple[int, int]) -> dict[str, Any]:
        if grid not in self._grids:
            ranks = torch.arange(dist.get_world_size()).view(grid[::-1])
            self._grids[grid] = {
                name: dist.new_subgroups_by_enumeration(members.tolist())[0]
                for name, members in (("tp_group", ranks), ("ep_group", ranks.T))
                if members.shape[1] > 1
            }
        return self._grids[grid]
