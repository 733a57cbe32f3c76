"""Trial verdicts on disk, one small file each. A file that cannot be read or written only costs another trial."""

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel

from hal.core.capabilities import Capabilities, Verdict
from hal.core.errors import InvalidInput
from hal.core.files import cache_folder, read_document, write_document
from hal.core.kernel import Offer
from hal.core.spec import Spec

# Libraries, device code, and the sources that a kernel may compile as it starts.
_NATIVE = {".so", ".dylib", ".o", ".cubin", ".fatbin", ".ptx", ".hsaco", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h"}
_in_memory: dict[Path, Verdict] = {}


class _Record(BaseModel):
    format_version: Literal[1] = 1
    subject: dict[str, Any]
    failure: str | None


def subject(
    capabilities: Capabilities, offer: Offer, spec: Spec[Any], libraries: Sequence[Path] = ()
) -> dict[str, Any]:
    """All that a verdict depends on. Cards of one kind share it."""
    target = capabilities.target
    return {
        "backend": capabilities.backend,
        "target": target.model_dump(mode="json") | {"device": target.device.partition(":")[0]},
        "torch": str(torch.__version__),
        "kernel": offer.claims.model_dump(mode="json"),
        # Of its base classes too, short of Generic and object.
        "source": sorted({_source_digest(base.__module__) for base in offer.kernel.__mro__[:-2]}),
        "libraries": [_file_digest(path) for path in libraries],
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


@contextlib.contextmanager
def one_at_a_time(about: dict[str, Any]) -> Iterator[None]:
    """Keeps other processes waiting, so that ranks share one trial. A fork does not inherit this kind of lock."""
    path = _path(about).with_suffix(".lock")
    new_folders = [folder for folder in path.parents if not os.path.exists(folder)]
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            import fcntl  # here, so that hal imports on Windows, where no kernel needs a trial

            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.lockf(held.enter_context(path.open("w")), fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
                for folder in new_folders:  # only if no verdict was stored
                    folder.rmdir()


def _path(about: dict[str, Any]) -> Path:
    name = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:32]
    return cache_folder() / "trials" / f"{name}.json"


@functools.cache
def _source_digest(module_name: str) -> str:
    """Of the kernel's package, native libraries included, so that a corrected adapter gets a new trial.

    For a lone module, of its file and the libraries beside it.
    """
    module = sys.modules.get(module_name)
    if not (file := getattr(module, "__file__", None)):
        return ""
    folder = Path(file).parent
    if getattr(module, "__package__", ""):
        paths = [path for path in folder.rglob("*") if path.suffix == ".py" or _NATIVE.intersection(path.suffixes)]
    else:
        paths = [Path(file), *(path for path in folder.glob("*") if _NATIVE.intersection(path.suffixes))]
    return hashlib.sha256(" ".join(map(_file_digest, sorted(paths))).encode()).hexdigest()[:16]


@functools.cache
def _file_digest(path: Path) -> str:
    with contextlib.suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return ""
