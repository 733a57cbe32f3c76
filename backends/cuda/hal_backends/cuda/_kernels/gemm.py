"""One matrix product for experts, shared experts and linears, in any weight format, with its epilogue fused."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hal.vendor import Matrix

from .._gpu import Gpu
from .._tiles import FP8_INPUTS, Chip, Gemm, Tile, cdiv, power_of_two
from .common import Block, Pointer, Scalar, local_expert, tanh
from .multiply import block_row, describe_weights, multiply, multiply_codes, multiply_described, weights_of
from .quantize import quantize, quantize_runs
from .sort import Sorted

_MOST_SPLITS, _LEAST_SPLIT_DEPTH = 16, 512
_LEAST_TMA_ROWS = 128  # below, memory is the bound, and making a descriptor would only add to the host's time


def problem(matrices: Matrix, dtype: torch.dtype, rows_per_expert: int) -> Gemm:
    """What a tile is chosen by. Here and below, matrices are [experts, out, in] and dense along the last axis."""
    experts, columns, depth = matrices.shape
    rows = min(power_of_two(rows_per_expert), 4096) if rows_per_expert else 0
    return Gemm(dtype, _arithmetic(matrices), experts, columns, depth, rows)


def _arithmetic(matrices: Matrix) -> str | None:
    stored = matrices.format
    if stored.activations == "fp8":
        return FP8_INPUTS
    return {"float": None, "int8": stored.name}.get(stored.code, stored.code)


class Activation(NamedTuple):
    kind: str | None = None
    gated: bool = False
    limit: float | None = None  # for situ, the cap of ups
    alpha: float | None = None  # for situ, the cap of gates


class Pairs(NamedTuple):
    """Which expert each (token, choice) pair goes to."""

    ids: torch.Tensor  # [T, top_k], contiguous
    expert_map: torch.Tensor | None
    num_experts: int


class Operand(NamedTuple):
    """The rows that enter a product. Pair p reads row p // repeats."""

    values: torch.Tensor
    scales: torch.Tensor | None  # one for each row of int8, or for each run of e4m3
    repeats: int


