"""`make gpu-check`: real models' shapes, their timings, then conformance, as far as the time allows."""

import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import gpu
import torch
import typer
from gpu_cases import real_cases
from gpu_journal import Journal, Record

import hal
from hal.runtime.trial.verdicts import _source_digest
from hal_conformance._options import Options
from hal_conformance._session import Session

Tasks = Iterator[tuple[str, Callable[[], Record]]]
# The checks that reach the tiles, splits and graphs that serve real traffic.
_FIRST_CHECKS = ("split-keys", "many-tokens", "expert-loads", "long-context", "batch-kinds", "graph-replay")


def checks() -> Tasks:
    backend = hal.get_backend("cuda", strict=True)
    with torch.no_grad():
        yield from ((case.name, partial(gpu.check, backend, case)) for case in real_cases())


def timings() -> Tasks:
    race = cache(lambda: gpu.Race(hal.get_backend("cuda", strict=True)))
    with torch.no_grad():
        yield from ((case.name, partial(lambda case: race().run(case), case)) for case in real_cases())


def conformance(**options: Any) -> Tasks:
    def run(case: Any) -> Record:
        result = session.run(case)
        problem = {"problem": result.describe()} if result.status == "failed" else {}
        return {"result": result.model_dump(mode="json"), **problem}

    with Session(Options("cuda", **{"effort": "thorough", "timeout": 60} | options)) as session:
        native = [case for case in session.cases if case.claims.native]
        for case in sorted(native, key=lambda case: case.check not in _FIRST_CHECKS):
            yield case.id, partial(run, case)


# With whether they run side by side, and the share of the time left that each may take.
STAGES = {"shapes": (checks, True, 0.4), "timings": (timings, False, 0.5), "conformance": (conformance, True, 1.0)}


def main(
    seconds: Annotated[float, typer.Option(min=30, help="The time limit for everything.")] = 540,
    output: Annotated[Path, typer.Option(help="The results' folder. A run goes on from those in it.")] = Path(
        "gpu-results"
    ),
    stage: Annotated[list[str] | None, typer.Option(help=f"Only this of {', '.join(STAGES)}; may be repeated.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Only cases with this in their name; may be repeated.")] = None,
    part: Annotated[tuple[int, int], typer.Option(metavar="I N", help="Only the I-th of N parts.")] = (1, 1),
) -> None:
    """Exits 0 if everything ran and was right, 1 if not, and 2 if there is no GPU. Speed targets are only reported."""
    deadline = time.time() + seconds
    if unknown := set(stage or ()) - STAGES.keys():
        raise typer.BadParameter(f"--stage is {min(unknown)}; expected one of {', '.join(STAGES)}")
    if not 1 <= part[0] <= part[1]:
        raise typer.BadParameter(f"--part is {part[0]} {part[1]}; expected I N, with I from 1 to N")
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HAL_TRIAL="0", OMP_NUM_THREADS="2")
    try:
        target = hal.get_backend("cuda").capabilities.target
    except hal.BackendUnavailable as error:
        typer.echo(error, err=True)
        raise typer.Exit(2) from error
    stamp = f"{target.chip}, {target.sdk}, kernels {_source_digest('hal_backends.cuda._plugin')}"
    print(stamp, flush=True)

    chosen, passed, found = [name for name in STAGES if name in (stage or STAGES)], True, 0
    for name in chosen:
        tasks, side_by_side, share = STAGES[name]
        journal = Journal(output / name, stamp, tuple(only or ()), part)
        workers = min(max((os.cpu_count() or 1) // 2, 1), 8) if side_by_side else 1
        end = deadline if name == chosen[-1] else time.time() + share * (deadline - time.time())
        complete, records = journal.run(tasks, workers, end), journal.records()
        gpu.show(records)
        failed = sum("problem" in record for record in records)
        unfinished = "" if complete else "; unfinished, and the same command goes on from here"
        print(f"{name}: {len(records) - failed} done, {failed} failed{unfinished}", flush=True)
        passed, found = passed and complete and not failed, found + len(records)
    raise typer.Exit(int(not (passed and found)))


if __name__ == "__main__":
    typer.run(main)
