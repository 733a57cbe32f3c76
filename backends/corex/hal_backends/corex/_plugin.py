"""Finding the card, and the functions that its ixformer has."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torch

from hal import BackendUnavailable
from hal.vendor import Offer, SdkPlugin, Target, import_sdk, select_device
from hal_backends._adapter_kit.loading import emulated, install_stand_in, optional_module
from hal_backends.corex import _offers

_MODULES = ("ixformer.inference.functions", "ixformer.contrib.vllm_flash_attn")
# These bindings repeat many public names with other arguments, so only the delta rule is taken from them.
_PRIVATE_FUNCTIONS = ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule")
_SINKS = "flash_attn_with_kvcache(sinks=)"
_ADDED_IN_0_7 = {
    *_PRIVATE_FUNCTIONS,
    _SINKS,
    "moe_compute_token_index_for_decode",
    "moe_w16a16_group_gemm",
    "moe_w16a16_group_gemv",
    "moe_w4a16_group_gemv",
    "moe_w8a8_group_gemv",
    "rms_norm_qk",
    "sparse_flash_attn",
}


class CorexPlugin(SdkPlugin):
    interface = 1
    device_type = "cuda"

    def probe(self, device: torch.device | None) -> Target:
        ixformer = import_sdk("ixformer", "on an Iluvatar card, install the ixformer of your CoreX release")
        if not _is_corex_torch():
            raise BackendUnavailable(f"torch {torch.__version__} is not CoreX's build; install the vendor's torch")
        self.runtime = torch.cuda
        return self._describe(ixformer, select_device(torch.cuda, "cuda", device, "check ixsmi"))

    def emulate(self, **options: Any) -> Target:
        self.runtime = install_stand_in(__package__, options).cuda
        return emulated(self._describe(import_module("ixformer"), "cpu"))

    def known_targets(self) -> Mapping[str, Target]:
        targets = {chip: self._target("cuda:0", chip, "0.7.0", self.functions_for(chip)) for chip in _offers.CHIPS}
        older = [name for name in self.functions_for("ivcore11") if name not in _ADDED_IN_0_7]
        return targets | {"ivcore11-ixformer0.6": self._target("cuda:0", "ivcore11", "0.6.0", older)}

    def candidates(self, chip: str) -> Sequence[Offer]:
        return _offers.for_chip(chip)

    def new_graph(self) -> Any:
        return self.runtime.CUDAGraph()

    @cached_property
    def side_stream(self) -> Any:
        """Every layer's shared expert runs on this one."""
        return self.runtime.Stream()

    def _describe(self, ixformer: Any, device: str) -> Target:
        # 0.6 has no `ixformer.cuda`, and keeps its version in a module of its own.
        chip = str(getattr(optional_module("ixformer.cuda"), "cuda_arch", None) or self.runtime.get_device_name(device))
        version = getattr(optional_module("ixformer.version") or ixformer, "__version__", "of unknown version")
        public = [name for name in self.functions_for(chip) if name not in _PRIVATE_FUNCTIONS]
        found = self.load(public, [optional_module(name) for name in _MODULES])
        bindings = getattr(optional_module("ixformer._C"), "infer", None)
        found += self.load(_PRIVATE_FUNCTIONS, [bindings])
        if (
            "flash_attn_with_kvcache" in found
            and "sinks" in inspect.signature(self.sdk.flash_attn_with_kvcache).parameters
        ):
            found += (_SINKS,)
        return self._target(device, chip, version, found)

    def _target(self, device: str, chip: str, version: str, functions: Sequence[str]) -> Target:
        target = Target(
            device=device,
            chip=chip,
            sdk=f"ixformer {version}",
            features=tuple(sorted(functions)),
            cache_layout="head_major",
            collective="nccl",
            gaps=_offers.GAPS,
        )
        return self.with_gaps(target)


def _is_corex_torch() -> bool:
    if hasattr(torch, "corex") or "+corex" in torch.__version__:
        return True
    return torch.cuda.is_available() and torch.cuda.get_device_name().startswith("Iluvatar")
