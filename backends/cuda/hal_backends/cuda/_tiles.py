"""Tile sizes, as plain functions of the shape and the architecture. A tuning file overrides them by problem."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # bytes that one program may use


A100 = Chip("NVIDIA A100", 80, 108, 163 * 1024)
H100 = Chip("NVIDIA H100", 90, 132, 227 * 1024)
B200 = Chip("NVIDIA B200", 100, 148, 227 * 1024)
RESIDENT = 3  # programs with 16-row tiles on one multiprocessor: some stream while another starts or ends
CHIPS = {"a100": A100, "h100": H100, "b200": B200}

CODED = ("e4m3", "e2m1", "uint4")  # the codes that need more than a cast
FP8_INPUTS = "fp8_inputs"  # as a problem's `quant`: e4m3 on both sides
FP8_RUN = 128  # inputs that share a scale there


class Tile(NamedTuple):
    rows: int
    columns: int  # of weights or of keys
    depth: int  # of one step along the summed axis; the padded head size in attention
    warps: int
    stages: int

    def options(self, chip: Chip, dtype: torch.dtype) -> dict[str, int]:
        """For the compiler. Left to guess how many registers it may use, ptxas often spills a few."""
        # Sparing registers for more programs pays only where shared memory holds them too.
        resident = RESIDENT if self.rows == 16 and dtype != torch.float32 and chip.shared_memory > 200_000 else 1
        registers = min(255, 256 // (self.warps * resident) * 8)
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}


class Gemm(NamedTuple):
    """A matrix product, grouped or not."""

    dtype: torch.dtype
    quant: str | None  # "w8a8", "w8a16", one of CODED, or FP8_INPUTS
    experts: int
    columns: int
    depth: int
    rows: int  # per expert on average, rounded up to a power of two; 0 on the path that does not sort


class Attention(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    decode: bool
    rows: int  # query rows that share a KV head in one sequence, rounded up to a power of two
    cache: str | None = None  # "e4m3" or "int8"
    is_plain: bool = False  # no window, chunk or softcap takes registers; it steers the default tile alone


class Latent(NamedTuple):
    """Latent attention in the absorbed form."""

    dtype: torch.dtype
    latent_dim: int
    rotary_dim: int
    rows: int  # (token, head) pairs that see the same keys, rounded up to a power of two, and at most 64
    sparse: bool
    cache: str | None


Problem = Gemm | Attention | Latent


# Triton's own two helpers are constexpr functions, which cost microseconds per call on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


@lru_cache(maxsize=4096)
def problem_key(problem: Problem) -> str:
    """The name of a problem in a tuning file."""
    fields = (
        f"{name}={str(value).removeprefix('torch.')}"
        for name, value in problem._asdict().items()
        if (name, value) not in problem._field_defaults.items()  # so that a new field leaves the old names alone
        and name != "is_plain"
    )
    return " ".join([type(problem).__name__.lower(), *fields])


@lru_cache(maxsize=4096)
def default_tile(problem: Problem, chip: Chip) -> Tile:
    if isinstance(problem, Gemm):
        tile = _gemm_tile(problem, chip)
    else:
        tile = _latent_tile(problem, chip) if isinstance(problem, Latent) else _attention_tile(problem, chip)
    while tile.stages > 1 and shared_memory_bound(problem, tile) > chip.shared_memory:
        tile = tile._replace(stages=tile.stages - 1)
    return tile


def shared_memory_bound(problem: Problem, tile: Tile) -> int:
    """About what the pipeline's buffers take, erring upward. The compile tests check the real figure."""
    size = problem.dtype.itemsize
    if isinstance(problem, Attention):
        buffers = (tile.stages + 1) // 2  # a key's address comes from the block table, whose load takes the other half
        return (tile.rows + 2 * tile.columns * buffers) * tile.depth * size + 2048
    if isinstance(problem, Latent):
        loads = 3 if problem.sparse else 2  # in a chain: the index, the block table and the row share the stages
        buffers = 1 + (tile.stages - 1) // loads
        rows = (tile.rows + tile.columns * buffers) * (tile.depth + power_of_two(problem.rotary_dim))
        return (rows + tile.rows * tile.columns) * size + 2048
    if problem.quant in CODED:
        code_bytes = 1 if problem.quant == "e4m3" else 0.5
        step = tile.rows * size + tile.columns * (code_bytes + 1 / 8)  # with the scales and zero points
        return int(step * tile.stages * tile.depth) + 2048
    if problem.quant == FP8_INPUTS:
        return (tile.rows + tile.columns) * (tile.depth + 4) * tile.stages + 2048
    row_bytes, column_bytes = (1 if problem.quant == "w8a8" else size), (1 if problem.quant else size)
    widened = tile.columns * size if problem.quant == "w8a16" else 0
    return ((tile.rows * row_bytes + tile.columns * column_bytes) * tile.stages + widened) * tile.depth + 2048


