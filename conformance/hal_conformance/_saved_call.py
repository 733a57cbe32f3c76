"""One op call of a real model as a file: `hal verify` writes it, and `hal conform --replay` runs it again."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

import hal
from hal.core.files import explain
from hal.ops.registry import definitions
from hal_conformance._jobs import Build, Call, Sequences

_VERSION = 1


class _Lengths(BaseModel, arbitrary_types_allowed=True):
    query_lens: list[int]
    kv_lens: list[int]
    block_size: int | None
    tables: list[list[int]] | None
    positions: Tensor | None
    state_slots: list[int] | None


class _SavedCall(BaseModel, arbitrary_types_allowed=True):
    format_version: Literal[1]
    op: str
    spec: dict[str, Any]
    kernel: str
    label: str
    weights: dict[str, Tensor]
    inputs: dict[str, Tensor]
    pools: dict[str, Tensor]
    batch: _Lengths | None


def save_call(call: Call, path: Path) -> None:
    """Only tensors and plain values, so that reading the file runs no code."""
    build, sequences = call.build, call.sequences
    saved = {
        "format_version": _VERSION,
        "op": build.spec.op,
        "spec": build.spec.model_dump(mode="json"),
        "kernel": build.kernel,
        "label": call.label,
        # A view would take its whole storage along.
        **{
            part: {name: tensor.clone() for name, tensor in tensors.items()}
            for part, tensors in (("weights", build.weights), ("inputs", call.inputs), ("pools", call.pools))
        },
        "batch": sequences and {name: getattr(sequences, name) for name in _Lengths.model_fields},
    }
    try:
        with path.open("wb") as file:
            torch.save(saved, file)
    except (OSError, RuntimeError) as error:
        raise hal.InvalidInput(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def read_call(path: Path) -> Call:
    remedy = "expected a file that hal verify saved"
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the protocol of a pickle that is not ours
            document = torch.load(file, weights_only=True, map_location="cpu")
    except OSError as error:
        raise hal.InvalidInput(f"{path} cannot be read: {error.strerror}; {remedy}") from None
    except Exception:  # torch has no one error for a file that is not its own
        raise hal.InvalidInput(f"{path} is damaged or of another kind; {remedy}") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int:
        raise hal.InvalidInput(f"{path} has no format_version; {remedy}")
    if version > _VERSION:
        raise hal.InvalidInput(f"{path} has format version {version}, and this hal reads {_VERSION}; upgrade hal")
    try:
        saved = _SavedCall.model_validate(document)
        if saved.op not in definitions():
            raise hal.InvalidInput(f"{path} holds a call of {saved.op!r}, an op that is not installed")
        spec = definitions()[saved.op].spec_type.model_validate(saved.spec)
    except ValidationError as error:
        raise hal.InvalidInput(f"{path} is not a valid call: {explain(error)}; {remedy}") from None
    sequences = Sequences(**dict(saved.batch)) if saved.batch else None
    return Call(Build(spec, saved.kernel, saved.weights), saved.label, saved.inputs, sequences, saved.pools)
