"""Times latent and sparse attention on the CPU: hal beside outside peers and the floors. See docs/benchmarks.md.

The contenders take turns, on the same inputs, after their output has been checked against float64.
Exits 1 if hal fails or misses a target.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import latent_contenders as contenders
import report
import torch
import typer
from attention_peers import TOLERANCE, race, standing
from latent_contenders import CONTENDERS, EXPANDED, SDPA_ALONE, SPARSE, Problem
from report import Standing, Target
from workers import Failed, Worker, attempt

DECODE, LONG, PREFILL = "decode 16x2048", "decode 1x32768", "prefill 1024"
CASES = {
    "decode 1x2048": Problem(1, 1, 2048),
    DECODE: Problem(16, 1, 2048),
    LONG: Problem(1, 1, 32768),
    PREFILL: Problem(1, 1024, 1024),
}


class Guest(Worker):
    """One of the contenders that share a process."""

    def __init__(self, host: Worker, name: str) -> None:
        self._host, self._name = host, name

    def ask(self, **request: Any) -> Any:
        return self._host.ask(name=self._name, **request)


def check(workers: dict[str, Worker], problem: Problem) -> dict[str, str]:
    """Why each contender that fails does. Also the warm-up."""
    failures, dense = dict[str, str](), contenders.expected(problem, is_sparse=False)
    for name, worker in workers.items():
        with attempt(name, failures):
            want = contenders.expected(problem, is_sparse=True) if name == SPARSE else dense
            got = torch.tensor(worker.ask(problem=problem))
            if not (error := (got - want).norm() / want.norm()) < TOLERANCE:
                raise Failed(f"is wrong: off by {error:.2g} of the result's size")
    return failures


def targets(results: dict[str, dict[str, float]], standings: dict[str, Standing]) -> list[Target]:
    if report.instructions() != "AVX-512 BF16":
        return []
    decode = standings.get(DECODE, Standing(None, None, None))
    return [
        Target(f"hal over the floor, {DECODE}", decode.of_floor, 0.65),
        Target(f"hal over the fastest peer, {DECODE}", decode.over_peer, 1.3),
        Target(f"hal over {EXPANDED}, {PREFILL}", report.ratio(results[PREFILL], EXPANDED, "hal"), 1.5),
        Target(f"sparse over dense, {LONG}", report.ratio(results[LONG], "hal", SPARSE), 5),
    ]


def main(
    vllm_python: Annotated[Path | None, typer.Option(exists=True, help="A Python that has vLLM's CPU build.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each contender in each case.")] = 7,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
) -> None:
    threads, results, failures = report.thread_count(), {}, {}
    with ExitStack() as cleanup:
        pythons = {"hal-ops": sys.executable, "torch": sys.executable, "vllm": vllm_python}
        processes = {
            package: cleanup.enter_context(Worker(python, contenders.__file__, package=package, threads=threads))
            for package, python in pythons.items()
            if python
        }
        for process in processes.values():
            process.wait_until_ready()
        floors = cleanup.enter_context(Worker.of_floors(threads, "bfloat16"))
        for case, problem in CASES.items():
            workers: dict[str, Worker] = {
                name: Guest(processes[contender.package], name)
                for name, contender in CONTENDERS.items()
                if contender.package in processes and contender.runs(problem)
            }
            failures[case] = check(workers, problem)
            results[case] = race(workers, floors, problem, rounds, failures[case], "bfloat16")

    # SDPA without the expansion does only a part of the work, so it is no peer.
    whole = {case: {name: ms for name, ms in times.items() if name != SDPA_ALONE} for case, times in results.items()}
    standings = {case: standing(times) for case, times in whole.items() if "hal" in times}
    versions = {package: process.version for package, process in processes.items()}
    report.finish(
        "median_ms", results, failures, {"hal": standings}, targets(results, standings), output, versions=versions
    )


if __name__ == "__main__":
    typer.run(main)
