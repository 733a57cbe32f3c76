"""Whether two samples differ by more than rounding."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hal.core.spec import Spec
from hal.ops.registry import sample_of

# Largest error over the result's RMS. A wrong index or layout gives about 1; rounding stays well below these.
_TOLERANCES = {"float32": 2e-4, "float16": 1.5e-2, "bfloat16": 1e-1}
_QUANTIZED_INPUT_UNITS = 25.6  # as many rounding units as bfloat16 gets


def compare_samples(spec: Spec[Any], got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """How two results of `run_sample` differ by more than rounding, or None."""
    traits = spec.traits()
    tolerance = max(_TOLERANCES[str(traits.get(name) or "float32")] for name in ("dtype", "state_dtype"))
    sample = sample_of(spec)
    tolerance = max(tolerance, _QUANTIZED_INPUT_UNITS * sample.coarsest_format().rounding_unit) + sample.pool_step()
    for name, want in expected.items():
        found = got[name]
        if (found.shape, found.dtype) != (want.shape, want.dtype):
            return f"{name} is {found.dtype} {list(found.shape)}; expected {want.dtype} {list(want.shape)}"
        if want.numel():
            both_empty = (want == -math.inf) & (found == -math.inf)  # the log-sum-exp of no keys
            want, found = want.masked_fill(both_empty, 0), found.masked_fill(both_empty, 0)
            size = want.double().abs() + want.double().square().mean().sqrt() + 1e-30
            error = float(((found.double() - want.double()).abs() / size).max())
            if not want.is_floating_point() and error:
                return f"{name} is {found.tolist()}; expected {want.tolist()}"
            if not error <= tolerance:
                return f"{name} is off by {error:.3g} of its size; allowed: {tolerance:g}"
    return None
