"""The gated delta net of Qwen3-Next and Qwen3.5, and Kimi delta attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import hal
from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._probing import probing, rounded, twin
from hal.integrations.transformers._recurrent import Mixer
from hal.integrations.transformers._replacement import is_watched

_SEPARATE = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}
_FUSED = {"in_proj_qkvz", "in_proj_ba"}


class DeltaNet(Mixer):
    op = "deltanet"
    rule = "the gated delta rule"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return all(hasattr(module, name) for name in ("conv1d", "A_log", "dt_bias", "num_k_heads", "num_v_heads"))

    def identify(self, module: Any) -> None:
        projections = set(module._modules) - {"conv1d", "norm", "out_proj"}
        if projections not in (_SEPARATE, _FUSED) or module.conv1d.bias is not None:
            raise Declined("its projections are neither Qwen3-Next's nor Qwen3.5's")
        self._fused = projections == _FUSED
        super().identify(module)

    def weights(self, module: Any) -> dict[str, Tensor]:
        return {"conv_weight": module.conv1d.weight, "a_log": module.A_log, "dt_bias": module.dt_bias}

    def describe(self, module: Any, variant: torch.dtype) -> hal.DeltaNetSpec:
        return hal.DeltaNetSpec(
            num_key_heads=module.num_k_heads,
            num_value_heads=module.num_v_heads,
            key_dim=module.head_k_dim,
            value_dim=module.head_v_dim,
            dtype=variant,
            conv_size=module.conv1d.weight.shape[-1],
        )

    def gates(self, module: Any) -> tuple[nn.Module, ...]:
        return (module.in_proj_ba,) if self._fused else (module.in_proj_b, module.in_proj_a)

    def mix(self, module: Any, op: Any, x: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
        qkv, z, b, a = self._project(module, x)
        out, size = self.advance(module, op, cache, qkv, a, b), op.spec.value_dim
        return module.out_proj(module.norm(out.reshape(-1, size), z.reshape(-1, size)).reshape(*x.shape[:2], -1))

    def _project(self, module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if not self._fused:
            return module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
        *qkv, z, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
        return torch.cat([part.flatten(2) for part in qkv], -1), z, b, a


class KimiDeltaAttention(Mixer):
    op = "deltanet"
    rule = "Kimi delta attention"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        parts = ("conv1d", "forget_gate", "q_proj", "k_proj", "v_proj", "b_proj", "o_norm", "o_proj", "head_dim")
        return all(hasattr(module, name) for name in parts)

    def identify(self, module: Any) -> None:
        with probing(self.rule):
            gate, far = module.forget_gate, 1e4
            # Far out, an unbounded log decay follows its input, and a bounded one has reached its bound.
            saturated = twin(gate, dt_bias=torch.full_like(gate.dt_bias, far), A_log=torch.zeros_like(gate.A_log))
            decay = rounded(saturated(module.q_proj.weight.new_zeros(1, 1, module.hidden_size)).min())
            self._bound = decay if decay > -far / 2 else None
        super().identify(module)

    def weights(self, module: Any) -> dict[str, Tensor]:
        gate = module.forget_gate
        return {"conv_weight": module.conv1d.weight, "a_log": gate.A_log, "dt_bias": gate.dt_bias}

    def to_canonical(self, name: str, weight: Tensor) -> Tensor:
        return weight.flatten() if name == "a_log" else weight

    def describe(self, module: Any, variant: torch.dtype) -> hal.DeltaNetSpec:
        heads = module.forget_gate.A_log.numel()
        return hal.DeltaNetSpec(
            num_key_heads=heads,
            num_value_heads=heads,
            key_dim=module.head_dim,
            value_dim=module.head_dim,
            dtype=variant,
            conv_size=module.conv1d.weight.shape[-1],
            decay_per_channel=True,
            decay_bound=self._bound,
        )

    def absorbed(self, module: Any) -> tuple[str, ...]:
        return "conv1d", "forget_gate"

    def gates(self, module: Any) -> tuple[nn.Module, ...]:
        return module.forget_gate, module.b_proj

    def mix(self, module: Any, op: Any, x: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
        if is_watched(module.forget_gate):
            raise Declined("its forget gate has a hook")
        qkv = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], -1)
        out = self.advance(module, op, cache, qkv, _project(module.forget_gate, "f", x), module.b_proj(x))
        return module.o_proj(module.o_norm(out, _project(module, "g", x).view(out.shape)).flatten(2))


def _project(module: Any, stem: str, x: Tensor) -> Tensor:
    """Through one linear, or the two of a low rank."""
    children = module._modules
    if f"{stem}_proj" in children:
        return children[f"{stem}_proj"](x)
    return children[f"{stem}_b_proj"](children[f"{stem}_a_proj"](x))
