"""A whole MoE layer: its router and its experts as one op, which reads the memory of the experts' own."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

import hal
from hal.integrations.transformers._building import memory
from hal.integrations.transformers._declining import Declined, call_stateless, check_settings, settings_of
from hal.integrations.transformers._experts import Experts
from hal.integrations.transformers._probing import StandIn, noise, probing, require_close, rounded, scramble, twin
from hal.integrations.transformers._replacement import Replacement, child_op, is_watched, signature

_ROUTER_TENSORS = {"weight": "router_weight", "bias": "logit_bias", "e_score_correction_bias": "selection_bias"}
_WHAT = "a plain MoE layer"


class MoE(Replacement):
    op = "moe"
    repeatable = False
    _router_settings: Mapping[str, Any] = {}

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        experts = module._modules.get("experts")
        moved = experts is not None and isinstance(Replacement.of(experts), Experts)
        return moved and Replacement.of(module) is None and len(signature(type(module).forward).parameters) == 2

    def identify(self, module: Any) -> None:
        others = {name: child for name, child in module._modules.items() if name != "experts" and child is not None}
        routers = [name for name, child in others.items() if "weight" in child._parameters and not child._modules]
        if len(routers) != 1 or len(others) > 2 or module._parameters or module._buffers:
            raise Declined("it is not a router, experts and at most one shared expert")
        self._router, self._shared = routers[0], next((name for name in others if name not in routers), None)
        router = others[self._router]
        self._router_class, self._tensors = type(router), list(_own_tensors(router))
        self._router_settings = settings_of(router)
        if Replacement.of(router) or not set(self._tensors) <= set(_ROUTER_TENSORS):
            raise Declined("its router is a plain linear, or has other tensors")
        with probing(_WHAT):
            self._routing = self._test(module, router)
        experts = self._experts(module)
        if not self.site.backend.supports(self.describe(module, None)).native:
            raise Declined("the backend has no kernel for the whole layer")
        held = self.built(module).weights()
        if any(memory(held[name]) != memory(w) for name, w in experts.weights().items() if name in ("w13", "w2")):
            raise Declined("its op would hold a second copy of the experts")

    def weights(self, module: Any) -> dict[str, Tensor]:
        router = module._modules[self._router]
        if type(router) is not self._router_class or "forward" in vars(router) or is_watched(router):
            raise Declined("its router has a hook, or has been wrapped")
        check_settings(router, self._router_settings)
        own = _own_tensors(router)
        return {_ROUTER_TENSORS[name]: own[name] for name in self._tensors}

    def other_tensors(self, module: Any, spec: hal.MoESpec) -> dict[str, Tensor]:
        module.experts._hal.borrowers.add(self)
        return self._experts(module).weights()

    def describe(self, module: Any, variant: None) -> hal.MoESpec:
        experts, wide = self._experts(module).spec, module._modules[self._router].weight.dtype is torch.float32
        return hal.MoESpec(
            router=self._routing,
            experts=experts,
            has_logit_bias="bias" in self._tensors,
            router_dtype=torch.float32 if wide or self._routing.has_selection_bias else None,
        )

    def absorbed(self, module: Any) -> tuple[str, ...]:
        return (self._router,)

    def traced_width(self, module: Any, x: Tensor) -> None:
        return None

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        args = self.positional(module, args, kwargs)
        if len(args) != 1 or not isinstance(x := args[0], Tensor) or x.ndim != 3:
            raise Declined("it got arguments that the op does not take")
        if module.training:
            raise Declined("it is in training mode")
        out = call_stateless(self._current_op(module), x.flatten(0, 1)).view(x.shape)
        return out + module._modules[self._shared](x) if self._shared else out

    def whole_op(self, module: Any) -> hal.MoE:
        """The op, if it does all of the layer's work."""
        if self._shared:
            raise Declined("it has a shared expert")
        return self._current_op(module)

    def _current_op(self, module: Any) -> hal.MoE:
        child_op(module, "experts", Experts, self._routing.top_k)  # if they have changed, this releases the layer's op
        if self not in module._modules["experts"]._hal.borrowers:
            self.release()
        return self.built(module)

    def _experts(self, module: Any) -> hal.Experts:
        return module.experts._hal.built(module.experts, self._routing.top_k)

    def _test(self, module: Any, router: Any) -> hal.RouterSpec:
        """Run the layer's forward with random weights in its router, and stand-ins for its experts."""
        count, hidden = router.weight.shape
        tensors = {name: noise(count, seed=seed) / 2 for seed, name in enumerate(self._tensors)}
        tensors["weight"] = noise(count, hidden, seed=3) * hidden**-0.5
        stock, routed = twin(module), scramble(hidden, 4)
        seen: list[Tensor] = []
        stand_in = stock._modules[self._router]
        stand_in._parameters, stand_in._buffers = dict(tensors), {}

        def experts(x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            seen.extend((top_k_weights, top_k_index))
            return routed(x)

        stock.experts = StandIn(experts)
        x = noise(2, 32, hidden, seed=8)
        expected = routed(x)
        if self._shared:
            stock._modules[self._shared] = shared = scramble(hidden, 6)
            expected = expected + shared(x)
        require_close(expected, stock.forward(x), _WHAT)

        logits = x.flatten(0, 1) @ tensors["weight"].T + tensors.get("bias", 0)
        theirs, bias = _by_expert(count, *seen), tensors.get("e_score_correction_bias")
        groups = [(getattr(router, "num_group", None) or 1, getattr(router, "topk_group", None) or 1), (1, 1)]
        for scoring, renormalize, (num_groups, top_groups) in product(("softmax", "sigmoid"), (True, False), groups):
            spec = hal.RouterSpec(
                num_experts=count,
                top_k=seen[0].shape[1],
                scoring=scoring,
                renormalize=renormalize,
                num_groups=num_groups,
                top_groups=top_groups,
                has_selection_bias=bias is not None,
            )
            ours = _by_expert(count, *_route(spec, logits, bias))
            scale = rounded(theirs.sum() / ours.sum())
            with suppress(Declined):
                require_close(ours * scale, theirs, _WHAT)
                return spec.replace(scale=scale)
        raise Declined("its router is none of those that hal has")


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (module._parameters | module._buffers).items() if tensor is not None}


def _route(spec: hal.RouterSpec, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = logits.softmax(1) if spec.scoring == "softmax" else logits.sigmoid()
    groups = (scores if bias is None else scores + bias).unflatten(1, (spec.num_groups, -1))
    ratings = groups.topk(1 if bias is None else 2).values.sum(2)
    beaten = ratings < ratings.topk(spec.top_groups).values[:, -1:]
    ids = groups.masked_fill(beaten[..., None], -torch.inf).flatten(1).topk(spec.top_k).indices
    weights = scores.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if spec.renormalize else weights, ids


def _by_expert(count: int, weights: Tensor, ids: Tensor) -> Tensor:
    return weights.new_zeros(len(weights), count).scatter_(1, ids, weights)
