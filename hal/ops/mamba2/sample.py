"""Sample calls of Mamba-2."""

from typing import Any

import torch

from hal.ops.mamba2.spec import Mamba2Spec
from hal.ops.recurrent.sample import RecurrentSample
from hal.ops.sample import Shape, Tensors

# Heads, their size, groups and the state's size. Any real model gets those of Nemotron 3 Nano.
_SIZES, _REAL_SIZES = {"tiny": (4, 32, 2, 64), "smallest": (1, 16, 1, 16)}, (64, 64, 8, 128)


class Mamba2Sample(RecurrentSample[Mamba2Spec]):
    def inputs(self, tokens: int, source: str = "") -> Tensors:
        spec = self.spec
        dt = self.gate(tokens, spec.num_heads) - 2
        return {"xbc": self.rows(tokens, sum(spec.widths)), "dt": dt} | self.marks(tokens)

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> Mamba2Spec:
        heads, size, groups, state_size = _SIZES.get(shape.name, _REAL_SIZES)
        return Mamba2Spec(num_heads=heads, head_dim=size, num_groups=groups, state_size=state_size, dtype=dtype)
