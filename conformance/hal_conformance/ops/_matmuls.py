"""Constructed inputs for the ops that multiply by a matrix: what random values near 1 would hide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch

from hal.formats.format import tensor_name
from hal.formats.int8 import Int8
from hal_conformance._checks.large import PAST_INT32
from hal_conformance._checks.registry import (
    Calls,
    Check,
    Variants,
    check,
    each,
    if_thorough,
    in_16_bits,
    unless_light,
)
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._scope import Scope
from hal_conformance._suite import Bend, Extremes, Suite
from hal_conformance.ops._quant import APART, in_other_formats, rescale, room_for_format

MATMULS: list[Check] = []
WIDE: list[Check] = []  # for the ops that can be given very many, very wide rows
SCALED: list[Check] = []  # for those whose result scales with their last matrix
# Enough to wreck a sum in this dtype, and not enough for a float32 sum to show.
HUGE = {torch.float16: 48, torch.bfloat16: 256}
_W8A8 = {"quant": "w8a8"}
_LONG = {"in_features": 520, "hidden_size": 520, "out_features": 8, "head_dim": 16, "heads_per_kv_head": 1}


class MatmulSuite(Suite):
    matrices: ClassVar[tuple[str, ...]] = ("weight",)
    """Those in the spec's format. The first multiplies x."""
    down_matrices: ClassVar[tuple[str, ...]] = ()
    """Those of them that multiply something else."""
    apart = APART

    def more_variants(self, scope: Scope, check: str, specs: Sequence[tuple[Any, dict[str, Any]]]) -> Variants:
        return in_other_formats(scope, check, specs)

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        return room_for_format(trait, value) or super().room_for(trait, value)

    def row_sizes(self, draw: Draw) -> list[float]:
        # An 8-bit cache would clamp a huge row, and leave nothing but signs that rounding can flip.
        return [4, 0, 0.2, 1] if draw.spec.traits().get("cache_dtype") else extreme_sizes(draw)

    def extremes(self, draw: Draw) -> Extremes:
        return {"x": row_bends("x", self.row_sizes(draw))}


def extreme_sizes(draw: Draw) -> list[float]:
    """As far as every stage stays within the dtype's range."""
    if draw.dtype is torch.float16:
        return [2000, 0, 1e-3, 1, 300]
    return [1e12, 0, 1e-3, 1e-5 if draw.spec.traits().get("quant") else 1e-12, 1e5]


def scale_rows(call: Call, name: str, row_sizes: list[float]) -> None:
    factors = torch.tensor(row_sizes).repeat(call.tokens)[: call.tokens].view(-1, *[1] * (call.inputs[name].dim() - 1))
    call.inputs[name] = (call.inputs[name] * factors).to(call.inputs[name].dtype)


def row_bends(name: str, row_sizes: list[float]) -> dict[str, Bend]:
    """The sizes in both orders, so that a single row meets both ends, and one input's meet another's."""

    def bend(sizes: list[float], call: Call) -> None:
        if name in call.inputs:
            scale_rows(call, name, sizes)

    return {f"in rows of sizes {sizes}": partial(bend, sizes) for sizes in (row_sizes, row_sizes[2:] + row_sizes[:2])}


def matmul_calls(draw: Draw, tokens: int, label: str) -> list[Call]:
    return [*draw.calls(tokens, label, source=draw.source(-1)), draw.call(1, label, source=draw.source(-1))]


def _suite(draw: Draw) -> MatmulSuite:
    assert isinstance(draw.suite, MatmulSuite)
    return draw.suite


def matrices_of(draw: Draw) -> list[str]:
    return [name for name in _suite(draw).matrices if name in draw.weights]


@check(MATMULS, each("dtype", "quant", "qk_norm", has_shared=True, gated=True, rope="half"))
def magnitudes(draw: Draw) -> Calls:
    """Huge, tiny and all-zero rows side by side, each judged on its own scale."""
    row_sizes = _suite(draw).row_sizes(draw)
    for call in draw.calls(6, f"rows of sizes {row_sizes}", source=draw.source(-1)):
        scale_rows(call, "x", row_sizes)
        yield call


