"""What the engine asks of an op. Each file in ops/ answers for one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

import hal
from hal_conformance._oracle.compare import Comparer

if TYPE_CHECKING:
    from hal_conformance._checks.registry import Check, Variants
    from hal_conformance._draw import Draw
    from hal_conformance._jobs import Build, Call, Sequences, Tensors
    from hal_conformance._picker import Picker
    from hal_conformance._scope import Scope
    from hal_conformance._worker.memory import Guarded

GROUP = "hal.conformance"
Shapes = Sequence[Mapping[str, Any]]
Bend = Callable[["Call"], object]
Extremes = dict[str, dict[str, Bend]]

_found: dict[str, Suite] = {}


class Suite(Comparer):
    """One op's specs, inputs, judging and own checks. It needs `awkward` and `make_spec`; the rest has defaults."""

    checks: ClassVar[Sequence[list[Check]]] = ()
    """Those beside the generic checks. One with the name of a generic check takes its place."""
    awkward: ClassVar[Shapes]
    """Sizes on, just past and far from the usual tile sizes: at least two sets, the cheapest first."""
    lopsided: ClassVar[Shapes] = ()
    """Real models' largest sizes, each beside small ones so that it stays cheap."""
    models: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Real models' widths, by name."""
    main_option: ClassVar[str] = "quant"
    """The option whose every value meets each lopsided shape."""
    numbers: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """The values to try for each option that takes any number."""
    constants: ClassVar[Mapping[str, tuple[Any, Any]]] = {}
    """Two values for each field that no limit names, as `make_spec` calls it."""
    parts: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The ops whose native limits a composed kernel's cases keep to, each with the traits that are not the part's."""
    single_rank: ClassVar[Mapping[str, Any]] = {}
    """The traits that `build` sets from process groups, as they are with none."""
    apart: ClassVar[tuple[str, ...]] = ()
    """Options whose values after revision 1 have cases of their own, and stay out of the other options' product."""

    def make_spec(self, pick: Picker) -> Any:
        """A spec that the kernel claims, as near to the wishes as it can be."""
        raise NotImplementedError

    def more_variants(self, scope: Scope, check: str, specs: Sequence[tuple[Any, dict[str, Any]]]) -> Variants:
        """A check's cases for the values that are kept apart, given the spec and extras of each of its usual ones."""
        return iter(())

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        """The other traits that make this value reachable."""
        return {}

    def shaping_traits(self, spec: Any) -> set[str]:
        """With one of these changed, a call's tensors have other shapes or dtypes."""
        return {"dtype", *spec.sizes}

    def entry_elements(self, spec: Any) -> int:
        """The size of one block or state slot."""
        return 0

    def adjust_weights(self, draw: Draw) -> None:
        """Vary `draw.weights` in ways that the op's sample does not."""

    def inputs(self, draw: Draw, tokens: int, source: str) -> Tensors:
        return draw.sample.inputs(tokens, source)

    def pools(self, draw: Draw, sequences: Sequences, at_least: int) -> Tensors:
        return draw.sample.pools(sequences, at_least)

    def extremes(self, draw: Draw) -> Extremes:
        """For each thing that can be extreme, the ways to make it so, by label. Any two things must go together.

        It may change `draw.weights`. By default each float input is zero, negative or small.
        """
        names = [name for name, value in self.inputs(draw, 1, "").items() if value.is_floating_point()]
        return {
            name: {
                "of zero": partial(change_input, name, lambda value: value * 0),
                "negative": partial(change_input, name, lambda value: -value.abs()),
                "small": partial(change_input, name, lambda value: value / 64),
            }
            for name in names
        }

    def poison(self, draw: Draw, call: Call) -> None:
        """Put NaN wherever else in `call.pools` no token looks. By default that is the state slots of no sequence."""
        assert call.sequences
        for name, pool in call.pools.items():
            if call.sequences.state_slots and pool.is_floating_point():
                used = {*call.sequences.state_slots, *draw.sample.written(name, call.sequences)[0].tolist()}
                pool[[slot for slot in range(len(pool)) if slot not in used]] = math.nan

    def skew(self, call: Call) -> None:
        """Bend a call's data in whatever way would most change what a careless kernel launches."""

    def lay_out_pool(self, call: Call, device: Any) -> tuple[Tensors, list[Guarded]] | None:
        """A pool whose tensors share memory. None gives each a buffer of its own, with the op's strides."""
        return None

    def build_of_rank(self, build: Build, rank: int) -> Build:
        """For an op whose checks run on several ranks."""
        raise NotImplementedError


def find_suite(op: str) -> Suite | None:
    """`SUITE` of ops/<op>.py, or for another package's op, what its entry point of that name gives."""
    if op not in _found:
        if op.isidentifier() and find_spec(module := f"hal_conformance.ops.{op}"):
            _found[op] = import_module(module).SUITE
        elif entries := list(metadata.entry_points(group=GROUP, name=op)):
            _found[op] = entries[0].load()
    return _found.get(op)


def suite_of(op: str) -> Suite:
    if (suite := find_suite(op)) is None:
        raise hal.InvalidInput(f"op {op!r} has no conformance suite; its package adds one as a {GROUP!r} entry point")
    return suite


def change_input(name: str, change: Callable[[Tensor], Tensor], call: Call) -> None:
    """A bend. A call without this input stays as it is."""
    if name in call.inputs:
        call.inputs[name] = change(call.inputs[name]).to(call.inputs[name].dtype)


def table(names: str, *rows: tuple[int, ...]) -> list[dict[str, Any]]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def named(names: str, rows: Mapping[str, tuple[int, ...]]) -> dict[str, dict[str, Any]]:
    return dict(zip(rows, table(names, *rows.values()), strict=True))
