"""Turning float weights into the tensors that a quantised spec takes."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hal.core.checks import FLOATS, INTEGERS, check
from hal.core.errors import InvalidInput
from hal.core.spec import Spec
from hal.core.types import FLOAT_DTYPES, dtype_name
from hal.formats.format import FLOAT, Encoding, MatrixPart, tensor_name
from hal.formats.matrix import PIECE_ELEMENTS
from hal.formats.registry import FORMATS
from hal.ops.experts.portable import activate
from hal.ops.experts.spec import ExpertsSpec
from hal.ops.mlp.spec import MLPSpec
from hal.ops.moe.spec import MoESpec

# An expert that saw fewer calibration tokens than this is calibrated on all of them.
_FEW_TOKENS = 16
# A quantiser makes many passes, so on a CPU its piece should stay in the cache.
_CPU_PIECE_ELEMENTS = 1 << 18


@torch.no_grad()
def quantize(
    spec: Spec[Any],
    weights: Mapping[str, Tensor],
    *,
    calibration: Tensor | None = None,
    routing: tuple[Tensor, Tensor] | None = None,
    strength: float = 0.5,
    power_of_two_scales: bool = False,
) -> dict[str, Tensor]:
    """The tensors to `build` a quantised spec from, given those of its float form.

    For w8a8, `calibration` [N, in] holds typical inputs, and adds smoothing vectors: `strength`, from 0 to 1, is the
    share of each channel's range that moves from the activations to the weights. With `routing`, the (weights, ids) of
    those inputs, each expert is calibrated on its own tokens.

    `power_of_two_scales` rounds fp8's float scales up to powers of two, as ue8m0 checkpoints have them. `weights` is
    not changed.
    """
    if not 0 <= strength <= 1:
        raise InvalidInput(f"strength is {strength}; expected 0 to 1")
    if not isinstance(spec, Spec):
        raise InvalidInput(f"spec is {type(spec).__name__}; expected a spec, such as hal.ExpertsSpec")
    if isinstance(spec, MoESpec):
        spec = spec.replace(experts=spec.experts._implied_by(weights))
    else:
        spec = spec._implied_by(weights)
    matrices = {
        name: part
        for name, part in spec.tensors().items()
        if isinstance(part, MatrixPart) and part.role == "values" and part.format is not FLOAT
    }
    if not matrices:
        raise InvalidInput(f"spec has quant=None, or no matrix to quantise; expected a quant of {', '.join(FORMATS)}")
    first = next(iter(matrices.values()))
    device = getattr(weights.get(first.matrix), "device", torch.device("cpu"))
    floats = dict(weights)
    for name, part in matrices.items():
        floats[name] = check(name, weights.get(name), part.matrix_shape, FLOATS, device)
    if calibration is not None:
        calibration = check("calibration", calibration, (None, first.matrix_shape[-1]), FLOATS, device).float()
        if not len(calibration) or not calibration.isfinite().all():
            raise InvalidInput("calibration is empty or holds NaN or infinity; expected finite rows")

    dtype = FLOAT_DTYPES[str(spec.traits()["dtype"])]
    out, encoding = dict(floats), Encoding(0.0, dtype, power_of_two_scales)
    for name, part in matrices.items():
        inputs = None
        if calibration is not None and "smooth" in part.format.grids:
            if isinstance(spec, ExpertsSpec | MoESpec):
                experts = spec.experts if isinstance(spec, MoESpec) else spec
                inputs = _expert_inputs(experts, name, floats, calibration, routing)
            elif part is first:
                inputs = iter([calibration])
            elif isinstance(spec, MLPSpec):
                hidden = calibration @ floats["w13"].float().T + floats.get("b13", 0)
                inputs = iter([activate(hidden, spec.activation, spec.gated)])
        out |= _encode_stack(part, floats[name], inputs, strength, encoding)
    return out


def _expert_inputs(
    spec: ExpertsSpec,
    name: str,
    weights: Mapping[str, Tensor],
    calibration: Tensor,
    routing: tuple[Tensor, Tensor] | None,
) -> Iterator[Tensor]:
    """The rows that enter each expert's matrix called `name`."""
    tokens: Iterable[Tensor]
    if name.startswith("shared_"):
        w13, b13, tokens = weights["shared_w13"][None], None, [calibration]
    else:
        w13, b13, tokens = weights["w13"], weights.get("b13"), _routed_tokens(spec, weights, calibration, routing)
    for expert, rows in enumerate(tokens):
        if name.endswith("w2"):
            hidden = rows @ w13[expert].float().T + (0 if b13 is None else b13[expert])
            rows = activate(hidden, spec.activation, spec.gated)
        yield rows


