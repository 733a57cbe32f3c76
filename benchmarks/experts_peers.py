"""Times one Qwen3-30B-A3B expert layer on the CPU: hal beside outside peers and the floors. See docs/benchmarks.md.

The contenders take turns, on the same freshly drawn routing, after their output has been checked against float64.
Exits 1 if hal fails or misses a target.
"""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Annotated

import experts_contenders as layer
import numpy as np
import report
import typer
from report import Standing, Target, is_hal
from workers import Failed, Worker, attempt

SIZES = [1, 8, 64, 512, 2048]
DEFAULT = [
    *("hal bf16", "hal w8a8", "hal w8a16", "zentorch bf16", "sglang bf16", "sglang int8", "vllm bf16", "ggml q8_0"),
    *("transformers grouped_mm bf16", "transformers grouped_mm fp32"),
]
WEIGHTS_PER_EXPERT = 3 * layer.HIDDEN * layer.INTERMEDIATE
# Error over the result's size: int8 rounding gives about 0.02, and one wrong expert of eight about 0.3.
TOLERANCE = 0.05
# A peer sits out the later turns if a call takes this many seconds, and this many times as long as its best rival's.
SLOW_SECONDS, FAR_BEHIND = 0.5, 2

# The type that each of hal's contenders reads, and the type that it multiplies.
OPERANDS = {
    "hal bf16": ("bfloat16", "bfloat16"),
    "hal w8a8": ("int8", "int8"),
    "hal w8a16": ("int8", "bfloat16"),
    "hal fp8": ("fp8", "bfloat16"),
    "hal mxfp4": ("mxfp4", "bfloat16"),
}
BYTES_PER_WEIGHT = {"bfloat16": 2, "int8": 1, "fp8": 1, "mxfp4": 17 / 32}
FLOOR, BEST = "the floor", "the fastest peer"
# hal's speed over that of the floor, of the fastest peer, or of the fastest in one package; by tokens.
TARGETS: dict[str, dict[tuple[str, str], dict[int, float]]] = {
    "AVX-512 BF16": {
        ("hal bf16", FLOOR): {1: 0.9, 8: 0.9, 64: 0.85, 512: 0.72, 2048: 0.8},
        ("hal bf16", BEST): {1: 1, 8: 1, 64: 1, 512: 1.1, 2048: 1},
        ("hal w8a8", FLOOR): {1: 0.85, 8: 0.85, 64: 0.8, 512: 0.55},
        ("hal w8a8", BEST): {512: 1.3},
        ("hal fp8", FLOOR): {1: 0.85, 8: 0.85},
        ("hal fp8", "sglang fp8"): dict.fromkeys(SIZES, 1),
        ("hal mxfp4", FLOOR): {1: 0.75, 8: 0.75},
        ("hal mxfp4", "sglang mxfp4"): dict.fromkeys(SIZES, 1),
    },
    "AVX2": {
        ("hal bf16", FLOOR): {1: 0.8, 8: 0.8, 512: 0.65},
        ("hal bf16", "vllm"): {1: 1.3, 8: 1.3, 64: 1.8, 512: 1.8},
        ("hal bf16", "transformers"): {1: 1, 8: 1, 64: 1, 512: 1},
        ("hal w8a8", FLOOR): {1: 0.75, 8: 0.75},
        ("hal w8a8", "ggml"): {1: 1.2, 8: 1.2, 64: 1.2, 512: 1.2},
        ("hal w8a16", FLOOR): {1: 0.75, 8: 0.75},
    },
}


def rivals(name: str) -> list[str]:
    """The peers whose weights have at least as many bits. A published format meets only its own kind."""
    peers = [peer for peer in layer.CONTENDERS if not is_hal(peer)]
    if name.endswith(layer.COARSE):
        return [peer for peer in peers if peer.split()[-1] == name.split()[-1]]
    narrow = {"hal w8a8", "hal w8a16", "sglang int8", "ggml q8_0"}
    return [peer for peer in peers if not peer.endswith(layer.COARSE) and (name in narrow or peer not in narrow)]


def expected_row(
    matrix: Callable[[str, int], np.ndarray], x: np.ndarray, weights: np.ndarray, ids: np.ndarray
) -> np.ndarray:
    out = np.zeros(layer.HIDDEN)
    for weight, expert in zip(weights, ids.tolist(), strict=True):
        gate, up = np.split(np.einsum("rc,c->r", matrix("w13", expert), x.astype(np.float64)), 2)
        out += weight * np.einsum("rc,c->r", matrix("w2", expert), gate / (1 + np.exp(-gate)) * up)
    return out


