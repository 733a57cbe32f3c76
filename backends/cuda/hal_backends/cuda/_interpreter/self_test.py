"""One small launch for each correction. They override private names, which a new Triton may stop calling."""

from collections.abc import Callable
from functools import cache, partial

import torch
import triton
import triton.language as tl

from .._kernels.common import Pointer, Scalar
from .builder import CheckedBuilder
from .executor import interpret
from .memory import KernelFault


@triton.jit
def _probe(x: Pointer, out: Pointer, count: Scalar, CASE: tl.constexpr) -> None:
    index = tl.arange(0, 16)
    values = tl.load(x + index)
    if CASE == "arithmetic":
        values = tl.where(values < values - values, values + values, values * values)
    elif CASE == "constant":
        values = tl.full((16,), 1.01171875, tl.bfloat16)
    elif CASE == "nearest":
        values = values.to(tl.bfloat16, fp_downcast_rounding="rtne")
    elif CASE == "extremes":
        values = tl.maximum(values, 1.0) + tl.minimum(values, 1.0)
    elif CASE == "dot":
        square = tl.broadcast_to(values[None, :], (16, 16))
        values = tl.max(tl.dot(square, square), 0)
    elif CASE == "e4m3":
        square = tl.broadcast_to(values[None, :], (16, 16)).to(tl.float8e4nv, bitcast=True)
        wide = tl.reshape(tl.join(square, square), (16, 32))
        values = tl.max(tl.dot(wide, tl.trans(wide)), 0)
    elif CASE == "loop":
        for _ in range(count):
            values += 1
    elif CASE == "histogram":
        values = tl.histogram(values, 16)
    elif CASE == "undefined":
        values = tl.load(x + index, mask=index < count)
    elif CASE == "scalar mask":
        values = tl.load(x + index, mask=(count * 1.0 > 0.0) & (index >= 0))
    elif CASE == "scalar zero":
        values += tl.load(x, mask=count < 0, other=0)
    elif CASE == "read":
        values = tl.load(x + index + 1)
    elif CASE == "write":
        tl.store(x + index - 1, values)
    elif CASE == "add":
        tl.atomic_add(x + count * 8, 1)
    elif CASE == "swap":
        tl.atomic_cas(x + count * 8, 0, 1)
    elif CASE == "in place" or CASE == "barrier":
        if CASE == "barrier":
            tl.debug_barrier()
        tl.store(x + 15 - index, values)
    tl.store(out + index, values.to(out.dtype.element_ty))


def _gives(case: str, x: torch.Tensor, expected: torch.Tensor, builder: type) -> bool:
    out = torch.zeros_like(expected)
    interpret(_probe, (1,), x, out, 2, CASE=case, builder=builder)
    return torch.allclose(out.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def _faults(case: str, words: str, programs: int, builder: type) -> bool:
    memory = torch.zeros(64, dtype=torch.int32)  # a stray access that is missed still lands inside this
    try:
        interpret(_probe, (programs,), memory[16:32], memory[48:], 2, CASE=case, builder=builder)
    except KernelFault as fault:
        return words in str(fault)
    return False


def _cases() -> dict[str, Callable[[type], bool]]:
    ints = torch.arange(-8, 8, dtype=torch.int32)
    whole, nan = ints.float(), torch.full((16,), float("nan"))
    ties = 1 + (ints + 8) * 2.0**-8
    halves = (whole / 2).bfloat16()
    ones = torch.ones(16)
    return {
        "float32 rounds to bfloat16": partial(_gives, "copy", ties, ties.bfloat16()),
        "explicit rounding": partial(_gives, "nearest", ties, ties.bfloat16()),
        "int8 converts to bfloat16": partial(_gives, "copy", ints.to(torch.int8), whole.bfloat16()),
        "bfloat16 arithmetic": partial(_gives, "arithmetic", halves, torch.where(halves < 0, 2 * halves, halves**2)),
        "bfloat16 constants": partial(_gives, "constant", whole, (ones * 1.01171875).bfloat16()),
        "bfloat16 products": partial(_gives, "dot", halves, halves.float() * halves.float().sum()),
        "int8 products": partial(_gives, "dot", (ints * 16).to(torch.int8), ints * 16 * -128),
        "e4m3 products": partial(_gives, "e4m3", whole.to(torch.float8_e4m3fn).view(torch.uint8), ones * 688),
        "TF32 drops bits": partial(_gives, "dot", ones + 2.0**-12, ones * 16),
        "extremes drop NaN": partial(_gives, "extremes", nan, ones * 2),
        "loops with run-time bounds": partial(_gives, "loop", ints, ints + 2),
        "histograms drop outliers": partial(_gives, "histogram", ints + 9, (ints > -8).int()),
        "masked lanes are undefined": partial(_gives, "undefined", whole, torch.where(ints < -6, whole, nan)),
        "scalar comparisons broadcast": partial(_gives, "scalar mask", ints, ints),
        "a masked scalar can be zero": partial(_gives, "scalar zero", ints, ints),
        "a barrier orders accesses": partial(_gives, "barrier", ints.clone(), ints),
        "reads are bounded": partial(_faults, "read", "reads out of bounds", 1),
        "writes are bounded": partial(_faults, "write", "writes out of bounds", 1),
        "atomic adds are bounded": partial(_faults, "add", "updates out of bounds", 1),
        "atomic swaps are bounded": partial(_faults, "swap", "updates out of bounds", 1),
        "races between programs": partial(_faults, "copy", "two programs", 2),
        "races within a program": partial(_faults, "in place", "no barrier", 1),
    }


@cache
def failed_self_tests(builder: type = CheckedBuilder) -> tuple[str, ...]:
    """The names of the corrections that do not hold. Empty means that interpreted results can be trusted."""
    failed = []
    for name, holds in _cases().items():
        try:
            if not holds(builder):
                failed.append(name)
        except Exception as error:
            failed.append(f"{name} ({error!r})")
    return tuple(failed)
