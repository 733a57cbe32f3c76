"""RMSNorm."""

from functools import partial

import hal
from hal_conformance._checks.registry import Calls, Check, Variants, check, each
from hal_conformance._draw import Draw
from hal_conformance._picker import Picker
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, Suite, change_input, named, table
from hal_conformance.ops._matmuls import extreme_sizes, row_bends, scale_rows

_OWN: list[Check] = []


class NormSuite(Suite):
    checks = (_OWN,)
    awkward = table("size", (48,), (257,), (128,), (7,), (1032,), (2880,), (1,), (4096,), (8200,), (20000,))
    models = named("size", {"qwen3-30b": (2048,), "granite-1b": (1024,), "gpt-oss": (2880,), "deepseek-v3": (7168,)})
    numbers = {"offset": (0.0, 1.0, 0.5), "input_scale": (1.0, 0.22), "num_groups": (1, 3, 8)}
    constants = {"eps": (1e-6, 0.25)}

    def make_spec(self, pick: Picker) -> hal.NormSpec:
        options = pick.options("dtype", "offset", "gated", "input_scale")
        options |= pick.options("num_groups", *(("gate_activation", "gate_first") if options["gated"] else ()))
        size = pick.size("size", 48, lambda size: size % options["num_groups"] == 0)
        return hal.NormSpec(size=size, eps=pick.free("eps", 1e-6, 1e-5, 1e-2), **options)

    def extremes(self, draw: Draw) -> Extremes:
        extremes = {name: row_bends(name, extreme_sizes(draw)) for name in ("x", "residual")}
        if draw.spec.gated:
            # Only downwards: a huge row that is gated first has no room to grow in float16.
            extremes["gate"] = {"down to -150": partial(change_input, "gate", lambda gate: gate.minimum(50 * gate))}
        return extremes


SUITE = NormSuite()


@check(_OWN, each("dtype", "gate_activation", "gate_first", gated=True))
def magnitudes(draw: Draw) -> Calls:
    """Huge, tiny and all-zero rows side by side, with and without a residual, each judged on its own scale."""
    row_sizes = extreme_sizes(draw)
    label = f"rows of sizes {row_sizes}"
    for call in [*draw.calls(6, label), draw.call(6, label)]:
        for name in call.inputs.keys() & {"x", "residual"}:
            scale_rows(call, name, row_sizes)
        if "gate" in call.inputs:
            call.inputs["gate"][:, ::3] *= 50
        yield call


def _in_groups(scope: Scope) -> Variants:
    for groups in scope.space.options["num_groups"]:
        for name, spec, extra in each("dtype", needs={"num_groups": groups}, size=120)(scope) if groups > 1 else ():
            yield ",".join(filter(None, (str(groups), name))), spec, extra


@check(_OWN, _in_groups)
def uneven_groups(draw: Draw) -> Calls:
    """One group of a row is far larger than its neighbours, and one is zero."""
    for call in draw.calls(5, "the first group times 100 and the last times 0"):
        for name in call.inputs.keys() & {"x", "residual"}:
            groups = call.inputs[name].view(call.tokens, draw.spec.num_groups, -1)
            groups[:, 0] *= 100
            groups[1:, -1] = 0
        yield call


@check(_OWN, each("dtype", size=8192))
def norm_accumulation(draw: Draw) -> Calls:
    """One outlier holds half of a long row's sum of squares, so a 16-bit sum drops the other half."""
    for _ in range(2):
        call = draw.call(2, "an outlier in the first column")
        call.inputs["x"][:, 0] = draw.spec.size**0.5
        call.inputs["x"][1] = 1.25
        yield call


@check(_OWN, each(max_tokens=4))
def per_head(draw: Draw) -> Calls:
    """In [T, heads, size] only the first axis counts against max_tokens, so the kernel gets more rows than that."""
    call = draw.call(4, "5 heads")
    call.inputs = {name: draw.sample.rows(call.tokens, 5, draw.spec.size) for name in call.inputs}
    yield call
