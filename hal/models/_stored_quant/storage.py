"""What every spelling of a `quantization_config` comes down to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hal import QuantSpec
from hal.core.files import brief

if TYPE_CHECKING:
    from hal.models._stored_quant.matrix import StoredMatrix
    from hal.models._stored_quant.module import StoredModule

Block = tuple[int | None, int | None]
"""The rows and the columns that share a scale. None is all of them."""
Aliases = tuple[str, ...]
"""The full names that a config may use for one module."""

FLOAT_ACTIVATIONS = "the checkpoint also quantises activations, which keep the model's dtype here"
CACHE_SCALES = "the checkpoint has scales for an fp8 cache, which apply only with that cache dtype"


class NotCovered(Exception):
    """The checkpoint's weights are stored in a form that no op takes."""


@dataclass(frozen=True)
class Layout:
    """One way in which a checkpoint stores a matrix."""

    quant: QuantSpec
    """The format that holds the whole matrix exactly."""
    block: Block
    read: Callable[[StoredModule, Layout], StoredMatrix]


@dataclass(frozen=True)
class Storage:
    layout_of: Callable[[Aliases], Layout | None]
    usual: Layout | None = None
    """For a module whose tensors are quantised though the config does not say so."""
    notes: tuple[str, ...] = ()


def fp8_format(block: Block) -> QuantSpec:
    """For e4m3 codes with float scales. Blocks that are multiples of the format's repeat their scales."""
    rows, columns = block
    if columns is None:
        return QuantSpec(scheme="fp8_tensor" if rows is None else "fp8_row")
    if not rows or rows < 1 or columns < 1 or columns % 128:
        raise NotCovered(f"fp8 weights in blocks of {brief(rows)} x {brief(columns)}")
    return QuantSpec(scheme="fp8_group" if rows % 128 else "fp8")


def int4_format(group: int | None, zero_point: bool) -> QuantSpec:
    """A `group` of None is a whole row."""
    if group is not None and (group < 1 or group % 32):
        raise NotCovered(f"int4 weights in groups of {brief(group)}")
    size: Any = next(size for size in (128, 64, 32) if (group or size) % size == 0)
    return QuantSpec(scheme="int4", group_size=size, zero_point=zero_point)


def refuse_unknown(method: str, quantization: Mapping[str, Any], known: Collection[str]) -> None:
    """Publishers mark a new layout by adding a key to an old method."""
    for key, value in quantization.items():
        if value and key != "quant_method" and key not in known:
            raise NotCovered(f"a variant of {method} weights in which {brief(key)} is {brief(value)}")
