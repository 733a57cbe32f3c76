"""Finding the NPU, and capturing aclgraphs on it."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from hal import BackendUnavailable, Batch, CaptureError, InvalidInput
from hal.vendor import Exchange, Offer, Replay, SdkPlugin, Target, import_sdk, select_device
from hal_backends._adapter_kit.loading import emulated, install_stand_in
from hal_backends.ascend import _gaps, _hccl, _offers
from hal_backends.ascend._attention import SCATTER
from hal_backends.ascend._lengths import decode_lengths, watch_attention

_SOC_VERSIONS = {"310p": range(200, 206), "a2": range(220, 226), "a3": range(250, 257), "950": range(260, 261)}


class AscendPlugin(SdkPlugin):
    interface = 1
    device_type = "npu"

    def probe(self, device: torch.device | None) -> Target:
        torch_npu = import_sdk("torch_npu", "install CANN, source its set_env.sh, and install the matching torch-npu")
        name = select_device(torch_npu.npu, "npu", device, "check npu-smi info and ASCEND_RT_VISIBLE_DEVICES")
        return self._describe(torch_npu, name)

    def emulate(self, **options: Any) -> Target:
        install_stand_in(__package__, options)
        return emulated(self._describe(import_module("torch_npu"), "cpu"))

    def known_targets(self) -> Mapping[str, Target]:
        return {chip: self._target("npu:0", chip, "torch_npu 2.13.0", self._functions(chip)) for chip in _SOC_VERSIONS}

    def candidates(self, chip: str) -> Sequence[Offer]:
        return _offers.for_chip(chip)

    def new_graph(self) -> Any:
        return self.runtime.NPUGraph()

    def capture(self, target: Target, step: Callable[[], None]) -> Replay:
        if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
            raise CaptureError("ASCEND_LAUNCH_BLOCKING is 1, which makes every launch a sync; unset it to use graphs")
        with watch_attention():
            stream = self.warm_up(step)
        with watch_attention() as batches:
            graph = self.record(stream, step, auto_dispatch_capture=True)
        if len(set(batches)) > 1 and not all(batch.is_refreshed for batch in batches):
            raise CaptureError("the step gives attention several batches; pass each one to a hal.GraphRunner")

        def replay(batch: Batch | None) -> None:
            if batches:
                lengths = {each: decode_lengths(_refreshed(each, batch)) for each in set(batches)}
                self.runtime.current_stream().synchronize()  # an update must not overtake the previous replay
                graph.update(cpu_update_input=[lengths[each] for each in batches])
            graph.replay()

        return replay

    def exchange(self, target: Target, spec: Any, group: Any) -> Exchange:
        if _hccl.fits(target, spec):
            return _hccl.HcclExchange(spec, group, self.sdk, target.chip)
        return super().exchange(target, spec, group)

    def _functions(self, chip: str) -> list[str]:
        return self.functions_for(chip) + (list(_hccl.FUNCTIONS) if chip in _hccl.CHIPS else [])

    def _describe(self, torch_npu: Any, device: str) -> Target:
        self.runtime = torch_npu.npu
        soc = self.runtime.get_soc_version()
        chip = next((name for name, versions in _SOC_VERSIONS.items() if soc in versions), None)
        if chip is None:
            raise BackendUnavailable(f"the NPU's SoC version is {soc}; supported: A2, A3, 950 and 310P")
        if chip == "310p":  # its default compiles torch's ops for each new shape, and cannot capture them
            self.runtime.set_compile_mode(jit_compile=False)
        sdk = f"torch_npu {torch_npu.__version__}, CANN {self.runtime.utils.get_cann_version()}"
        wanted, gaps = self._functions(chip), {}
        if SCATTER in wanted and _lacks_keyword(torch_npu, SCATTER, "cache_mode"):
            wanted.remove(SCATTER)
            gaps["qkv"] = f"{SCATTER} has no cache_mode here and writes only tiled caches, so it counts as missing"
        return self._target(device, chip, sdk, self.load(wanted, [torch_npu]), **gaps)

    def _target(self, device: str, chip: str, sdk: str, functions: Sequence[str], **gaps: str) -> Target:
        target = Target(device=device, chip=chip, sdk=sdk, features=tuple(functions), block_size=128, collective="hccl")
        target = target.model_copy(update={"gaps": _gaps.of(chip) | gaps})
        if chip == "310p":
            target = target.model_copy(update={"dtypes": ("float16", "float32")})
        return self.with_gaps(target)


def _lacks_keyword(torch_npu: Any, function: str, keyword: str) -> bool:
    """Releases for several versions of torch appear side by side, so a version number does not tell."""
    if not hasattr(torch_npu, function):
        return False
    return all(argument.name != keyword for argument in getattr(torch_npu, function).default._schema.arguments)


def _refreshed(captured: Batch, given: Batch | None) -> Batch:
    batch = captured if given is None or captured.is_refreshed else given
    if batch.host is None or batch.num_sequences != captured.num_sequences:
        raise InvalidInput(f"batch is {batch}; this replay needs host lengths for {captured.num_sequences} sequences")
    return batch
