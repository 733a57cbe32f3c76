"""Finding an SDK's optional parts, or putting its stand-in in its place."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from hal import InvalidInput
from hal.vendor import Target


def is_installed(name: str) -> bool:
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None


def optional_module(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def install_stand_in(package: str, options: Mapping[str, Any]) -> Any:
    try:
        return importlib.import_module(f"{package}._stand_in").install(**options)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"its stand-in refused the options {dict(options)}: {error}") from error


def emulated(target: Target) -> Target:
    return target.model_copy(update={"evidence": "emulated", "collective": "gloo"})
