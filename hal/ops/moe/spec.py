"""The whole MoE layer: router matmul, routing, experts, shared expert and the sum over ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from pydantic import model_validator
from torch import Tensor

from hal.core.checks import FLOATS, check
from hal.core.collectives import Unprepared, sum_over
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing, trace
from hal.core.graph.state import state
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import DTYPE, FLAG, Option, Options, Spec, Weight
from hal.core.types import Count, DType, Model, Scalar
from hal.formats.quant import QUANT_OPTIONS, QuantSpec, implied_quant, matrix_tensors, quant_traits
from hal.ops.experts.spec import ExpertsSpec, check_routing
from hal.ops.router.spec import RouterSpec, check_token_ids

Routing = tuple[Tensor, Tensor]


class SharedExpertSpec(Model):
    """An expert that every token goes through, with the routed experts' activation and no bias. Also given as its size.

    With `has_gate`, its output is multiplied by sigmoid(x @ shared_gate).
    """

    intermediate_size: Count
    has_gate: bool = False
    quant: QuantSpec | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_size(cls, value: Any) -> Any:
        return {"intermediate_size": value} if isinstance(value, int) else value


class MoESpec(Spec["MoE"]):
    """experts(x, router(x @ router_weight.T + logit_bias)) + shared(x).

    Logits may round to `router_dtype`, by default the experts' dtype; the router's weight and biases never do.
    Sizes are those of this rank's tensors, and `build` sets `tp_size` and `ep_size` from its groups.
    """

    op = "moe"
    sizes = tuple(dict.fromkeys((*RouterSpec.sizes, *ExpertsSpec.sizes, "shared_size", "tp_size", "ep_size")))
    options: ClassVar[Options] = {
        **RouterSpec.options,
        **ExpertsSpec.options,
        "has_logit_bias": FLAG,
        "router_dtype": Option(None, (None, *(DTYPE.choices or ()))),
        "has_shared": FLAG,
        "has_shared_gate": FLAG,
        **{f"shared_{name}": option for name, option in QUANT_OPTIONS.items()},
        "expert_parallel": FLAG,
    }
    # The router's top_k is the experts', which is a trait.
    free = ("router.top_k", *(f"experts.{name}" for name in ExpertsSpec.free))

    router: RouterSpec
    experts: ExpertsSpec
    shared: SharedExpertSpec | None = None
    has_logit_bias: bool = False
    router_dtype: DType | None = None
    tp_size: Count = 1
    ep_size: Count = 1

    @model_validator(mode="after")
    def _check(self) -> MoESpec:
        for name in ("num_experts", "top_k"):
            routed, run = getattr(self.router, name), getattr(self.experts, name)
            if routed != run:
                raise ValueError(f"router.{name} is {routed} and experts.{name} is {run}; expected them equal")
        return self

    def traits(self) -> dict[str, Scalar]:
        traits = self.router.traits() | self.experts.traits() | super().traits()
        traits["has_shared"] = self.shared is not None
        traits["expert_parallel"] = self.ep_size > 1
        if self.shared:
            traits |= {"shared_size": self.shared.intermediate_size, "has_shared_gate": self.shared.has_gate}
            traits |= {f"shared_{name}": value for name, value in quant_traits(self.shared.quant).items()}
        return traits

    def tensors(self) -> dict[str, Weight]:
        experts = self.experts
        tensors = self.router.tensors() | experts.tensors()
        # Optional for a caller who always brings logits or routing.
        tensors["router_weight"] = Weight((experts.num_experts, experts.hidden_size), "matrix", required=False)
        if self.has_logit_bias:
            tensors["logit_bias"] = Weight((experts.num_experts,))
        if self.shared:
            for name, shape in experts._matrix_shapes(self.shared.intermediate_size).items():
                tensors |= matrix_tensors(f"shared_{name}", shape, experts.dtype, self.shared.quant)
            if self.shared.has_gate:
                tensors["shared_gate"] = Weight((experts.hidden_size,))
        return tensors

    def parts(self) -> dict[str, Spec[Any]]:
        parts: dict[str, Spec[Any]] = {"router": self.router, "experts": self.experts}
        if self.shared:
            parts["shared"] = self.experts.replace(
                num_experts=1,
                num_local_experts=None,
                top_k=1,
                intermediate_size=self.shared.intermediate_size,
                weight_input=False,
                has_bias=False,
                quant=self.shared.quant,
            )
        return parts

    def _settled(self, capabilities: Any) -> MoESpec:
        common = self._strictest(self.router, self.experts)
        return self.replace(router=self.router.replace(**common), experts=self.experts.replace(**common), **common)

    def _implied_by(self, arguments: Mapping[str, Any]) -> MoESpec:
        changes: dict[str, Any] = {"experts": self.experts._implied_by(arguments)}
        if self.shared:
            quant = implied_quant(self.shared.quant, arguments, "shared_w13", "shared_w2")
            changes["shared"] = self.shared.model_copy(update={"quant": quant})
        for kind in ("tp", "ep"):
            group, declared = arguments.get(f"{kind}_group"), getattr(self, f"{kind}_size")
            ranks = changes[f"{kind}_size"] = 1 if group is None else group.size()
            if declared not in (1, ranks):
                found = "missing" if group is None else f"of {ranks} ranks"
                raise InvalidInput(f"{kind}_group is {found}; the spec's {kind}_size is {declared}")
        if changes["ep_size"] > 1 and "expert_map" not in arguments:
            raise InvalidInput(f"expert_map is missing; with an ep_group, expected shape [{self.experts.num_experts}]")
        return self.replace(**changes)

    def _group_fields(self) -> Mapping[str, set[str]]:
        return {
            "tp_group": {"experts.intermediate_size", "shared.intermediate_size"},
            "ep_group": {"experts.num_local_experts"},
        }

    def _on_rank(self, tensors: dict[str, Tensor], groups: Mapping[str, Any]) -> dict[str, Tensor]:
        if "b2" in tensors and "tp_group" in groups and groups["tp_group"].rank() > 0:
            # Every rank holds this bias, and the sum must count it once.
            return tensors | {"b2": torch.zeros_like(tensors["b2"])}
        return tensors


@dataclass(frozen=True)
class Reduced:
    """A kernel's result that it has already summed over its groups. It may return one for some calls only."""

    output: Tensor


