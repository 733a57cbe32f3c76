"""AWQ: int4 packed across the outputs of a transposed matrix."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import AliasChoices, Field
from torch import Tensor

from hal import InvalidInput
from hal.core.files import brief
from hal.models._config import Fields
from hal.models._family import Family
from hal.models._stored_quant.matrix import StoredMatrix
from hal.models._stored_quant.module import FLOATS, WORDS, StoredModule, nibbles
from hal.models._stored_quant.names import expressions
from hal.models._stored_quant.storage import Layout, NotCovered, Storage, int4_format

_LOW = 0x0F0F0F0F  # each byte's low nibble


class _Config(Fields):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


def parse(quantization: Mapping[str, Any], family: Family | None) -> Storage:
    config = _Config.model_validate(quantization)
    if config.bits != 4:
        raise NotCovered(f"AWQ weights of {brief(config.bits)} bits")
    if (version := config.version or config.format or "gemm").lower() != "gemm":
        raise NotCovered(f"AWQ weights of version {brief(version)}")
    if config.backend == "llm-awq" or quantization.get("dynamic"):
        raise NotCovered("AWQ weights from llm-awq, or with dynamic settings")
    group = None if config.group_size == -1 else config.group_size
    layout = Layout(int4_format(group, config.zero_point), (1, group), _read)
    ignored = expressions([f".*{re.escape(part)}" for part in ("lm_head", *(config.modules_to_not_convert or ()))])
    return Storage(lambda names: None if ignored(names) else layout, layout)


def _read(module: StoredModule, layout: Layout) -> StoredMatrix:
    name, (rows, columns), groups = module.name, module.plain_shape(), module.blocks(layout.block)[1]
    words = -(-rows // 8)
    grids = {"scale": module.tensor(f"{name}.scales", FLOATS, groups, rows).mT}
    if layout.quant.zero_point or f"{name}.qzeros" in module.tensors:
        zero = _in_order(module.tensor(f"{name}.qzeros", WORDS, groups, words))[..., :rows].mT
        if layout.quant.zero_point:
            grids["zero"] = zero
        elif (zero != 8).any():
            raise InvalidInput(f"{name}.qzeros holds other zeros than 8; expected no zero_point, as the config says")
    return module.matrix(layout, module.tensor(f"{name}.qweight", WORDS, columns, words), _unpack, **grids)


def _in_order(words: Tensor) -> Tensor:
    """A word's nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    return nibbles(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def _unpack(words: Tensor, rows: range) -> Tensor:
    """Pairs each input with the next a word at a time, so that no code is ever widened to a byte."""
    first = rows.start // 8
    even, odd = (words[parity::2, first : rows[-1] // 8 + 1] for parity in (0, 1))
    low, high = even & _LOW | (odd & _LOW) << 4, even >> 4 & _LOW | odd & ~_LOW
    # The bytes of `low` hold the outputs 0, 4, 1, 5, and those of `high` 2, 6, 3, 7.
    pairs = torch.stack([low.T, high.T], 1).contiguous().view(torch.uint8).unflatten(-1, (-1, 2, 2))
    return pairs.permute(0, 4, 1, 3, 2).flatten(0, 3)[rows.start - 8 * first :: rows.step][: len(rows)]
