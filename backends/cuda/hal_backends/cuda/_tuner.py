"""Finds better tiles than the default by timing its neighbours, each as a graph from a cold cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any

import torch

import hal
from hal.testing import sample_call, sample_op

from . import _tuning
from ._gpu import Gpu
from ._tiles import FP8_INPUTS, FP8_RUN, Gemm, Problem, Tile, problem_key, shared_memory_bound

_ROUNDS = 15
_MOST_MOVES = 3
_WORTHWHILE = 0.98  # a smaller gain may be noise
_MOST_DECODED = 64  # sequences
_KEYS = 2048  # of each sequence

Call = Callable[[], Any]


def tune(backend: hal.Backend, gpu: Gpu, specs: Sequence[hal.Spec[Any]], token_counts: Sequence[int]) -> str:
    search = _Search(backend, gpu)
    done: set[Problem] = set()
    for spec in specs:
        if not isinstance(
            spec, hal.MoESpec | hal.LinearSpec | hal.QKVSpec | hal.AttentionSpec | hal.LatentAttentionSpec
        ):
            continue
        op = sample_op(backend, spec)
        for tokens in sorted(token_counts, reverse=True):  # of the calls that share a tile, the dearest decides
            for call in _calls(op, tokens):
                for problem in search.problems_of(call):
                    if problem not in done:
                        done.add(problem)
                        search.improve(problem, call)
        del op
        _tuning.save(gpu.chip, gpu.tuned)  # an interrupted run keeps what it has found
    changed = sum(problem_key(problem) in gpu.tuned for problem in done)
    return f"tuned {len(done)} tiles, of which {changed} override the default, in {_tuning.path_for(gpu.chip)}"


def _calls(op: Any, tokens: int) -> Iterator[Call]:
    """A prompt, and a decode step of as many tokens."""
    yield sample_call(op, tokens, context=max(_KEYS - tokens, 0))
    if 1 < tokens <= _MOST_DECODED:
        yield sample_call(op, 1, sequences=tokens, context=_KEYS - 1)


def neighbours(problem: Problem, tile: Tile) -> Iterator[Tile]:
    """The tiles one step away."""
    is_gemm = isinstance(problem, Gemm)
    choices = {
        "rows": (16, 32, 64, 128) if problem.rows else (),
        "columns": (16, 32, 64, 128, 256),
        "depth": _depths(problem) if isinstance(problem, Gemm) else (),
        "warps": (2, 4, 8),
        "stages": (2, 3, 4, 5, 6) if is_gemm else (1, 3, 5, 7),
    }
    for field, values in choices.items():
        now = getattr(tile, field)
        for value in [v for v in values if v < now][-1:] + [v for v in values if v > now][:1]:
            yield tile._replace(**{field: value})


def _depths(problem: Gemm) -> tuple[int, ...]:
    return (32, 64, FP8_RUN) if problem.quant == FP8_INPUTS else (32, 64, 128, 256, 512)


class _Search:
    def __init__(self, backend: hal.Backend, gpu: Gpu) -> None:
        self._backend, self._gpu, self._time = backend, gpu, gpu.stopwatch()

    def problems_of(self, call: Call) -> list[Problem]:
        asked = self._gpu.asked = list[Problem]()
        try:
            call()
        finally:
            self._gpu.asked = None
        return asked

    def improve(self, problem: Problem, call: Call) -> None:
        gpu, key = self._gpu, problem_key(problem)
        gpu.tuned.pop(key, None)
        default = best = gpu.tile(problem)
        expected = _first_tensor(call())
        times = {default: self._seconds(call)}
        try:
            for _ in range(_MOST_MOVES):
                for tile in neighbours(problem, best):
                    if tile not in times and shared_memory_bound(problem, tile) <= gpu.chip.shared_memory:
                        gpu.tuned[key] = tile
                        times[tile] = self._seconds(call) if _agrees(call, expected) else float("inf")
                fastest = min(times, key=times.__getitem__)
                if times[fastest] >= _WORTHWHILE * times[best]:
                    break
                best = fastest
        finally:
            gpu.tuned[key] = best
            if best == default:
                del gpu.tuned[key]

    def _seconds(self, call: Call) -> float:
        replay = self._backend.capture(call)
        return median(self._time(lambda: replay(None)) for _ in range(_ROUNDS))


def _agrees(call: Call, expected: torch.Tensor) -> bool:
    from triton.errors import TritonError

    try:
        found = _first_tensor(call())
    except TritonError:  # it does not compile, or does not fit
        return False
    return bool((found - expected).norm() <= 0.02 * expected.norm())


def _first_tensor(result: Any) -> torch.Tensor:
    return (result[0] if isinstance(result, tuple) else result).float()
