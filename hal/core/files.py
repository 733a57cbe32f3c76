"""Reading the files that users bring or hal keeps, saying what is wrong with one, and writing one whole."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hal.core.errors import InvalidInput

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64

Document = TypeVar("Document", bound=BaseModel)


def cache_folder() -> Path:
    """Where hal and its backends keep what they learn about this machine. It may not exist yet."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HAL_CACHE_DIR") or Path(shared, "hal"))


def write_document(path: Path, document: BaseModel) -> None:
    """Save it as JSON, or raise `OSError`. Other processes see the old file or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(document.model_dump_json(indent=1) + "\n", "utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_document(path: Path, model: type[Document], *, kind: str, remedy: str) -> Document:
    """A JSON file as `model`, whose `format_version` defaults to the newest that it reads. Errors name the `kind`."""
    document = read_json(path)
    version, known = document.get("format_version"), model.model_fields["format_version"].default
    if type(version) is int and version > known:
        raise InvalidInput(f"{path} has format version {version}, and this hal reads {known}; upgrade hal")
    if version is None:
        raise InvalidInput(f"{path} has no format_version, so it is not a {kind}; {remedy}")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise InvalidInput(f"{path} is not a valid {kind}: {explain(error)}; {remedy}") from None


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > max_bytes:
        raise InvalidInput(f"{path} is too large: expected at most {max_bytes // 2**20} MiB")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not text in UTF-8 or UTF-16: {error.reason} at byte {error.start}") from None


def read_json(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """A JSON object."""
    text = read_text(path, max_bytes)
    too_deep = InvalidInput(f"{path} is nested too deeply: expected at most {MAX_DEPTH} levels")
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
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
