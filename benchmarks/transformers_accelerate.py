"""Tokens per second of a transformers model, stock and after `accelerate`, in turns in one process.

python benchmarks/transformers_accelerate.py [--quant w8a8] [--accuracy]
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
PHASES = ("prefill", "decode", "all steps")  # decode is the median step; the mean has the graph's capture in it
TARGETS = {"prefill": 1.8, "decode": 2.8}  # over stock
AVX2_TARGETS = TARGETS | {"prefill": 4}  # where torch has no fast bfloat16 product


class Clock:
    """A streamer: `generate` gives it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def speeds(model: Any, prompt: torch.Tensor, new_tokens: int) -> tuple[float, ...]:
    """In the order of `PHASES`."""
    clock = Clock()
    model.generate(prompt, max_new_tokens=new_tokens + 1, eos_token_id=None, do_sample=False, streamer=clock)
    prefill, *steps = (after - before for before, after in pairwise(clock.times))
    assert len(steps) == new_tokens
    return prompt.numel() / prefill, 1 / statistics.median(steps), 1 / statistics.mean(steps)


def medians(rows: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rows, strict=True)]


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
    new_tokens: int = 100,
    rounds: int = 3,
    quant: str | None = None,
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
    results: dict[str, list[tuple[float, ...]]] = {"stock": [], "accelerated": []}
    for _ in range(rounds):
        for label, switch in (("stock", restore), ("accelerated", accelerate)):
            switch(model)
            results[label].append(speeds(model, prompt, new_tokens))
    stock, fast = map(medians, results.values())
    targets = AVX2_TARGETS if report.instructions() == "AVX2" else TARGETS
    for phase, before, after in zip(PHASES, stock, fast, strict=True):
        print(f"{phase:9} stock {before:6.1f} tokens/s  accelerated {after:6.1f} tokens/s  {after / before:.2f}x")
        if phase in targets:
            print(f"{'':9} {report.Target(phase, after / before, targets[phase]).verdict}: {targets[phase]}x")
    if quant:  # last, as it rounds the weights for good
        accelerate(model, quant=quant)
        quantised = medians([speeds(model, prompt, new_tokens) for _ in range(rounds)])
        for phase, before, after in zip(PHASES, stock, quantised, strict=True):
            print(f"{phase:9} in {quant} {after:6.1f} tokens/s  {after / before:.2f}x")
    print(report.heading())


if __name__ == "__main__":
    typer.run(main)
