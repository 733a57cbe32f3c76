"""Mamba-2, as in Granite 4 and Nemotron-H."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

import hal
from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._recurrent import Mixer
from hal.integrations.transformers._versions import states_of


class Mamba2(Mixer):
    op = "mamba2"
    rule = "Mamba-2"
    value_major = True

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        parts = ("conv1d", "in_proj", "norm", "out_proj", "A_log", "D", "dt_bias")
        return all(hasattr(module, name) for name in (*parts, "num_heads", "head_dim", "n_groups", "ssm_state_size"))

    def identify(self, module: Any) -> None:
        # A test input need not reach the limit.
        if tuple(getattr(module, "time_step_limit", None) or (0, math.inf)) != (0, math.inf):
            raise Declined("it limits its time step")
        super().identify(module)

    def weights(self, module: Any) -> dict[str, Tensor]:
        conv = module.conv1d
        own = {"conv_weight": conv.weight, "a_log": module.A_log, "dt_bias": module.dt_bias, "skip": module.D}
        return own if conv.bias is None else own | {"conv_bias": conv.bias}

    def other_tensors(self, module: Any, spec: hal.Mamba2Spec) -> dict[str, Tensor]:
        conv = module.conv1d
        return {"conv_bias": conv.weight.new_zeros(len(conv.weight))} if conv.bias is None else {}

    def describe(self, module: Any, variant: torch.dtype) -> hal.Mamba2Spec:
        return hal.Mamba2Spec(
            num_heads=module.num_heads,
            head_dim=module.head_dim,
            num_groups=module.n_groups,
            state_size=module.ssm_state_size,
            dtype=variant,
            conv_size=module.conv1d.weight.shape[-1],
        )

    def mix(self, module: Any, op: Any, x: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
        spec, real = op.spec, None if mask is None or mask.all() else mask.bool()
        gate, xbc, dt = module.in_proj(x).split([spec.widths[0], sum(spec.widths), spec.num_heads], -1)
        if real is not None:
            # Padding decays the state and enters the convolution, so it can be left out only where both are zero,
            # or where nothing reads them afterwards.
            begun = real.cummax(1).values
            matters = begun if cache is not None else begun & real.flip(1).cummax(1).values.flip(1)
            resumes = states_of(cache, module.layer_idx) is not None
            if resumes or (matters & ~real).any() or xbc[~begun].any():
                raise Declined("its padding changes its state")
        out = self.advance(module, op, cache, xbc, dt, real=real)
        return module.out_proj(module.norm(out.flatten(2), gate))