@triton.jit
def _quick_sigmoid(x: Block) -> Block:
    """Good to a few ulp in a third of the instructions, during which the tensor cores are idle."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _activate(x: Block, limit: Scalar, alpha: Scalar, KIND: tl.constexpr, GATED: tl.constexpr) -> Block:
    gate = x
    if GATED:
        gate, up = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        if KIND == "situ":
            up = limit * tanh(up / limit)
        elif limit is not None:
            gate = tl.where(gate > limit, limit, gate)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if KIND == "silu":
        y = gate * _quick_sigmoid(gate)
    elif KIND == "gpt_oss":
        y = gate * _quick_sigmoid(alpha * gate)
    elif KIND == "situ":
        y = alpha * tanh(gate / alpha) * _quick_sigmoid(gate)
    elif KIND == "gelu":
        y = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # 1 + tanh(u) is 2 sigmoid(2u)
        y = gate * _quick_sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        tl.static_assert(KIND == "relu2")
        y = tl.where(gate < 0.0, 0.0, gate * gate)
    if GATED:
        if KIND == "gpt_oss":
            up += 1.0
        y *= up
    return y


@triton.jit(do_not_specialize=["rows", "row_tiles", "repeats", "num_experts"])
def _gemm(
    a: Pointer,
    a_scales: Pointer,
    weight: Pointer,
    described: tl.tensor_descriptor,
    bias: Pointer,
    scales: Pointer,
    block_scales: Pointer,
    zeros: Pointer,
    weigh_input: Pointer,
    weigh_output: Pointer,
    out: Pointer,
    ids: Pointer,
    expert_map: Pointer,
    order: Pointer,
    tiles: Pointer,
    used_tiles: Pointer,
    rows: Scalar,
    row_tiles: Scalar,
    repeats: Scalar,
    num_experts: Scalar,
    width: Scalar,
    depth: Scalar,
    a_stride: Scalar,
    expert_stride: Scalar,
    weight_stride: Scalar,
    limit: Scalar,
    alpha: Scalar,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """If SPLIT, the grid's second axis divides the summed one, and `out` has a result for each part."""
    HALVES: tl.constexpr = 2 if GATED else 1
    WIDTH: tl.constexpr = COLUMNS // HALVES
    # Eight row tiles sweep the columns together, so that those of one expert meet its weights in L2.
    programs_per_band = 8 * ((width + WIDTH - 1) // WIDTH)
    band_start = tl.program_id(0) // programs_per_band * 8
    band_size = tl.minimum(row_tiles - band_start, 8)
    tile = band_start + tl.program_id(0) % programs_per_band % band_size
    first_column = tl.program_id(0) % programs_per_band // band_size * WIDTH

    lane = tl.arange(0, ROWS)
    if order is not None:  # a tile of sorted pairs
        expert, start, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1), tl.load(tiles + 4 * tile + 2)
        if tile >= tl.load(used_tiles):
            return
        real = lane < count
        pair = tl.load(order + start + lane, mask=real, other=0)
    elif ids is not None:  # a single pair
        expert = local_expert(ids, expert_map, tile, tile >= 0, num_experts)
        if expert < 0:
            return
        pair = tile + lane
        real = lane == 0
    else:  # consecutive rows, and one matrix for all
        expert = tl.full((), 0, tl.int32)
        pair = tile * ROWS + lane
        real = pair < rows
    expert = expert.to(tl.int64)
    source = (pair // repeats).to(tl.int64)

    # Gate and up rows alternate in the tile: one product covers both, and each thread ends with matching pairs.
    # Columns past the edge repeat the last, which keeps masks out of the loop.
    column = tl.minimum(first_column + tl.arange(0, COLUMNS) // HALVES, width - 1)
    channel = column + tl.arange(0, COLUMNS) % HALVES * width
    weight_rows = weight + expert * expert_stride + channel.to(tl.int64) * weight_stride
    scale_row = block_row(expert, channel, HALVES * width, BLOCK_ROWS)
    if CODES is None:
        if described is None:
            y = multiply(a + source * a_stride, real, weight_rows, None, depth, DEPTH, WHOLE_STEPS, SPLIT)
        else:
            y = multiply_described(
                a + source * a_stride, real, described, expert.to(tl.int32), first_column, depth,
                COLUMNS, DEPTH, WHOLE_STEPS,
            )  # fmt: skip
        if a_scales is not None:
            y *= tl.load(a_scales + source, mask=real, other=0.0)[:, None]
    else:
        y = multiply_codes(
            a + source * a_stride, real, a_scales, source, weight_rows, None, block_scales, zeros, scale_row, depth,
            CODES, SCALES, BLOCK, DEPTH, WHOLE_STEPS, SPLIT,
        )  # fmt: skip

    if scales is not None:
        y *= tl.load(scales + scale_row)[None, :]
    if weigh_input is not None:
        y *= tl.load(weigh_input + pair, mask=real, other=0.0)[:, None]
    if bias is not None:
        biases = tl.load(bias + expert * HALVES * width + channel)[None, :]
        y += tl.where(tl.program_id(1) == 0, biases, 0.0) if SPLIT else biases
    if ACTIVATION is not None:
        y = _activate(y, limit, alpha, ACTIVATION, GATED)
    if weigh_output is not None:
        y *= tl.load(weigh_output + pair, mask=real, other=0.0)[:, None]
    if SPLIT:
        pair += tl.program_id(1) * rows
    target = tl.multiple_of(first_column, WIDTH) + tl.arange(0, WIDTH)[None, :]
    tl.store(
        out + pair.to(tl.int64)[:, None] * width + target,
        y.to(out.dtype.element_ty),
        mask=real[:, None] & (target < width),
    )


@triton.jit(do_not_specialize=["rows", "usual_splits"])
def _sum_splits(
    parts: Pointer,
    out: Pointer,
    rows: Scalar,
    usual_splits: Scalar,
    width: Scalar,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    written = (split < usual_splits) & (column < width)[None, :]
    total = tl.sum(tl.load(parts + (split * rows + row) * width + column[None, :], mask=written, other=0.0), 0)
    tl.store(out + row * width + column, total.to(out.dtype.element_ty), mask=column < width)


def _count_splits(programs: int, depth: int, chip: Chip) -> int:
    """Too few programs leave most of the memory's bandwidth unused."""
    return max(1, min(chip.multiprocessors // programs, depth // _LEAST_SPLIT_DEPTH, _MOST_SPLITS))


def operand(gpu: Gpu, x: torch.Tensor, matrices: Matrix, pairs: Pairs | None = None, repeats: int = 1) -> Operand:
    """`x` as the product wants it. Each of its rows serves `repeats` pairs."""
    if not matrices.format.quantizes_inputs:
        return Operand(x, None, repeats)
    smooth = matrices.parts.get("smooth")
    if smooth is None and repeats > 1:  # one quantised row serves all of a token's experts
        pairs = None
    if matrices.format.activations == "fp8":
        return Operand(*quantize_runs(gpu, x, *(pairs or ())), repeats)
    if pairs is None:
        return Operand(*quantize(gpu, x, smooth), repeats)
    return Operand(*quantize(gpu, x, smooth, **pairs._asdict(), repeats=repeats), 1)


def gemm(
    gpu: Gpu,
    a: Operand,
    matrices: Matrix,
    tile: Tile,
    dtype: torch.dtype,
    groups: Sorted | Pairs | None = None,
    *,
    activation: Activation = Activation(),  # noqa: B008
    weigh_input: torch.Tensor | None = None,
    weigh_output: torch.Tensor | None = None,
) -> torch.Tensor:
    """One row per pair, in the pairs' own order. The rows of pairs that contribute nothing are left unwritten."""
    weight, *parts, constants = weights_of(matrices, tile)
    halves = 2 if activation.gated else 1
    rows, width, depth = len(a.values) * a.repeats, weight.shape[1] // halves, weight.shape[2]
    out = gpu.empty(rows, width, dtype=dtype)
    ids, expert_map, num_experts = groups if isinstance(groups, Pairs) else (None, None, 1)
    order, tiles, used = groups if isinstance(groups, Sorted) else (None, None, None)
    row_tiles = len(tiles) if tiles is not None else rows if ids is not None else cdiv(rows, tile.rows)
    programs = row_tiles * cdiv(width * halves, tile.columns)
    is_linear = groups is None and activation.kind is None
    splits = _count_splits(programs, a.values.shape[1], gpu.chip) if is_linear and tile.rows < _LEAST_TMA_ROWS else 1
    sums = gpu.empty(splits, rows, width, dtype=torch.float32) if splits > 1 else out
    described = None
    if tile.rows >= _LEAST_TMA_ROWS and gpu.chip.capability >= 90 and not constants["CODES"]:
        described = describe_weights(weight, halves, tile) if weight.dtype == a.values.dtype else None
    gpu.launch(
        _gemm, (programs, splits),
        a.values, a.scales, weight, described, *parts, weigh_input, weigh_output, sums,
        ids, expert_map, order, tiles, used, rows, row_tiles, a.repeats, num_experts, width, depth,
        a.values.stride(0), weight.stride(0), weight.stride(1), activation.limit, activation.alpha,
        ACTIVATION=activation.kind, GATED=activation.gated, ROWS=tile.rows, COLUMNS=tile.columns, SPLIT=splits > 1,
        **constants, **tile.options(gpu.chip, a.values.dtype),
    )  # fmt: skip
    if splits > 1:
        gpu.launch(
            _sum_splits, (rows, cdiv(width, 512)), sums, out, rows, splits, width,
            SPLITS=_MOST_SPLITS, COLUMNS=512, num_warps=4, maxnreg=128,
        )  # fmt: skip
    return out
