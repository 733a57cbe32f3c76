"""The base of every built op: the caller's side."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.utils import _python_dispatch

from hal.core.collectives import groups_in_use, in_step
from hal.core.errors import CaptureError, InvalidInput
from hal.core.graph import compiling
from hal.core.graph.compiling import is_tracing
from hal.core.graph.state import state
from hal.core.graph.tracers import refuse_tracers
from hal.core.kernel import Kernel
from hal.core.memory import Held
from hal.core.pools import FixedTensors, Pool, public_methods
from hal.core.spec import SpecT

if TYPE_CHECKING:
    from hal.core.batch import Batch
    from hal.core.capabilities import Support

KernelT = TypeVar("KernelT", bound=Kernel[Any])
_is_jit_tracing = torch._C._is_tracing


class Op(Generic[SpecT, KernelT]):
    """A plain callable, fixed to a device. `spec` holds the backend's choices, `support` the kernel that runs."""

    _writes_pools: ClassVar[bool] = True  # an op that only reads its caches and states says so

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, method in public_methods(cls).items():
            takes_batch = "batch" in inspect.signature(method).parameters
            if takes_batch or name == "__call__":
                setattr(cls, name, _entry(method, takes_batch))

    def __init__(self, kernel: KernelT, support: Support, small_tensors: dict[str, Tensor]) -> None:
        self.spec: SpecT = kernel.spec
        self.support = support
        self.device = kernel.device
        self._kernel = kernel
        self._small_tensors = small_tensors
        self._max_tokens = self.spec.max_tokens or 2**31 - 1
        self._handle = compiling.register(self)
        self._groups = groups_in_use(kernel.groups.values())
        self._weights = Held({name: value for name, value in kernel.tensors.items() if isinstance(value, Tensor)})
        self._checks_weights = not kernel._watches_weights

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def weights(self) -> dict[str, Tensor]:
        """The tensors that `build` took, in the canonical layout. They may share memory with the op."""
        held = self._kernel.weights()
        matrices = [name for name, weight in self.spec.tensors().items() if weight.kind == "matrix" and name in held]
        return {name: held[name] for name in matrices} | self._small_tensors

    def __repr__(self) -> str:
        return f"<hal {self.spec.op} op, kernel {self.support.kernel} on {self.device}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Op[SpecT, KernelT]:
        return self  # immutable, and a kernel may hold raw addresses that a copy would leave dangling

    def __reduce__(self) -> Any:
        raise TypeError("a built op cannot be pickled; save op.spec and op.weights(), and build it again")

    def _admit(self, tokens: int, batch: Batch | None = None) -> None:
        if tokens > self._max_tokens:
            raise InvalidInput(f"{self.spec.op} got {tokens} tokens; its spec's max_tokens is {self._max_tokens}")
        if state.capturing and self.support.graph != "any":
            kernel = f"{self.spec.op} kernel {self.support.kernel}"
            if self.support.graph == "none":
                raise CaptureError(f"{kernel} cannot be captured; build it from a spec with capture=True")
            if batch is not None and not batch.decode_only:
                raise DecodeOnly(f"{kernel} can be captured only for decode batches")

    def _check_pools(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Pass the call's batches and pools through the gate again. Returns the positional arguments to use."""
        for value in (*args, *kwargs.values()):
            if isinstance(value, FixedTensors):
                value._verify()
                if self._writes_pools and isinstance(value, Pool):
                    if value._is_aliased:
                        raise InvalidInput(
                            f"the tensors of {value!r} overlap, and {self.spec.op} writes them; expected separate ones"
                        )
                    args = value._apart(args)
        return args

    def _observed(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that a profiler, a tracer, a graph runner or other ranks have to know of."""
        with ExitStack() as stack:
            if self._groups:
                stack.enter_context(in_step(self._groups))
            refuse_tracers(f"a {self.spec.op} op")
            if profiler._is_profiler_enabled:
                action = "" if method.__name__ == "__call__" else f".{method.__name__}"
                stack.enter_context(torch._C._profiler._RecordFunctionFast(f"hal::{self.spec.op}{action}"))
            if state.uses is not None:
                state.uses.memory.add(self._weights)
            self._weights.verify()
            return method(self, *self._check_pools(args, kwargs), **kwargs)

    def _untraced(self, inputs: list[Any], pool: tuple[Tensor, ...]) -> Any:
        """Make the call that a compiled graph stands for."""
        return self(*inputs)


def _entry(method: Callable[..., Any], takes_batch: bool) -> Callable[..., Any]:
    """What every op's call begins with. It is on the hot path, so the usual call only reads a few flags."""

    @functools.wraps(method)
    def enter(self: Op[Any, Any], *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            if (
                profiler._is_profiler_enabled
                or _python_dispatch._is_in_torch_dispatch_mode
                or self._groups
                or state.uses is not None
                or _is_jit_tracing()
            ):
                return self._observed(method, args, kwargs)
            if self._checks_weights:
                self._weights.verify()
            if takes_batch:
                args = self._check_pools(args, kwargs)
        return method(self, *args, **kwargs)

    # torch.compile keeps its traces, and limits their number, by code object.
    enter.__code__ = enter.__code__.replace(co_name=method.__qualname__)  # type: ignore[attr-defined]
    return enter


class DecodeOnly(CaptureError):
    """The graph runner answers this by running the bucket eagerly."""
