"""The router, the experts and the whole layer. Each is one native call."""

from __future__ import annotations

import math

import torch
from torch import Tensor, contiguous_format, empty_like, get_num_threads

import hal
from hal.vendor import ExpertsKernel, MoEKernel, RouterKernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, check, entry, packed, rows_of
from hal_backends.cpu._planned import Planned


class Router(RouterKernel, Planned):
    def make_plan(self) -> None:
        self._route = entry("hal_route", _plan_router(self, self.spec), 8)

    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        return launch(self._run, logits, token_ids)

    def _run(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        self.follow_weights()
        logits, logits_at, stride = rows_of(logits)
        token_ids, token_ids_at = (None, 0) if token_ids is None else packed(token_ids.long())
        shape = (logits.shape[0], self.spec.top_k)
        weights, ids = logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)
        inputs = (logits_at, DTYPE_CODES[logits.dtype], stride, token_ids_at, shape[0])
        check(self._route(*inputs, weights.data_ptr(), ids.data_ptr(), get_num_threads()))
        return weights, ids


class _Layer(Planned):
    """Runs the experts, and the shared expert if there is one, on the caller's routing."""

    def bind(self, plan: _plans.Layer) -> None:
        self._experts = entry("hal_experts", plan, 8)

    def run_routed(self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> None:
        self.follow_weights()
        x, x_at, x_stride = rows_of(x)
        (weights, weights_at), (ids, ids_at) = packed(weights), packed(ids)
        routing = (weights_at, ids_at, ids.element_size())
        check(self._experts(x_at, x_stride, x.shape[0], *routing, out.data_ptr(), get_num_threads()))


class Experts(ExpertsKernel, _Layer):
    def make_plan(self) -> None:
        self.bind(_plans.Layer(routed=_plan_experts(self, self.spec), dtype=DTYPE_CODES[self.spec.dtype]))

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        out = empty_like(x, memory_format=contiguous_format)
        launch(self.run_routed, x, weights, ids, out)
        return out


class MoE(MoEKernel, _Layer):
    def make_plan(self) -> None:
        spec = self.spec
        plan = _plans.Layer(
            routed=_plan_experts(self, spec.experts),
            logits=self.matrix("router_weight", bias="logit_bias"),
            shared_gate=self.matrix("shared_gate"),
            router=_plan_router(self, spec.router),
            dtype=DTYPE_CODES[spec.experts.dtype],
        )
        if shared := spec.parts().get("shared"):
            assert isinstance(shared, hal.ExpertsSpec)
            plan.shared = _plan_experts(self, shared, "shared_")
        self.bind(plan)
        self._moe = entry("hal_moe", plan, 9)

    def __call__(
        self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None, routing: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        out = empty_like(x, memory_format=contiguous_format)
        if routing is None:
            launch(self._run, x, token_ids, logits, out)
        else:
            launch(self.run_routed, x, *routing, out)
        return out

    def _run(self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None, out: Tensor) -> None:
        self.follow_weights()
        x, x_at, x_stride = rows_of(x)
        token_ids, token_ids_at = (None, 0) if token_ids is None else packed(token_ids.long())
        given = (0, 0, 0)
        if logits is not None:
            logits, logits_at, logits_stride = rows_of(logits)
            given = (logits_at, DTYPE_CODES[logits.dtype], logits_stride)
        check(self._moe(x_at, x_stride, x.shape[0], token_ids_at, *given, out.data_ptr(), get_num_threads()))


def _plan_router(kernel: Planned, spec: hal.RouterSpec) -> _plans.Router:
    return _plans.Router(
        selection_bias=kernel.address("selection_bias"),
        token_table=kernel.address("token_table"),
        experts=spec.num_experts,
        top_k=spec.top_k,
        scoring=_plans.SCORING_CODES[spec.scoring],
        renormalize=spec.renormalize,
        groups=spec.num_groups,
        top_groups=spec.top_groups,
        vocabulary=len(kernel.tensors.get("token_table", ())),
        scale=spec.scale,
    )


def _plan_experts(kernel: Planned, spec: hal.ExpertsSpec, prefix: str = "") -> _plans.Experts:
    return _plans.Experts(
        w13=kernel.matrix(f"{prefix}w13", bias=f"{prefix}b13", quant=spec.quant),
        w2=kernel.matrix(f"{prefix}w2", bias=f"{prefix}b2", quant=spec.quant),
        expert_map=kernel.address(f"{prefix}expert_map"),
        experts=spec.num_experts,
        local_experts=spec.num_local_experts or spec.num_experts,
        top_k=spec.top_k,
        activation=_plans.ACTIVATION_CODES[spec.activation.kind],
        weight_input=spec.weight_input,
        limit=spec.activation.limit or math.inf,
        alpha=spec.activation.alpha,
        gate_cap=spec.activation.gate_cap,
        up_cap=spec.activation.up_cap,
    )
