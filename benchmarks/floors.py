"""The processor's limits as a worker, so that they are measured in turns with the contenders and bound as they are."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import torch
from workers import serve

import hal
from hal.runtime.bench.floors import Floors


def start(threads: int, operands: list[str]) -> tuple[str, Callable[[], dict[str, float]]]:
    """Answers with bytes a second under "read", and the best instruction's operations a second for each operand."""
    torch.set_num_threads(threads)
    floors = Floors(hal.get_backend("cpu"), torch.float32)
    probes = {name: partial(floors.flops_per_second, getattr(torch, name)) for name in operands}
    probes["read"] = floors.bytes_per_second
    # The better of two, as the first has threads to wake.
    return version("hal-ops"), lambda: {name: max(probe(), probe()) for name, probe in probes.items()}


if __name__ == "__main__":
    serve(start)
