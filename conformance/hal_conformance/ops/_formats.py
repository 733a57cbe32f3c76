"""The weight formats that have blocks of scales or codes of their own: their layouts, and the ends of their ranges."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import hal
from hal.formats.activations import ROUNDINGS
from hal.formats.format import MatrixPart
from hal.formats.registry import FORMATS
from hal.vendor import Matrix
from hal_conformance._cases import LIGHT
from hal_conformance._checks.registry import Calls, Check, Source, Variants, check
from hal_conformance._draw import Draw
from hal_conformance._scope import Scope
from hal_conformance.ops._matmuls import matmul_calls, matrices_of
from hal_conformance.ops._quant import claimed_formats, covering, matrix_of, rescale, some_formats, with_formats

FORMATTED: list[Check] = []
_FEW: dict[str, Any] = {"num_experts": 3, "top_k": 2, "num_kv_heads": 1, "heads_per_kv_head": 2, "head_dim": 16}
_PLAIN: dict[str, Any] = {"has_bias": False, "has_shared": False}
# By byte: the least codes of either sign, the largest one, and the one that stands for zero.
_LEAST = {"e4m3": 0x87, "e2m1": 0x99}
_LARGEST = {"int8": (127, -128), "e4m3": (0x7E, 0xFE), "e2m1": (0x77, 0xFF), "uint4": (0xFF, 0x00)}
_ZERO = {"int8": 0, "e4m3": 0, "e2m1": 0, "uint4": 0x88}


def _shape(columns: int, rows: int, head_dim: int) -> dict[str, Any]:
    """The experts' hidden units are half their rows, so that gate and up may meet inside a block."""
    inner = dict.fromkeys(("intermediate_size", "shared_size"), rows // 2)
    return _FEW | inner | {"in_features": columns, "hidden_size": columns, "out_features": rows, "head_dim": head_dim}


# Each has several blocks of 128 each way. The last is short: by half, as in 2880, then inside every smaller block.
_SHAPES = (_shape(320, 272, 40), _shape(150, 140, 40), _shape(256, 256, 64), _shape(138, 332, 48))
_SMALL = _shape(144, 48, 16)


def _every_format(scope: Scope) -> Variants:
    """The shared expert's format runs ahead of the routed ones', so that they differ."""
    chosen = [claimed_formats(scope), claimed_formats(scope, "shared_")]
    if not scope.is_full and not (scope.is_thorough and scope.claims.native and not scope.claims.composed):
        chosen = [covering(quants, scope.turn + 3 * side) for side, quants in enumerate(chosen)]
    dtypes = scope.space.options.get("dtype") or [None]
    for index in range(max(map(len, chosen))):
        quant, shared = (each[(index + side) % len(each)] if each else None for side, each in enumerate(chosen))
        name = ",".join([*([quant.name] if quant else []), *([f"shared={shared.name}"] if shared else [])])
        for turn in range(len(dtypes) if scope.is_full else 1):
            options = {"dtype": dtypes[(index + turn) % len(dtypes)], "has_bias": index % 2 == 1}
            shape = _SHAPES[1 if scope.is_light else (index + turn) % len(_SHAPES)]
            if (spec := with_formats(scope, shape | options, quant, shared)) is not None:
                yield f"{name},{options['dtype']}" if scope.is_full else name, spec, {}


def _each_kind(kind: Callable[[hal.QuantSpec], Any], **wishes: Any) -> Source:
    """One format of each kind, or for a small plan just one. A format whose kind is None is left out."""

    def source(scope: Scope) -> Variants:
        quants = [quant for quant in claimed_formats(scope) if kind(quant) is not None]
        kinds: dict[Any, list[hal.QuantSpec]] = {}
        for quant in quants:
            kinds.setdefault(kind(quant), []).append(quant)
        chosen: Sequence[hal.QuantSpec] = [quant for same in kinds.values() for quant in some_formats(scope, same, 1)]
        if scope.is_light or scope.claims.composed:
            chosen = some_formats(scope, chosen, 1)
        for index, quant in enumerate(chosen):
            dtype = {"dtype": ("bfloat16", "float16", "float32")[(scope.turn + index) % 3]}
            if (spec := with_formats(scope, _SMALL | _PLAIN | dtype | wishes, quant, None)) is not None:
                yield quant.name, spec, {}

    return source


def _codes(quant: hal.QuantSpec) -> tuple[Any, ...]:
    return FORMATS[quant.scheme].code, FORMATS[quant.scheme].scale_code, quant.zero_point, quant.activations


@check(FORMATTED, _every_format)
def formats(draw: Draw) -> Calls:
    """Random codes, scales and zero points over several blocks, of which the last is short."""
    draw.build.view = ("plain", "rows", "plain", "offset", "inner")[draw.case.index % 5]
    yield from draw.calls((5, 17, 33, 9)[draw.case.index % 4], source=draw.source(-1))
    yield draw.call(1, source=draw.source(-1))
    scales = [name for name, part in draw.spec.tensors().items() if _is_kept_as_given(part)]
    for dtype in draw.dtypes if scales and draw.effort is not LIGHT else ():
        other = draw.other()
        other.weights.update({name: other.weights[name].to(dtype) for name in scales})
        yield other.call(2, f"scales in {dtype}", source=draw.source(-1))


@check(FORMATTED, _each_kind(_codes))
def extreme_codes(draw: Draw) -> Calls:
    """Nothing but subnormal codes and scales; then the largest codes, with inputs that make every term add up."""
    name, least = matrices_of(draw)[0], draw.other()
    matrix = matrix_of(least, name)
    if matrix.format.code in _LEAST:
        matrix.values.bitwise_and_(_LEAST[matrix.format.code])
        if matrix.format.scale_code == "e4m3":
            matrix.parts["scale"].bitwise_and_(7)
        _bring_near_one(least, name, power=0.5)
        yield from matmul_calls(least, 6, "subnormal codes")

    matrix = matrix_of(draw, name)
    matrix.values[..., ::2, :], matrix.values[..., 1::2, :] = _LARGEST[matrix.format.code]
    if "zero" in matrix.parts:
        matrix.parts["zero"][..., ::2, :], matrix.parts["zero"][..., 1::2, :] = 0, 16
    if matrix.format.scale_code == "e4m3":
        matrix.parts["scale"].fill_(_LARGEST["e4m3"][0])
    elif matrix.format.scale_code == "float":
        matrix.parts["scale"].abs_()
    _bring_near_one(draw, name, power=1)
    for call in matmul_calls(draw, 6, "every code and input at full scale"):
        call.inputs["x"][::2], call.inputs["x"][1::2] = 2, -2
        yield call


@check(FORMATTED, _each_kind(lambda quant: _codes(quant)[:2], dtype="bfloat16"))
def extreme_scales(draw: Draw) -> Calls:
    """Blocks of zeros with the least scale, as quantisers write them; and scales beyond float16 at either end."""
    for name in matrices_of(draw):
        matrix = matrix_of(draw, name)
        if (block := matrix.format.grids["scale"].columns) and matrix.shape[-1] > block:
            matrix.parts["scale"][..., 0] = 0
    yield from matmul_calls(draw, 6, "scales of zero, or e8m0's least")
    for exponent in () if draw.dtype is torch.float16 else (-24, 24):
        other = draw.other()
        rescale(other, matrices_of(other)[-1], exponent)
        yield from matmul_calls(other, 6, f"scales times 2^{exponent}")


@check(FORMATTED, _each_kind(lambda quant: quant.activations and _codes(quant)[:2]))
def activation_runs(draw: Draw) -> Calls:
    """Inputs of a step or two beside their run's largest, whose weight is zero: any other rounding is far off."""
    name = matrices_of(draw)[0]
    matrix = matrix_of(draw, name)
    activations = str(matrix.format.activations)
    run, steps = ROUNDINGS[activations].run, {"int8": 127, "fp8": 448 * 2**9}[activations]
    _clear_first_of_each_run(matrix, run)
    rescale(draw, name, 2)
    for call in matmul_calls(draw, 6, f"runs of {run} inputs at 1.25 and 1.75 steps, and runs of zeros"):
        x = call.inputs["x"]
        x.copy_(torch.where(x < 0, -1.0, 1.0) * torch.tensor([[1.25], [1.75]]).repeat(len(x), 1)[: len(x)] / 8)
        x[:, ::run] = steps / 8
        x[:, torch.arange(x.shape[1]) // run % 2 == 0] /= 2
        x[2::3, :run] = 0
        yield call


def _is_kept_as_given(part: Any) -> bool:
    return isinstance(part, MatrixPart) and part.format.grids[part.role].as_given


def _bring_near_one(draw: Draw, name: str, *, power: float) -> None:
    """Rescale a matrix for sums that grow with this power of their length."""
    weight = matrix_of(draw, name).decode()
    size = float(weight.square().mean().sqrt()) * weight.shape[-1] ** power
    rescale(draw, name, -round(math.log2(size or 1)))


def _clear_first_of_each_run(matrix: Matrix, run: int) -> None:
    matrix.values[..., :: run // (matrix.format.grids["values"].columns or 1)] = _ZERO[matrix.format.code]
    if "zero" in matrix.parts:
        matrix.parts["zero"].fill_(8)
