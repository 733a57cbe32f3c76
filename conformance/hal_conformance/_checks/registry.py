"""How a check is declared."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._scope import Scope

Calls = Iterator[Call]
Make = Callable[[Draw], Iterable[Call]]
# A name for the variant, its spec, and whatever else the check needs to know.
Variants = Iterator[tuple[str, Any, dict[str, Any]]]
Source = Callable[[Scope], Variants]

# The planted faults are known to be caught with these turns. A later check's turn comes from its name.
_TURNS = """
    mask-edges long-context very-long-context extreme-scores value-accumulation score-accumulation shared-blocks
    unstored-rows positions then-attention chunk-edges negative-slots extreme-gates state-precision dead-ids
    skewed-routing routing-weights activation values edges large-edges switches token-counts strides padding
    interleaved batch-invariance refusals generated real-models graph-replay graph-trace high-blocks far-blocks
    far-rows far-experts many-rows magnitudes accumulation down-accumulation norm-accumulation per-head
    int8-full-scale int8-rounding int8-zeros int8-smoothing parallel routing-shapes extreme-logits ties
    negative-scores fine-bias fine-logits token-ids wide-logits wide-router-weight no-router-weight batch-kinds
    same-lengths neighbours one-strided threads one-large-size many-tokens very-many-tokens expert-loads
    many-sequences every-length split-keys far-positions small-weights
""".split()  # noqa: SIM905 (as a list it would take a line for each)


@dataclass(frozen=True)
class Check:
    name: str
    source: Source
    make: Make
    full: bool

    @property
    def turn(self) -> int:
        """Orders the checks, and rotates dtypes and free fields between them. Adding a check changes no other's."""
        return _TURNS.index(self.name) if self.name in _TURNS else len(_TURNS) + zlib.crc32(self.name.encode())


EVERY_OP: list[Check] = []
BATCHED: list[Check] = []  # for the ops that take a batch
UNBATCHED: list[Check] = []


def check(group: list[Check], source: Source, *, full: bool = False) -> Callable[[Make], Make]:
    """Add a check to a group, under its function's name."""

    def register(make: Make) -> Make:
        group.append(Check(make.__name__.replace("_", "-"), source, make, full))
        return make

    return register


def each(*options: str, needs: dict[str, Any] | None = None, **wishes: Any) -> Source:
    """A spec for each claimed combination of these options, as far as the effort goes."""

    def source(scope: Scope) -> Variants:
        for name, spec in scope.combinations(options, wishes, needs or {}):
            yield name, spec, {}

    return source


def varied(**wishes: Any) -> Source:
    """Small specs that between them have each option value, as far as the effort goes."""

    def source(scope: Scope) -> Variants:
        for name, spec in scope.varied(wishes):
            yield name, spec, {}

    return source


def unless_light(source: Source) -> Source:
    return lambda scope: iter(()) if scope.is_light else source(scope)


def if_thorough(source: Source) -> Source:
    return lambda scope: source(scope) if scope.is_thorough else iter(())


def if_thorough_or_full(source: Source) -> Source:
    return lambda scope: source(scope) if scope.is_thorough or scope.is_full else iter(())


def in_16_bits(source: Source) -> Source:
    """For inputs that would cost a float32 sum its own last bits."""
    return lambda scope: (variant for variant in source(scope) if variant[1].traits()["dtype"] != "float32")
