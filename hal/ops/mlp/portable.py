import torch
from torch import Tensor

from hal.ops.mlp.spec import MLPKernel

_READY_ROWS = 1024  # calls up to this size find their routing made, and launch nothing for it


class ComposedMLP(MLPKernel):
    """Runs on the backend's experts kernel, which already fuses the activation and takes every weight format."""

    composed = True

    def prepare(self) -> None:
        stacks = {name: self.tensors.pop(name)[None] for name in list(self.tensors)}
        self._expert = self.backend.build(self.spec._expert(), **stacks)
        self._weights, self._ids = self._routing(_READY_ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        tokens = x.shape[0]
        routing = (self._weights[:tokens], self._ids[:tokens]) if tokens <= _READY_ROWS else self._routing(tokens)
        return self._expert(x, *routing)

    def weights(self) -> dict[str, Tensor]:
        return {name: stack[0] for name, stack in self._expert.weights().items()}

    def _routing(self, tokens: int) -> tuple[Tensor, Tensor]:
        ones = torch.ones(tokens, 1, dtype=torch.float32, device=self.device)
        return ones, torch.zeros_like(ones, dtype=torch.int32)
