"""How fast the device reads memory and multiplies, by the fastest means at hand."""

from collections.abc import Callable, Sequence
from itertools import product
from statistics import median
from time import perf_counter
from typing import Any

import torch

import hal

Probe = Callable[[Any], object]

# By whether the device is a CPU: bytes in one read, which also empties the caches, and the side of a matrix product.
_READ_BYTES = {True: 128 << 20, False: 1 << 30}
_SIDE = {True: 512, False: 8192}
_PRODUCTS = 4


class Floors:
    """A backend's own probes compete with torch's, so a floor can only get harder to reach."""

    def __init__(self, backend: hal.Backend, dtype: torch.dtype) -> None:
        self._synchronize = backend.synchronize
        on_cpu = backend.device.type == "cpu"
        # On a CPU, turns through more memory than any last-level cache holds.
        self._buffers = [torch.ones(_READ_BYTES[on_cpu] // 4, device=backend.device) for _ in range(4 if on_cpu else 1)]
        side = _SIDE[on_cpu]
        self._flops = _PRODUCTS * 2 * side**3
        products = [_multiplier(side, kind, backend.device) for kind in {dtype, torch.float32}]
        own = backend._plugin.floor_probes(backend.capabilities.target)
        for probe, buffer in product(own.get("read", ()), self._buffers):
            probe(buffer)  # a first read may have work of its own to do
        self._read = self._fastest([torch.sum, *own.get("read", ())], self._next_buffer)
        self._multiply = self._fastest([*products, *own.get("multiply", ())], lambda: self._flops)

    def bytes_per_second(self) -> float:
        """Measure it now. Whatever was cached is then no longer."""
        buffer = self._next_buffer()
        return buffer.nbytes / self._time(self._read, buffer)

    def flops_per_second(self) -> float:
        return self._flops / self._time(self._multiply, self._flops)

    def _next_buffer(self) -> torch.Tensor:
        self._buffers.append(self._buffers.pop(0))
        return self._buffers[0]

    def _time(self, probe: Probe, argument: Any) -> float:
        self._synchronize()
        start = perf_counter()
        probe(argument)
        self._synchronize()
        return perf_counter() - start

    def _fastest(self, probes: Sequence[Probe], argument: Callable[[], Any]) -> Probe:
        def time_each() -> list[float]:
            return [self._time(probe, argument()) for probe in probes]

        first = list(map(min, time_each(), time_each()))
        probes = [probe for probe, time in zip(probes, first, strict=True) if time < 2 * min(first)]
        medians = [median(times) for times in zip(*(time_each() for _ in range(7)), strict=True)]
        return probes[medians.index(min(medians))]


def _multiplier(side: int, dtype: torch.dtype, device: torch.device) -> Probe:
    left, right = torch.randn(2, side, side, device=device).to(dtype)
    return lambda flops: [left @ right.T for _ in range(flops // (2 * side**3))]
