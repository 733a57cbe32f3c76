"""`quant_method: "mxfp4"`: GPT-OSS's stacks of experts, in blocks of 16 bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hal import QuantSpec
from hal.models._config import Fields
from hal.models._family import Family
from hal.models._stored_quant.matrix import StoredMatrix
from hal.models._stored_quant.module import E8M0, StoredModule
from hal.models._stored_quant.names import is_routed_expert, prefixes_and_suffixes
from hal.models._stored_quant.storage import Layout, NotCovered, Storage, refuse_unknown


class _Config(Fields):
    modules_to_not_convert: list[str] | None = None


def parse(quantization: Mapping[str, Any], family: Family | None) -> Storage:
    refuse_unknown("mxfp4", quantization, ("modules_to_not_convert", "dequantize"))
    if family and family.names.stacks != "interleaved":
        raise NotCovered("GPT-OSS's layout of mxfp4 weights, in another family")
    ignored = prefixes_and_suffixes(_Config.model_validate(quantization).modules_to_not_convert or [])
    layout = Layout(QuantSpec(scheme="mxfp4"), (1, 32), _read)
    return Storage(lambda names: layout if is_routed_expert(names) and not ignored(names) else None, layout)


def _read(module: StoredModule, layout: Layout) -> StoredMatrix:
    module = replace(module, transposed=False)  # unlike the same experts in float
    codes = module.tensor(f"{module.name}_blocks", ("uint8",), *module.blocks(layout.block), 16)
    return module.matrix(layout, codes.flatten(-2), scale=module.grid(f"{module.name}_scales", E8M0, layout.block))
