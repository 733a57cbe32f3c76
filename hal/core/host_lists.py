"""Reading the Python lists that describe a batch, with errors that point at the entry."""

import operator
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from hal.core.checks import INTEGERS, check
from hal.core.errors import InvalidInput
from hal.core.memory import plain

INT32_MAX = 2**31 - 1


def read_integer(name: str, value: Any, minimum: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidInput(f"{name} is {value!r}; expected an integer") from None
    if not minimum <= number <= INT32_MAX:
        raise InvalidInput(f"{name} is {number}, which is out of range; expected {minimum} to {INT32_MAX}")
    return number


def read_count(name: str, value: Any) -> int:
    """How many blocks or slots to allocate."""
    if not isinstance(value, bool):
        with suppress(TypeError):
            if (count := operator.index(value)) > 0:
                return count
    raise InvalidInput(f"{name} is {value!r}; expected a positive integer")


def listed(name: str, values: Any, count: int | None = None) -> list[Any]:
    values = plain(name, values)
    try:
        entries = list(values.tolist() if hasattr(values, "tolist") else values)
    except TypeError:
        raise InvalidInput(f"{name} is {values!r}; expected a list") from None
    if count is not None and len(entries) != count:
        raise InvalidInput(f"{name} has {len(entries)} entries; expected {count}, as query_lens has")
    return entries


def read_integers(name: str, values: Any, count: int | None = None, minimum: int = 0) -> list[int]:
    entries = listed(name, values, count)
    if all(type(value) is int and minimum <= value <= INT32_MAX for value in entries):
        return entries
    return [read_integer(f"{name}[{i}]", value, minimum) for i, value in enumerate(entries)]


def read_positions(values: Any, tokens: int) -> Tensor:
    values = plain("positions", values)
    try:
        positions = torch.as_tensor(values, device=values.device if isinstance(values, Tensor) else "cpu")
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
