"""Reading the JSON files that users bring: model configs and capability documents."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hal.core.capabilities import Capabilities
from hal.core.errors import InvalidInput
from hal.ops.registry import definitions

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# These tools may leave config.json as it was, and describe their quantisation in a file beside it.
_QUANTISERS = {
    "hf_quant_config.json": "ModelOpt",
    "quant_model_description*.json": "ModelSlim",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{path} is too large: expected a JSON file of at most {MAX_BYTES // 2**20} MiB")
    too_deep = InvalidInput(f"{path} is nested too deeply: expected at most {MAX_DEPTH} levels")
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not text in UTF-8 or UTF-16: {error.reason} at byte {error.start}") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InvalidInput(f"{path} is empty; expected a JSON object") from None
        found = error.doc[error.pos : error.pos + 30]
        where = f"line {error.lineno}, column {error.colno}, {f'at {found!r}' if found else 'where the file ends'}"
        raise InvalidInput(f"{path} is not valid JSON: {error.msg} ({where})") from None
    except ValueError:
        raise InvalidInput(f"{path} holds a number with too many digits") from None
    if not isinstance(document, dict):
        raise InvalidInput(f"{path} holds {brief(document) if _depth_fits(document) else 'a list'}; expected an object")
    if not _depth_fits(document):
        raise too_deep
    return document


def read_config(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The config of a `config.json`, a folder or a Hugging Face name. No weights are fetched, and no code is run.

    A quantisation that only a file beside the config describes is named in `quantization_config`.
    """
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if not name:
        raise InvalidInput("the model's name is empty; expected a Hugging Face name, a folder or a config.json")
    if os.path.isdir(path):
        path /= "config.json"
    elif not (os.path.exists(path) or name.endswith(".json")) and _HUB_NAME.fullmatch(name):
        path = _download_configs(name) / "config.json"
    config = read_json(path)
    if "model_type" in config and not config.get("quantization_config"):
        for pattern, tool in _QUANTISERS.items():
            if found := min(path.parent.glob(pattern), default=None):
                return config | {"quantization_config": {"quant_method": f"{tool}, in {found.name}"}}
    return config


def read_capabilities(path: str | os.PathLike[str]) -> Capabilities:
    """A document saved by `hal info --backend NAME --json`."""
    document = read_json(Path(path))
    version, known = document.get("format_version"), Capabilities.model_fields["format_version"].default
    if type(version) is int and version > known:
        raise InvalidInput(f"{path} has format version {version}, and this hal reads {known}; upgrade hal")
    remedy = "save one with `hal info --backend NAME --json`"
    if version is None:
        raise InvalidInput(f"{path} has no format_version, so it is not a capability document; {remedy}")
    try:
        capabilities = Capabilities.model_validate(document)
    except ValidationError as error:
        raise InvalidInput(f"{path} is not a valid capability document: {explain(error)}; {remedy}") from None
    spec_types = {name: definition.spec_type for name, definition in definitions().items()}
    for claims in capabilities.kernels:
        spec_type = spec_types.get(claims.op)
        # Ignoring a limit could turn a no into a yes.
        if spec_type and (unknown := claims.limits.keys() - {*spec_type.sizes, *spec_type.options}):
            raise InvalidInput(
                f"{path} limits {brief(min(unknown))} of {claims.op}, which this hal does not know; upgrade hal"
            )
    return capabilities


def explain(error: ValidationError) -> str:
    """pydantic's first few complaints on one line, each with its field and value."""
    problems = []
    for problem in error.errors()[:3]:
        field, message = ".".join(map(str, problem["loc"]))[:80], problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            problems.append(f"{field} is missing")
        elif problem["type"] == "value_error":
            problems.append(message)
        else:
            problems.append(f"{field} is {brief(problem['input'])} ({message[0].lower()}{message[1:]})")
    return "; ".join(problems)


def brief(value: object) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _depth_fits(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for children in containers for child in children]
    return not level


def _download_configs(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm
    except ImportError:
        raise InvalidInput(
            f"{name} is not a file or folder; to fetch a config by its Hugging Face name, "
            "run: pip install huggingface_hub"
        ) from None

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", *_QUANTISERS], tqdm_class=Silent))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        cause = " ".join(str(error).split())[:300]
        raise InvalidInput(f"{name} is not a file or folder, and its config.json was not fetched: {cause}") from error
