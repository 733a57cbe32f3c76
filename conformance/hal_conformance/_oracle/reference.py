"""What a job's calls should return, and how far rounding can move that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import hal
from hal.ops.registry import sample_of
from hal_conformance._jobs import Build, Call, Tensors
from hal_conformance._oracle.compare import Expected
from hal_conformance._suite import suite_of

_JITTER = 2.0**-9
# About a fifth of a step, for a row whose largest element is four times its median.
_INT8_JITTER = 0.006


def expect(calls: list[Call]) -> dict[Call, Expected]:
    calls = [call for call in calls if call.mode in ("eager", "replay")]
    return {call: Expected(values) for call, values in _run(calls, lambda name, tensor: tensor).items()}


def measure_sensitivity(wanted: list[Call], expected: dict[Call, Expected], rounds: int) -> None:
    """Run the reference again on jittered inputs and weights."""
    followers = [*list(expected)[1:], None]
    calls = [c for c, after in zip(expected, followers, strict=True) if c in wanted or (after and after.chained)]
    generator = torch.Generator().manual_seed(0)
    quantises = all(sample_of(call.build.spec).coarsest_format().quantizes_inputs for call in calls)
    exact_names = {name for call in calls for name in suite_of(call.build.spec.op).exact}

    def jitter(name: str, tensor: Tensor) -> Tensor:
        """Each element alone, as rounding an input does, and each row together, as rounding a dot product does."""
        if name in exact_names:
            return tensor
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            noise += torch.randn((*tensor.shape[:-1], 1), generator=generator)
        moved = noise.mul_(_JITTER).add_(1).mul_(tensor)
        if name == "x" and quantises:  # a small activation can land a whole int8 step away too
            typical = tensor.abs().median(-1, keepdim=True).values
            moved += torch.randn(tensor.shape, generator=generator) * typical * _INT8_JITTER
        return moved

    samples = [_run(calls, jitter) for _ in range(rounds)]
    for call in calls:
        for name, exact in expected[call].values.items():
            moves = torch.stack([sample[call][name].double() - exact for sample in samples])
            expected[call].sensitivity[name] = moves.square().mean(0).sqrt() / _JITTER


def _run(calls: list[Call], change: Callable[[str, Tensor], Tensor]) -> dict[Call, Tensors]:
    def widen(tensors: Mapping[str, Tensor]) -> Tensors:
        return {name: change(name, t.float()) if t.is_floating_point() else t for name, t in tensors.items()}

    ops: dict[Build, Any] = {}
    found: dict[Call, Tensors] = {}
    before: Tensors = {}
    for call in calls:
        build = call.build
        if build not in ops:
            ops[build] = suite_of(build.spec.op).build_reference(_in_float32(build.spec), widen(build.weights))
        inputs, pools = widen(call.inputs), widen(call.pools)
        if call.chained:
            inputs, pools = (widen({name: before[name] for name in names}) for names in (call.chained, call.pools))
        pools = {name: pool.clone() for name, pool in pools.items()}
        sample: Any = sample_of(_in_float32(build.spec))
        state = (sample.wrap(ops[build], pools), call.sequences.create()) if call.sequences else ()
        before = found[call] = sample.call(ops[build], inputs, *state) | pools
    return found


def _in_float32(spec: Any) -> Any:
    """The reference computes in float64 and rounds to the spec's dtype, which must not be the 16-bit one."""
    fields = dict(spec)
    changes: dict[str, Any] = {name: _in_float32(part) for name, part in fields.items() if isinstance(part, hal.Spec)}
    changes |= {name: torch.float32 for name, value in fields.items() if value in (torch.float16, torch.bfloat16)}
    return spec.replace(max_tokens=None, capture=False, **changes)