class MoEKernel(Kernel[MoESpec]):
    """Computes this rank's share. `self.groups` may hold `tp_group` and `ep_group`; `b2` is zero past TP rank 0."""

    spec_type = MoESpec

    def __call__(
        self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None, routing: Routing | None
    ) -> Tensor | Reduced:
        """At most one of `logits` and `routing` is given; with neither, `router_weight` was."""
        raise NotImplementedError

    def all_to_all(
        self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None, routing: Routing | None
    ) -> Tensor | Reduced:
        """For kernels that claim `expert_parallel`: this rank's own tokens, perhaps none, yet to be summed over TP."""
        raise NotImplementedError


class MoE(Op[MoESpec, MoEKernel]):
    def __init__(self, kernel: MoEKernel, *args: Any) -> None:
        super().__init__(kernel, *args)
        self._has_router_weight = "router_weight" in kernel.given

    def __call__(
        self,
        x: Tensor,
        *,
        token_ids: Tensor | None = None,
        logits: Tensor | None = None,
        routing: Routing | None = None,
        exchange: Literal["replicated", "all_to_all"] = "replicated",
    ) -> Tensor:
        """x [T, H] to [T, H], fully reduced.

        `logits` [T, E] replace the router's matmul and logit bias; `routing`, (weights, ids), replaces the router.
        With an `ep_group`, `exchange` says whether its ranks hold the same tokens ("replicated") or their own.
        """
        if exchange not in ("replicated", "all_to_all"):
            raise InvalidInput(f"exchange is {exchange!r}; expected 'replicated' or 'all_to_all'")
        if is_tracing():
            own_tokens = x.new_empty(0) if exchange == "all_to_all" else None
            return trace(self._handle, [x, token_ids, logits, own_tokens, *(routing or ())], (x.shape, x.dtype))
        experts, device = self.spec.experts, self.device
        x = check("x", x, (None, experts.hidden_size), (experts.dtype,), device)
        tokens = x.shape[0]
        if routing is not None:
            if logits is not None:
                raise InvalidInput("logits and routing were both given; expected at most one")
            if not isinstance(routing, tuple | list) or len(routing) != 2:
                raise InvalidInput(f"routing is {type(routing).__name__}; expected a pair (weights, ids)")
            routing, token_ids = check_routing(routing[0], routing[1], (tokens, experts.top_k), device), None
        else:
            token_ids = check_token_ids(self.spec.router, token_ids, tokens, device)
            if logits is not None:
                logits = check("logits", logits, (tokens, experts.num_experts), FLOATS, device)
            elif not self._has_router_weight:
                raise InvalidInput("build got no router_weight, so each call needs logits or routing")
        self._admit(tokens)

        groups = self._kernel.groups
        if exchange == "all_to_all" and self.spec.ep_size > 1:
            if state.on_demand:
                # This rank's warm-up exchanges would pair up with another rank's real ones.
                raise Unprepared("a step with all_to_all must be captured by all ranks at once: call runner.prepare")
            share = self._kernel.all_to_all(x, token_ids, logits, routing)
            groups = {name: group for name, group in groups.items() if name == "tp_group"}
        elif tokens:
            share = self._kernel(x, token_ids, logits, routing)
        else:
            return x.new_empty(x.shape)
        if isinstance(share, Reduced):
            return share.output
        return sum_over(share, groups.values()) if groups else share

    def _untraced(self, inputs: list[Any], pool: Any) -> Any:
        x, token_ids, logits, own_tokens, *routing = inputs
        exchange: Any = "replicated" if own_tokens is None else "all_to_all"
        return self(
            x,
            token_ids=token_ids,
            logits=logits,
            routing=(routing[0], routing[1]) if routing else None,
            exchange=exchange,
        )
