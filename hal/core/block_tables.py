"""Reading a step's block tables as one array, with errors that point at the entry."""

import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hal.core.errors import InvalidInput
from hal.core.host_lists import INT32_MAX, listed, read_integers
from hal.core.memory import plain

Integers = NDArray[np.integer[Any]]
FREED = -1


def read_tables(
    block_tables: Any, query_lens: Integers, kv_lens: Integers, block_size: int, num_blocks: int | None
) -> tuple[Integers, Integers, int]:
    """The int32 table, how many freed blocks each row starts with, and the highest block.

    A row is cut to the blocks that its sequence fills, and then holds 0: engines pad the rest with anything.
    """
    needed = -(-kv_lens // block_size)
    width = max(1, int(needed.max(initial=0)))
    given = _as_array("block_tables", block_tables)
    if _is_integers(given, 2) and len(given) == len(needed) and given.shape[1] >= width:
        given = given[:, :width]
    else:
        given = _from_rows(listed("block_tables", block_tables, len(needed)), needed.tolist(), kv_lens, width)
    # Wider entries are narrowed as they are copied, which halves the later passes, unless one would not survive it.
    narrows = (
        np.can_cast(given.dtype, np.int32) or -INT32_MAX <= given.min(initial=0) <= given.max(initial=0) <= INT32_MAX
    )
    table = given.astype(np.int32 if narrows else given.dtype, order="C")
    for row in np.flatnonzero(needed < width).tolist():
        table[row, needed[row] :] = 0

    freed = np.zeros_like(needed)
    if table.min(initial=0) < 0:
        is_freed = table == FREED
        leading = np.where(is_freed.all(1), width, is_freed.argmin(1))
        freed = np.minimum(leading, (kv_lens - query_lens) // block_size)  # no new token goes to a freed block
        if np.count_nonzero(table < 0) != freed.sum():
            row, column = np.argwhere((table < 0) & (np.arange(width) >= freed[:, None]))[0]
            raise InvalidInput(
                f"block_tables[{row}][{column}] is {table[row, column]}, which is out of range; expected 0 to "
                f"{INT32_MAX}, or -1 for freed blocks, which come first and hold no new token"
            )
        table[query_lens == 0] = table[query_lens == 0].clip(min=0)  # no op asks whether it may read these
    highest, limit = int(table.max(initial=0)), INT32_MAX + 1 if num_blocks is None else num_blocks
    if highest >= limit and needed.any():
        row = table.max(1).argmax()
        raise InvalidInput(
            f"block_tables[{row}] holds block {highest}, which is out of range; expected 0 to {limit - 1}"
        )
    return table.astype(np.int32, copy=False), freed, highest


def find_slots(table: Integers, sequences: Integers, places: Integers, block_size: int) -> Integers:
    """The slot of each new token, given its sequence and its index there."""
    slots: Integers = table[sequences, places // block_size].astype(np.int64) * block_size + places % block_size
    ordered = np.sort(slots)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        block, offset = divmod(int(repeated[0]), block_size)
        raise InvalidInput(f"block_tables send two new tokens to block {block}, offset {offset}")
    return slots


def _as_array(name: str, values: Any) -> Any:
    if isinstance(values, Tensor):
        values = plain(name, values)
        with suppress(TypeError):  # a dtype that numpy lacks, whose entries are refused later
            return values.detach().cpu().numpy()
    return values


def _is_integers(values: Any, rank: int) -> bool:
    return type(values) in (np.ndarray, np.memmap) and values.ndim == rank and values.dtype.kind in "iu"


def _from_rows(rows: Sequence[Any], needed: list[int], kv_lens: Integers, width: int) -> Integers:
    table = np.zeros((len(rows), width), np.int32)
    for i, (row, count) in enumerate(zip(rows, needed, strict=True)):
        name = f"block_tables[{i}]"
        blocks = _as_array(name, row)
        if _is_integers(blocks, 1) and np.can_cast(blocks.dtype, np.int32):
            blocks = blocks[:count]
        else:
            blocks = _read_row(name, (blocks if type(blocks) is list else listed(name, blocks))[:count])
        if len(blocks) < count:
            raise InvalidInput(f"{name} is too short: it has {len(blocks)} blocks, and {kv_lens[i]} keys need {count}")
        table[i, :count] = blocks
    return table


def _read_row(name: str, blocks: list[Any]) -> Any:
    with suppress(TypeError, OverflowError):
        return array.array("i", blocks)  # it refuses floats, which numpy would round
    return read_integers(name, blocks, minimum=FREED)
