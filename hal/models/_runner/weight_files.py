"""Which files of a folder hold a model's weights. transformers' order of preference decides."""

from __future__ import annotations

import glob
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from hal import InvalidInput
from hal.core.files import brief, read_json
from hal.models._hub import ModelName, find_config
from hal.models._runner.text import GENERATION_CONFIG, TOKENIZER_FILES

_SINGLE, _INDEX, _ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
# Every expert's scales have their own lines.
_MAX_INDEX_BYTES = 256 * 2**20


@dataclass(frozen=True)
class WeightFiles:
    folder: Path
    paths: list[Path]
    assigned: dict[str, Path] = field(default_factory=dict)
    """By stored name, the file that the index gives a tensor."""


def find_weights(model: ModelName) -> WeightFiles:
    """The weights of a folder or a Hugging Face name. Of a repository's weight files, only those are fetched."""
    chosen = read_json(find_config(model, [])).get("transformers_weights")
    candidates = [_SINGLE, _INDEX] if chosen is None else [_inside(chosen, "the config's transformers_weights")]
    folder = find_config(model, [_ADAPTER]).parent
    if (folder / _ADAPTER).exists():
        raise InvalidInput(f"{folder} holds an adapter ({_ADAPTER}), which hal does not apply; merge it or move it")
    for name in candidates:
        path = _fetch(model, [name]) / name
        if not path.is_file():
            continue
        if not name.endswith(".index.json"):
            return WeightFiles(folder, [path])
        places = _read_index(path)
        files = sorted(set(places.values()))
        _fetch(model, files)
        paths = {file: folder / file for file in files}
        return WeightFiles(folder, list(paths.values()), {tensor: paths[file] for tensor, file in places.items()})
    if chosen is not None:
        raise InvalidInput(f"the config's transformers_weights is {brief(chosen)}, and {folder} has no such file")
    if loose := sorted(folder.glob("*.safetensors")):
        return WeightFiles(folder, loose)
    raise InvalidInput(f"{folder} holds no .safetensors file; hal reads no .bin, .pt or .gguf weights")


def find_folder(model: ModelName) -> Path:
    """A folder with the model's weights, configs and tokenizer in it."""
    find_config(model, [*TOKENIZER_FILES, GENERATION_CONFIG])
    return find_weights(model).folder


def _fetch(model: ModelName, files: list[str]) -> Path:
    return find_config(model, [glob.escape(file) for file in files], progress=True).parent


def _read_index(path: Path) -> dict[str, str]:
    places = read_json(path, _MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise InvalidInput(f"{path} is not a safetensors index: its weight_map is {brief(places)}")
    return {tensor: _inside(file, f"a file that {path} names") for tensor, file in places.items()}


def _inside(file: object, what: str) -> str:
    if not isinstance(file, str) or PurePath(file).is_absolute() or ".." in PurePath(file).parts:
        raise InvalidInput(f"{what} is {brief(file)}; expected a file inside the model's folder")
    return file
