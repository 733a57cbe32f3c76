"""GPTQ: int4 packed down the inputs of a transposed matrix."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal import InvalidInput
from hal.core.files import brief
from hal.models._config import Fields
from hal.models._family import Family
from hal.models._stored_quant.matrix import StoredMatrix, take_rows
from hal.models._stored_quant.module import FLOATS, WORDS, StoredModule, nibbles
from hal.models._stored_quant.names import check_count, expressions
from hal.models._stored_quant.storage import Aliases, Layout, NotCovered, Storage, int4_format

_ONE_IN_EACH_NIBBLE = 0x11111111
# Each changes what the stored numbers mean.
_NOT_COVERED = ("rotation", "adapter", "is_marlin_format")


class _Weights(Fields):
    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    pack_dtype: str = "int32"


class _Config(_Weights):
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None


def parse(quantization: Mapping[str, Any], family: Family | None) -> Storage:
    config, usual = _Config.model_validate(quantization), _layout(quantization)
    dynamic = config.dynamic or {}
    check_count(len(dynamic))
    rules = []
    for key, changes in dynamic.items():
        layout = None
        if not key.startswith("-:"):
            layout = _layout({**quantization, **(changes if isinstance(changes, dict) else {})})
        rules.append((expressions([key.removeprefix("-:").removeprefix("+:")]), layout))
    chosen = tuple(f".{name}" for names in config.modules_in_block_to_quantize or () for name in names)

    def layout_of(names: Aliases) -> Layout | None:
        if not (config.lm_head if names[0] == "lm_head" else not chosen or names[0].endswith(chosen)):
            return None
        return next((layout for matches, layout in rules if matches(names)), usual)

    return Storage(layout_of, usual)


def _layout(fields: Mapping[str, Any]) -> Layout:
    weights = _Weights.model_validate(fields)
    stored_as = weights.checkpoint_format or weights.format or "gptq"
    group = None if weights.group_size == -1 else weights.group_size
    gaps = {
        f"of {brief(weights.bits)} bits": weights.bits != 4,
        "with desc_act, which reorders their groups": weights.desc_act and group,
        f"in the format {brief(stored_as)}": stored_as not in ("gptq", "gptq_v2"),
        f"packed in {brief(weights.pack_dtype)}": weights.pack_dtype.removeprefix("torch.") != "int32",
        **{f"with {name}": fields.get(name) for name in _NOT_COVERED},
    }
    if gap := next((gap for gap, applies in gaps.items() if applies), None):
        raise NotCovered(f"GPTQ weights {gap}")
    return Layout(int4_format(group, not weights.sym), (1, group), partial(_read, minus_one=stored_as == "gptq"))


def _read(module: StoredModule, layout: Layout, minus_one: bool) -> StoredMatrix:
    name, (rows, columns), groups = module.name, module.plain_shape(), module.blocks(layout.block)[1]
    if f"{name}.g_idx" in module.tensors:
        order = module.tensor(f"{name}.g_idx", ("int32", "int64"), columns)
        if (order != torch.arange(columns) // (layout.block[1] or columns)).any():
            raise InvalidInput(f"{name}.g_idx reorders the groups; expected them in order, as the config says")
    grids = {"scale": module.tensor(f"{name}.scales", FLOATS, groups, rows).mT}
    words = module.tensor(f"{name}.qzeros", WORDS, groups, -(-rows // 8))
    # By whole words, as GPTQModel does: its zero of 0 has borrowed from the next nibble.
    zero = nibbles(words + _ONE_IN_EACH_NIBBLE if minus_one else words)[..., :rows].mT
    if layout.quant.zero_point:
        grids["zero"] = zero
    elif (zero != 8).any():
        raise InvalidInput(f"{name}.qzeros holds other zeros than 8; expected symmetric weights, as the config says")
    return module.matrix(layout, module.tensor(f"{name}.qweight", WORDS, -(-columns // 8), rows), _unpack, **grids)


def _unpack(words: Tensor, rows: range) -> Tensor:
    return take_rows(words.T, rows).flatten().contiguous().view(torch.uint8).view(len(rows), -1)
