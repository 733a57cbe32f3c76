"""The chips, versions, readings and modules of the Biren stand-in."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import SdkError, marked, require
from hal_backends._stand_in_kit.runtime import Graph
from hal_backends._stand_in_kit.sdk import Catalogue, Op, StandIn, abort

_DEVICES = {"br106m": ("Biren106M", 16), "br166m": ("Biren166M", 32), "br2xx": ("BR2xx", 32)}
CHIPS = tuple(_DEVICES)
VERSIONS = ("1.11.0", "1.7.0")
_BUILDS = {"1.11.0": "1.11.0.20800+br1xx", "1.7.0": "1.7.0.20700+br1xx"}
READINGS: dict[str, tuple[Any, ...]] = {
    "cache_layout": ("tokens_first", "heads_first", "blocks_first"),
    "block_size": (0, 128),
    "weight_layout": ("out_in", "in_out", "colmajor"),
    "scales_layout": ("vector", "row"),
    "table_layout": ("repeated", "half"),
    "combined_table": ("cos_sin", "sin_cos"),
    "table_dtype": ("float32", "bfloat16"),
    "index_dtype": ("int32", "int64"),
    "pairing": ("half", "adjacent"),
    "mrope": ("interleaved", "chunked"),
    "context_lens": ("without_new", "with_new"),
    "result_shape": ("batched", "flat", "heads"),
    "head_sizes": ("any", "128"),
    "token_limit": ("enforced", "none"),
    "negative_slot": ("skip", "wrap", "error"),
    "dense_causal": ("top_left", "bottom_right"),
    "capture_query": ("absent", "present"),
    "unused_slots": ("ignored", "multiplied"),
    "dense_schedule": ("object", "tensors"),
}

OPS = Catalogue()


def abort_on_float16(*operands: Tensor) -> None:
    if any(operand.dtype == torch.float16 for operand in operands):
        abort("torch_br: matmul does not take float16")


class FlashMLASchedMeta:
    """Made empty. The first call fills it, and it is then good only for that call's lengths."""

    _lengths: Tensor | None = None


class Biren(StandIn):
    ops, chips, versions, open_readings = OPS, CHIPS, VERSIONS, READINGS
    _device_set = False

    @property
    def dies(self) -> int:
        return 2 if _DEVICES[self.chip][1] > 16 else 1

    def _set_device(self, device: object) -> None:
        self._device_set = True

    def _on_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            require(self._device_set, "error 101: there is no current device; call torch.supa.set_device first")
            return function(*args, **kwargs)

        return guarded

    def prepare(self, op: Op, arguments: dict[str, Any]) -> None:
        if op.name != "flash_mla_with_kvcache":
            return
        schedule = arguments["tile_scheduler_metadata"]
        require(self.readings["dense_schedule"] == "object", f"{op.name}: dense decode needs its schedule as tensors")
        if not isinstance(schedule, FlashMLASchedMeta):
            raise SdkError(f"{op.name}: tile_scheduler_metadata must be a FlashMLASchedMeta")
        arguments["tile_scheduler_metadata"] = schedule._lengths
        if schedule._lengths is None:
            schedule._lengths = torch.as_tensor(arguments["cache_seqlens"]).clone()

    def publish(self) -> None:
        name, units = _DEVICES[self.chip]
        members = self.runtime.members()
        for member in ("current_device", "Stream", "graph"):
            members[member] = self._on_device(members[member])
        members.update(
            set_device=self._set_device,
            SUPAGraph=Graph,
            get_device_properties=lambda device: SimpleNamespace(max_compute_units=units),
        )
        if self.chip == "br2xx":
            self.add_module("torch_supa", __version__="0.0.0")
            self.add_module("suattention", **self.functions("suattention"))
            self.add_module("flash_mla", FlashMLASchedMeta=FlashMLASchedMeta, **self.functions("flash_mla"))
            self.add_module("vllm_supa")
            self.add_module("vllm_supa._moe_C_stable_libtorch")
            self.add_attribute(torch.ops, "_moe_C", SimpleNamespace(**self.functions("_moe_C")))
            supa = self.add_module("torch_supa.supa", **members, get_device_name=lambda device=None: name)
        else:
            if self.readings["capture_query"] == "absent":
                del members["is_current_stream_capturing"]
            self.add_module("torch_br", __version__=_BUILDS[self.version], **self.functions())
            supa = self.add_module("torch_br.supa", **members)
            self.add_module("torch_br.supa._debug", get_tensor_info=lambda t: [{"layout": marked(t, "layout")}])
        self.alias_module("torch.supa", supa)
        self.add_attribute(torch, "supa", supa)
