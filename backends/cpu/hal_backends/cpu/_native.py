"""Loads the build of the C++ kernels that suits this processor, and binds its entry points (see csrc/runtime.h)."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import NoReturn

import torch  # before the library, which then shares torch's OpenMP runtime and threads

from hal import BackendUnavailable, InvalidInput
from hal_backends.cpu._plans import BYTE_CODES

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
LONGEST = 2**31 - 1  # a batch's lengths are int32, so no wider window hides anything

Bind = Callable[[str, type[ctypes.Structure], int], Callable[..., int]]


class LibraryMissing(Exception):
    """The native kernels were not built, or do not load."""


@dataclass(frozen=True)
class Library:
    isa: str
    bind: Bind


def path_of(isa: str) -> Path:
    name = f"libhal_{isa}.so"
    if folder := os.environ.get("HAL_CPU_LIBRARY_DIR"):
        return Path(folder, name)
    # In an editable install the library is not beside this file.
    return Path(str(resources.files("hal_backends.cpu") / name))


def _open(path: Path) -> ctypes.CDLL:
    if not path.is_file():
        raise LibraryMissing(f"{path.name} was not built: install a C++ compiler, then reinstall hal-ops")
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise LibraryMissing(f"{path.name} does not load ({error}): reinstall hal-ops") from error


def runnable_isas() -> list[str]:
    """The instruction sets that were built and that this processor has, best first."""
    ask = _open(path_of("plain")).hal_runnable_isas
    ask.restype = ctypes.c_char_p
    return [isa for isa in ask().decode().split() if path_of(isa).is_file()]


def load(path: Path) -> Bind:
    handle = _open(path)

    def bind(name: str, plan: type[ctypes.Structure], arguments: int) -> Callable[..., int]:
        # Every argument is one 64-bit word, and ctypes converts an int to c_void_p twice as fast as to c_int64.
        return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(plan), *[ctypes.c_void_p] * arguments)((name, handle))

    return bind


@functools.cache
def library() -> Library:
    runnable = runnable_isas()
    isa = os.environ.get("HAL_CPU_ISA") or runnable[0]
    if isa not in runnable:
        raise BackendUnavailable(f"HAL_CPU_ISA is {isa!r}; this processor and build run: {', '.join(runnable)}")
    return Library(isa, load(path_of(isa)))


def entry(name: str, plan: ctypes.Structure, arguments: int) -> Callable[..., int]:
    """The entry point `name` with `plan` bound. It takes `arguments` more ints and returns a status for `check`."""
    return functools.partial(library().bind(name, type(plan), arguments), plan)


def check(status: int) -> None:
    if status:
        raise MemoryError("cpu: could not allocate scratch memory for a native kernel")


def stored_code(dtype: torch.dtype, cache_dtype: str | None) -> int:
    """Of a cache's elements."""
    return BYTE_CODES["e4m3"] if cache_dtype == "fp8" else DTYPE_CODES[torch.int8 if cache_dtype else dtype]


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with adjacent elements in its last dimension, as kernels expect; a copy only if it must be."""
    is_dense = tensor.ndim == 0 or tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    return tensor if is_dense else tensor.contiguous()


def rows_of(matrix: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    """A 2-D input as `dense_rows` gives it, with its address and row stride. Keep the tensor until the call is over."""
    stride, step = matrix.stride()
    if step != 1:
        matrix = matrix.contiguous()
        stride = matrix.shape[1]
    return matrix, matrix.data_ptr() or _refuse_hollow(), stride


def heads_of(x: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    """[T, heads, D] with adjacent elements, its address and its other strides. Keep it until the call is over."""
    token_stride, head_stride, step = x.stride()
    if step != 1:
        x = x.contiguous()
        token_stride, head_stride, _ = x.stride()
    return x, x.data_ptr(), token_stride, head_stride


def packed(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """An input made contiguous, with its address. Keep the tensor until the call is over."""
    tensor = tensor.contiguous()
    return tensor, tensor.data_ptr() or _refuse_hollow()


def _refuse_hollow() -> NoReturn:
    raise InvalidInput("an input has no memory behind it, as a fake or freed tensor has none; expected real data")
