"""Guard regions and poison for the memory that a kernel allocates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from hal.vendor import is_capturing
from hal_conformance._pickling import bits_of
from hal_conformance._worker.memory import GUARD_BYTES, LARGEST_WATCHED_BYTES

_WATCHED_BYTES = 1 << 28
_UNFILLED = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}
_ZEROED = {torch.zeros, torch.zeros_like, Tensor.new_zeros}
# Only here can a storage be cut out of a larger one. Elsewhere fresh memory is poisoned but has no guards.
_SLICEABLE = ("cpu", "cuda")


@dataclass
class _Block:
    title: str
    buffer: Tensor
    storage: StorageWeakRef
    poison: int
    freed: bool = False


class Allocations(TorchFunctionMode):
    """While active, fresh memory holds NaN or huge integers and lies between guards. Freed memory stays watched."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[_Block] = []
        self._room = _WATCHED_BYTES

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if (func not in _UNFILLED and func not in _ZEROED) or not self._suits(result, kwargs or {}):
            return result
        poison = 0xFF if result.is_floating_point() else 0x7F
        if result.dtype is torch.bool:
            poison = 1
        size = result.untyped_storage().nbytes()
        if result.device.type not in _SLICEABLE or size > self._room:
            return result if func in _ZEROED else result.fill_(math.nan if poison == 0xFF else poison)
        self._room -= size + 2 * GUARD_BYTES
        buffer = torch.full((size + 2 * GUARD_BYTES,), poison, dtype=torch.uint8, device=result.device)
        storage = buffer.untyped_storage()[GUARD_BYTES : GUARD_BYTES + size]
        title = f"{result.dtype} {list(result.shape)}"
        self._blocks.append(_Block(title, buffer, StorageWeakRef(storage), poison))
        result.set_(storage, 0, result.shape, result.stride())
        return result.zero_() if func in _ZEROED else result

    @torch.inference_mode()
    def damage(self) -> list[str]:
        problems = []
        for block in self._blocks:
            before, inside, after = block.buffer.tensor_split([GUARD_BYTES, len(block.buffer) - GUARD_BYTES])
            places = {"before the start of": before, "past the end of": after}
            for place, region in (places | {"into the freed memory of": inside} if block.freed else places).items():
                if (bits_of(region) != block.poison).any():
                    problems.append(f"the kernel wrote {place} a tensor that it allocated, {block.title}")
                    region.fill_(block.poison)
        return problems

    @torch.inference_mode()
    def poison_freed(self, *, keep: bool) -> None:
        """With `keep`, freed memory stays watched, since a graph may still hold its address."""
        if not keep:
            self._blocks = [block for block in self._blocks if not block.storage.expired()]
            self._room = _WATCHED_BYTES - sum(len(block.buffer) for block in self._blocks)
        for block in self._blocks:
            if not block.freed and block.storage.expired():
                block.buffer.fill_(block.poison)
                block.freed = True

    @staticmethod
    def _suits(result: Tensor, kwargs: dict[str, Any]) -> bool:
        is_plain = type(result) is Tensor and result.layout is torch.strided and not result.is_meta
        is_special = kwargs.get("pin_memory") or kwargs.get("out") is not None or result.requires_grad
        # A graph would record the poisoning. On the CPU, its warm-up can be told from its recording.
        is_recorded = is_capturing() and (not result.is_cpu or torch._C._len_torch_dispatch_stack() > 0)
        return is_plain and not is_special and not is_recorded and 0 < result.nbytes <= LARGEST_WATCHED_BYTES
