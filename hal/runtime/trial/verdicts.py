"""Trial verdicts on disk, one small file each. A file that cannot be read or written only costs another trial."""

import contextlib
import functools
import hashlib
import json
import sys
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel

from hal.core.capabilities import Capabilities, Verdict
from hal.core.errors import InvalidInput
from hal.core.files import cache_folder, read_document, write_document
from hal.core.kernel import Offer
from hal.core.spec import Spec

_in_memory: dict[Path, Verdict] = {}


class _Record(BaseModel):
    format_version: Literal[1] = 1
    subject: dict[str, Any]
    failure: str | None


def subject(capabilities: Capabilities, offer: Offer, spec: Spec[Any]) -> dict[str, Any]:
    """All that a verdict depends on. Cards of one kind share it."""
    target = capabilities.target
    return {
        "backend": capabilities.backend,
        "target": target.model_dump(mode="json") | {"device": target.device.partition(":")[0]},
        "torch": str(torch.__version__),
        "kernel": offer.claims.model_dump(mode="json"),
        # Of its base classes too, short of Generic and object.
        "source": sorted({_source_digest(base.__module__) for base in offer.kernel.__mro__[:-2]}),
        "spec": spec.model_dump(mode="json"),
    }


def recall(about: dict[str, Any]) -> Verdict | None:
    path = _path(about)
    if path not in _in_memory:
        try:
            record = read_document(path, _Record, kind="verdict", remedy="delete it")
        except InvalidInput:
            return None
        if record.subject != about:
            return None
        _in_memory[path] = Verdict(passed=record.failure is None, failure=record.failure)
    return _in_memory[path]


def remember(about: dict[str, Any], verdict: Verdict, *, on_disk: bool) -> None:
    path = _path(about)
    _in_memory[path] = verdict
    if on_disk:
        with contextlib.suppress(OSError):
            write_document(path, _Record(subject=about, failure=verdict.failure))


def _path(about: dict[str, Any]) -> Path:
    name = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:32]
    return cache_folder() / "trials" / f"{name}.json"


@functools.cache
def _source_digest(module_name: str) -> str:
    """Of the kernel's module, or of its package's, so that a corrected adapter gets a new trial."""
    module, digest = sys.modules.get(module_name), hashlib.sha256()
    if file := getattr(module, "__file__", None):
        in_package = getattr(module, "__package__", "")
        with contextlib.suppress(OSError):
            paths = sorted(Path(file).parent.rglob("*.py")) if in_package else [Path(file)]
            for path in paths:
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
