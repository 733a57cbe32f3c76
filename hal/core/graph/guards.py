"""What a device's graph capture would refuse, refused on the CPU with the offending line named."""

import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hal.core.errors import CaptureError

aten = torch.ops.aten
_NOT_THE_CULPRIT = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
# These never reach the dispatcher for a CPU tensor.
_HOST_READS = {"tolist", "numpy", "__array__", "__dlpack__", "cpu", "__repr__", "__format__"}
_MASKED_WRITES = {aten.index_put, aten.index_put_, aten._index_put_impl_}
_UNTAGGED_SYNCS = {aten.is_nonzero, aten.item, aten.unique_dim_consecutive, aten._unique, aten.one_hot}


def refuse(what: str) -> NoReturn:
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_NOT_THE_CULPRIT)]
    where = f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    raise CaptureError(f"{what}, which a captured graph cannot do{where}")


class HostReadGuard(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _HOST_READS:
            refuse(f"Tensor.{name} reads a tensor on the host")
        if name == "to" and any(isinstance(v, str) and v == "cpu" for v in (*args[1:], kwargs.get("device"))):
            refuse('Tensor.to("cpu") copies a tensor to the host')
        return func(*args, **kwargs)


def check_dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    packet = op.overloadpacket
    if packet is aten.index or packet in _MASKED_WRITES:
        # torch turns a scalar written through a single mask into masked_fill_.
        is_fill = packet is not aten.index and len(args[1]) == 1 and args[2].numel() == 1
        if not is_fill and any(isinstance(i, Tensor) and i.dtype in (torch.bool, torch.uint8) for i in args[1]):
            refuse("indexing with a boolean mask makes a shape depend on the data")
    elif packet is aten.repeat_interleave and kwargs.get("output_size") is not None:
        return
    elif torch.Tag.data_dependent_output in op.tags or packet in _UNTAGGED_SYNCS:
        refuse(f"{op} reads a tensor on the host")
    elif torch.Tag.dynamic_output_shape in op.tags:
        refuse(f"{op} makes a shape depend on the data")
    elif packet is aten.lift_fresh and args[0].dim() > 0:
        refuse("making a tensor from Python values copies from the host")
