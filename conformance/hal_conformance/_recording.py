"""Noting each op call that a loaded model makes, with what went in and what came out."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import hal
from hal import models
from hal.ops.registry import definitions, sample_of
from hal.ops.sample import BatchSample
from hal_conformance._jobs import Outcome, Sequences, Tensors


@dataclass
class Record:
    inputs: Tensors
    sequences: Sequences | None
    pools: Tensors
    outcome: Outcome


class Recorder:
    """Stands in for one op."""

    def __init__(self, place: str, op: Any, by_first_call: list[Recorder]) -> None:
        self.place, self.op, self._by_first_call = place, op, by_first_call
        self.records: list[Record] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.op, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sample: Any = sample_of(self.op.spec)
        arguments = inspect.signature(self.op).bind(*args, **kwargs).arguments
        pools = sample.contents_of(arguments) if isinstance(sample, BatchSample) else {}
        sequences = _sequences(arguments["batch"]) if pools else None
        record = Record(_copies(sample.inputs_of(arguments)), sequences, _copies(pools), Outcome())
        if not self.records:
            self._by_first_call.append(self)
        self.records.append(record)
        try:
            result = self.op(*args, **kwargs)
        except Exception as error:
            record.outcome.problems.append(f"it raised {type(error).__name__}: {error}")
            raise OpRaised from error
        results = result if isinstance(result, tuple) else (result,)
        named = dict(zip(sample.result_names(record.inputs), results, strict=True))
        name, first = next(iter(record.inputs.items()))
        if first.shape != arguments[name].shape:  # an op that takes any leading axes is judged on rows
            named = {name: value.reshape(len(first), -1) for name, value in named.items()}
        record.outcome = Outcome(_copies(named), _copies(pools))
        return result


class OpRaised(Exception):
    """It ends the run. The op's last record has the error."""


def record_calls(model: models.Decoder) -> list[Recorder]:
    """Put a recorder in each op's place. The list grows as each is first called."""
    by_first_call: list[Recorder] = []
    op_types = tuple(definition.op_type for definition in definitions().values())
    seen = {id(model)}

    def visit(holder: Any, path: str) -> None:
        for members, key, place in _members(holder, path):
            member = members[key]
            if isinstance(member, op_types):
                members[key] = Recorder(place, member, by_first_call)
            elif id(member) not in seen:
                seen.add(id(member))
                visit(member, place)

    visit(model, "")
    return by_first_call


def _members(holder: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    """Each place in which a part of the model keeps something, with its name."""
    if isinstance(holder, list):
        yield from ((holder, index, f"{path}[{index}]") for index in range(len(holder)))
    elif isinstance(holder, dict):
        yield from ((holder, key, f"{path}[{key!r}]") for key in list(holder))
    elif type(holder).__module__.startswith(models.__name__) and hasattr(holder, "__dict__"):
        yield from ((vars(holder), name, f"{path}.{name}".lstrip(".")) for name in list(vars(holder)))


def _copies(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _sequences(batch: hal.Batch) -> Sequences:
    kv_lens, size = batch.kv_lens.tolist(), batch.block_size
    tables = [row[: -(-keys // size)] for row, keys in zip(batch.block_table.tolist(), kv_lens, strict=True) if size]
    return Sequences(
        batch.query_start.diff().tolist(),
        kv_lens,
        size or None,
        tables or None,
        batch.positions.to("cpu", copy=True),
        None if batch.state_slots is None else batch.state_slots.tolist(),
    )
