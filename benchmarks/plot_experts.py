"""Draws the results of experts_peers.py: python plot_experts.py PICTURE.svg RESULTS.json... Needs matplotlib."""

import json
import sys
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

OURS = ["#1f5fbf", "#6fa3e8"]
THEIRS = ["#d9822b", "#b5483a", "#5b9a6b", "#8a8a8a", "#b5b5b5", "#d5d5d5"]
# Version 1 of the results has one arithmetic floor, of float32 multiply-adds, and none for int8.
FLOORS = {
    "bfloat16": ("floor: read bf16", "floor: fp32 FMA", "floor: read bfloat16", "floor: multiply bfloat16"),
    "int8": ("floor: read int8", "floor: multiply int8"),
    "fp8": ("floor: read fp8", "floor: multiply bfloat16"),
    "mxfp4": ("floor: read mxfp4", "floor: multiply bfloat16"),
}


def operands(name: str) -> str:
    if name.endswith(("fp8", "mxfp4")):
        return name.split()[-1]
    return "int8" if name.endswith(("w8a8", "w8a16", "int8", "q8_0")) else "bfloat16"


def draw(axes: plt.Axes, report: dict[str, Any], kind: str, names: list[str]) -> None:
    """Each contender's speed as a share of the floor's, with its time above the bar. One that failed has no bar."""
    results, ours, theirs, width = report["median_ms"], cycle(OURS), cycle(THEIRS), 0.9 / len(names)
    for place, name in enumerate(names):
        groups = {group: times for group, times in enumerate(results.values()) if name in times}
        positions = [group + (place - (len(names) - 1) / 2) * width for group in groups]
        shares = [max(times.get(floor, 0) for floor in FLOORS[kind]) / times[name] for times in groups.values()]
        bars = axes.bar(positions, shares, width, label=name, color=next(ours if name.startswith("hal") else theirs))
        spent = [times[name] for times in groups.values()]
        axes.bar_label(bars, [f"{ms:.3g}" if ms < 100 else f"{ms:.0f}" for ms in spent], fontsize=7)
    axes.axhline(1, color="#444444", linewidth=0.8, linestyle="--", label=f"the {kind} floor")
    axes.set_xticks(range(len(results)), [f"T = {tokens}" for tokens in results])
    axes.set_ylabel("share of the floor's speed")
    axes.set_title(f"{kind} on {report['processor']}, {report['threads']} threads", loc="left", fontsize=10)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def main(picture: str, *files: str) -> None:
    panels = []
    for file in files:
        report = json.loads(Path(file).read_text())
        timed = dict.fromkeys(name for times in report["median_ms"].values() for name in times)
        for kind in FLOORS:
            if names := [name for name in timed if not name.startswith("floor") and operands(name) == kind]:
                panels.append((report, kind, names))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hal"})
    figure, grid = plt.subplots(len(panels), figsize=(12, 2.9 * len(panels)), squeeze=False, layout="constrained")
    for axes, panel in zip(grid.flat, panels, strict=True):
        draw(axes, *panel)
    figure.suptitle("One Qwen3-30B-A3B expert layer. Higher is faster; labels are milliseconds.")
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
