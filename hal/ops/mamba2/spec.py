"""The Mamba-2 mixer of Nemotron 3 and Granite 4-H, over a pool of per-sequence states."""

from __future__ import annotations

from pydantic import model_validator
from torch import Tensor

from hal.core.batch import Batch
from hal.core.spec import Weight
from hal.core.types import Count, DType
from hal.ops.recurrent.spec import RecurrentKernel, RecurrentOp, RecurrentSpec
from hal.ops.recurrent.state import RecurrentState, StateSizes


class Mamba2Spec(RecurrentSpec["Mamba2"]):
    """A causal depthwise convolution with a bias and SiLU over [x, B, C], then for each token and head:

        step = softplus(dt + dt_bias)
        S = exp(-exp(a_log) * step) * S + outer(B, step * x)
        out = C @ S + skip * x

    S is [state_size, head_dim]. Consecutive heads share a group's B and C. Sequences are treated as in the delta net.
    """

    op = "mamba2"
    sizes = ("num_heads", "head_dim", "num_groups", "state_size", "conv_size", "max_tokens")

    num_heads: Count
    head_dim: Count
    num_groups: Count
    state_size: Count
    dtype: DType

    @model_validator(mode="after")
    def _check(self) -> Mamba2Spec:
        if self.num_heads % self.num_groups:
            raise ValueError(f"num_heads is {self.num_heads}; expected a multiple of num_groups, {self.num_groups}")
        return self

    @property
    def widths(self) -> list[int]:
        """The widths of x, B and C in `xbc`."""
        keys = self.num_groups * self.state_size
        return [self.num_heads * self.head_dim, keys, keys]

    @property
    def state_sizes(self) -> StateSizes:
        return StateSizes(sum(self.widths), self.num_groups, self.num_heads, self.state_size, self.head_dim, 1)

    def tensors(self) -> dict[str, Weight]:
        channels, per_head = sum(self.widths), Weight((self.num_heads,))
        convolution = {"conv_weight": Weight((channels, self.conv_size)), "conv_bias": Weight((channels,))}
        return convolution | {"a_log": per_head, "dt_bias": per_head, "skip": per_head}


class Mamba2Kernel(RecurrentKernel[Mamba2Spec]):
    spec_type = Mamba2Spec

    def __call__(self, xbc: Tensor, dt: Tensor, state: RecurrentState, batch: Batch, **marks: Tensor) -> Tensor:
        """`dt` has any float dtype. `batch.state_slots` is set."""
        raise NotImplementedError


class Mamba2(RecurrentOp[Mamba2Spec, Mamba2Kernel]):
    _input_names = ("xbc", "dt")

    def __call__(
        self,
        xbc: Tensor,
        dt: Tensor,
        state: RecurrentState,
        batch: Batch,
        *,
        drafts: Tensor | None = None,
        save_lens: Tensor | None = None,
        save_slots: Tensor | None = None,
    ) -> Tensor:
        """xbc [T, channels] and dt [T, heads] to [T, heads, head_dim]. Updates the state.

        The keywords are those of the delta net.
        """
        return self._advance(xbc, [dt], state, batch, drafts, save_lens, save_slots)
