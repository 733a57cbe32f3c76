"""Hyper-connections: a residual of several streams, with the last sublayer's update fused in."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from hal.core.checks import check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, FLAG, Option, Options, Spec, Weight
from hal.core.types import Count, DType, Positive


class HyperConnectionSpec(Spec["HyperConnection"]):
    """Add one sublayer's output to the n streams X, and take the next sublayer's input from them.

    With an update y and its gains (post, M), X_j first becomes post_j * y + sum_i M_ij * X_i, which may be rounded.
    Then z = weight @ rms_norm(all n streams as one row), in parts of n, n and n * n. Each part is multiplied by its
    `scale`, and `bias` is added. From the parts, in float32:

        out = sum_i (sigmoid(z_pre_i) + eps) * X_i
        post = post_scale * sigmoid(z_post) + post_eps
        M = softmax of each row of z_M, + eps

    M is divided by its columns' sums, and then `sinkhorn_steps` - 1 times by its rows' and its columns', each + eps.
    The new gains are post and then M's rows. Unless it `mixes`, M is the identity, and neither z nor the gains hold
    it. The `final` one ends the model: z has its first part alone, and it returns only `out`.
    """

    op = "hyper_connection"
    sizes = ("hidden_size", "num_streams", "max_tokens")
    options: ClassVar[Options] = {"dtype": DTYPE, "mixes": Option(True, (True, False)), "final": FLAG}
    free = ("sinkhorn_steps", "eps", "norm_eps", "post_scale", "post_eps")

    hidden_size: Count
    num_streams: Count
    dtype: DType
    mixes: bool = True
    final: bool = False
    sinkhorn_steps: Count = 20
    eps: NonNegativeFloat = 1e-6
    norm_eps: NonNegativeFloat = 1e-6
    post_scale: Positive = 2.0
    post_eps: NonNegativeFloat = 0.0

    @property
    def widths(self) -> list[int]:
        """Of the parts of z."""
        streams = self.num_streams
        return [streams, streams, streams**2][: 1 if self.final else 3 if self.mixes else 2]

    @property
    def num_gains(self) -> int:
        return self.num_streams + (self.num_streams**2 if self.mixes else 0)

    def tensors(self) -> dict[str, Weight]:
        rows = sum(self.widths)
        return {
            "weight": Weight((rows, self.num_streams * self.hidden_size)),
            "bias": Weight((rows,)),
            "scale": Weight((len(self.widths),)),
        }


class HyperConnectionKernel(Kernel[HyperConnectionSpec]):
    spec_type = HyperConnectionSpec

    def __call__(self, streams: Tensor, update: Tensor | None, gains: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        """`update` and `gains` come together. Returns what the op returns."""
        raise NotImplementedError


class HyperConnection(Op[HyperConnectionSpec, HyperConnectionKernel]):
    def __call__(self, streams: Tensor, *, update: Tensor | None = None, gains: Tensor | None = None) -> Any:
        """streams [T, n, hidden] to (out [T, hidden], gains), where the gains are float32 [T, spec.num_gains].

        With the last sublayer's output as `update`, and the gains that came with its input, returns (out, gains, the
        updated streams). A `final` op returns `out` alone.
        """
        spec, device = self.spec, self.device
        if is_tracing():
            return trace(self._handle, [streams, update, gains], *self._results(streams.shape[0], update is not None))
        streams = check("streams", streams, (None, spec.num_streams, spec.hidden_size), (spec.dtype,), device)
        tokens = streams.shape[0]
        if (update is None) != (gains is None):
            raise InvalidInput(f"{'update' if update is None else 'gains'} is missing; give update and gains together")
        if update is not None:
            update = check("update", update, (tokens, spec.hidden_size), (spec.dtype,), device)
            gains = check("gains", gains, (tokens, spec.num_gains), (torch.float32,), device)
        self._admit(tokens)
        if tokens:
            return self._kernel(streams, update, gains)
        empty = tuple(streams.new_empty(shape, dtype=dtype) for shape, dtype in self._results(0, update is not None))
        return empty[0] if spec.final else empty

    def _results(self, tokens: int, updates: bool) -> list[tuple[list[int], torch.dtype]]:
        spec = self.spec
        results = [
            ([tokens, spec.hidden_size], spec.dtype),
            ([tokens, spec.num_gains], torch.float32),
            ([tokens, spec.num_streams, spec.hidden_size], spec.dtype),
        ]
        return results[: 1 if spec.final else 3 if updates else 2]

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        return self(inputs[0], update=inputs[1], gains=inputs[2])
