"""How an op describes its inputs, sizes and cost to the trial, the bench, tuners and conformance."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.core.random import Random
from hal.core.spec import SpecT, Weight
from hal.formats.format import FLOAT, MatrixPart, WeightFormat
from hal.ops.sample_sequences import Sequences

Tensors = dict[str, Tensor]
Run = Callable[[Tensors], Tensors]
Baselines = dict[str, Callable[..., Any]]

VOCABULARY = 97  # the length of an axis that a spec leaves open
FP8_NAN = 0x7F
_ALIGNMENT = 256
_STALE = 3


@dataclass(frozen=True)
class Shape:
    """The sizes of one model's layer. An op with sizes of its own looks them up by `name`."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    heads: int
    kv_heads: int
    head_dim: int


class Step(NamedTuple):
    """Each of `sequences` has `tokens` new tokens after `context` earlier ones."""

    tokens: int
    sequences: int = 1
    context: int = 0


class Cost(NamedTuple):
    """The bytes that any kernel must move for a call, and the operations that it must do."""

    bytes: int
    flops: int = 0


class Sample(Generic[SpecT]):
    """The calls of one spec. An op defines `inputs`, `layer` and `cost`; the rest suits one that maps rows to rows."""

    sources: ClassVar[tuple[str, ...]] = ("",)
    """The op's alternative sets of inputs, from the usual one to the one that leaves it least to work out."""
    widths: ClassVar[tuple[str, ...]] = ()
    """The fields that a trial may cut, to keep a real layer cheap."""
    graph_tokens: ClassVar[int] = 13
    """The most tokens that a trial replays."""

    def __init__(self, spec: SpecT, random: Random) -> None:
        self.spec, self.random = spec, random
        self.dtype: torch.dtype = getattr(torch, str(spec.traits().get("dtype", "float32")))

    def coarsest_format(self) -> WeightFormat:
        """Of the spec's weight formats, the one that lets a kernel round its inputs most."""
        formats = [weight.format for weight in self.spec.tensors().values() if isinstance(weight, MatrixPart)]
        return max(formats, key=lambda each: each.rounding_unit, default=FLOAT)

    def pool_step(self) -> float:
        """How far apart, over their size, right kernels may store a value that lies between two codes."""
        return 0.0

    def weight(self, name: str, weight: Weight) -> Tensor:
        """One of the spec's tensors, scaled so that activations stay near 1."""
        shape = [length or VOCABULARY for length in weight.shape]
        if isinstance(weight, MatrixPart):
            sample = partial(weight.format.sample, weight.role, columns=weight.matrix_shape[-1])
        elif weight.kind == "matrix":
            sample = partial(FLOAT.sample, "values", columns=shape[-1])
        else:
            return self.random.normal(*shape) / 4
        if weight.kind == "vector":
            return sample(self.random.normal(*shape))
        return self.random.matrix(shape, lambda noise: sample(noise).to(weight.dtype or self.dtype))

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        """A call's tensors, each with a row for each token."""
        raise NotImplementedError

    def rows(self, tokens: int, *shape: int, spread: float = 1.0) -> Tensor:
        return self.random.normal(tokens, *shape, dtype=self.dtype, spread=spread)

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        """The op's call on these inputs. `state` is the pool and the batch, for an op that takes them."""
        return partial(op, *inputs.values(), *state)

    def inputs_of(self, arguments: Mapping[str, Any]) -> Tensors:
        """The reverse of `bind`: the inputs of a model's call, from its arguments by name."""
        return {name: value for name, value in arguments.items() if isinstance(value, Tensor) and name != "out"}

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("out",)

    def call(self, op: Any, inputs: Tensors, *state: Any, **keywords: Any) -> Tensors:
        """The op's results by name."""
        results, names = self.bind(op, inputs, *state)(**keywords), self.result_names(inputs)
        tensors = results if len(names) > 1 and isinstance(results, tuple) else (results,)
        if len(tensors) != len(names) or not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError(f"the op returned {type(results).__name__}; expected the tensors ({', '.join(names)})")
        return dict(zip(names, tensors, strict=True))

    def trial_spec(self, is_claimed: Callable[[SpecT], bool]) -> SpecT:
        """The spec that a trial builds in place of this one."""
        return self.spec

    def narrowed(self, spec: SpecT, most_elements: int, is_claimed: Callable[[SpecT], bool]) -> SpecT:
        """`spec`, with its `widths` cut if its weights are larger than this and the kernel would still take it."""
        if (
            sum(math.prod(length or 1 for length in weight.shape) for weight in spec.tensors().values())
            <= most_elements
        ):
            return spec
        small = type(spec).model_validate(_narrowed(spec.model_dump(), self.widths))
        return small if is_claimed(small) else spec

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        """What a trial compares. `run` calls the op, eagerly, padded or from a graph, and answers on the CPU."""
        return run(self.inputs(tokens))

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> Any:
        """The spec that `hal bench` times for a model."""
        raise NotImplementedError

    def steps(self, shape: Shape, token_counts: Sequence[int]) -> dict[str, Step]:
        """The calls that `hal bench` times, by name."""
        return {f"T={tokens}": Step(tokens) for tokens in token_counts}

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        """Of a call with these positional arguments, which are all that `hal bench` passes."""
        raise NotImplementedError

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        """Plain torch forms. Each takes arguments like these, and returns what the op returns."""
        return {"torch": op._kernel.backend.with_kernel("portable").build(op.spec, **weights)}

    def comparable(self, result: Any) -> Tensor:
        """A result as one tensor whose rows are the same for every right kernel."""
        return result


