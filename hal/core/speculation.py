"""What every op with a state takes for speculative decoding and for saving a state inside a prefill.

Each mark has one entry for each sequence, and 0 stands for nothing, so that a graph may pad it with zeros.
"""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from hal.core.batch import Batch
from hal.core.checks import INTEGERS, check
from hal.core.errors import InvalidInput
from hal.core.graph.state import can_read
from hal.core.spec import Option, Options

MaxDrafts = Annotated[int, Field(ge=0, lt=2**15, strict=True)]
STATE_OPTIONS: Options = {"max_drafts": Option(0, revision=2), "saves_state": Option(False, (False, True), revision=2)}


def check_marks(
    spec: Any, batch: Batch, num_slots: int, drafts: Tensor | None, save_lens: Tensor | None, save_slots: Tensor | None
) -> dict[str, Tensor]:
    """The marks that were given, as a kernel's keywords. Their values are checked wherever that takes no sync."""
    marks = {}
    if drafts is not None:
        _check_has_drafts(spec, "drafts")
        marks["drafts"] = _for_each_sequence("drafts", drafts, batch)
    if save_lens is not None or save_slots is not None:
        if not spec.saves_state:
            raise InvalidInput("save_lens and save_slots need a spec with saves_state=True")
        marks["save_lens"] = _for_each_sequence("save_lens", save_lens, batch)
        marks["save_slots"] = _for_each_sequence("save_slots", save_slots, batch)
    if marks and can_read(batch.kv_lens):
        query_lens = batch.query_start.diff().tolist()
        counts = [0] * len(query_lens) if drafts is None else marks["drafts"].tolist()
        _check_counts("drafts", counts, [min(length, spec.max_drafts) for length in query_lens])
        if save_lens is not None:
            _check_saves(
                batch, query_lens, counts, marks["save_lens"].tolist(), marks["save_slots"].tolist(), num_slots
            )
    return marks


def check_accepted(spec: Any, batch: Batch, accepted: Tensor) -> Tensor:
    """The argument of `commit`, as a kernel gets it."""
    _check_has_drafts(spec, "commit")
    accepted = _for_each_sequence("accepted", accepted, batch)
    if can_read(accepted):
        _check_counts("accepted", accepted.tolist(), [spec.max_drafts] * batch.num_sequences)
    return accepted


def _check_has_drafts(spec: Any, what: str) -> None:
    if not spec.max_drafts:
        raise InvalidInput(f"{what} needs a spec with max_drafts above 0")


def _for_each_sequence(name: str, value: Any, batch: Batch) -> Tensor:
    value = check(name, value, (batch.num_sequences,), INTEGERS, batch.device)
    return value if value.dtype is torch.int32 and value.is_contiguous() else value.to(torch.int32).contiguous()


def _check_counts(name: str, counts: list[int], bounds: list[int]) -> None:
    for i, (count, bound) in enumerate(zip(counts, bounds, strict=True)):
        if not 0 <= count <= bound:
            raise InvalidInput(f"{name}[{i}] is {count}; expected 0 to {bound}")


def _check_saves(
    batch: Batch, query_lens: list[int], drafts: list[int], lengths: list[int], slots: list[int], num_slots: int
) -> None:
    assert batch.state_slots is not None
    own = batch.state_slots.tolist()
    taken = {slot for slot, query_len in zip(own, query_lens, strict=True) if query_len}
    for i, kv_len in enumerate(batch.kv_lens.tolist()):
        if lengths[i] == 0 or own[i] < 0:
            continue
        if not kv_len - query_lens[i] < lengths[i] <= kv_len - drafts[i]:
            raise InvalidInput(
                f"save_lens[{i}] is {lengths[i]}; expected 0, or a length that this call reaches before its drafts: "
                f"above {kv_len - query_lens[i]} and at most {kv_len - drafts[i]}"
            )
        if not 0 <= slots[i] < num_slots:
            raise InvalidInput(f"save_slots[{i}] is {slots[i]}, which is out of range; expected 0 to {num_slots - 1}")
        if slots[i] in taken:
            raise InvalidInput(f"save_slots[{i}] is {slots[i]}, which this call writes already; expected a free slot")
        taken.add(slots[i])
