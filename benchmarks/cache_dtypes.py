"""Times decode attention on the CPU with 8-bit KV caches, beside a bfloat16 cache and each one's read floor.

The caches take turns, after their results have been checked. Exits 1 if one is wrong or misses its target.
"""

import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import report
import torch
import typer
from report import Target
from workers import Worker

import hal

GRANITE = hal.AttentionSpec(num_heads=16, num_kv_heads=8, head_dim=64, dtype="bfloat16", block_size=32)
CACHE_DTYPES = {"hal, bfloat16": None, "hal, fp8": "fp8", "hal, int8": "int8"}
# Over the size of bfloat16's result: rounding to fp8 gives about 0.04, and a lost scale about 1.
TOLERANCE = 0.1
SPEEDUP = 1.4


def decode_step(spec: hal.AttentionSpec, sequences: int, keys: int) -> partial[Any]:
    """The same queries, keys, values and shuffled blocks for every spec."""
    scales = {"k_scale": 0.02, "v_scale": 0.03} if spec.cache_dtype == "fp8" else {}
    op, generator = hal.get_backend("cpu", strict=True).build(spec, **scales), torch.Generator().manual_seed(0)
    tables = torch.randperm(sequences * -(-keys // spec.block_size), generator=generator).view(sequences, -1)
    cache = op.new_cache(tables.numel())
    for table in tables.tolist():
        rows = torch.randn(2, keys, spec.num_kv_heads, spec.head_dim, generator=generator).to(spec.dtype)
        cache.write(*rows, hal.Batch.create([keys], [keys], [table], spec.block_size).slots)
    q = torch.randn(sequences, spec.num_heads, spec.head_dim, generator=generator).to(spec.dtype)
    return partial(
        op, q, cache, hal.Batch.create([1] * sequences, [keys] * sequences, tables.tolist(), spec.block_size)
    )


def main(
    sequences: Annotated[int, typer.Option(min=1)] = 16,
    keys: Annotated[int, typer.Option(min=1, help="In each sequence.")] = 8192,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each cache.")] = 15,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
) -> None:
    specs = {name: GRANITE.replace(cache_dtype=cache_dtype) for name, cache_dtype in CACHE_DTYPES.items()}
    steps = {name: decode_step(spec, sequences, keys) for name, spec in specs.items()}
    want = steps["hal, bfloat16"]().float()
    errors = {name: float((step() - want).norm() / want.norm()) for name, step in steps.items()}
    failures = {name: f"is wrong: off by {error:.2g}" for name, error in errors.items() if not error < TOLERANCE}

    times: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as cleanup:
        floors = cleanup.enter_context(Worker.of_floors(report.thread_count(), "bfloat16"))
        for _ in range(rounds):
            rate = floors.ask()["read"]
            for name, step in [*steps.items()] * 3:
                start = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - start)
                times[f"floor of {name}"].append(sequences * keys * specs[name].cache_bytes_per_token / rate)

    case, spent = f"decode {sequences}x{keys}", {name: round(median(each) * 1e3, 4) for name, each in times.items()}
    standings = {name: {case: report.standing(spent, name, spent[f"floor of {name}"], [])} for name in steps}
    targets = [
        Target(f"{name} over bfloat16, {case}", report.ratio(spent, "hal, bfloat16", name), SPEEDUP)
        for name, cache_dtype in CACHE_DTYPES.items()
        if cache_dtype
    ]
    report.finish("median_ms", {case: spent}, {case: failures}, standings, targets, output)


if __name__ == "__main__":
    typer.run(main)