@check(MATMULS, in_16_bits(each("dtype", needs={"quant": None, "projected": False}, has_shared=True, **_LONG)))
def accumulation(draw: Draw) -> Calls:
    """The first and last terms of each dot product are huge and cancel, which wipes out a 16-bit running sum."""
    huge = HUGE[draw.dtype]
    for name in matrices_of(draw):
        if name not in _suite(draw).down_matrices:
            draw.weights[name][..., 0], draw.weights[name][..., -1] = huge, -huge
    for call in matmul_calls(draw, 17, f"terms of +{2 * huge} and -{2 * huge} around small ones"):
        call.inputs["x"][:, 0] = call.inputs["x"][:, -1] = 2
        yield replace(call, cancels=True)


@check(MATMULS, each("dtype", needs=_W8A8 | {"smooth": False}, has_shared=True, shared_quant="w8a8", **_LONG))
def int8_full_scale(draw: Draw) -> Calls:
    """Weights of -128 and 127 meet activations of +-127, where 16-bit pair sums saturate."""
    for name in matrices_of(draw):
        if isinstance(draw.spec.tensors()[name].format, Int8):
            matrix = draw.weights[name]
            matrix[..., ::2, :], matrix[..., 1::2, :] = -128, 127
            draw.weights[tensor_name(name, "scale")].fill_(2.0 ** -(128 * matrix.shape[-1]).bit_length())
    for call in matmul_calls(draw, 9, "every element at full scale"):
        call.inputs["x"][::2], call.inputs["x"][1::2] = 2, -2
        yield call


@check(MATMULS, each("dtype", needs=_W8A8 | {"smooth": False}))
def int8_rounding(draw: Draw) -> Calls:
    """Activations lie just beside a whole int8 step, so truncating them costs an eighth."""
    draw.weights[matrices_of(draw)[0]][..., 0] = 0
    for call in matmul_calls(draw, 6, "activations of 7.97 and 8.06 steps"):
        x = call.inputs["x"]
        x.copy_(x.sign() * torch.where(draw.uniform(*x.shape) < 0.7, 7.97, 8.06) / 8)
        x[:, 0] = 127 / 8
        x[1::2, 0] *= -1
        yield call


@check(MATMULS, each("dtype", "smooth", needs=_W8A8, has_shared=True, shared_quant="w8a8"))
def int8_zeros(draw: Draw) -> Calls:
    """An all-zero row, inner activation or weight channel gives zeros, and no 0/0."""
    name = matrices_of(draw)[0]
    draw.weights[name][0] = 0
    draw.weights[tensor_name(name, "scale")][..., 0] = 0
    for call in matmul_calls(draw, 6, "zero rows"):
        call.inputs["x"][1::3] = 0
        if "ids" in call.inputs:
            call.inputs["ids"][0, 0] = 0
        yield call


@check(MATMULS, unless_light(each(needs=_W8A8 | {"smooth": True}, has_expert_map=True)))
def int8_smoothing(draw: Draw) -> Calls:
    """Smoothing tames an outlier channel before quantising, and each vector may be absent."""
    names = [tensor_name(name, "smooth") for name in matrices_of(draw) if not name.startswith("shared")]
    draw.weights[names[0]][..., 0] /= 256
    for call in matmul_calls(draw, 6, "an outlier channel"):
        call.inputs["x"][:, 0] *= 256
        yield call
    for name in names:
        other = draw.other()
        del other.weights[name]
        yield other.call(3, f"no {name}")


def _many_rows(scope: Scope) -> Variants:
    shape = {"num_experts": 8, "top_k": 8, "hidden_size": 4096, "intermediate_size": 4, "out_features": 1 << 15}
    spec = scope.solve({**shape, "in_features": 8, "max_tokens": 1 << 17})
    if spec is not None and scope.claims.native and scope.is_thorough:
        traits = spec.traits()
        tokens = PAST_INT32 // (traits.get("out_features") or traits["top_k"] * traits["hidden_size"]) + 16
        if tokens + 8 <= spec.max_tokens:
            yield "", spec, {"tokens": tokens}


@check(WIDE, _many_rows, full=True)
def many_rows(draw: Draw) -> Calls:
    """Tokens x top_k x width above 2^31, of which the last rows are checked."""
    tokens = draw.case.extra["tokens"]
    yield draw.call(8, f"the last rows of {tokens}", copies=-(-tokens // 8), source=draw.source(-1))


@check(SCALED, if_thorough(each("quant", needs={"dtype": "bfloat16"}, has_bias=False)))
def small_weights(draw: Draw) -> Calls:
    """Weights, or their scales, that bfloat16 holds and float16 does not."""
    name = matrices_of(draw)[-1]
    rescale(draw, name, -20)
    yield from draw.calls(5, f"{name} of about 1e-7")
