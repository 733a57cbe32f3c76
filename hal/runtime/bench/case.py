"""What is timed: an op's calls at a model's sizes, from the op's own description."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from hal.core.op import Op
from hal.core.spec import Spec
from hal.formats.quant import QuantSpec
from hal.ops.registry import definitions, sample_of
from hal.ops.sample import BatchSample, Shape, Step, Tensors
from hal.runtime.backend import Backend
from hal.runtime.samples.calls import sample_call, sample_weights

SHAPES = {
    shape.name: shape
    for shape in (
        Shape("qwen3-30b-a3b", hidden=2048, intermediate=768, experts=128, top_k=8, heads=32, kv_heads=4, head_dim=128),
        Shape(
            "granite-1b-a400m", hidden=1024, intermediate=512, experts=32, top_k=8, heads=16, kv_heads=8, head_dim=64
        ),
        Shape("tiny", hidden=128, intermediate=128, experts=8, top_k=2, heads=4, kv_heads=2, head_dim=64),
    )
}
_SMALLEST = Shape("smallest", hidden=16, intermediate=16, experts=2, top_k=1, heads=1, kv_heads=1, head_dim=16)


@dataclass(frozen=True)
class Options:
    model: str = "qwen3-30b-a3b"
    dtype: torch.dtype = torch.bfloat16
    tokens: tuple[int, ...] = (1, 8, 64, 512)
    quants: tuple[str | None, ...] = (None,)
    seconds: float = 1.0
    """How long each contender of a case is timed for."""
    baselines: bool = True

    @property
    def shape(self) -> Shape:
        return SHAPES[self.model]


@dataclass(frozen=True)
class Draw:
    """One round's arguments, with the bytes that any kernel must move for them and the operations that it must do."""

    arguments: tuple[Any, ...]
    bytes: int
    flops: int = 0
    operands: torch.dtype | None = None
    """What those operations multiply, if not the op's dtype."""


@dataclass(frozen=True)
class Case:
    op: Op[Any, Any]
    name: str
    draw: Callable[[], Draw]
    baselines: Mapping[str, Callable[..., Any]]
    """Each takes the op's arguments and returns what it returns."""
    comparable: Callable[[Any], torch.Tensor]
    """Turns a result, the op's or a baseline's, into one tensor whose rows can be compared."""


def layer_specs(op: str, options: Options) -> list[Spec[Any]]:
    """One for each weight format that makes a difference to the op."""
    sample_type = definitions()[op].sample_type
    return list(dict.fromkeys(sample_type.layer(options.shape, options.dtype, quant) for quant in options.quants))


def cases(op: str, backend: Backend, options: Options) -> Iterator[Case]:
    for spec in layer_specs(op, options):
        yield from cases_of(backend, spec, sample_of(spec).steps(options.shape, options.tokens))


def cases_of(backend: Backend, spec: Spec[Any], steps: Mapping[str, Step]) -> Iterator[Case]:
    weights, traits = sample_weights(spec, device=backend.device), spec.traits()
    op = backend.build(spec, **weights)
    precision = quant.name if (quant := _quant_of(spec)) else traits.get("dtype", "float32")
    for name, step in steps.items():
        yield _case(op, weights, f"{precision}, {name}", step)


def smallest_call(op: str, backend: Backend, options: Options) -> Callable[[], object]:
    """A call with next to no work in it, whose time is the overhead."""
    # A CPU works while the caller waits, so only there must the sizes be the very smallest.
    shape = _SMALLEST if backend.device.type == "cpu" else SHAPES["tiny"]
    spec = definitions()[op].sample_type.layer(shape, options.dtype, None)
    return sample_call(backend.build(spec, **sample_weights(spec, device=backend.device)), 1, context=1)


def _quant_of(spec: Spec[Any]) -> QuantSpec | None:
    return next(filter(None, (getattr(each, "quant", None) for each in (spec, *spec.parts().values()))), None)


def _case(op: Op[Any, Any], weights: Tensors, name: str, step: Step) -> Case:
    sample = sample_of(op.spec)
    # Where a device multiplies fp8, it does so at the rate of int8.
    operands = torch.int8 if sample.coarsest_format().quantizes_inputs else None

    def afresh() -> Draw:
        arguments = sample_call(op, step.tokens, sequences=step.sequences, context=step.context).args
        return Draw(arguments, *sample.cost(weights, arguments), operands)

    # Each round gets other rows, as their values may decide the work. A pool is too large for that.
    draw = cache(afresh) if isinstance(sample, BatchSample) else afresh
    return Case(op, name, draw, sample.baselines(op, weights, draw().arguments), sample.comparable)
