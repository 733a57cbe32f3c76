"""RoPE on one end of a row, by one position for each token: its traits, its checks and its portable form."""

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.core.errors import InvalidInput
from hal.core.spec import Option
from hal.core.types import Scalar
from hal.ops.qkv.rope import ROPE_FREE, RopeSpec

ROTATION_SIZES = ("rotary_dim", "max_position")
ROTATION_OPTIONS = {
    "rope": Option(None, (None, "half", "adjacent")),
    "rope_scaling": Option(None, (None, "linear", "yarn", "llama3")),
}
ROTATION_FREE = ("rope.sections", "rope.interleaved_sections", *ROPE_FREE)  # sections are refused


def check_rotation(rope: RopeSpec | None, head_dim: int) -> None:
    if rope is None:
        return
    rotary_dim = rope.rotary_dim or head_dim
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise ValueError(f"rotary_dim is {rotary_dim}; expected an even number up to head_dim, {head_dim}")
    if rope.sections:
        raise ValueError(f"sections are {rope.sections}; expected none, as this op takes one position for each token")


def rotation_traits(rope: RopeSpec | None, head_dim: int) -> dict[str, Scalar]:
    if rope is None:
        return {}
    return {
        "rope": rope.pairing,
        "rotary_dim": rope.rotary_dim or head_dim,
        "rope_scaling": rope.scaling.kind if rope.scaling else None,
        "max_position": rope.max_position,
    }


def check_positions(rope: RopeSpec | None, batch: Batch) -> None:
    if rope is None:
        return
    if batch.positions.dim() != 1:
        raise InvalidInput(f"batch has positions of shape {list(batch.positions.shape)}; expected [T]")
    if rope.max_position:
        batch._check_below("position", rope.max_position)


class Rotation:
    """Turns the first elements of rows of `head_dim`, or their `last`."""

    def __init__(self, rope: RopeSpec, head_dim: int, device: torch.device, *, last: bool = False) -> None:
        self._rope, self._frequencies = rope, rope.frequencies(head_dim).to(device)
        self._axes = torch.tensor(rope.axes(head_dim), device=device)
        size = 2 * len(self._frequencies)
        self._widths = [head_dim - size, size, 0] if last else [0, size, head_dim - size]

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """[T, ..., head_dim] and [T] or [axes, T], to the same shape and dtype. A negative position turns back."""
        by_pair = positions[:, None] if positions.dim() == 1 else positions[self._axes].T
        angles = (by_pair * self._frequencies).unflatten(0, (len(x), *[1] * (x.dim() - 2)))
        cos, sin = angles.cos() * self._rope.amplitude, angles.sin() * self._rope.amplitude
        shape, axis = ((2, -1), -2) if self._rope.pairing == "half" else ((-1, 2), -1)
        before, part, after = x.split(self._widths, -1)
        first, second = part.float().unflatten(-1, shape).unbind(axis)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
        return torch.cat([before, turned.to(x.dtype), after], -1)
