"""Trial verdicts on disk, one small file each. A file that cannot be read or written only costs another trial."""

import contextlib
import functools
import hashlib
import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError

from hal.core.capabilities import Capabilities, Verdict
from hal.core.kernel import Offer
from hal.core.spec import Spec

_in_memory: dict[Path, Verdict] = {}


class _Record(BaseModel):
    format_version: Literal[1]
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
            record = _Record.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return None
        if record.subject != about:
            return None
        _in_memory[path] = Verdict(passed=record.failure is None, failure=record.failure)
    return _in_memory[path]


def remember(about: dict[str, Any], verdict: Verdict, *, on_disk: bool) -> None:
    path = _path(about)
    _in_memory[path] = verdict
    if on_disk:
        # Written aside and renamed, so that another rank sees a whole file or none.
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(
                    _Record(format_version=1, subject=about, failure=verdict.failure).model_dump_json(), "utf-8"
                )
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)


def _path(about: dict[str, Any]) -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:32]
    return Path(os.environ.get("HAL_CACHE_DIR") or Path(shared, "hal"), "trials", f"{name}.json")


@functools.cache
def _source_digest(module_name: str) -> str:
    """Of the kernel's module, or of its package's, so that a corrected adapter gets a new trial."""
    module, digest = sys.modules.get(module_name), hashlib.sha256()
    if file := getattr(module, "__file__", None):
        with contextlib.suppress(OSError):
            for path in sorted(Path(file).parent.rglob("*.py")) if getattr(module, "__package__", "") else [Path(file)]:
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
