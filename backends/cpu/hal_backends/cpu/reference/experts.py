"""The experts."""

import math

import torch
from torch import Tensor

import hal
from hal.vendor import ExpertsKernel
from hal_backends.cpu.reference._shared import Tensors, one_launch, silu
from hal_backends.cpu.reference.formats import project


class Experts(ExpertsKernel):
    @one_launch
    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return run_experts(self.spec, self.tensors, x.double(), weights.double(), ids).to(x.dtype)


def run_experts(spec: hal.ExpertsSpec, tensors: Tensors, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    out = torch.zeros(x.shape, dtype=torch.float64)
    for expert in ids.unique().tolist():
        if not 0 <= expert < spec.num_experts:
            continue
        local = int(tensors["expert_map"][expert]) if "expert_map" in tensors else expert
        if local < 0:
            continue
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        weight = weights[tokens, choices, None]
        rows = x[tokens] * weight if spec.weight_input else x[tokens]
        rows = activate(spec, project(rows, tensors, "w13", "b13", spec.quant, local))
        rows = project(rows, tensors, "w2", "b2", spec.quant, local)
        out.index_add_(0, tokens, rows if spec.weight_input else rows * weight)
    return out


def activate(spec: hal.ExpertsSpec | hal.MLPSpec, h: Tensor) -> Tensor:
    activation = spec.activation
    gate, up = h.chunk(2, -1) if spec.gated else (h, torch.ones_like(h))
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    match activation.kind:
        case "silu":
            return silu(gate) * up
        case "gelu":
            return gate * (-gate / math.sqrt(2)).erfc() / 2 * up
        case "gelu_tanh":
            return gate * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2 * up
        case "relu2":
            return gate.clamp(min=0) ** 2 * up
        case "situ":
            gate_cap, up_cap = activation.gate_cap, activation.up_cap
            return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up_cap * (up / up_cap).tanh()
        case "gpt_oss":
            return (up + 1) * gate * (activation.alpha * gate).sigmoid()
