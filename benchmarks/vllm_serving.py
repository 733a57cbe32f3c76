"""Tokens per second of `vllm.LLM`, stock and with the plugin. Run it with the Python that `make test-vllm` set up.

    .venv-vllm/bin/python benchmarks/vllm_serving.py [--compiled]

Each engine has its own process, and they take turns, the idle ones paused so that their threads do not spin.
"""

from __future__ import annotations

import multiprocessing
import os
import random
import signal
import statistics
import time
from multiprocessing.connection import Connection
from typing import Annotated

import typer

ON_LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
# Sequences, prompt tokens and decode steps. With no decode steps, the prefill is what is timed.
WORKLOADS = {"prefill, 128 tokens": (1, 128, 0), "decode, 1 sequence": (1, 8, 12), "decode, 8 sequences": (8, 2, 4)}
TARGET = 1.5  # HAL_VLLM=1 over stock in every workload, with eager engines on AVX2


def engine(model: str, setting: str, compiled: bool, pipe: Connection) -> None:
    os.environ.update(ON_LOOPBACK, HAL_VLLM=setting)
    from vllm import LLM, SamplingParams

    limits = {"max_model_len": 256, "max_num_batched_tokens": 128, "max_num_seqs": 8}
    memory = {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.2}
    core = LLM(
        model, dtype="bfloat16", enforce_eager=not compiled, enable_prefix_caching=False, **limits, **memory
    ).llm_engine
    while job := pipe.recv():
        (sequences, prompt_tokens, steps), draw = job[0], random.Random(job[1])
        sampling = SamplingParams(temperature=0, max_tokens=steps + 1, ignore_eos=True)
        for index in range(sequences):
            prompt = {"prompt_token_ids": [draw.randrange(100, 20000) for _ in range(prompt_tokens)]}
            core.add_request(f"{job[1]}-{index}", prompt, sampling)
        seconds = []
        while core.has_unfinished_requests():
            start = time.perf_counter()
            core.step()
            seconds.append(time.perf_counter() - start)
        pipe.send(sequences / statistics.median(seconds[1:]) if steps else prompt_tokens / seconds[0])


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    setting: Annotated[list[str] | None, typer.Option(help="A value of HAL_VLLM to compare with stock.")] = None,
    compiled: bool = False,
    rounds: int = 3,
) -> None:
    import report  # not at the top: an engine's process must set its environment before it imports torch

    context, engines = multiprocessing.get_context("spawn"), {}

    def ask(name: str, workload: tuple[int, int, int], seed: int) -> float:
        process, pipe = engines[name]
        os.kill(process.pid, signal.SIGCONT)
        pipe.send((workload, seed))
        speed = pipe.recv()
        os.kill(process.pid, signal.SIGSTOP)
        return speed

    try:
        for name in ["0", *(setting or ["1"])]:
            ours, theirs = context.Pipe()
            process = context.Process(target=engine, args=(model, name, compiled, theirs))
            process.start()
            theirs.close()
            engines[name] = process, ours
        for name in engines:
            ask(name, (8, 2, 1), -1)  # warms up, and pages the weights in
        print("The engines are ready.", flush=True)
        for label, workload in WORKLOADS.items():
            speeds = [[ask(name, workload, seed) for name in engines] for seed in range(rounds)]
            stock, *rest = map(statistics.median, zip(*speeds, strict=True))
            cells = (
                f"HAL_VLLM={name} {speed:.1f} ({speed / stock:.2f}x)"
                for name, speed in zip([*engines][1:], rest, strict=True)
            )
            print(f"{label:20} stock {stock:.1f} tokens/s  " + "  ".join(cells), flush=True)
            if "1" in engines and not compiled and report.instructions() == "AVX2":
                gain = rest[[*engines].index("1") - 1] / stock
                print(f"{'':20} {report.Target(label, gain, TARGET).verdict}: {TARGET}x", flush=True)
        print(report.heading())
    finally:
        for process, _ in engines.values():
            process.kill()


if __name__ == "__main__":
    typer.run(main)
