"""Every tolerance of the suite, each with its reason."""

from typing import Any, NamedTuple

from hal.formats.activations import ROUNDINGS
from hal.formats.registry import FORMATS
from hal.ops.registry import sample_of


class Tolerance(NamedTuple):
    value: float
    reason: str


TOLERANCES = {
    "float32": Tolerance(2**-19, "Unit: 32 roundings, for long sums and fast exponentials. TF32 is 256 units."),
    "float16": Tolerance(2**-11, "Unit: one rounding to float16."),
    "bfloat16": Tolerance(2**-8, "Unit: one rounding to bfloat16."),
    "w8a8": Tolerance(
        FORMATS["w8a8"].rounding_unit, "Unit in any dtype: activations near a tie may land one int8 step apart."
    ),
    "fp8 activations": Tolerance(ROUNDINGS["fp8"].unit, "The same for e4m3. The sensitivity covers its wider steps."),
    "short chain": Tolerance(3.0, "Units per size of the result, for the linear, the norm, attention and QKV."),
    "long chain": Tolerance(4.0, "The same for experts, MoE, the delta net and latent ops, with up to ten stages."),
    "sensitivity": Tolerance(3.0, "Units per sensitivity: how far the reference moves when its inputs jitter."),
    "typical": Tolerance(0.3, "Share of the allowance that the RMS error may use, since rounding is seldom worst."),
    "repeated token": Tolerance(1.0, "Units per earlier copy of one token: within a chunk their roundings add up."),
    "underflow": Tolerance(2**-21, "Absolute, in float16 only: a few steps of its subnormal numbers."),
    "flush": Tolerance(1e-30, "Absolute: values near the end of float32's range may flush to zero."),
    "activation tail": Tolerance(0.25, "Added to the size for experts under 8 wide, where 1 + erf can cancel in all."),
    "angle": Tolerance(2**-22, "RoPE, in radians per position: the angle and its frequency are float32."),
    "routing weight": Tolerance(2e-4, "Relative: scores are float32, from fast exponentials. 16 bits do not pass."),
    "routing floor": Tolerance(1e-7, "Absolute, on routing weights: tiny scores may flush to zero."),
    "index score": Tolerance(4.0, "Units per size of its terms: each dot, weight and product rounds, and the sum."),
    "near-tie": Tolerance(2**-15, "Relative: scores this close may swap, as kernels pack ids into their low bits."),
}


def tolerance(name: str) -> float:
    return TOLERANCES[name].value


def unit_of(spec: Any) -> float:
    """The coarsest rounding that a stage of this op may apply."""
    dtypes = [value for trait, value in spec.traits().items() if trait.endswith("dtype") and value in TOLERANCES]
    return max(*map(tolerance, ("float32", *dtypes)), sample_of(spec).coarsest_format().rounding_unit)
