"""The merge of two parts of an attention."""

import math
from functools import partial

import torch

import hal
from hal_conformance._checks.registry import Calls, Check, check, each
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._picker import Picker
from hal_conformance._suite import Extremes, Suite, change_input, named, table
from hal_conformance.ops._log_sum_exp import LogSumExpComparer

_OWN: list[Check] = []
_SIZES = "num_heads value_dim"


class MergeSuite(LogSumExpComparer, Suite):
    checks = (_OWN,)
    awkward = table(_SIZES, (3, 32), (1, 7), (5, 72), (17, 128), (2, 513))
    lopsided = table(_SIZES, (128, 16), (1, 1056))
    models = named(_SIZES, {"deepseek-v3": (128, 128), "deepseek-v4": (64, 512)})
    main_option = "dtype"

    def make_spec(self, pick: Picker) -> hal.MergeSpec:
        return hal.MergeSpec(
            num_heads=pick.size("num_heads", 3), value_dim=pick.size("value_dim", 32), dtype=pick.option("dtype")
        )

    def extremes(self, draw: Draw) -> Extremes:
        def empty(part: str, call: Call) -> None:
            call.inputs[f"lse{part}"].view(-1)[::2] = -math.inf
            call.inputs[f"out{part}"].flatten(0, 1)[::2] = math.nan

        def large(call: Call) -> None:
            for name in ("out1", "out2"):
                call.inputs[name] *= 8000 if draw.dtype is torch.float16 else 1e12

        extremes: Extremes = {"outs": {"large": large}}
        for part in "12":
            extremes[f"part {part}"] = {
                "120 up": partial(change_input, f"lse{part}", lambda lse: lse + 120),
                "120 down": partial(change_input, f"lse{part}", lambda lse: lse - 120),
                "often empty": partial(empty, part),
            }
        return extremes


SUITE = MergeSuite()


@check(_OWN, each("dtype", num_heads=5))
def empty_parts(draw: Draw) -> Calls:
    """The first part, the second or both have no keys, and hold NaN or infinity."""
    for call in draw.calls(7, "empty parts"):
        for part, period, junk in (("1", 2, math.nan), ("2", 3, math.inf)):
            call.inputs[f"lse{part}"].view(-1)[::period] = -math.inf
            call.inputs[f"out{part}"].flatten(0, 1)[::period] = junk
        yield call


@check(_OWN, each("dtype", num_heads=5))
def extreme_parts(draw: Draw) -> Calls:
    """Log-sum-exps far above and below what an exponential can hold, close together and far apart."""
    for call in draw.calls(7, "log-sum-exps shifted by up to 120"):
        for name, shifts in (("lse1", [120.0, -120.0, 120.0, 0.0]), ("lse2", [120.0, -120.0, -120.0, 120.0])):
            lse = call.inputs[name].view(-1)
            lse += torch.tensor(shifts).repeat(len(lse))[: len(lse)]
        yield call
