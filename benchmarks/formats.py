"""One Qwen3-30B-A3B expert layer on the CPU in each weight format, timed by `hal bench`. Exits 1 on a miss."""

from pathlib import Path
from typing import Annotated

import report
import typer
from report import Standing, Target

import hal
from hal.runtime import bench

FLOAT = "bfloat16"
EIGHT_BITS = ["fp8", "mxfp8"]
FOUR_BITS = ["mxfp4", "nvfp4", "int4", "mxfp4+int8", "nvfp4+int8", "int4+int8", "int4+g32+int8"]
SIZES = (1, 8, 512)
# Of the floor's speed at 1 and 8 tokens, and of our own bfloat16's at 512.
OF_FLOOR = dict.fromkeys(EIGHT_BITS, 0.85) | dict.fromkeys(FOUR_BITS, 0.75)
OF_FLOAT = 0.85


def main(output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None) -> None:
    backend = hal.get_backend("cpu", strict=True)
    times: dict[int, dict[str, float]] = {tokens: {} for tokens in SIZES}
    standings, bandwidths = {}, {}
    for name in (FLOAT, *OF_FLOOR):
        options = bench.Options(tokens=SIZES, quants=(None if name == FLOAT else name,), seconds=0.4, baselines=False)
        results = dict(zip(SIZES, bench.run(backend, ["experts"], options).results, strict=True))
        standings[name] = {tokens: Standing(each.floor_ms / each.ms, None, None) for tokens, each in results.items()}
        bandwidths[name] = round(results[1].read_gb_per_s, 1)
        for tokens, result in results.items():
            times[tokens][name] = round(result.ms, 3)

    targets = []
    for name, goal in OF_FLOOR.items():
        targets += [Target(f"{name} over the floor, T={n}", standings[name][n].of_floor, goal) for n in (1, 8)]
        targets.append(Target(f"{name} over {FLOAT}, T=512", times[512][FLOAT] / times[512][name], OF_FLOAT))
    report.finish("median_ms", times, {}, standings, targets, output, read_gb_per_second=bandwidths)


if __name__ == "__main__":
    typer.run(main)
