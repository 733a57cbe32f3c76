"""An op as a `torch.nn.Module`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hal.core.errors import CaptureError, InvalidInput, Unsupported
from hal.core.graph.compiling import is_tracing
from hal.core.graph.state import state
from hal.core.op import Op
from hal.core.types import FLOAT_DTYPES, dtype_name


class OpModule(nn.Module):
    """Calls `op`, and gives its weights to `state_dict` by the names that `build` takes.

    Kernels pack their weights, so these are no parameters: `load_state_dict` and `deepcopy` build the op again, and
    `to` refuses another device or dtype.
    """

    def __init__(self, op: Op[Any, Any]) -> None:
        super().__init__()
        if not isinstance(op, Op):
            raise InvalidInput(f"op is {type(op).__name__}; expected what backend.build returns")
        self.op = op
        self._build = _Build()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing() and state.uses is not None:
            state.uses.memory.add(self._build)
        return self.op(*args, **kwargs)

    def extra_repr(self) -> str:
        return repr(self.op)

    def __deepcopy__(self, memo: dict[int, Any]) -> OpModule:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._rebuild({})
        return twin

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor.detach() for name, tensor in self.op.weights().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        held = self.op.weights().keys()
        missing_keys += [prefix + name for name in held if name not in given]
        # An optional tensor, such as a smoothing vector, may be loaded into an op that was built without it.
        unexpected_keys += [prefix + name for name in given if name not in self.op.spec.tensors()]
        if known := {name: value for name, value in given.items() if name in self.op.spec.tensors()}:
            try:
                self._rebuild(known)
            except InvalidInput as error:
                error_msgs.append(f"{prefix}op: {error}")

    def _rebuild(self, changes: Mapping[str, Any]) -> None:
        """From copies: the old op may share its memory with the caller, and the new one must not."""
        op, expected = self.op, self.op.spec.tensors()

        def own(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            dtype = expected[name].dtype  # as torch does, convert floats; never codes
            converts = value.dtype in _FLOATS and dtype in _FLOATS
            return value.detach().to(op.device, dtype if converts else None, copy=True)

        tensors = {name: own(name, value) for name, value in {**op.weights(), **changes}.items()}
        self.op = op._kernel.backend._rebuild(op, tensors)
        self._build.is_current, self._build = False, _Build()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> OpModule:
        name = self.op.spec.traits().get("dtype")
        before = torch.empty(1, dtype=FLOAT_DTYPES.get(str(name), torch.float32), device=self.op.device)
        after = fn(before)
        if after.device != before.device or (name and after.dtype != before.dtype):
            raise Unsupported(
                f"{self.op!r} cannot be converted to {dtype_name(after.dtype)} on {after.device}: its kernel is chosen "
                "for its device and dtype. Build an op for those, and load this module's state_dict into its module"
            )
        return self


_FLOATS = (*FLOAT_DTYPES.values(), torch.float64)


class _Build:
    """Lets a graph notice that it would replay the weights of before a `load_state_dict`."""

    is_current = True

    def verify(self) -> None:
        if not self.is_current:
            raise CaptureError("an OpModule loaded other weights after this graph was captured; call runner.close()")
