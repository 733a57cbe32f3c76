from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import hal
from hal.vendor import Offer, Plugin, Replay, Target

from . import _probe, _tuner, _tuning
from ._gpu import CudaGpu, Gpu
from ._graphs import Graphs
from ._offers import offers
from ._tiles import CHIPS, Chip


class CudaPlugin(Plugin):
    """NVIDIA GPUs from Ampere on, through Triton."""

    interface = 1
    device_type = "cuda"
    priority = 200

    def __init__(self) -> None:
        self._gpus: dict[tuple[str, str], Gpu] = {}

    def probe(self, device: torch.device | None) -> Target:
        device = _probe.find_device(device)
        chip = _probe.describe_chip(device)
        sdk = f"torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {_probe.triton_version()}"
        _probe.start_triton()
        return _target(str(device), chip, sdk=sdk)

    def kernels(self, target: Target) -> Sequence[Offer]:
        return offers(int(target.features[0].removeprefix("sm_")))

    def known_targets(self) -> Mapping[str, Target]:
        return {name: _target("cuda:0", chip) for name, chip in CHIPS.items()}

    def emulate(self, **options: Any) -> Target:
        """Run the kernels' source in Triton's interpreter. `chip` says whose tile sizes to use."""
        name = options.pop("chip", "h100")
        if options or name not in tuple(CHIPS):
            given = ", ".join(options) or f"chip={name!r}"
            raise hal.InvalidInput(f"emulate got {given}; its one option is chip, one of: {', '.join(CHIPS)}")
        version = _probe.triton_version()
        from ._interpreter import failed_self_tests

        if failed := failed_self_tests():
            raise hal.BackendUnavailable(
                f"Triton {version}'s interpreter fails these self-tests: {', '.join(failed)}; use Triton 3.6 to 3.9"
            )
        sdk = f"torch {torch.__version__}, Triton {version} (interpreter)"
        return _target("cpu", CHIPS[name], sdk=sdk, evidence="interpreted", collective="gloo")

    def capture(self, target: Target, step: Callable[[], None]) -> Replay:
        if target.evidence == "interpreted":
            return super().capture(target, step)
        return Graphs(torch.device(target.device)).capture(step)

    def capture_group(self, target: Target) -> Callable[[Callable[[], None]], Replay]:
        if target.evidence == "interpreted":
            return super().capture_group(target)
        return Graphs(torch.device(target.device)).capture

    def tune(self, backend: hal.Backend, specs: Sequence[hal.Spec[Any]], token_counts: Sequence[int]) -> str:
        return _tuner.tune(backend, self.gpu(backend.capabilities.target), specs, token_counts)

    def gpu(self, target: Target) -> Gpu:
        """Where the kernels that are built for `target` launch."""
        key = (target.device, target.chip)
        if key not in self._gpus:
            device = torch.device(target.device)
            if target.evidence == "interpreted":
                from ._interpreter import InterpretedGpu

                chip = next(chip for chip in CHIPS.values() if chip.name == target.chip)
                self._gpus[key] = InterpretedGpu(device, chip, _tuning.load(chip))
            else:
                chip = _probe.describe_chip(device)
                self._gpus[key] = CudaGpu(device, chip, _tuning.load(chip))
        return self._gpus[key]


def _target(device: str, chip: Chip, **fields: Any) -> Target:
    fields.setdefault("collective", "nccl")
    return Target(device=device, chip=chip.name, features=(f"sm_{chip.capability}",), **fields)
