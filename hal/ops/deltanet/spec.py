"""The gated delta net of Qwen3-Next and Qwen3.5, and Kimi delta attention, over a pool of per-sequence states."""

from __future__ import annotations

from typing import ClassVar

from pydantic import NegativeFloat, model_validator
from torch import Tensor

from hal.core.batch import Batch
from hal.core.spec import Option, Options, Weight
from hal.core.types import Count, DType
from hal.ops.recurrent.spec import RecurrentKernel, RecurrentOp, RecurrentSpec
from hal.ops.recurrent.state import RecurrentState, StateSizes

DeltaNetState = RecurrentState  # its name in the first release


class DeltaNetSpec(RecurrentSpec["DeltaNet"]):
    """A causal depthwise convolution with SiLU over [q, k, v], then for each token and value head:

        q, k = q / sqrt(sum(q * q) + 1e-6) / sqrt(key_dim),  k / sqrt(sum(k * k) + 1e-6)
        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = q @ S

    Consecutive value heads share a key head. A sequence whose kv_len equals its query_len starts from zero. One with
    no tokens or a negative state slot touches no state, and its rows may hold anything.
    """

    op = "deltanet"
    sizes = ("num_key_heads", "num_value_heads", "key_dim", "value_dim", "conv_size", "max_tokens")
    options: ClassVar[Options] = {
        **RecurrentSpec.options,
        "decay_per_channel": Option(False, (False, True), revision=2),
        "decay_bound": Option(None, revision=2),
    }

    num_key_heads: Count
    num_value_heads: Count
    key_dim: Count
    value_dim: Count
    dtype: DType
    decay_per_channel: bool = False
    """Kimi delta attention: `a` and `dt_bias` have key_dim values for each value head, one for each row of S."""
    decay_bound: NegativeFloat | None = None
    """With it, S *= exp(decay_bound * sigmoid(exp(a_log) * (a + dt_bias)))."""

    @model_validator(mode="after")
    def _check(self) -> DeltaNetSpec:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(f"num_value_heads is {self.num_value_heads}; expected a multiple of {self.num_key_heads}")
        return self

    @property
    def widths(self) -> list[int]:
        """The widths of q, k and v in `qkv`."""
        keys = self.num_key_heads * self.key_dim
        return [keys, keys, self.num_value_heads * self.value_dim]

    @property
    def state_sizes(self) -> StateSizes:
        heads, decays = (self.num_key_heads, self.num_value_heads), self.key_dim if self.decay_per_channel else 1
        return StateSizes(sum(self.widths), *heads, self.key_dim, self.value_dim, decays)

    def tensors(self) -> dict[str, Weight]:
        sizes = self.state_sizes
        return {
            "conv_weight": Weight((sizes.channels, self.conv_size)),
            "a_log": Weight((sizes.heads,)),
            "dt_bias": Weight((sizes.heads * sizes.decays,)),
        }


class DeltaNetKernel(RecurrentKernel[DeltaNetSpec]):
    spec_type = DeltaNetSpec

    def __call__(
        self, qkv: Tensor, a: Tensor, b: Tensor, state: RecurrentState, batch: Batch, **marks: Tensor
    ) -> Tensor:
        """`a` and `b` have any float dtype. `batch.state_slots` is set."""
        raise NotImplementedError


class DeltaNet(RecurrentOp[DeltaNetSpec, DeltaNetKernel]):
    _input_names = ("qkv", "a", "b")

    def __call__(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        state: RecurrentState,
        batch: Batch,
        *,
        drafts: Tensor | None = None,
        save_lens: Tensor | None = None,
        save_slots: Tensor | None = None,
    ) -> Tensor:
        """qkv [T, channels], and a and b [T, value heads], to [T, value heads, value_dim]. Updates the state.

        With `decay_per_channel`, a is [T, value heads * key_dim]. The last `drafts[i]` tokens of sequence i stay out of
        its state until `commit`. Its state at the length `save_lens[i]` also goes to the slot `save_slots[i]`.
        """
        return self._advance(qkv, [a, b], state, batch, drafts, save_lens, save_slots)