def check(workers: dict[str, Worker], tokens: int) -> dict[str, str]:
    """Why each contender that fails does. Also the warm-up."""
    rows, inputs, failures = sorted({0, tokens // 2, tokens - 1}), layer.draw(tokens, 0), dict[str, str]()
    fine, coarse = (
        np.stack([expected_row(matrix, *(array[row] for array in inputs)) for row in rows])
        for matrix in (layer.expert_matrix, layer.coarse_matrix)
    )
    for name, worker in workers.items():
        want = coarse if name.endswith(layer.COARSE) else fine
        with attempt(name, failures):
            got = worker.ask(tokens=tokens, seeds=[0], rows=rows)["rows"]
            if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) < TOLERANCE:
                raise Failed(f"is wrong: off by {error:.2g} of the result's size")
    return failures


def far_behind(name: str, times: dict[str, list[float]]) -> bool:
    if is_hal(name) or name not in times:
        return False
    best = min(median(times[peer]) for peer in rivals(name) if peer in times)
    return min(times[name]) > max(SLOW_SECONDS, FAR_BEHIND * best)


def race(
    workers: dict[str, Worker], floors: Worker, tokens: int, rounds: int, failures: dict[str, str]
) -> dict[str, float]:
    """Median milliseconds of each floor, and of each contender that does not fail."""
    calls = max(1, 16 // tokens)
    times: dict[str, list[float]] = defaultdict(list)
    rates, experts_used = [], []
    for turn in range(rounds):
        seeds = list(range(1 + turn * calls, 1 + (turn + 1) * calls))
        experts_used += [len(np.unique(layer.draw(tokens, seed)[2])) for seed in seeds]
        for name, worker in workers.items():
            rates.append(floors.ask())
            if name not in failures and not far_behind(name, times):
                with attempt(name, failures):
                    spent = worker.ask(tokens=tokens, seeds=seeds, rows=[])["times"]
                    times[name] += spent
    seconds = {name: median(spent) for name, spent in times.items() if name not in failures}
    rate = {key: median(each[key] for each in rates) for key in rates[0]}
    for stored, size in BYTES_PER_WEIGHT.items():
        seconds[f"floor: read {stored}"] = size * median(experts_used) * WEIGHTS_PER_EXPERT / rate["read"]
    for operand in ("bfloat16", "int8"):
        seconds[f"floor: multiply {operand}"] = 2 * tokens * layer.TOP_K * WEIGHTS_PER_EXPERT / rate[operand]
    return {name: round(spent * 1e3, 3) for name, spent in seconds.items()}


def standing(times: dict[str, float], name: str, package: str = "") -> Standing:
    read, multiplied = OPERANDS[name]
    floor = max(times[f"floor: read {read}"], times[f"floor: multiply {multiplied}"])
    return report.standing(times, name, floor, [peer for peer in rivals(name) if peer.startswith(package)])


def targets(results: dict[int, dict[str, float]]) -> list[Target]:
    found = []
    for (name, other), goals in TARGETS.get(report.instructions(), {}).items():
        for tokens, times in results.items():
            if tokens in goals and name in times:
                own = standing(times, name, "" if other in (FLOOR, BEST) else other)
                measured = own.of_floor if other == FLOOR else own.over_peer
                found.append(Target(f"{name} over {other}, T={tokens}", measured, goals[tokens]))
    return found


def packaged_ggml(python: Path) -> Path:
    code = "from importlib.util import find_spec; print(find_spec('llama_cpp').origin)"
    found = subprocess.run([python, "-c", code], capture_output=True, text=True)
    if found.returncode:
        raise typer.BadParameter(f"{python} has no llama-cpp-python")
    return Path(found.stdout.strip()).with_name("lib") / "libggml.so"


def main(
    vllm_python: Annotated[
        Path | None, typer.Option(exists=True, help="A Python that has vLLM's CPU build, which holds SGLang's kernels.")
    ] = None,
    zentorch_python: Annotated[Path | None, typer.Option(exists=True, help="A Python that has zentorch.")] = None,
    ggml_library: Annotated[Path | None, typer.Option(exists=True, help="libggml.so, built natively.")] = None,
    ggml_python: Annotated[Path | None, typer.Option(exists=True, help="Or a Python with llama-cpp-python.")] = None,
    contender: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(layer.CONTENDERS)}.")] = None,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help=f"Repeatable; by default {SIZES}.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each contender at 512 tokens; more with fewer.")] = 3,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
) -> None:
    ggml_library = ggml_library or (ggml_python and packaged_ggml(ggml_python))
    # The option that each outside package needs, and the Python that then runs it.
    outside = {
        "vllm": ("--vllm-python", vllm_python),
        "sglang": ("--vllm-python", vllm_python),
        "zentorch": ("--zentorch-python", zentorch_python),
        "ggml": ("--ggml-library", ggml_library and sys.executable),
    }
    pythons = {}
    for name in contender or DEFAULT:
        if name not in layer.CONTENDERS:
            raise typer.BadParameter(f"{name!r} is not one of: {', '.join(layer.CONTENDERS)}")
        option, python = outside.get(name.split()[0], ("", sys.executable))
        if python:
            pythons[name] = python
        elif contender:
            raise typer.BadParameter(f"{name} needs {option}")

    threads, results, failures = report.thread_count(), {}, {}
    with ExitStack() as cleanup:
        workers = {}
        for name, python in pythons.items():
            options = {"library": str(ggml_library.resolve())} if name.startswith("ggml") else {}
            workers[name] = cleanup.enter_context(Worker(python, layer.__file__, name=name, threads=threads, **options))
        for worker in workers.values():
            worker.wait_until_ready()
        floors = cleanup.enter_context(Worker.of_floors(threads, "bfloat16", "int8"))
        for count in tokens or SIZES:
            failures[count] = check(workers, count)
            turns = rounds * (1 if count > 64 else 2 if count > 8 else 4)
            results[count] = race(workers, floors, count, turns, failures[count])

    standings = {
        name: {count: standing(times, name) for count, times in results.items() if name in times}
        for name in filter(is_hal, workers)
    }
    versions = {name: worker.version for name, worker in workers.items()}
    report.finish("median_ms", results, failures, standings, targets(results), output, versions=versions)


if __name__ == "__main__":
    typer.run(main)
