"""The per-device file in which `hal bench --tune` overrides tile sizes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from hal import InvalidInput
from hal.vendor import cache_folder, read_document, write_document

from ._tiles import Chip, Tile

_Size = Literal[16, 32, 64, 128, 256]


class _Tile(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    rows: _Size
    columns: _Size
    depth: Literal[_Size, 512]
    warps: Literal[1, 2, 4, 8, 16]
    stages: int = Field(ge=1, le=8)


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    format_version: Literal[1] = 1
    chip: str
    tiles: dict[str, _Tile]


def path_for(chip: Chip) -> Path:
    if named := os.environ.get("HAL_CUDA_TUNING"):
        return Path(named)
    return cache_folder() / "cuda" / (re.sub(r"[^a-z0-9]+", "-", chip.name.lower()) + ".json")


def load(chip: Chip) -> dict[str, Tile]:
    """The tuned tiles by problem; none if there is no file."""
    path = path_for(chip)
    if not os.path.exists(path):
        return {}
    file = read_document(path, _File, kind="tuning file", remedy="delete it, and tune again")
    if file.chip != chip.name:
        raise InvalidInput(
            f"tuning file {path} is for {file.chip}, not {chip.name}; unset HAL_CUDA_TUNING or delete it"
        )
    return {key: Tile(**dict(tile)) for key, tile in file.tiles.items()}


def save(chip: Chip, tiles: Mapping[str, Tile]) -> Path:
    path = path_for(chip)
    entries = {key: tiles[key]._asdict() for key in sorted(tiles)}
    try:
        write_document(path, _File.model_validate({"chip": chip.name, "tiles": entries}))
    except OSError as error:
        raise InvalidInput(f"tuning file {path} cannot be written: {error}; set HAL_CUDA_TUNING to another") from error
    return path
