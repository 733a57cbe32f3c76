"""Grouped GEMM and GEMV on int4 weights in AWQ's packing, with 16-bit rows."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, check, one_of, require
from hal_backends._stand_in_kit.maths import product

from ._experts import HOST_COUNTS, by_expert
from ._sdk import OPS, SINCE_07, Corex

# Where each of a word's eight columns starts: the even columns fill the low half.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def _unpack(words: Tensor) -> Tensor:
    return ((words[..., None] >> torch.tensor(_SHIFTS, dtype=torch.int32)) & 15).flatten(-2)


def _awq(
    sdk: Corex,
    op: str,
    x: Tensor,
    parts: tuple[Tensor, Tensor, Tensor | None],
    group_size: int,
    counts: Tensor,
    dst_to_src: Tensor | None,
    output: Tensor | None,
) -> Tensor:
    codes, scales, zeros = parts
    depth = check("input", x, HALF, (None, None), contiguous=True).shape[1]
    experts, _, words = check("weight", codes, torch.int32, (None, depth, None), contiguous=True).shape
    require(group_size > 0 and depth % group_size == 0, f"group_size is {group_size}, which does not divide K={depth}")
    groups, width = depth // group_size, 8 * words
    check("w_scales", scales, x.dtype, (experts, groups, width), contiguous=True)
    zeros = check("w_zeros", zeros, torch.int32, (experts, groups, words), contiguous=True)

    def multiply(expert: int, span: slice) -> Tensor:
        steps = _unpack(codes[expert]).view(groups, group_size, width) - _unpack(zeros[expert])[:, None]
        return product(x[span], (steps * scales[expert, :, None].float()).view(depth, width))

    return by_expert(sdk, op, multiply, (experts, len(x), width), x.dtype, counts, dst_to_src, output)


@OPS.op(writes=("output",), syncs=HOST_COUNTS, indexed=True)
def moe_w4a16_group_gemm(
    sdk: Corex,
    input: Tensor,
    weight: Tensor,
    w_scales: Tensor,
    quant_type: str,
    tokens_per_experts: Tensor,
    w_zeros: Tensor | None = None,
    group_size: int = -1,
    dst_to_src: Tensor | None = None,
    format: str = "NN",
    output: Tensor | None = None,
    tokens_per_experts_gpu: Tensor | None = None,
) -> Tensor:
    one_of("quant_type", quant_type, ("awq",))
    one_of("format", format, ("NN",))
    parts, counts = (weight, w_scales, w_zeros), tokens_per_experts
    # The SDK turns to its gemv by itself when no expert has more than two rows.
    if tokens_per_experts_gpu is not None or counts.max() <= 2:
        copy = check("tokens_per_experts_gpu", tokens_per_experts_gpu, torch.int32, contiguous=True)
        require(counts.tolist() == copy.tolist(), "the two copies of the counts differ")
    result = _awq(sdk, "moe_w4a16_group_gemm", input, parts, group_size, counts, dst_to_src, output)
    return result[: int(counts.sum())] if output is None else result


@OPS.op(versions=SINCE_07, indexed=True)
def moe_w4a16_group_gemv(
    sdk: Corex,
    *,
    input: Tensor,
    weight: Tensor,
    w_scales: Tensor,
    quant_type: str,
    w_zeros: Tensor,
    group_size: int,
    dst_to_src: Tensor | None = None,
    format: str = "NN",
    tokens_per_experts_gpu: Tensor,
) -> Tensor:
    one_of("quant_type", quant_type, ("awq",))
    one_of("format", format, ("NN",))
    parts = (weight, w_scales, w_zeros)
    return _awq(sdk, "moe_w4a16_group_gemv", input, parts, group_size, tokens_per_experts_gpu, dst_to_src, None)
