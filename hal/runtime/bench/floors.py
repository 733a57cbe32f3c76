"""How fast the device reads memory and multiplies, by the fastest means at hand."""

from collections.abc import Callable, Sequence
from itertools import product
from statistics import median
from time import perf_counter
from typing import Any

import torch

from hal.runtime.backend import Backend

Probe = Callable[[Any], object]

# By whether the device is a CPU: bytes in one read, which also empties the caches, and the side of a matrix product.
_READ_BYTES = {True: 128 << 20, False: 1 << 30}
_SIDE = {True: 512, False: 8192}
_PRODUCTS = 4


class Floors:
    """A backend's own probes compete with torch's, so a floor can only get harder to reach."""

    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self._synchronize = backend.synchronize
        on_cpu = backend.device.type == "cpu"
        # On a CPU, turns through more memory than any last-level cache holds.
        self._buffers = [torch.ones(_READ_BYTES[on_cpu] // 4, device=backend.device) for _ in range(4 if on_cpu else 1)]
        self._device, self._dtype, self._side = backend.device, dtype, _SIDE[on_cpu]
        self._flops = _PRODUCTS * 2 * self._side**3
        self._own = backend._plugin.floor_probes(backend.capabilities.target)
        for probe, buffer in product(self._own.get("read", ()), self._buffers):
            probe(buffer)  # a first read may have work of its own to do
        self._read = self._fastest([torch.sum, *self._own.get("read", ())], self._next_buffer)
        self._multiply: dict[torch.dtype, Probe | None] = {}

    def bytes_per_second(self) -> float:
        """Measure it now. Whatever was cached is then no longer."""
        buffer = self._next_buffer()
        return buffer.nbytes / self._time(self._read, buffer)

    def flops_per_second(self, operands: torch.dtype | None = None) -> float:
        """The peak rate for operands of this dtype, by default the op's. 0 if nothing here can measure it."""
        operands = operands or self._dtype
        if operands not in self._multiply:
            probes = self._multipliers(operands)
            self._multiply[operands] = self._fastest(probes, lambda: self._flops) if probes else None
        probe = self._multiply[operands]
        return self._flops / self._time(probe, self._flops) if probe else 0.0

    def _multipliers(self, operands: torch.dtype) -> list[Probe]:
        probes = list(self._own.get(f"multiply_{str(operands).removeprefix('torch.')}", ()))
        if operands.is_floating_point:  # narrower floats can always be widened
            probes += self._own.get("multiply", ())
            probes += [_multiplier(self._side, dtype, self._device) for dtype in {operands, torch.float32}]
        elif self._device.type == "cuda":
            probes.append(_multiplier(self._side, operands, self._device))
        return probes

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
    multiply = torch.mm if dtype.is_floating_point else torch._int_mm
    return lambda flops: [multiply(left, right.T) for _ in range(flops // (2 * side**3))]
