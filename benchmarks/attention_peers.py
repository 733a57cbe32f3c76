"""Times attention on the CPU: hal beside outside peers and the floors. See docs/benchmarks.md.

The contenders take turns, on the same inputs, after their output has been checked against the float64 reference.
Exits 1 if hal fails or misses a target.
"""

import sys
from collections import defaultdict
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import attention_contenders as contenders
import report
import torch
import typer
from attention_contenders import CONTENDERS, Problem
from report import Standing, Target
from workers import Failed, Worker, attempt


class Model(str, Enum):
    qwen3 = "qwen3-30b-a3b"
    granite = "granite-1b-a400m"


LAYERS = {Model.qwen3: (32, 4, 128), Model.granite: (16, 8, 64)}
# Sequences, new tokens in each, and keys in each.
STEPS = {
    "decode 1x128": (1, 1, 128),
    "decode 1x2048": (1, 1, 2048),
    "decode 16x2048": (16, 1, 2048),
    "prefill 1024": (1, 1024, 1024),
}
# Error over the result's size: bfloat16 stages give under 0.01, and a wrong mask or head about 1.
TOLERANCE = 0.03
TURN_SECONDS = 0.04


def check(workers: dict[str, Worker], problem: Any, reference: torch.Tensor) -> dict[str, str]:
    """Why each contender that fails does. Also the warm-up."""
    want, failures = torch.tensor(contenders.sample(reference)), dict[str, str]()
    for name, worker in workers.items():
        with attempt(name, failures):
            if not (error := (torch.tensor(worker.ask(problem=problem)) - want).norm() / want.norm()) < TOLERANCE:
                raise Failed(f"is wrong: off by {error:.2g} of the result's size")
    return failures


def race(
    workers: dict[str, Worker], floors: Worker, problem: Any, rounds: int, failures: dict[str, str], operand: str
) -> dict[str, float]:
    """Median milliseconds of each floor, and of each contender that does not fail."""
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, worker in workers.items():
            if name not in failures:
                with attempt(name, failures):
                    times[name] += worker.ask(seconds=TURN_SECONDS)
        rates = floors.ask()
        times["floor: read"].append(problem.bytes / rates["read"])
        times[f"floor: multiply {operand}"].append(problem.flops / rates[operand])
    return {name: round(median(spent) * 1e3, 4) for name, spent in times.items() if name not in failures}


def standing(times: dict[str, float]) -> Standing:
    floor = max(spent for name, spent in times.items() if name.startswith("floor"))
    return report.standing(times, "hal", floor, [name for name in times if not name.startswith(("hal", "floor"))])


def targets(model: Model, results: dict[str, dict[str, float]], standings: dict[str, Standing]) -> list[Target]:
    if report.instructions() == "AVX2":
        decode = [case for case in standings if case.startswith("decode")]
        return [Target(f"hal over the fastest peer, {case}", standings[case].over_peer, 1.5) for case in decode]
    if report.instructions() == "AVX-512 BF16" and model is Model.qwen3:
        prefill, decode = "prefill 1024", "decode 16x2048"
        layouts = [name for name in CONTENDERS if name.startswith("hal, ")]
        return [
            Target(f"hal over vllm, {prefill}", report.ratio(results[prefill], "vllm", "hal"), 1.6),
            Target(f"hal over the floor, {decode}", standings[decode].of_floor if decode in standings else None, 0.6),
            *(
                Target(
                    f"{name}: time over hal's, {decode}", report.ratio(results[decode], name, "hal"), 1.4, at_most=True
                )
                for name in layouts
            ),
        ]
    return []


def main(
    model: Annotated[Model, typer.Option(help="Whose layer to time.")] = Model.qwen3,
    vllm_python: Annotated[Path | None, typer.Option(exists=True, help="A Python that has vLLM's CPU build.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each contender in each case.")] = 7,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
) -> None:
    layer, threads, results, failures = LAYERS[model], report.thread_count(), {}, {}
    with ExitStack() as cleanup:
        workers = {}
        for name in CONTENDERS:
            python = vllm_python if name == "vllm" else sys.executable
            if python:
                workers[name] = cleanup.enter_context(Worker(python, contenders.__file__, name=name, threads=threads))
        for worker in workers.values():
            worker.wait_until_ready()
        floors = cleanup.enter_context(Worker.of_floors(threads, "bfloat16"))
        for case, step in STEPS.items():
            problem = Problem(*layer, *step)
            failures[case] = check(workers, problem, contenders.hal_layer(problem, "reference")()())
            results[case] = race(workers, floors, problem, rounds, failures[case], "bfloat16")

    standings = {case: standing(times) for case, times in results.items() if "hal" in times}
    details = {"model": model.value, "versions": {name: worker.version for name, worker in workers.items()}}
    found = targets(model, results, standings)
    report.finish("median_ms", results, failures, {"hal": standings}, found, output, **details)


if __name__ == "__main__":
    typer.run(main)
