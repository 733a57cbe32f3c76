"""Linears and norms."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hal
from hal.integrations.transformers._declining import Declined, call_stateless
from hal.integrations.transformers._probing import noise, probing, require_close, rounded, twin
from hal.integrations.transformers._replacement import Replacement, signature


class Linear(Replacement):
    op = "linear"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    def identify(self, module: Any) -> None:
        if type(module).forward is not nn.Linear.forward:
            raise Declined("it has a forward of its own")
        self.built(module)

    def weights(self, module: Any) -> dict[str, Tensor]:
        own = module._parameters
        if "weight" not in own or "bias" not in own:
            raise Declined("its weights are computed at each call")
        return {"weight": own["weight"]} if own["bias"] is None else {"weight": own["weight"], "bias": own["bias"]}

    def describe(self, module: Any, variant: None) -> hal.LinearSpec:
        rows, columns = module.weight.shape
        has_bias = module.bias is not None
        return hal.LinearSpec(in_features=columns, out_features=rows, dtype=module.weight.dtype, has_bias=has_bias)

    def run(self, module: Any, input: Tensor) -> Tensor:
        return call_stateless(self.built(module), input)

    def traced_width(self, module: Any, x: Tensor) -> int:
        return module.out_features


class Norm(Replacement):
    op = "norm"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        own = dict(module.named_parameters())
        return list(own) == ["weight"] and own["weight"].dim() == 1 and not list(module.buffers())

    def identify(self, module: Any) -> None:
        inputs = list(signature(type(module).forward).parameters.values())[1:]
        self._gated = len(inputs) > 1 and inputs[1].kind is inputs[1].POSITIONAL_OR_KEYWORD
        try:
            self._measure(module)
        except Declined:
            if not self._gated or inputs[1].default is inputs[1].empty:
                raise
            self._gated = False  # its optional second input is no gate, and calls that use it go back
            self._measure(module)
        self.built(module, module.weight.dtype)

    def _measure(self, module: Any) -> None:
        size = len(module.weight)
        what = "a gated RMSNorm" if self._gated else "an RMSNorm"

        def measure(weight: float, level: float) -> float:
            x = torch.full((1, size), level, dtype=torch.float32, device="cpu")
            gate = torch.full_like(x, 32)  # silu(32) is 32
            out = self._call(twin(module, weight=torch.full_like(x[0], weight)), x, gate)
            return float(out[0, 0]) / (32 if self._gated else 1)

        with probing(what):
            self._offset = rounded(measure(0, 2.0**20))
            tiny = 2.0**-30
            gain = (measure(1, tiny) - measure(0, tiny)) / tiny
            self._eps = rounded(max(gain**-2 - tiny**2, 0)) if gain else 0.0
            weight = noise(size, seed=1)
            levels = torch.tensor([1e-4, 1e-2, 1, 300], dtype=torch.float32, device="cpu")[:, None]
            for leading in ((), (2,), (2, 3)):
                x, gate = noise(*leading, 4, size) * levels, 3 * noise(*leading, 4, size, seed=2)
                ours = x * (x.square().mean(-1, keepdim=True) + self._eps).rsqrt() * (self._offset + weight)
                theirs = self._call(twin(module, weight=weight), x, gate)
                require_close(ours * F.silu(gate) if self._gated else ours, theirs, what)

    def weights(self, module: Any) -> dict[str, Tensor]:
        if "weight" not in module._parameters:
            raise Declined("its weight is computed at each call")
        return {"weight": module._parameters["weight"]}

    def describe(self, module: Any, variant: torch.dtype) -> hal.NormSpec:
        weight = module.weight
        if variant != weight.dtype:
            with probing("a norm of mixed dtypes"):
                x = weight.new_ones(1, len(weight), dtype=variant)
                if self._call(twin(module), x, x).dtype != variant:
                    raise Declined("it returns another dtype than it is given")
        return hal.NormSpec(size=len(weight), dtype=variant, eps=self._eps, offset=self._offset, gated=self._gated)

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        args = self.positional(module, args, kwargs)
        if len(args) != 1 + self._gated or not isinstance(x := args[0], Tensor):
            raise Declined("it got arguments that the op does not take")
        op = self.built(module, x.dtype)
        return call_stateless(op, x, gate=args[1]) if self._gated else call_stateless(op, x)

    def traced_width(self, module: Any, x: Tensor) -> int | None:
        return x.shape[-1] if x.dtype == module.weight.dtype else None

    def _call(self, module: nn.Module, x: Tensor, gate: Tensor) -> Tensor:
        return module.forward(x, gate) if self._gated else module.forward(x)