def _gemm_tile(problem: Gemm, chip: Chip) -> Tile:
    if problem.dtype == torch.float32 and problem.quant not in ("w8a8", FP8_INPUTS):
        # FMA units: both operands pass through registers.
        return Tile(16, 64, 32, 4, 3) if problem.rows <= 16 else Tile(64, 64, 16, 8, 3)
    if problem.quant in (*CODED, FP8_INPUTS):
        return _coded_gemm_tile(problem, chip)
    depth = 128 if problem.quant == "w8a8" else 64  # 128 bytes, the widest shared-memory swizzle
    if problem.rows <= 8 or (problem.experts == 1 and problem.rows <= 16):
        # Bound by memory: what counts is bytes in flight on every multiprocessor.
        narrow = problem.experts * cdiv(problem.columns, 64) < chip.multiprocessors
        return Tile(16, 32 if narrow else 64, 256 if problem.quant else 128, 4, 4)
    if _fits_32_rows(problem):
        return Tile(32, 64, 2 * depth, 4, 4)
    programs = problem.experts * cdiv(problem.rows, 128) * cdiv(problem.columns, 256)
    if problem.rows <= 64 or programs < chip.multiprocessors // 2:
        return Tile(64, 128, depth, 4, 4)
    if problem.quant == "w8a8" and chip.capability != 90:
        return Tile(128, 128, 64, 8, 5)  # int8 passes through registers here, and a deeper step spills them
    if multiplies_from_shared_memory(chip) and problem.quant != "w8a16":
        return Tile(128, 256, depth, 8, 4)
    return Tile(128, 128, depth, 8, 3)


def _fits_32_rows(problem: Gemm) -> bool:
    """An expert with more rows than its tile reads its weights again, so a tile has room for twice the average."""
    return problem.rows <= (32 if problem.experts == 1 else 16)


def _coded_gemm_tile(problem: Gemm, chip: Chip) -> Tile:
    if problem.rows <= 8 or (problem.experts == 1 and problem.rows <= 16):
        return Tile(16, 64, 128, 4, 5)  # a step lies within one block of most formats, whose scales then go on the sums
    if _fits_32_rows(problem):
        return Tile(32, 64, 128, 4, 4)
    depth = FP8_RUN if problem.quant == FP8_INPUTS else 64
    programs = problem.experts * cdiv(problem.rows, 128) * cdiv(problem.columns, 128)
    if problem.rows <= 64 or programs < chip.multiprocessors // 2:
        return Tile(64, 64, depth, 4, 4)
    if problem.quant == FP8_INPUTS:  # with more threads than rows, each would fetch its rows' scales one by one
        return Tile(128 if multiplies_from_shared_memory(chip) else 64, 64, depth, 4, 3)
    return Tile(128, 128, depth, 8, 3)


def _attention_tile(problem: Attention, chip: Chip) -> Tile:
    depth = max(16, power_of_two(problem.head_dim))
    if depth > 256:
        if problem.dtype == torch.float32:
            return Tile(16, 16, depth, 8, 1)
        return Tile(16 if problem.decode or problem.rows <= 16 else 32, 16, depth, 8, 3)
    if problem.dtype == torch.float32:
        return Tile(16, 32 if depth <= 64 else 16, depth, 4 if depth <= 64 else 8, 2)
    if problem.decode or problem.rows <= 16:
        keys = 64 if depth <= 128 else 32
        # int8 rows are scaled in float32, which takes twice the registers.
        return Tile(16, keys // 2 if problem.cache == "int8" else keys, depth, 4, 5)
    if chip.capability == 90 and problem.head_dim == 128 and problem.is_plain and not problem.cache:
        return Tile(128, 128, depth, 8, 3)
    if chip.capability == 100 and depth == 256 and problem.cache == "int8":
        return Tile(128, 16, depth, 8, 5)  # 32 keys, scaled in float32, spill
    if multiplies_from_shared_memory(chip):
        return Tile(128, 64 if depth <= 128 else 32, depth, 8, 5)
    return Tile(128 if depth <= 128 else 64, 64 if depth <= 64 else 32, depth, 8, 5)


def _latent_tile(problem: Latent, chip: Chip) -> Tile:
    depth = max(16, power_of_two(problem.latent_dim))
    if problem.dtype == torch.float32:
        return Tile(16, 16, depth, 8, 1)
    # The sums of 64 rows of 512 take half of the registers, and leave room for 32 keys at a time.
    rows = min(max(16, problem.rows), 64 if multiplies_from_shared_memory(chip) else 32)
    keys = 64 if rows < 64 and multiplies_from_shared_memory(chip) and not problem.cache else 32
    if problem.cache == "int8":  # its rows are scaled in float32
        rows, keys = min(rows, 32), 16
    return Tile(rows, keys, depth, 4 if rows == 16 and not problem.cache else 8, 7 if problem.sparse else 5)


def multiplies_from_shared_memory(chip: Chip) -> bool:
    """wgmma and tcgen05 do, which leaves the registers to larger accumulators. Consumer Blackwell has neither."""
    return 90 <= chip.capability < 120
