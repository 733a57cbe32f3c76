"""The chips, versions, readings and modules of the CoreX stand-in."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from hal import vendor
from hal_backends._stand_in_kit.checks import require
from hal_backends._stand_in_kit.runtime import Graph
from hal_backends._stand_in_kit.sdk import Catalogue, Op, StandIn

_DEVICE_NAMES = {"ivcore11": "Iluvatar BI-V150", "ivcore30": "Iluvatar BI-V300"}
CHIPS = tuple(_DEVICE_NAMES)
VERSIONS = ("0.7.0", "0.6.0")
SINCE_07 = ("0.7.0",)
READINGS: dict[str, tuple[Any, ...]] = {
    "top_k_ties": ("lower", "higher"),
    "pair_order": ("source", "reversed"),
    "group_rating": ("best_two_with_bias", "best"),
    "grouped_dtypes": ("matching", "both_agree", "docstring", "header"),
    "foreign_ids": ("error", "dropped"),
    "dropped_rows": ("multiplied", "skipped"),
    "lone_scaling": ("ignored", "applied"),
    "gemm_bias": ("matching", "float32", "refused"),
    "tn_alignment": (1, 64),
    "gemv_rows": (0, 64),
    "smooth_table": ("global", "local"),
    "quant_ties": ("even", "away"),
    "zero_row": ("zero", "nan"),
    "norm_weight": ("matching", "float32_too"),
    "partial_rope": ("refused", "supported"),
    "negative_slot": ("skip", "wrap", "error"),
    "empty_sequence": ("refused", "allowed"),
    "graph_flag": ("ignored", "required"),
    "sinks_dtype": ("matching", "float32"),
    "state_dtype": ("float32_too", "bfloat16"),
    "null_slot": ("ordinary", "skipped"),
}
_ADDED_IN_07 = ("gdr_buffer_ptr", "check_valid", "backend", "sinks", "max_query_len", "cu_query_lens")
_DECODE_OPS = ("vllm_paged_attention", "vllm_paged_attention_mla", "flash_attn_with_kvcache")

OPS = Catalogue()


class Corex(StandIn):
    ops, chips, versions, open_readings = OPS, CHIPS, VERSIONS, READINGS

    def __init__(
        self, chip: str, version: str, faults: Mapping[str, str] | None, readings: Mapping[str, object]
    ) -> None:
        super().__init__(chip, version, faults, readings)
        self.cuda = SimpleNamespace(
            **self.runtime.members(),
            CUDAGraph=Graph,
            get_device_name=lambda device=None: _DEVICE_NAMES[self.chip],
            get_device_capability=lambda device=None: (9, 0),
        )

    def signature(self, op: Op) -> inspect.Signature:
        dropped = () if self.version in SINCE_07 else _ADDED_IN_07
        return inspect.Signature([p for p in super().signature(op).parameters.values() if p.name not in dropped])

    def prepare(self, op: Op, arguments: dict[str, Any]) -> None:
        if not vendor.is_capturing():
            return
        require(
            arguments.get("expert_sizes_cpu") is None, f"{op.name}: expert_sizes_cpu cannot be filled under capture"
        )
        if op.name in _DECODE_OPS and self.readings["graph_flag"] == "required":
            require(arguments.get("use_cuda_graph"), f"{op.name}: capture needs use_cuda_graph=True")

    def publish(self) -> None:
        functions = self.functions()
        self.add_module("ixformer")
        self.add_module("ixformer.version", __version__=self.version)
        if self.version in SINCE_07:
            self.add_module("ixformer.cuda", cuda_arch=self.chip)
        self.add_module("ixformer.functions", **functions)
        self.add_module("ixformer.inference")
        self.add_module("ixformer.inference.functions", **functions)
        self.add_module("ixformer.contrib")
        self.add_module("ixformer.contrib.vllm_flash_attn", **self.functions("flash_attn"))
        self.add_module("ixformer._C")
        self.add_module("ixformer._C.infer", **self.functions("infer"))
        collectives = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
        self.add_module("ixformer.distributed", **{name: getattr(dist, name, None) for name in collectives})
