"""Tokens per second of a transformers model, stock and after `accelerate`, in turns in one process.

python benchmarks/transformers_accelerate.py [--accuracy]
"""

from __future__ import annotations

import statistics
import time
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import report
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from hal.integrations.transformers import accelerate, restore

TOPICS = ("objects", "exceptions", "naming", "function")  # prose from Python's own manual
TARGETS = {"prefill": 4, "decode": 2.3}  # over stock, on AVX2


class Clock:
    """A streamer: `generate` gives it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def speeds(model: Any, prompt: torch.Tensor, new_tokens: int) -> tuple[float, float]:
    clock = Clock()
    model.generate(
        prompt, min_new_tokens=new_tokens + 1, max_new_tokens=new_tokens + 1, do_sample=False, streamer=clock
    )
    prefill, *steps = (after - before for before, after in pairwise(clock.times))
    return prompt.numel() / prefill, 1 / statistics.median(steps)


@torch.no_grad()
def compare_logits(model: Any, prompt: torch.Tensor) -> None:
    logits = {"stock": model(prompt).logits.flatten(0, 1).float()}
    accelerate(model)
    logits["accelerated"] = model(prompt).logits.flatten(0, 1).float()
    restore(model)
    exact = model.float()(prompt).logits.flatten(0, 1)
    print(f"Against stock float32, over {len(exact)} positions:")
    for name, found in logits.items():
        divergence = (exact.softmax(-1) * (exact.log_softmax(-1) - found.log_softmax(-1))).sum(-1).mean()
        same = int((found.argmax(-1) == exact.argmax(-1)).sum())
        # A near-tie in a router puts a few positions far off, in either run.
        errors = (found - exact).square().mean(-1).sqrt()
        spread = f"median {errors.median():.4f}, mean {errors.mean():.4f}, largest {errors.max():.2f}"
        print(f"{name:12} RMS error of a position: {spread}; mean KL {divergence:.5f}; same top token {same}")


def main(
    name: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    prompt_tokens: int = 128,
    new_tokens: int = 12,
    rounds: int = 3,
    accuracy: bool = False,
) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    texts = [" ".join(topics[topic].split()) for topic in TOPICS]
    tokenize = AutoTokenizer.from_pretrained(name)
    prompts = tokenize(texts, truncation=True, max_length=prompt_tokens, return_tensors="pt").input_ids
    if accuracy:
        return compare_logits(model, prompts)

    prompt = prompts[:1]
    start = time.perf_counter()
    print(accelerate(model), f"\naccelerate took {time.perf_counter() - start:.1f} s")
    speeds(model, prompt, 1)  # pages the weights in
    results: dict[str, list[tuple[float, float]]] = {"stock": [], "accelerated": []}
    for _ in range(rounds):
        for label, switch in (("stock", restore), ("accelerated", accelerate)):
            switch(model)
            results[label].append(speeds(model, prompt, new_tokens))
    stock, fast = ([statistics.median(column) for column in zip(*rows, strict=True)] for rows in results.values())
    for phase, before, after in zip(("prefill", "decode"), stock, fast, strict=True):
        print(f"{phase:8} stock {before:6.1f} tokens/s  accelerated {after:6.1f} tokens/s  {after / before:.1f}x")
        if report.instructions() == "AVX2":
            print(f"{'':8} {report.Target(phase, after / before, TARGETS[phase]).verdict}: {TARGETS[phase]}x")
    print(report.heading())


if __name__ == "__main__":
    typer.run(main)
