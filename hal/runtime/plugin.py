"""What a backend package implements."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from hal.core.batch import Batch
from hal.core.capabilities import Target
from hal.core.errors import BackendUnavailable, CaptureError, Unsupported
from hal.core.graph.tape import Tape
from hal.core.kernel import Offer
from hal.ops.moe.exchange import AllToAllExchange, Exchange

INTERFACE_VERSION = 1
ANY_DEVICE = "any"

Replay = Callable[[Batch | None], None]


class Plugin:
    """The class that a `hal.backends` entry point names. Its module must import no SDK: `probe` does that."""

    interface: ClassVar[int]
    """The interface version that the plugin was written for. Write it as a literal."""

    device_type: ClassVar[str] = "cpu"
    """Torch's name for it. A plugin for "any" is taken only by name, or for a given device other than the CPU."""

    priority: ClassVar[int | None] = 100
    """`get_backend()` takes the working plugin with the highest. None: only when asked for by name."""

    def probe(self, device: torch.device | None) -> Target:
        """Describe the device, or raise `BackendUnavailable` with the cause and the remedy."""
        raise NotImplementedError

    def kernels(self, target: Target) -> Sequence[Offer]:
        """The kernels for a target, best first. It must work without the SDK, from `target` alone."""
        raise NotImplementedError

    def known_targets(self) -> Mapping[str, Target]:
        """Chips that `hal check` can answer for with no card or SDK, by name."""
        return {}

    def emulate(self, **options: Any) -> Target:
        """Set up a way to run without the hardware, and describe it."""
        if self.device_type == "cpu":
            return self.probe(None)
        raise BackendUnavailable("it has no way to run without its hardware; run it on the device")

    def capture(self, target: Target, step: Callable[[], None]) -> Replay:
        """Run `step` under capture, after any warm-up it needs. The result replays it, given the refreshed batch."""
        if torch.device(target.device).type != "cpu":
            raise CaptureError(f"{type(self).__name__} has no capture primitive for {target.device}")
        step()
        with Tape() as tape:
            step()
        return lambda batch: tape.replay()

    def capture_group(self, target: Target) -> Callable[[Callable[[], None]], Replay]:
        """A `capture` for one runner's graphs. They may share memory: each one's outputs last until the next replay."""
        return partial(self.capture, target)

    def synchronize(self, target: Target) -> None:
        """Wait for the device to finish its queued work."""
        device = torch.device(target.device)
        if device.type != "cpu":
            getattr(torch, device.type).synchronize(device)

    def exchange(self, target: Target, spec: Any, group: Any) -> Exchange:
        """The transport that carries a `MoESpec`'s tokens to their experts' ranks and back."""
        return AllToAllExchange(spec, group)

    def libraries(self, target: Target) -> Sequence[Path]:
        """Native libraries outside the kernels' own folder. A trial's verdict holds only while they are unchanged."""
        return ()

    def floor_probes(self, target: Target) -> Mapping[str, Sequence[Callable[[Any], object]]]:
        """For `hal bench`, if they beat torch's: "read" callables read a tensor, "multiply" ones do that many flops.

        Those under "multiply_bfloat16", "multiply_int8" and so on count only for such operands.
        """
        return {}

    def tune(self, backend: Any, specs: Sequence[Any], token_counts: Sequence[int]) -> str:
        """For `hal bench --tune`: time the kernels' variants on these specs, store the best, and say where."""
        raise Unsupported(f"{type(self).__name__} has nothing to tune")
