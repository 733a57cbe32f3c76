"""RMSNorm, with or without a weight, a gate and groups."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hal
from hal.integrations.transformers._declining import Declined, call_stateless
from hal.integrations.transformers._probing import noise, probing, require_close, rounded, twin
from hal.integrations.transformers._replacement import Replacement, signature

_GATES: list[dict[str, Any]] = [
    {"gated": True, "gate_activation": activation, "gate_first": first}
    for first in (False, True)
    for activation in ("silu", "sigmoid")
]
_LIKELY_SIZE = 64  # of a norm without a weight, until a call shows it


class Norm(Replacement):
    """A variant is the input's dtype and size, and its factor beside a residual."""

    op = "norm"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        own = dict(module.named_parameters())
        if list(module.buffers()):
            return False
        return list(own) == ["weight"] and own["weight"].dim() == 1 if own else type(module).__name__.endswith("Norm")

    def identify(self, module: Any) -> None:
        inputs = list(signature(type(module).forward).parameters.values())[1:]
        self._gated = len(inputs) > 1 and inputs[1].kind is inputs[1].POSITIONAL_OR_KEYWORD
        weight = module._parameters.get("weight")
        self._weighted = weight is not None
        dtype, size = (weight.dtype, len(weight)) if self._weighted else (torch.float32, _LIKELY_SIZE)
        self._spec = self._measure(module, size)
        self.built(module, (dtype, size, 1.0))

    def weights(self, module: Any) -> dict[str, Tensor]:
        if not self._weighted:
            return {}
        if "weight" not in module._parameters:
            raise Declined("its weight is computed at each call")
        return {"weight": module._parameters["weight"]}

    def other_tensors(self, module: Any, spec: hal.NormSpec) -> dict[str, Tensor]:
        if self._weighted:
            return {}
        return {"weight": torch.zeros(spec.size, dtype=torch.float32, device=self.site.backend.device)}

    def describe(self, module: Any, variant: tuple[torch.dtype, int, float]) -> hal.NormSpec:
        dtype, size, input_scale = variant
        if self._weighted and size != len(module.weight):
            raise Declined("its input is not the size of its weight")
        if not self._weighted or dtype != module.weight.dtype:
            with probing("a norm of mixed dtypes"):
                x = torch.ones(1, size, dtype=dtype, device=self.site.backend.device)
                if self._call(twin(module), x, x).dtype != dtype:
                    raise Declined("it returns another dtype than it is given")
        spec = self._spec if size == self._spec.size else self._measure(module, size)
        return spec.replace(dtype=dtype, input_scale=input_scale)

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        args = self.positional(module, args, kwargs)
        if len(args) != 1 + self._gated or not isinstance(x := args[0], Tensor) or not x.ndim:
            raise Declined("it got arguments that the op does not take")
        op = self.built(module, (x.dtype, x.shape[-1], 1.0))
        return call_stateless(op, x, gate=args[1]) if self._gated else call_stateless(op, x)

    def traced_width(self, module: Any, x: Tensor) -> int | None:
        return x.shape[-1] if self._weighted and x.dtype == module.weight.dtype else None

    def _measure(self, module: Any, size: int) -> hal.NormSpec:
        if not self._gated:
            return self._fit(module, hal.NormSpec(size=size, dtype=torch.float32), "an RMSNorm")
        for gate in _GATES:
            with suppress(Declined):
                return self._fit(module, hal.NormSpec(size=size, dtype=torch.float32, **gate), "a gated RMSNorm")
        raise Declined("on a test input it does not compute a gated RMSNorm")

    def _fit(self, module: Any, spec: hal.NormSpec, what: str) -> hal.NormSpec:
        """The spec with the module's constants, if the module then computes it."""
        ones = torch.ones(spec.size, dtype=torch.float32, device="cpu")
        factor = 32 if spec.gated and spec.gate_activation == "silu" else 1  # of a gate of 32
        before, after = (factor, 1) if spec.gate_first else (1, factor)

        def theirs(weight: Tensor, x: Tensor, gate: Tensor) -> Tensor:
            return self._call(twin(module, weight=weight) if self._weighted else twin(module), x, gate)

        def at(weight: float, x: Tensor) -> Tensor:
            return theirs(weight * ones, x[None] / before, 32 * ones[None])[0] / after

        with probing(what):
            large, tiny = 2.0**20, 2.0**-30
            offset = rounded(at(0, large * ones)[0])
            gain = float(at(1, tiny * ones)[0]) / tiny / (offset + self._weighted)
            eps = rounded(max(gain**-2 - tiny**2, 0)) if gain else 0.0
            # One large element shrinks the others of its group.
            spiked = at(1, torch.cat([large * ones[:1], ones[1:]]))
            group = 1 + int((spiked[1:].abs() < 1e-3).sum())
            spec = spec.replace(offset=offset, eps=eps, num_groups=spec.size // group)
            weight = noise(spec.size, seed=1) * self._weighted
            levels = torch.tensor([1e-4, 1e-2, 1, 300], dtype=torch.float32, device="cpu")[:, None]
            for leading in ((), (2,), (2, 3)):
                x, gate = noise(*leading, 4, spec.size) * levels, 3 * noise(*leading, 4, spec.size, seed=2)
                require_close(_formula(spec, weight, x, gate), theirs(weight, x, gate), what)
        return spec

    def _call(self, module: nn.Module, x: Tensor, gate: Tensor) -> Tensor:
        return module.forward(x, gate) if self._gated else module.forward(x)


def _formula(spec: hal.NormSpec, weight: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    factor: Any = 1 if not spec.gated else F.silu(gate) if spec.gate_activation == "silu" else gate.sigmoid()
    groups = (x * factor if spec.gate_first else x).unflatten(-1, (spec.num_groups, -1))
    out = (groups * (groups.square().mean(-1, keepdim=True) + spec.eps).rsqrt()).flatten(-2) * (spec.offset + weight)
    return out if spec.gate_first else out * factor
