"""Turning float weights into the int8 tensors that a quantised spec takes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hal.core.checks import FLOATS, INTEGERS, check
from hal.core.errors import InvalidInput
from hal.core.spec import Spec
from hal.formats.quant import QuantSpec, smooth_name
from hal.ops.experts.portable import activate
from hal.ops.experts.spec import ExpertsSpec
from hal.ops.linear.spec import LinearSpec
from hal.ops.moe.spec import MoESpec
from hal.ops.qkv.spec import QKVSpec

# An expert that saw fewer calibration tokens than this is calibrated on all of them.
_FEW_TOKENS = 16


@torch.no_grad()
def quantize(
    spec: Spec[Any],
    weights: Mapping[str, Tensor],
    *,
    calibration: Tensor | None = None,
    routing: tuple[Tensor, Tensor] | None = None,
    strength: float = 0.5,
) -> dict[str, Tensor]:
    """The tensors to `build` a quantised linear, QKV, experts or MoE spec from, given those of its float form.

    For w8a8, `calibration` [N, in] holds typical inputs, and adds smoothing vectors: `strength`, from 0 to 1, is the
    share of each channel's range that moves from the activations to the weights. With `routing`, the (weights, ids) of
    those inputs, each expert is calibrated on its own tokens. `weights` is not changed.
    """
    if not 0 <= strength <= 1:
        raise InvalidInput(f"strength is {strength}; expected 0 to 1")
    if not isinstance(spec, LinearSpec | QKVSpec | ExpertsSpec | MoESpec):
        raise InvalidInput(f"spec is {type(spec).__name__}; expected a LinearSpec, QKVSpec, ExpertsSpec or MoESpec")
    spec = spec._implied_by(weights) if isinstance(spec, ExpertsSpec) else spec
    if isinstance(spec, MoESpec):
        spec = spec.replace(experts=spec.experts._implied_by(weights))
    expected = {name: weight for name, weight in spec.tensors().items() if weight.dtype is torch.int8}
    if not expected:
        raise InvalidInput("spec has quant=None; expected quant='w8a8' or 'w8a16'")
    out = dict(weights)
    device = getattr(weights.get(next(iter(expected))), "device", torch.device("cpu"))
    for name, weight in expected.items():
        out[name] = check(name, weights.get(name), weight.shape, FLOATS, device)
    if calibration is not None:
        width = next(iter(expected.values())).shape[-1]
        calibration = check("calibration", calibration, (None, width), FLOATS, device).float()
        if not len(calibration) or not calibration.isfinite().all():
            raise InvalidInput("calibration is empty or holds NaN or infinity; expected finite rows")

    if isinstance(spec, LinearSpec | QKVSpec):
        return out | _matrix("weight", out["weight"], _inputs(spec.quant, calibration), strength)
    experts = spec.experts if isinstance(spec, MoESpec) else spec
    if experts.quant:
        out |= _experts(experts, out, _inputs(experts.quant, calibration), routing, strength)
    if isinstance(spec, MoESpec) and spec.shared and spec.shared.quant:
        inputs = _inputs(spec.shared.quant, calibration)
        shared = _network(experts, out["shared_w13"], out["shared_w2"], None, inputs, strength)
        out |= {f"shared_{name}": tensor for name, tensor in shared.items()}
    return out


def _inputs(quant: QuantSpec | None, calibration: Tensor | None) -> Tensor | None:
    """The calibration rows if this scheme smooths."""
    if quant and quant.scheme not in ("w8a8", "w8a16"):
        raise InvalidInput(f"quant is {quant.scheme}; expected w8a8 or w8a16")
    return calibration if quant and quant.scheme == "w8a8" else None


def _experts(
    spec: ExpertsSpec,
    weights: Mapping[str, Tensor],
    inputs: Tensor | None,
    routing: tuple[Tensor, Tensor] | None,
    strength: float,
) -> dict[str, Tensor]:
    ids = None
    if inputs is not None and routing is not None:
        ids = check("routing ids", routing[1], (len(inputs), spec.top_k), INTEGERS, inputs.device)
    local_to_global = (
        {local: id_ for id_, local in enumerate(weights["expert_map"].tolist())} if "expert_map" in weights else {}
    )
    count, out = len(weights["w13"]), {}
    for expert in range(count):
        rows = inputs
        if inputs is not None and ids is not None:
            own = inputs[(ids == local_to_global.get(expert, expert)).any(1)]
            rows = own if len(own) >= _FEW_TOKENS else inputs
        bias = weights["b13"][expert] if "b13" in weights else None
        for name, tensor in _network(spec, weights["w13"][expert], weights["w2"][expert], bias, rows, strength).items():
            if name not in out:
                out[name] = tensor.new_empty(count, *tensor.shape)
            out[name][expert] = tensor
    return out


def _network(
    spec: ExpertsSpec, w13: Tensor, w2: Tensor, bias: Tensor | None, inputs: Tensor | None, strength: float
) -> dict[str, Tensor]:
    inner = None
    if inputs is not None:
        inner = activate(inputs @ w13.float().T + (0 if bias is None else bias), spec.activation, spec.gated)
    return _matrix("w13", w13, inputs, strength) | _matrix("w2", w2, inner, strength)


def _matrix(name: str, weight: Tensor, inputs: Tensor | None, strength: float) -> dict[str, Tensor]:
    weight, out = weight.to(torch.float32, copy=True), {}
    if inputs is not None:
        smooth = _ranges(weight) ** (1 - strength) / _ranges(inputs) ** strength
        # Centred on 1, so that it also fits the 16 bits in which some SDKs keep it.
        out[smooth_name(name)] = smooth = smooth / smooth.median()
        weight /= smooth
    scale = torch.maximum(weight.amax(1), -weight.amin(1)) / 127
    if not scale.isfinite().all():
        raise InvalidInput(f"{name} holds NaN or infinity; expected finite weights")
    scale = torch.where(scale > 0, scale, 1)
    return out | {name: weight.div_(scale[:, None]).round_().clamp_(-127, 127).to(torch.int8), f"{name}_scale": scale}


def _ranges(rows: Tensor) -> Tensor:
    """Each channel's largest magnitude, floored so that a channel which was quiet in calibration is not blown up."""
    ranges = rows.abs().amax(0)
    return torch.maximum(ranges, (ranges.mean() / 16).clamp(min=1e-12))
