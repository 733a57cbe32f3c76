"""Telling Biren's two stacks apart. Both call their device "supa", and they share nothing else."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hal import BackendUnavailable
from hal.vendor import Offer, SdkPlugin, Target, import_sdk, select_device
from hal_backends._adapter_kit.loading import emulated, install_stand_in, is_installed, optional_module
from hal_backends.biren import _assumptions, _offers

_BR2XX = "br2xx"
_ONE_DIE_UNITS = 16
_REMEDY = "on a Biren card, install the vendor's torch_br (BR1xx) or torch_supa (BR2xx)"


class BirenPlugin(SdkPlugin):
    interface = 1
    device_type = "supa"

    def probe(self, device: torch.device | None) -> Target:
        stack = import_sdk("torch_supa" if is_installed("torch_supa") else "torch_br", _REMEDY)
        self.runtime = getattr(torch, "supa", None)
        if self.runtime is None:
            raise BackendUnavailable(f"{stack.__name__} did not register torch.supa; {_REMEDY}")
        name = select_device(self.runtime, "supa", device, "check the driver and SUPA_VISIBLE_DEVICES")
        return self._describe(stack, name)

    def emulate(self, **options: Any) -> Target:
        install_stand_in(__package__, options)
        stack = importlib.import_module("torch_supa" if options.get("chip") == _BR2XX else "torch_br")
        self.runtime = vars(torch)["supa"]
        self.runtime.set_device(0)
        return emulated(self._describe(stack, "cpu"))

    def known_targets(self) -> Mapping[str, Target]:
        stacks = {"br106m": "torch_br", "br166m": "torch_br", _BR2XX: "torch_supa"}
        return {chip: self._target("supa:0", chip, sdk, self.functions_for(chip)) for chip, sdk in stacks.items()}

    def candidates(self, chip: str) -> Sequence[Offer]:
        return _offers.for_br2xx() if chip == _BR2XX else _offers.for_br1xx()

    def new_graph(self) -> Any:
        return self.runtime.SUPAGraph()

    def _describe(self, stack: Any, device: str) -> Target:
        if stack.__name__ == "torch_supa":
            chip, modules = _BR2XX, [optional_module("suattention"), optional_module("flash_mla")]
            packages = [stack, *modules]
            if optional_module("vllm_supa._moe_C_stable_libtorch"):  # which registers the routers
                modules.append(torch.ops._moe_C)
                packages.append(importlib.import_module("vllm_supa"))
        else:
            units = stack.supa.get_device_properties(self.runtime.current_device()).max_compute_units
            chip, modules, packages = "br106m" if units <= _ONE_DIE_UNITS else _assumptions.TWO_DIES, [stack], [stack]
        sdk = ", ".join(f"{m.__name__} {getattr(m, '__version__', '')}".strip() for m in packages if m)
        return self._target(device, chip, sdk, self.load(self.functions_for(chip), modules))

    def _target(self, device: str, chip: str, sdk: str, functions: Sequence[str]) -> Target:
        facts: dict[str, Any] = {"block_size": 128}
        if chip == _BR2XX:
            facts |= {"collective": "bccl", "gaps": _offers.GAPS_BR2XX}
        else:
            # A float16 matmul aborts the process, so not even the portable tier may run one.
            facts |= {"dtypes": ("bfloat16", "float32"), "cache_layout": _assumptions.CACHE_LAYOUT}
            facts |= {"collective": "sccl", "gaps": _offers.GAPS_BR1XX}
        return self.with_gaps(Target(device=device, chip=chip, sdk=sdk, features=tuple(functions), **facts))
