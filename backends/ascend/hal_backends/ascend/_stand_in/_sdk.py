"""The chips, versions and readings of the Ascend stand-in, and the rules that hold for every op."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hal import vendor
from hal_backends._stand_in_kit.checks import marked, require
from hal_backends._stand_in_kit.maths import quantise
from hal_backends._stand_in_kit.sdk import Catalogue, Op, StandIn

from ._wheels import VERSIONS, missing_keywords, since

SOC_VERSIONS = {"a2": 221, "a3": 253, "310p": 202, "910": 104, "310b": 240, "950": 260}
CHIPS = ("a2", "a3", "310p", "950")
A2_A3 = ("a2", "a3")
EXCEPT_310P = ("a2", "a3", "950")
READINGS = {
    "window_band": ("inclusive", "exclusive"),
    "paged_kv_lengths": ("per_sequence", "cumulative"),
    "tnd_head_dims": ("up_to_256", "128_192", "64_128_192", "not_128"),
    "tnd_paging": ("supported", "refused"),
    "block_sizes": ("multiples_of_128", "multiples_of_16"),
    "empty_sequence": ("allowed", "refused"),
    "negative_slot": ("skip", "wrap", "error"),
    "unpermute_negative": ("garbage", "skip", "error"),
    "unpermute_dtypes": ("float32_probs", "matching", "bfloat16_only"),
    "routing_totals": ("supported", "refused"),
    "group_offsets": ("added", "ignored"),
    "a2_only_ops": ("refused", "run"),
    "mrope_interleave": ("supported", "refused"),
    "chunk_delta_rule": ("present", "absent"),
    "chunk_decay": ("any", "documented"),
    "quant_ties": ("even", "away"),
    "zero_row": ("zero", "nan"),
    "swiglu_310p": ("any", "float32_only"),
    "hccl_limits": ("narrow", "wide"),
    "nnal": ("present", "absent"),
}
LENGTH_LISTS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen")
_ATB_OPS = ("_npu_rotary_embedding", "_npu_reshape_and_cache", "_npu_paged_attention")
_NZ_READERS = (
    "npu_convert_weight_to_int4pack",
    "npu_format_cast",
    "npu_grouped_matmul",
    "npu_mla_prolog_v3",
    "npu_quant_grouped_matmul_dequant",
)

OPS = Catalogue()


class Ascend(StandIn):
    ops, chips, versions, open_readings = OPS, tuple(SOC_VERSIONS), VERSIONS, READINGS

    def __init__(
        self, chip: str, version: str, faults: Mapping[str, str] | None, readings: Mapping[str, object]
    ) -> None:
        super().__init__(chip, version, faults, readings)
        self.config = SimpleNamespace(allow_internal_format=self.chip == "310p")
        self.jit_compile = self.chip == "310p"
        self.communicators: dict[str, Any] = {}
        self.first_rotary_table: Tensor | None = None
        # The captured steps that are being updated, between graph_task_update_begin and _end.
        self.updating: list[vendor.Step] | None = None

    def signature(self, op: Op) -> inspect.Signature:
        dropped = missing_keywords(op.name, self.version)
        return inspect.Signature([p for p in super().signature(op).parameters.values() if p.name not in dropped])

    def function(self, op: Op) -> Callable[..., Any]:
        """Like any of `torch.ops`, it names its arguments in `default._schema`. ATB's are Python functions."""
        call = super().function(op)
        if op.name not in _ATB_OPS:
            arguments = [SimpleNamespace(name=name) for name in inspect.signature(call).parameters]
            vars(call)["default"] = SimpleNamespace(_schema=SimpleNamespace(arguments=arguments))
        return call

    def prepare(self, op: Op, arguments: dict[str, Any]) -> None:
        require(self.chip in CHIPS, f"{op.name}: nothing is known of it on {self.chip}")
        require(self.chip != "950" or self.at_least("2.9.0.post2"), f"torch_npu {self.version} does not know 950")
        require(self.chip != "950" or op.name not in _ATB_OPS, f"{op.name}: not available on 950")
        if op.name == "npu_rotary_mul" and self.chip == "310p":
            require(not vendor.is_capturing(), f"{op.name}: on 310P it is compiled just in time, and not captured")
        if op.name == "npu_moe_init_routing_v2" and not self.at_least("2.9.0.post2"):
            arguments.setdefault("quant_mode", 0)
        if op.name in _ATB_OPS and self.readings["nnal"] == "absent":
            raise OSError("libatb.so: cannot open shared object file; the NNAL package is not installed")
        for tensor in tree_leaves(arguments):
            if isinstance(tensor, Tensor):
                require(self.chip != "310p" or tensor.dtype != torch.bfloat16, f"{op.name}: 310P has no bfloat16")
                readable = op.name in _NZ_READERS or not marked(tensor, "nz")
                require(readable, f"{op.name}: cannot read an NZ tensor")
        if "fused_infer_attention" in op.name:
            for name in LENGTH_LISTS:
                lengths = arguments.get(name)
                if isinstance(lengths, Tensor):
                    require(not vendor.is_capturing(), f"{op.name}: reading {name} from a tensor syncs (107027)")
                    arguments[name] = lengths.tolist()
                elif isinstance(lengths, list):
                    arguments[name] = list(lengths)
        on_host = op.name == "_npu_paged_attention" and self.chip != "310p"
        if on_host and isinstance(arguments["context_lens"], Tensor):
            arguments["context_lens"] = arguments["context_lens"].clone()

    def launch(self, run: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if self.updating is None:
            return super().launch(run, arguments)
        require(self.updating and self.updating[0].name == run.__name__, f"{run.__name__} is not in this task group")
        self.updating.pop(0).kwargs = arguments
        return arguments.get("out")

    def remove(self) -> None:
        super().remove()
        # transformers remembers having found an NPU, and would go on using torch.npu.
        probe = getattr(sys.modules.get("transformers.utils.import_utils"), "is_torch_npu_available", None)
        if probe is not None and hasattr(probe, "cache_clear"):
            probe.cache_clear()

    def at_least(self, version: str) -> bool:
        return self.version in since(version)

    def require_a2(self) -> None:
        require(self.chip == "a2" or self.readings["a2_only_ops"] == "run", "documented for A2 only")

    def quantise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return quantise(rows, ties=self.readings["quant_ties"], zero_row=self.readings["zero_row"])
