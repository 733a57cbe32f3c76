"""Real Granite on the CPU: hal beside llama.cpp, ik_llama.cpp, transformers and the bandwidth ceiling; peak memory.

The contenders take turns, after each has shown that it can go on counting. All do llama-bench's work: a prefill of
random tokens, and decode from an empty context. Exits 1 if hal fails or misses a target. See docs/benchmarks.md.
"""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import report
import torch
import typer
from llama_cpp_peer import LlamaCpp
from report import Target, is_hal, ratio
from transformers import AutoModelForCausalLM
from workers import Failed, Worker, attempt

import hal
from hal.models import Decoder, find_folder, generate, load, load_tokenizer
from hal.models.testing import Stopwatch, time_transformers

PROMPT = "Write a long story about a lighthouse keeper."
# Long enough to pass through the prefill kernels, and the answer is nowhere in it.
COUNTING, ANSWER = "".join(f"{number}, " for number in range(41, 60)) + "60,", " 61, 62"
STOCK = "transformers bf16"
FOUR_BITS = "int4+g32+int8"  # as in Q4_0: groups of 32, against int8 activations
PREFILL, DECODE = "prefill", "decode"


def random_tokens(count: int, tokenizer: Any) -> list[int]:
    return torch.randint(tokenizer.vocab_size, (count,), generator=torch.Generator().manual_seed(0)).tolist()


class InProcess:
    """A contender that `run` turns from a prompt and a number of new tokens into their times and ids."""

    def __init__(self, run: Callable[[list[int], int], tuple[Stopwatch, list[int]]], tokenizer: Any) -> None:
        self._run, self._tokenizer = run, tokenizer

    def complete(self, prompt: str, prompt_tokens: int, new_tokens: int) -> str:
        return self._tokenizer.decode(self._run(self._tokenizer.encode(prompt), new_tokens)[1])

    def prefill(self, tokens: int) -> float:
        return self._run(random_tokens(tokens, self._tokenizer), 1)[0].prefill

    def decode(self, tokens: int) -> float:
        return self._run(random_tokens(1, self._tokenizer), tokens + 1)[0].decode


Contender = InProcess | LlamaCpp


def time_hal(model: Decoder, prompt: list[int], new_tokens: int, *, graph: bool) -> tuple[Stopwatch, list[int]]:
    stopwatch, events = Stopwatch([prompt]), generate(model, [prompt], new_tokens, graph=graph and new_tokens > 1)
    return stopwatch, [token.id for token in stopwatch.watch(events)]


