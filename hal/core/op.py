"""The base of every built op: the caller's side."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import Tensor

from hal.core.errors import CaptureError, InvalidInput
from hal.core.graph import compiling
from hal.core.graph.state import state
from hal.core.kernel import Kernel
from hal.core.spec import SpecT

if TYPE_CHECKING:
    from hal.core.batch import Batch
    from hal.core.capabilities import Support

KernelT = TypeVar("KernelT", bound=Kernel[Any])


class Op(Generic[SpecT, KernelT]):
    """A plain callable, fixed to a device. `spec` holds the backend's choices, `support` the kernel that runs."""

    def __init__(self, kernel: KernelT, support: Support, small_tensors: dict[str, Tensor]) -> None:
        self.spec: SpecT = kernel.spec
        self.support = support
        self.device = kernel.device
        self._kernel = kernel
        self._small_tensors = small_tensors
        self._max_tokens = self.spec.max_tokens or 2**31 - 1
        self._handle = compiling.register(self)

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

    def _untraced(self, inputs: list[Any], pool: tuple[Tensor, ...]) -> Any:
        """Make the call that a compiled graph stands for."""
        return self(*inputs)


class DecodeOnly(CaptureError):
    """The graph runner answers this by running the bucket eagerly."""
