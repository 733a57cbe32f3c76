"""Real Granite through the example model: speed beside stock transformers and the bandwidth ceiling, and peak memory.

python benchmarks/granite.py            exits 1 if a target is missed; the targets are held against the runs from graphs
"""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

import hal
from hal.runtime.bench.floors import Floors

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))
from moe_lm import Decoder, generate, load  # noqa: E402
from moe_lm.checkpoint import find_folder  # noqa: E402
from moe_lm.text import encode, load_tokenizer  # noqa: E402
from moe_lm.timing import Stopwatch, time_transformers  # noqa: E402

PROMPT = "Write a long story about a lighthouse keeper."
STOCK = "transformers"


def peak_memory(folder: Path) -> int:
    """The largest resident set of examples/generate.py, mapped files included."""
    command = [sys.executable, EXAMPLES / "generate.py", folder, "--backend", "cpu", "--prompt", PROMPT]
    child = subprocess.Popen(
        [*command, "--graph", "--max-new-tokens", "16"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("examples/generate.py failed; run it to see why")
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


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    new_tokens: Annotated[int, typer.Option(min=2)] = 32,
    stock_tokens: Annotated[int, typer.Option(min=0, help="Per round; 0 leaves transformers out.")] = 8,
    quant: Annotated[list[str], typer.Option(help="int8 schemes to run beside bfloat16.")] = ["w8a8", "w8a16"],  # noqa: B006
    memory: bool = True,
) -> None:
    console, folder, backend = Console(highlight=False), find_folder(model), hal.get_backend("cpu")
    checks: dict[str, tuple[float, str, float]] = {}
    if memory:  # first, because a child starts with its parent's peak
        peak, size = peak_memory(folder), sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        checks[f"peak memory, {peak / 1e9:.2f} GB / checkpoint"] = peak / size, "<=", 1.3

    prompt = encode(load_tokenizer(folder), PROMPT)
    ours = {
        name: load(folder, backend, quant=None if name == "bfloat16" else name, capture=True)
        for name in ("bfloat16", *quant)
    }
    floors, bandwidths, runs = Floors(backend, torch.float32), [], dict[str, list[Stopwatch]]()
    if stock_tokens:
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        time_transformers(stock, prompt[:8], 2)
    for _ in range(rounds):  # in turn, so that drift hits all alike
        answers = {}
        for (scheme, decoder), graph in product(ours.items(), (True, False)):
            name = scheme if graph else f"{scheme}, eager"
            events = generate(decoder, [prompt], new_tokens, graph=graph)
            bandwidths += [floors.bytes_per_second() for _ in range(5)]
            runs.setdefault(name, []).append(stopwatch := Stopwatch([prompt]))
            answers[name] = [token.id for token in stopwatch.watch(events)]
        if stock_tokens:
            stopwatch, answers[STOCK] = time_transformers(stock, prompt, stock_tokens)
            runs.setdefault(STOCK, []).append(stopwatch)
        if len({answer[0] for answer in answers.values()}) > 1:
            raise SystemExit(f"the contenders disagree on the first token: {answers}")

    prefill = {name: median(run.prefill for run in own) for name, own in runs.items()}
    decode = {name: median(run.decode for run in own) for name, own in runs.items()}
    ceiling = {
        name: median(bandwidths) / bytes_per_token(ours.get(name.split(",")[0], ours["bfloat16"])) for name in runs
    }
    speeds = Table("tokens/s", f"prefill of {len(prompt)}", "decode", "decode ceiling", "share")
    for name in runs:
        figures = (f"{column[name]:.1f}" for column in (prefill, decode, ceiling))
        speeds.add_row(name, *figures, f"{decode[name] / ceiling[name]:.0%}")

    checks["decode / ceiling"] = decode["bfloat16"] / ceiling["bfloat16"], ">=", 0.7
    if stock_tokens:
        checks["decode / transformers"] = decode["bfloat16"] / decode[STOCK], ">=", 4
        checks["prefill / transformers"] = prefill["bfloat16"] / prefill[STOCK], ">=", 4
    checks |= {f"{name} decode / bfloat16": (decode[name] / decode["bfloat16"], ">=", 1.5) for name in quant}
    met = {name: value <= goal if sign == "<=" else value >= goal for name, (value, sign, goal) in checks.items()}
    targets = Table("", "measured", "target", "")
    for name, (value, sign, goal) in checks.items():
        targets.add_row(name, f"{value:.2f}", f"{sign} {goal}", "met" if met[name] else "MISSED")
    target = backend.capabilities.target
    console.print(
        f"{target.chip}; {target.sdk}; {torch.get_num_threads()} threads; {median(bandwidths) / 1e9:.1f} GB/s"
    )
    console.print(speeds, targets)
    raise typer.Exit(not all(met.values()))


if __name__ == "__main__":
    typer.run(main)
