"""Where launches go. The host wrappers know only `Gpu`: a device, the interpreter or a compiler stands behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from hal import Unsupported
from hal.vendor import Extent, is_capturing, launch

from ._tiles import Chip, Problem, Tile, default_tile, problem_key

# Like the grid, these parameters are a tensor's size or a share of one, never a bound on the data.
_SIZES = frozenset({"tokens", "sequences", "rows", "first_row", "pairs", "row_tiles", "usual_splits", "axis_stride"})


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


class Gpu:
    """One device, as the kernels see it."""

    def __init__(self, device: torch.device, chip: Chip, tuned: Mapping[str, Tile] | None = None) -> None:
        self.device = device
        self.chip = chip
        self.tuned = dict(tuned or {})
        self.asked: list[Problem] | None = None  # the tuner's way to learn which tiles a call uses

    def tile(self, problem: Problem) -> Tile:
        if self.asked is not None:
            self.asked.append(problem)
        return self.tuned.get(problem_key(problem)) or default_tile(problem, self.chip)

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Through `hal.vendor.launch`, so that a tape sees it."""
        named = dict(zip(kernel.arg_names, args, strict=False))
        named |= {name: Extent(named[name]) for name in _SIZES & named.keys()}

        def step(grid: tuple[int, ...], **arguments: Any) -> None:
            plain = {name: int(value) if isinstance(value, Extent) else value for name, value in arguments.items()}
            self.execute(kernel, tuple(map(int, grid)), **plain)

        step.__qualname__ = kernel.fn.__name__.lstrip("_")  # names it on the tape
        launch(step, tuple(map(Extent, grid)), **named, **options)

    def execute(self, kernel: Any, grid: tuple[int, ...], /, *args: Any, **options: Any) -> None:
        raise NotImplementedError

    @contextmanager
    def alongside(self, launches: Sequence[Launch]) -> Iterator[None]:
        """Run `launches` concurrently with the body. Their results may be used only after it."""
        yield
        # With no second stream they run as late as is allowed, so that a result used too early is wrong.
        self._launch_all(launches)

    def stopwatch(self) -> Callable[[Callable[[], object]], float]:
        """A function that runs a call once, from a cold cache, and returns its seconds on the device."""
        raise Unsupported("the interpreter's times say nothing about a GPU; run this on one")

    def _launch_all(self, launches: Sequence[Launch]) -> None:
        for kernel, grid, args, options in launches:
            self.launch(kernel, grid, *args, **options)


class Recorder(Gpu):
    """Lists launches instead of making them, and keeps their tensors alive.

    This is what makes the second stream safe with torch's caching allocator: its buffers are all allocated on the
    caller's stream before the fork and released after the join, so no block changes hands between unordered streams.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.device, self.chip, self.tuned, self.asked = gpu.device, gpu.chip, gpu.tuned, gpu.asked
        self.launches: list[Launch] = []
        self._gpu = gpu

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return self._gpu.empty(*shape, dtype=dtype)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        self.launches.append(Launch(kernel, grid, args, options))


class CudaGpu(Gpu):
    """A real device. Launches go to the caller's current stream on it, whichever device is current."""

    def __init__(self, device: torch.device, chip: Chip, tuned: Mapping[str, Tile] | None = None) -> None:
        super().__init__(device, chip, tuned)
        self._side_streams: dict[int, torch.cuda.Stream] = {}

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Naming the arguments takes microseconds, which an eager call is spared.
        (super().launch if is_capturing() else self.execute)(kernel, grid, *args, **options)

    def execute(self, kernel: Any, grid: tuple[int, ...], /, *args: Any, **options: Any) -> None:
        with torch.cuda.device(self.device.index):
            # Explicit, because Triton's default changes in 3.10.
            kernel.run(*args, grid=grid, warmup=False, enable_fp_fusion=True, **options)

    @contextmanager
    def alongside(self, launches: Sequence[Launch]) -> Iterator[None]:
        main = torch.cuda.current_stream(self.device)
        # One per caller's stream: a stream that has joined one thread's capture cannot take another's work.
        side = self._side_streams.get(main.cuda_stream)
        if side is None:
            side = self._side_streams.setdefault(main.cuda_stream, torch.cuda.Stream(self.device, priority=-1))
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                self._launch_all(launches)
            yield
        finally:  # a capture cannot end while a stream is still forked
            main.wait_stream(side)

    def stopwatch(self) -> Callable[[Callable[[], object]], float]:
        larger_than_l2 = torch.ones(1 << 27, device=self.device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def time(call: Callable[[], object]) -> float:
            with torch.cuda.device(self.device):
                # A read leaves no dirty lines to write back, and lasts while the host queues what follows.
                larger_than_l2.sum()
                start.record()
                call()
                end.record()
                end.synchronize()
            return start.elapsed_time(end) / 1e3

        return time
