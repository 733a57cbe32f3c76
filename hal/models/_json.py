"""Reading a JSON file that a user brings, and saying what is wrong with it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hal import InvalidInput

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64


def read_json(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > max_bytes:
        raise InvalidInput(f"{path} is too large: expected a JSON file of at most {max_bytes // 2**20} MiB")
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
