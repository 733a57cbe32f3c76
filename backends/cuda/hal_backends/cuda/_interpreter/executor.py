"""Runs one launch of a `triton.jit` function in the interpreter."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import core  # noqa: F401 (the interpreter patches the modules that it finds among our globals)
from triton.runtime import interpreter

from .._gpu import Gpu
from .builder import CheckedBuilder
from .memory import KernelFault, Monitor

GRID_LIMITS = (2**31 - 1, 65535, 65535)
_LOCK = threading.Lock()  # the interpreter works by patching triton.language


class InterpretedGpu(Gpu):
    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Dirty, as memory from a caching allocator is."""
        dirt = float("nan") if dtype.is_floating_point else torch.iinfo(dtype).max
        return torch.full(shape, dirt, dtype=dtype, device=self.device)

    def execute(self, kernel: Any, grid: tuple[int, ...], /, *args: Any, **options: Any) -> None:
        interpret(kernel, grid, *args, **options)


def interpret(
    kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, builder: type = CheckedBuilder, **options: Any
) -> None:
    """Like `kernel[grid](*args, **options)`, on CPU tensors. Raises `KernelFault` for what a GPU leaves undefined."""
    name = kernel.fn.__name__
    grid = (*map(int, grid), 1, 1)[:3]
    if not all(0 < size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise KernelFault(f"{name}: the grid {grid} is empty or exceeds {GRID_LIMITS}")
    options = {key: value for key, value in options.items() if key not in ("num_warps", "num_stages", "maxnreg")}
    arguments = inspect.signature(kernel.fn).bind(*args, **options).arguments
    monitor = Monitor(arguments)
    with _LOCK, _interpreting(builder) as active, np.errstate(all="ignore"):
        active.monitor = monitor
        active.set_grid_dim(*grid)
        converted = {param.name: _argument(param, arguments[param.name]) for param in kernel.params}
        body = _rewritten(kernel.fn)
        try:
            for program in itertools.product(*map(range, grid)):
                active.set_grid_idx(*program)
                monitor.next_program()
                body(**converted)
            monitor.check_races()
        except KernelFault as fault:
            raise KernelFault(f"{name}: {fault}") from fault


def _argument(param: Any, value: Any) -> Any:
    """Specialised as the compiler would: an integer 1 is a constant, and a float has 32 bits."""
    if param.is_constexpr:
        return value
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    if type(value) is int and value == 1 and not param.do_not_specialize:
        return value
    return interpreter._implicit_cvt(value)


@cache
def _rewritten(function: types.FunctionType) -> Callable[..., Any]:
    # The rewriter adds names to its function's globals, so it gets a copy.
    copy = types.FunctionType(function.__code__, dict(function.__globals__), function.__name__, function.__defaults__)
    copy.__annotations__ = function.__annotations__
    return interpreter.FunctionRewriter(copy).rewrite_ast()


def _call_device_function(function: triton.JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


@contextmanager
def _interpreting(builder: type) -> Iterator[Any]:
    active = interpreter.interpreter_builder
    patches = interpreter._patch_lang(_rewritten.__wrapped__)
    try:
        patches.set_attr(active, "__class__", builder)
        # These checks feed a device assertion that is off, and would take half of the time.
        patches.set_attr(active, "options", dataclasses.replace(active.options, sanitize_overflow=False))
        patches.set_attr(triton.JITFunction, "__call__", _call_device_function)
        # Triton 3.6 passes a one-element array to int(), which numpy 2.4 refuses.
        patches.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        yield active
    finally:
        patches.restore()
