"""From the name that a user gives a model to its files."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hal import InvalidInput

ModelName = str | os.PathLike[str]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_config(model: ModelName, files: Sequence[str], *, progress: bool = False) -> Path:
    """The path of the model's config. For a Hugging Face name, the `files` (patterns) beside it are fetched too."""
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if not name:
        raise InvalidInput("the model's name is empty; expected a Hugging Face name, a folder or a config.json")
    if os.path.isdir(path):
        return path / "config.json"
    if os.path.exists(path) or name.endswith(".json") or not _HUB_NAME.fullmatch(name):
        return path
    return _download(name, ["config.json", *files], progress) / "config.json"


def _download(name: str, files: list[str], progress: bool) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm
    except ImportError:
        raise InvalidInput(
            f"{name} is not a file or folder; to fetch it by its Hugging Face name, run: pip install 'hal-ops[hub]'"
        ) from None

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=None if progress else Silent))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        cause = " ".join(str(error).split())[:300]
        raise InvalidInput(f"{name} is not a file or folder, and it was not fetched: {cause}") from error
