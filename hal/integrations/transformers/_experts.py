"""The routed experts. The router and any shared expert lie outside this module, and their linears move on their own."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hal
from hal.integrations.transformers._declining import Declined, call_stateless
from hal.integrations.transformers._probing import noise, probing, require_close, rounded, twin
from hal.integrations.transformers._replacement import Replacement, is_watched

_TOP_K_FIELDS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")
_CURVES: dict[Any, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


class Experts(Replacement):
    op = "experts"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return hasattr(module, "is_transposed") or (
            type(module).__name__.endswith("Experts") and bool(module._parameters)
        )

    def identify(self, module: Any) -> None:
        if not hasattr(module, "is_transposed"):
            raise Declined("it does not follow transformers' experts interface")
        if getattr(module, "has_post_expert_norm", False):  # older versions of transformers lack it
            raise Declined("it norms each expert's output")
        first = "gate_up_proj" if module.has_gate else "up_proj"
        self._names = {"w13": first, "w2": "down_proj"}
        if module.has_bias:
            self._names |= {"b13": f"{first}_bias", "b2": "down_proj_bias"}
        if other := {name for name, _ in module.named_parameters()}.symmetric_difference(self._names.values()):
            raise Declined(f"its parameters differ from plain experts' in {', '.join(sorted(other))}")
        self._gated, self._transposed = module.has_gate, module.is_transposed
        self._interleaved = module.has_gate and not module.is_concatenated
        count, rows, hidden = self._matrix(self.weights(module)["w13"]).shape
        stock = twin(module)

        with probing("experts"):
            self._activation = self._identify_activation(stock, rows // 2 if self._gated else rows)
            fields = (getattr(module.config, field, None) for field in _TOP_K_FIELDS)
            top_k = min(next((k for k in fields if isinstance(k, int) and k > 0), 2), count)
            down = module.down_proj
            x, weights = noise(2, hidden).to(down.device, down.dtype), noise(2, top_k).abs().to(down.device, down.dtype)
            # Some modules give ids past their weights a meaning, so the last id that the router can choose is tried.
            last = max(count, getattr(module, "num_experts", count)) - 1
            ids = torch.tensor([[last, *range(top_k - 1)]] * 2, device=down.device)
            theirs = inspect.unwrap(type(module).forward)(stock, x, ids, weights)
        try:
            require_close(self.run(module, x, ids, weights), theirs, "the sum of its experts", x.dtype)
        except Declined:
            self.release()
            raise

    def weights(self, module: Any) -> dict[str, Tensor]:
        if any(map(is_watched, module._modules.values())):
            raise Declined("its activation has a hook")
        try:
            return {ours: module._parameters[theirs] for ours, theirs in self._names.items()}
        except KeyError:
            raise Declined("its weights are computed at each call") from None

    def describe(self, module: Any, variant: int) -> hal.ExpertsSpec:
        count, hidden, intermediate = self._matrix(module.down_proj).shape
        return hal.ExpertsSpec(
            num_experts=count,
            top_k=variant,
            hidden_size=hidden,
            intermediate_size=intermediate,
            dtype=module.down_proj.dtype,
            activation=self._activation,
            gated=self._gated,
            has_bias="b2" in self._names,
        )

    def to_canonical(self, name: str, weight: Tensor) -> Tensor:
        weight = self._matrix(weight) if name in ("w13", "w2") else weight
        if self._interleaved and name in ("w13", "b13"):
            return torch.cat([weight[:, 0::2], weight[:, 1::2]], 1)
        return weight

    def from_canonical(self, name: str, weight: Tensor) -> Tensor:
        if self._interleaved and name == "w13":
            weight = torch.stack(weight.chunk(2, 1), 2).flatten(1, 2)
        return self._matrix(weight)

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        args = self.positional(module, args, kwargs)
        if len(args) != 3 or any(not isinstance(tensor, Tensor) or tensor.dim() != 2 for tensor in args):
            raise Declined("it got arguments that the op does not take")
        x, ids, weights = args
        return call_stateless(self.built(module, ids.shape[1]), x, weights, ids)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.mT if self._transposed else weight

    def _identify_activation(self, module: Any, width: int) -> hal.ActivationSpec:
        """Families override the gate and no flag says how, so its form and constants are measured."""

        def theirs(gate: Tensor, up: Tensor) -> Tensor:
            if not self._gated:
                return module.act_fn(gate.clone())
            return module._apply_gate(torch.stack([gate, up], -1 if self._interleaved else -2).flatten(-2))

        def at(gate: float, up: float) -> Tensor:
            ones = torch.ones(1, width, dtype=torch.float64, device="cpu")
            return theirs(gate * ones, up * ones)[0, 0].double()

        candidates = [hal.ActivationSpec(kind=kind) for kind in _CURVES]
        if self._gated:
            # Every form is linear in `up` until the clamp, and only GPT-OSS's is not zero at up = 0.
            small, base = 2.0**-6, at(2.0**-6, 0)
            reach = rounded(small * (at(small, 2.0**40) - base) / (at(small, small) - base))
            limit = reach if 0 < reach < 2.0**39 else None
            candidates = [hal.ActivationSpec(kind=kind, limit=limit) for kind in _CURVES]
            if 0 < (alpha := rounded((base / small).logit() / small)) < 1e3:
                candidates.append(hal.ActivationSpec(kind="gpt_oss", limit=limit, alpha=alpha))

        shape = (-(-1024 // width), width)
        gate, up = ((noise(*shape, seed=s) * (2 * noise(*shape, seed=s + 2)).exp()).double() for s in (0, 1))
        expected = theirs(gate, up)
        allowed = 1e-5 * (expected.abs() + (1 + gate.abs()) * (1 + up.abs() * self._gated))
        for candidate in candidates:
            if ((_activate(candidate, gate, up if self._gated else 1) - expected).abs() <= allowed).all():
                return candidate
        raise Declined("its activation is none of those that hal has")


def _activate(activation: hal.ActivationSpec, gate: Tensor, up: Any) -> Tensor:
    if limit := activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.kind == "gpt_oss":
        return (up + 1) * gate * (activation.alpha * gate).sigmoid()
    return _CURVES[activation.kind](gate) * up