def _routed_tokens(
    spec: ExpertsSpec, weights: Mapping[str, Tensor], calibration: Tensor, routing: tuple[Tensor, Tensor] | None
) -> Iterator[Tensor]:
    count = len(weights["w13"])
    if routing is None:
        yield from [calibration] * count
        return
    ids = check("routing ids", routing[1], (len(calibration), spec.top_k), INTEGERS, calibration.device)
    expert_map = weights["expert_map"].tolist() if "expert_map" in weights else []
    global_ids = {local: global_id for global_id, local in enumerate(expert_map)}
    for expert in range(count):
        own = calibration[(ids == global_ids.get(expert, expert)).any(1)]
        yield own if len(own) >= _FEW_TOKENS else calibration


def _encode_stack(
    part: MatrixPart, weight: Tensor, inputs: Iterator[Tensor] | None, strength: float, encoding: Encoding
) -> dict[str, Tensor]:
    if weight.dim() == 2:
        return _encode(part, weight, None if inputs is None else next(inputs), strength, encoding)
    out: dict[str, Tensor] = {}
    for index, matrix in enumerate(weight):
        for name, tensor in _encode_stack(part, matrix, inputs, strength, encoding).items():
            if name not in out:
                out[name] = tensor.new_empty(len(weight), *tensor.shape)
            out[name][index] = tensor
    return out


def _encode(
    part: MatrixPart, weight: Tensor, inputs: Tensor | None, strength: float, encoding: Encoding
) -> dict[str, Tensor]:
    """A few rows at a time, so that no more are ever held in float32."""
    low, high = (float(extreme) for extreme in weight.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InvalidInput(f"{part.matrix} holds NaN or infinity; expected finite weights")
    encoding, grids, tensors = replace(encoding, largest=max(high, -low)), part.format.grids, {}
    if inputs is not None:
        smooth = _ranges(weight) ** (1 - strength) / _ranges(inputs) ** strength
        # Centred on 1, so that it also fits the 16 bits in which some SDKs keep it.
        tensors["smooth"] = smooth / smooth.median()
        if not tensors["smooth"].log().isfinite().all():
            raise InvalidInput(f"the inputs of {part.matrix} overflow in calibration; expected finite rows")

    block = part.format.block("rows")
    step = max(1, (_CPU_PIECE_ELEMENTS if weight.is_cpu else PIECE_ELEMENTS) // weight.shape[1] // block) * block
    for start in range(0, len(weight), step):
        piece = weight[start : start + step].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if "smooth" in tensors:
            piece /= tensors["smooth"]
        for role, encoded in part.format.encode(piece, encoding).items():
            if role not in tensors:
                tensors[role] = encoded.new_empty(grids[role].shape(weight.shape))
            rows = grids[role].rows
            (tensors[role].narrow(0, start // rows, len(encoded)) if rows else tensors[role]).copy_(encoded)
    if not tensors["scale"].isfinite().all():
        raise InvalidInput(
            f"{part.matrix} holds {encoding.largest:g}, too large for scales in {dtype_name(encoding.dtype)}"
        )
    return {tensor_name(part.matrix, role): tensor for role, tensor in tensors.items()}


def _ranges(rows: Tensor) -> Tensor:
    """Each channel's largest magnitude, floored so that a channel which was quiet in calibration is not blown up."""
    ranges = torch.maximum(rows.amax(0), -rows.amin(0)).float()
    return torch.maximum(ranges, (ranges.mean() / 16).clamp(min=1e-12))
