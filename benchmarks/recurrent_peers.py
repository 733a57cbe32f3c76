"""Times the delta net, Kimi delta attention and Mamba-2 on the CPU beside peers and floors. See docs/benchmarks.md.

The contenders take turns, on the same inputs, after their output has been checked against the float64 reference.
Exits 1 if hal fails or misses a target.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import recurrent_contenders as contenders
import report
import typer
from attention_peers import check, race, standing
from recurrent_contenders import CONTENDERS, DRAFTS, Problem
from report import Target
from workers import Worker

# Heads, key heads, key size and value size: of Qwen3.5, Kimi Linear and Nemotron 3 Super.
LAYERS = {"deltanet": (32, 16, 128, 128), "kda": (32, 32, 128, 128), "mamba2": (128, 8, 128, 64)}
# Sequences, new tokens in each, and their lengths.
STEPS = {"decode 1": (1, 1, 2), "decode 16": (16, 1, 2), "prefill 512": (1, 512, 512)}
SPECULATION = {"verify 1": (1, 1 + DRAFTS, 9), "verify 16": (16, 1 + DRAFTS, 9)}


def targets(results: dict[str, dict[str, float]]) -> list[Target]:
    found = []
    for case, times in results.items():
        if "verify" in case:
            both = {"verify": times.get("hal"), "decode": results[case.replace("verify", "decode")].get("hal")}
            steps = both["verify"] / both["decode"] if all(both.values()) else None
            found.append(Target(f"{case} and commit, in decode steps", steps, 2.5, at_most=True))
            continue
        found.append(Target(f"hal over transformers, {case}", report.ratio(times, "transformers", "hal"), 3))
        if "vllm" in times:
            found.append(Target(f"hal over vllm, {case}", report.ratio(times, "vllm", "hal"), 1))
    return found


def main(
    vllm_python: Annotated[Path | None, typer.Option(exists=True, help="A Python that has vLLM's CPU build.")] = None,
    op: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(LAYERS)}.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each contender in each case.")] = 3,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
) -> None:
    if unknown := set(op or ()) - set(LAYERS):
        raise typer.BadParameter(f"{unknown.pop()!r} is not one of: {', '.join(LAYERS)}")
    threads, results, failures = report.thread_count(), {}, {}
    with ExitStack() as cleanup:
        pythons = {name: vllm_python if name == "vllm" else sys.executable for name in CONTENDERS}
        workers = {
            name: cleanup.enter_context(Worker(python, contenders.__file__, name=name, threads=threads))
            for name, python in pythons.items()
            if python
        }
        for worker in workers.values():
            worker.wait_until_ready()
        floors = cleanup.enter_context(Worker.of_floors(threads, "float32"))
        for name in op or LAYERS:
            for step, lengths in (STEPS | SPECULATION).items():
                case, problem = f"{name} {step}", Problem(name, *LAYERS[name], *lengths)
                racing = {who: worker for who, worker in workers.items() if who != "vllm" or name == "mamba2"}
                if step in SPECULATION:
                    racing = {"hal": workers["hal"]}
                failures[case] = check(racing, problem, contenders.hal_layer(problem, "reference")()())
                results[case] = race(racing, floors, problem, rounds, failures[case], "float32")

    standings = {case: standing(times) for case, times in results.items() if "hal" in times}
    versions = {name: worker.version for name, worker in workers.items()}
    report.finish("median_ms", results, failures, {"hal": standings}, targets(results), output, versions=versions)


if __name__ == "__main__":
    typer.run(main)
