"""The cases of an 8-bit KV cache, and how its rounding is judged."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hal.ops.registry import sample_of
from hal.ops.sample import FP8_NAN
from hal_conformance._checks.registry import Source, Variants
from hal_conformance._jobs import Tensors
from hal_conformance._scope import Scope

# The checks that run again on an 8-bit cache.
_REPEATED = {"unstored-rows", "mask-edges", "long-context", "strides", "padding", "batch-invariance", "high-blocks"}
_REPEATED |= {"graph-replay", "graph-trace", "far-blocks", "crossed-extremes", "unused-memory"}
_TIE_MARGIN = 2.0**-10  # of a step: many times what a float32 reciprocal is off by


def _cache_dtypes(scope: Scope) -> list[str]:
    return [name for name in scope.space.claimed["cache_dtype"] if name]


def in_each_cache(scope: Scope) -> Variants:
    """Each 8-bit cache in each layout, as far as the effort goes. The other options and the sizes take turns."""
    layouts, shapes = scope.space.options["cache_layout"], scope.suite.awkward
    count = len(layouts) if scope.is_thorough else 1 if scope.is_light else 2
    for turn, cache_dtype in enumerate(_cache_dtypes(scope)):
        for index in range(turn * count, turn * count + min(count, len(layouts))):
            layout = layouts[index % len(layouts)]
            wishes = {**scope.each_value[index % len(scope.each_value)], **shapes[index % len(shapes)]}
            needs = {"cache_dtype": cache_dtype, "cache_layout": layout}
            if (spec := scope.solve(wishes, needs, salt=index)) is not None:
                yield f"{cache_dtype},{layout}", spec, {}


def in_other_caches(scope: Scope, check: str, specs: Sequence[tuple[Any, dict[str, Any]]]) -> Variants:
    """A check's usual specs in turn, each with its cache changed."""
    is_brief = scope.is_light or scope.claims.composed or not scope.claims.native
    if check not in _REPEATED or not specs or (is_brief and check != "graph-replay"):
        return
    for index, cache_dtype in enumerate(_cache_dtypes(scope)):
        usual, extra = specs[(scope.turn + index) % len(specs)]
        spec = scope.solve(usual.traits() | {"capture": usual.capture}, {"cache_dtype": cache_dtype})
        if spec is not None and (not check.startswith("graph") or scope.graph_level(spec) == scope.graph_level(usual)):
            yield f"cache={cache_dtype}", spec, extra


def in_float_cache(source: Source) -> Source:
    """For checks that need a cache to hold just what they put there."""
    return lambda scope: (variant for variant in source(scope) if not variant[1].traits()["cache_dtype"])


def code_steps(spec: Any, name: str, values: Tensor) -> Tensor:
    """The distance from each of these keys or values to the next code above it in size."""
    if spec.traits()["cache_dtype"] == "int8":
        return (values.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-6).expand(values.shape)
    sample: Any = sample_of(spec)
    scale = sample.static_scale(f"{name}_scale").double()[:, None]
    # A decoded power of two may have been rounded to just below it.
    exponent = (values.abs() / scale * (1 + 2.0**-20)).clamp(2.0**-6, 448).log2().floor()
    return scale * (exponent - 3).exp2()


def clear_ties(spec: Any, inputs: Tensors, names: Iterable[str] = ("k", "v")) -> None:
    """Zero the keys and values that lie about midway between two codes, so that all right kernels store the same."""
    for name in names:
        values = inputs[name].double()
        steps = values.abs() / code_steps(spec, name, values)
        inputs[name].masked_fill_(torch.abs(steps.frac() - 0.5) < _TIE_MARGIN, 0)


def put_nan(pool: Tensor, places: Any) -> None:
    """int8 has no NaN, and gets it through its scales."""
    if pool.dtype is not torch.int8:
        pool[places] = FP8_NAN if pool.dtype is torch.uint8 else math.nan