class BatchSample(Sample[SpecT]):
    """For an op that takes a batch and a pool: a cache or a state, whose tensors are its attributes."""

    pool_name: ClassVar[str]
    stored: ClassVar[tuple[str, ...]] = ()
    """Inputs that go into the pool as they are. Their padding rows stay finite, or a stray store would go unseen."""

    @property
    def block_size(self) -> int | None:
        """None for a pool of state slots."""
        return None

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Deal the sequences their blocks or slots, out of `at_least`, and return the pool's contents."""
        raise NotImplementedError

    def fitted(self, inputs: Tensors, sequences: Sequences) -> Tensors:
        """The inputs, with those that depend on the sequences' lengths filled in. They may have padding rows."""
        return inputs

    def positions(self, tokens: int) -> Tensor | None:
        """None is each token's index in its sequence."""
        return None

    def written(self, name: str, sequences: Sequences) -> tuple[Tensor, ...]:
        """An index of what the step writes in one of the pool's tensors."""
        return sequences.written_blocks() if self.block_size else sequences.written_states()

    def decoded(self, pools: Tensors) -> Tensors:
        """The values that a pool's tensors stand for."""
        return pools

    def without_nan(self, pools: Tensors) -> Tensors:
        """The pool for a kernel that needs all slots finite. Not zeros, since a block keeps its last owner's rows."""
        if not self.block_size:
            return pools
        return {
            name: pool.masked_fill(pool == FP8_NAN if pool.dtype is torch.uint8 else pool.isnan(), _STALE)
            for name, pool in pools.items()
        }

    def new_pool(self, op: Any, entries: int) -> Any:
        """A pool laid out as the op wants it."""
        raise NotImplementedError

    def wrap(self, op: Any, tensors: Tensors) -> Any:
        """A pool over these tensors."""
        raise NotImplementedError

    def contents_of(self, arguments: Mapping[str, Any]) -> Tensors:
        """The reverse of `wrap`: the pool's tensors in a model's call."""
        names = self.pools(Sequences([1], [1], self.block_size))
        return {name: getattr(arguments[self.pool_name], name) for name in names}

    def stage(self, op: Any, sequences: Sequences, contents: Tensors) -> tuple[Any, Batch]:
        """The pool and the batch, on the op's device."""
        pool = self.new_pool(op, len(next(iter(contents.values()))))
        for name, values in contents.items():
            getattr(pool, name).copy_(values)
        return pool, sequences.create(op.device)


def _narrowed(fields: dict[str, Any], widths: Collection[str]) -> dict[str, Any]:
    """Cut the matrices' widths, keeping their alignment. Expert counts, heads and options stay."""
    narrowed = {name: _narrowed(value, widths) if isinstance(value, dict) else value for name, value in fields.items()}
    return narrowed | {
        name: min(fields[name], _ALIGNMENT + fields[name] % _ALIGNMENT) for name in widths if name in fields
    }
