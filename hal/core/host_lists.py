"""Reading the Python lists that describe a batch, with errors that point at the entry."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from hal.core.checks import INTEGERS, check
from hal.core.errors import InvalidInput

INT32_MAX = 2**31 - 1


def read_integer(name: str, value: Any, minimum: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidInput(f"{name} is {value!r}; expected an integer") from None
    if not minimum <= number <= INT32_MAX:
        raise InvalidInput(f"{name} is {number}, which is out of range; expected {minimum} to {INT32_MAX}")
    return number


def _listed(name: str, values: Any, count: int | None) -> list[Any]:
    try:
        listed = list(values.tolist() if hasattr(values, "tolist") else values)
    except TypeError:
        raise InvalidInput(f"{name} is {values!r}; expected a list") from None
    if count is not None and len(listed) != count:
        raise InvalidInput(f"{name} has {len(listed)} entries; expected {count}, as query_lens has")
    return listed


def read_integers(name: str, values: Any, count: int | None = None, minimum: int = 0) -> list[int]:
    listed = _listed(name, values, count)
    if all(type(value) is int and minimum <= value <= INT32_MAX for value in listed):
        return listed
    return [read_integer(f"{name}[{i}]", value, minimum) for i, value in enumerate(listed)]


def read_tables(
    block_tables: Any, query_lens: list[int], kv_lens: list[int], block_size: int, num_blocks: int | None
) -> list[list[int]]:
    """Each table cut to the blocks that its sequence fills; engines pad the rest with anything.

    A table may start with freed blocks, which are -1 and hold no new token.
    """
    tables = []
    for i, table in enumerate(_listed("block_tables", block_tables, len(kv_lens))):
        name, needed = f"block_tables[{i}]", -(-kv_lens[i] // block_size)
        blocks = _listed(name, table, None)[:needed]
        cached = (kv_lens[i] - query_lens[i]) // block_size
        freed = next((j for j, block in enumerate(blocks[:cached]) if block != -1), min(cached, len(blocks)))
        blocks = [-1] * freed + read_integers(name, [0] * freed + blocks[freed:])[freed:]
        if len(blocks) < needed:
            raise InvalidInput(f"{name} is too short: it has {len(blocks)} blocks, and {kv_lens[i]} keys need {needed}")
        if num_blocks is not None and blocks and max(blocks) >= num_blocks:
            raise InvalidInput(
                f"{name} holds block {max(blocks)}, which is out of range; expected 0 to {num_blocks - 1}"
            )
        tables.append(blocks)
    return tables


def read_positions(values: Any, tokens: int) -> Tensor:
    try:
        positions = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"positions cannot be read as [T] or [axes, T] integers: {error}") from None
    if positions.numel() == 0:
        positions = positions.long()
    shape = (None, tokens) if positions.dim() == 2 else (tokens,)
    positions = check("positions", positions, shape, INTEGERS, positions.device).long().contiguous()
    if positions.is_cpu and positions.numel() and positions.min() < 0:
        raise InvalidInput(f"positions holds {int(positions.min())}; expected no negative value")
    return positions


def read_device(device: Any) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        expected = "expected one that torch knows, such as 'cuda:0' (a vendor's is known once its SDK is imported)"
        raise InvalidInput(f"device is {device!r}; {expected}") from error


def first_repeated(values: list[int]) -> int | None:
    return None if len(set(values)) == len(values) else Counter(values).most_common(1)[0][0]