def peak_memory(folder: Path) -> int:
    """The largest resident set of `hal run`, mapped files included."""
    command = [sys.executable, "-m", "hal", "run", folder, "--backend", "cpu", "--prompt", PROMPT]
    child = subprocess.Popen([*command, "--max-new-tokens", "16"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("`hal run` failed; run it to see why")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def bytes_per_token(model: Decoder) -> float:
    """The weights that one decode step must read. The KV cache is left out, which only raises the ceiling."""
    total = 0.0
    for roles in (*model.specs.layers, model.specs.final):
        for spec in roles.values():
            for name, weight in spec.tensors().items():
                size = torch.Size(weight.shape).numel() * (weight.dtype or model.specs.dtype).itemsize
                chosen = spec.op == "moe" and name.startswith(("w13", "w2"))
                total += size * spec.experts.top_k / spec.experts.num_experts if chosen else size
    return total


def check(contenders: dict[str, Contender], tokenizer: Any) -> dict[str, str]:
    """Why each contender that fails does. Also the warm-up."""
    failures, lengths = dict[str, str](), [len(tokenizer.encode(text)) for text in (COUNTING, ANSWER)]
    for name, contender in contenders.items():
        with attempt(name, failures):
            if ANSWER not in contender.complete(COUNTING, *lengths):
                raise Failed(f"is wrong: it does not count on from 60 with{ANSWER}")
    return failures


def has_four_bits(name: str) -> bool:
    return "int4" in name or "fp4" in name


def rivals(name: str, names: Iterable[str]) -> list[str]:
    """The peers whose weights have at least as many bits."""
    formats = ("bf16",) if "bf16" in name else ("bf16", "Q8_0", "Q4_0") if has_four_bits(name) else ("bf16", "Q8_0")
    return [peer for peer in names if not is_hal(peer) and peer.endswith(formats)]


def far_behind(name: str, speeds: dict[str, list[float]], tokens: int) -> bool:
    """One prefill is enough of a peer that takes over five seconds for it, and twice as long as hal."""
    if is_hal(name) or not speeds.get(name) or not speeds.get("hal bf16"):
        return False
    return max(speeds[name]) < min(tokens / 5, median(speeds["hal bf16"]) / 2)


def standing(speeds: dict[str, float], name: str) -> report.Standing:
    seconds = {other: 1 / speed for other, speed in speeds.items()}
    ceiling, contenders = f"ceiling of {name.partition(',')[0]}", [n for n in speeds if not n.startswith("ceiling")]
    return report.standing(seconds, name, seconds.get(ceiling), rivals(name, contenders))


def targets(prefill: dict[str, float], decode: dict[str, float], quant: list[str]) -> list[Target]:
    share = ratio(decode, "hal bf16", "ceiling of hal bf16")
    over_q4 = Target(f"hal {FOUR_BITS} over llama.cpp Q4_0", ratio(decode, f"hal {FOUR_BITS}", "llama.cpp Q4_0"), 1.2)
    if report.instructions() == "AVX-512 BF16":
        return [
            Target("hal bf16 over llama.cpp bf16, prefill", ratio(prefill, "hal bf16", "llama.cpp bf16"), 3.3),
            Target("hal bf16 over the ceiling, decode", share, 0.88),
            over_q4,
        ]
    if report.instructions() == "AVX2":
        return [
            Target("hal bf16 over transformers, prefill", ratio(prefill, "hal bf16", STOCK), 4),
            Target("hal bf16 over transformers, decode", ratio(decode, "hal bf16", STOCK), 4),
            Target("hal bf16 over the ceiling, decode", share, 0.7),
            over_q4,
            *(
                Target(f"hal {name} over hal bf16, decode", ratio(decode, f"hal {name}", "hal bf16"), 1.5)
                for name in quant
            ),
        ]
    return []


def existing_file(description: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=description)


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    llama_bench: Annotated[Path | None, existing_file("Of llama.cpp, with llama-simple beside it.")] = None,
    ik_llama_bench: Annotated[Path | None, existing_file("The same of ik_llama.cpp.")] = None,
    gguf_bf16: Annotated[Path | None, existing_file("The model, converted.")] = None,
    gguf_q8_0: Annotated[Path | None, existing_file("The same in Q8_0.")] = None,
    gguf_q4_0: Annotated[Path | None, existing_file("The same in Q4_0.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 512,
    new_tokens: Annotated[int, typer.Option(min=2)] = 32,
    stock_tokens: Annotated[int, typer.Option(min=0, help="Per round; 0 leaves transformers out.")] = 8,
    quant: Annotated[list[str], typer.Option(help="Formats to run beside bfloat16.")] = ["w8a8", FOUR_BITS],  # noqa: B006
    eager: Annotated[bool, typer.Option(help="Also decode without graphs.")] = False,
    memory: bool = True,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
) -> None:
    engines = {name: path for name, path in (("llama.cpp", llama_bench), ("ik_llama.cpp", ik_llama_bench)) if path}
    files = {name: path for name, path in (("bf16", gguf_bf16), ("Q8_0", gguf_q8_0), ("Q4_0", gguf_q4_0)) if path}
    if bool(engines) != bool(files):
        raise typer.BadParameter("give both a llama-bench and a GGUF file, or neither")
    folder, threads, found = find_folder(model), report.thread_count(), []
    if memory:  # first, because a child starts with its parent's peak
        peak, size = peak_memory(folder), sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        found.append(Target(f"peak memory, {peak / 1e9:.2f} GB, over the checkpoint", peak / size, 1.3, at_most=True))

    tokenizer, contenders, weights = load_tokenizer(folder), dict[str, Contender](), {}
    for scheme in (None, *quant):
        # The peers' files quantise the head too, and Q4_0 gives it more than four bits.
        head = "w8a8" if scheme and has_four_bits(scheme) else scheme
        name = f"hal {scheme or 'bf16'}"
        decoder = load(folder, hal.get_backend("cpu"), quant=scheme, head_quant=head, capture=True)
        contenders[name], weights[name] = (
            InProcess(partial(time_hal, decoder, graph=True), tokenizer),
            bytes_per_token(decoder),
        )
        if eager:
            contenders[f"{name}, eager"] = InProcess(partial(time_hal, decoder, graph=False), tokenizer)
    for (form, gguf), (engine, bench) in product(files.items(), engines.items()):
        contenders[f"{engine} {form}"] = LlamaCpp(bench, gguf, threads, ik=engine == "ik_llama.cpp")
    if stock_tokens:
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        stock.generation_config.eos_token_id = None
        contenders[STOCK] = InProcess(partial(time_transformers, stock), tokenizer)

    failures, bandwidths = check(contenders, tokenizer), []
    runs: dict[str, dict[str, list[float]]] = {PREFILL: defaultdict(list), DECODE: defaultdict(list)}
    with Worker.of_floors(threads) as floors:
        for _, (name, contender) in product(range(rounds), contenders.items()):
            if name not in failures:
                with attempt(name, failures):
                    if not name.endswith("eager") and not far_behind(name, runs[PREFILL], prompt_tokens):
                        runs[PREFILL][name].append(contender.prefill(prompt_tokens))
                    runs[DECODE][name].append(contender.decode(stock_tokens if name == STOCK else new_tokens))
                bandwidths += [floors.ask()["read"] for _ in range(3)]

    speeds = {
        case: {name: round(median(each), 2) for name, each in own.items() if name not in failures}
        for case, own in runs.items()
    }
    speeds[DECODE] |= {f"ceiling of {name}": round(median(bandwidths) / size, 2) for name, size in weights.items()}
    standings = {
        name: {case: standing(own, name) for case, own in speeds.items() if name in own}
        for name in filter(is_hal, contenders)
    }
    found += targets(speeds[PREFILL], speeds[DECODE], quant)
    details = {"model": model, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
    details["read_gb_per_second"] = round(median(bandwidths) / 1e9, 1)
    report.finish("tokens_per_second", speeds, dict.fromkeys(speeds, failures), standings, found, output, **details)


if __name__ == "__main__":
    typer.run(main)
