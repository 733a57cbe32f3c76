"""Guarded record and replay: the capture primitive of the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from hal.core.errors import CaptureError
from hal.core.graph.guards import HostReadGuard, aten, check_dispatch
from hal.core.graph.state import capturing, state

# As on a device, a replay finds in these buffers whatever the last one left.
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


@dataclass
class Step:
    """One recorded call. Its tensors keep their addresses and its scalars their values."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_launch: bool  # made through `launch`, and not by a torch op
    _results: list[tuple[int, Tensor]] = field(repr=False, default_factory=list)


class Tape:
    """Records the work done inside `with`, raising `CaptureError` at what a device's capture would refuse.

    `replay` reruns the steps and not the Python, so state kept in Python goes stale as it would on a device.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._exit = ExitStack()

    def __enter__(self) -> Tape:
        if state.tape is not None:
            raise CaptureError("a capture is already under way in this thread")
        # Under inference mode composite ops arrive whole and hide their syncs: keep decomposing them.
        self._decompose = torch.is_inference_mode_enabled()
        for context in (capturing(), torch.no_grad(), _taping(self), HostReadGuard(), _Recorder(self)):
            self._exit.enter_context(context)
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.close()

    def replay(self) -> None:
        if state.tape is not None:
            raise CaptureError("a graph is replayed inside a capture, which would miss its launches; call its step")
        with torch.inference_mode():
            for step in self.steps:
                results = step.function(*step.args, **step.kwargs)
                if step._results:
                    leaves = [results] if isinstance(results, Tensor) else tree_leaves(results)
                    for position, recorded in step._results:
                        if leaves[position].shape != recorded.shape:
                            raise CaptureError(f"{step.name} returned a shape that depends on the data")
                        recorded.copy_(leaves[position])

    def _launch(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), _taping(None):
            return self._record(getattr(function, "__qualname__", repr(function)), function, args, kwargs, True)

    def _record(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], is_launch: bool
    ) -> Any:
        frozen_args, frozen_kwargs = tree_map(_freeze, (tuple(args), kwargs))
        results = function(*args, **kwargs)
        inputs = {_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        fresh = [
            (position, _freeze(leaf))
            for position, leaf in enumerate(tree_leaves(results))
            if isinstance(leaf, Tensor) and _address(leaf) not in inputs
        ]
        if is_launch or fresh or function._schema.is_mutable or function.namespace != "aten":  # type: ignore[attr-defined]
            self.steps.append(Step(name, function, frozen_args, frozen_kwargs, is_launch, fresh))
        return results


class _Recorder(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.tape._decompose and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        check_dispatch(op, args, kwargs)
        if op.overloadpacket is aten.lift_fresh:  # a scalar tensor, which later steps may change in place
            self.tape.steps.append(Step(str(op), Tensor.copy_, (args[0], args[0].clone()), {}, False))
        if op.overloadpacket in _ALLOCATIONS or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction(), _taping(None):
            results = self.tape._record(str(op), op, args, kwargs, False)
        if op.namespace == "c10d":
            self.tape.steps[-1].function = partial(_finish_collective, op)
        return results


def _finish_collective(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A collective only starts at the dispatcher; the wait is made in Python, which a replay skips."""
    results = op(*args, **kwargs)
    (results[-1] if isinstance(results, tuple) else results).wait()
    return results


@contextmanager
def _taping(tape: Tape | None) -> Iterator[None]:
    before, state.tape = state.tape, tape
    try:
        yield
    finally:
        state.tape = before


def _freeze(value: Any) -> Any:
    """An alias that keeps its shape and strides if the original's are later changed in place."""
    # A wrapped Python number has to stay the same object: an alias would promote dtypes differently.
    return value.detach() if isinstance(value, Tensor) and value.dim() > 0 else value


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
