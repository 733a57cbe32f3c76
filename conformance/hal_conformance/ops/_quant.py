"""Choosing weight formats for cases. They are too many to cross with every option, so checks take them in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import hal
from hal.formats.format import tensor_name
from hal.formats.quant import QUANT_OPTIONS, quant_traits, variants
from hal.formats.registry import FORMATS
from hal.vendor import Matrix
from hal_conformance._checks.registry import Variants
from hal_conformance._draw import Draw
from hal_conformance._picker import Picker, Traits, first
from hal_conformance._scope import Scope

APART = tuple(prefix + name for prefix in ("", "shared_") for name in QUANT_OPTIONS)
COLUMNS = ("in_features", "hidden_size", "intermediate_size", "shared_size")
_LATER = [quant for quant in variants() if FORMATS[quant.scheme].revision > 1]
# The checks that run again in these formats. They set no weight by hand, and their extras suit any format.
_REPEATED = """
    strides padding token-counts switches batch-invariance graph-replay graph-trace magnitudes one-large-size
    many-tokens real-models dead-ids skewed-routing expert-loads threads crossed-extremes large-products far-rows
""".split()  # noqa: SIM905 (as a list it would take a line for each)
_LEAST_COLUMNS = 40  # so that a row has more than one of the smaller blocks


def pick_quant(pick: Picker, prefix: str = "") -> hal.QuantSpec | None:
    scheme = pick.option(f"{prefix}quant")
    if scheme is None:
        return None
    fields = {"smooth": "smooth" in FORMATS[scheme].grids and pick.option(f"{prefix}smooth")}
    for name, choices in FORMATS[scheme].choices.items():
        values = (getattr(hal.QuantSpec(scheme=scheme), name), *choices)
        wished = [value for value in values if value == pick.wishes.get(prefix + name)]
        fields[name] = first(value for value in (*wished, *values) if pick.space.admits(prefix + name, value))
    return hal.QuantSpec(scheme=scheme, **fields)


def pick_columns(pick: Picker, trait: str, default: int, *quants: hal.QuantSpec | None) -> int:
    """A number of inputs that fills whole bytes in these formats."""
    packed = [FORMATS[quant.scheme].grids["values"].columns or 1 for quant in quants if quant]
    return pick.size(trait, default, lambda size: all(size % codes == 0 for codes in packed))


def room_for_format(trait: str, value: Any) -> dict[str, Any]:
    """A format that has this choice."""
    prefix = "shared_" if trait.startswith("shared_") else ""
    name = trait.removeprefix(prefix)
    quant = next((quant for quant in _LATER if name in QUANT_OPTIONS and quant_traits(quant)[name] == value), None)
    return _traits(quant, prefix) if quant and value else {}


def claimed_formats(scope: Scope, prefix: str = "") -> list[hal.QuantSpec]:
    if f"{prefix}quant" not in scope.space.claimed:
        return []
    return [quant for quant in _LATER if all(scope.space.admits(*pair) for pair in _traits(quant, prefix).items())]


def covering(quants: Sequence[hal.QuantSpec], turn: int) -> list[hal.QuantSpec]:
    """Few of them, which have each scheme and each choice. Which ones they are moves with `turn`."""
    rest = [quants[(turn + index) % len(quants)] for index in range(len(quants))]
    missing, chosen = {pair for quant in rest for pair in quant_traits(quant).items()}, []
    while missing:
        chosen.append(max(rest, key=lambda quant: len(missing & quant_traits(quant).items())))
        missing -= quant_traits(chosen[-1]).items()
    return chosen


def some_formats(scope: Scope, quants: Sequence[hal.QuantSpec], count: int) -> list[hal.QuantSpec]:
    """All in the full tier. Otherwise `count` of them, far apart in the list, and other ones for each check and op."""
    if scope.is_full or count >= len(quants):
        return list(quants)
    start = 7 * scope.turn + len(scope.claims.op)
    return [quants[(start + index * len(quants) // count) % len(quants)] for index in range(count)]


def with_formats(scope: Scope, wishes: Traits, quant: hal.QuantSpec | None, shared: hal.QuantSpec | None) -> Any:
    needs = (_traits(quant) if quant else {}) | (_traits(shared, "shared_") if shared else {})
    return scope.solve({**wishes, "projected": False}, needs, salt=scope.turn)


def in_other_formats(scope: Scope, check: str, specs: Sequence[tuple[Any, dict[str, Any]]]) -> Variants:
    """A check's usual specs in turn, each with its format changed."""
    if check not in _REPEATED or not specs:
        return
    is_whole = scope.claims.native and not scope.claims.composed
    count = 0 if scope.is_light or not is_whole else 2 if scope.is_thorough else 1
    is_graph = check == "graph-replay"
    usual_formats = {getattr(spec, "experts", spec).quant for spec, _ in specs}
    others = [quant for quant in claimed_formats(scope) if quant not in usual_formats]
    for index, quant in enumerate(some_formats(scope, others, count or int(is_graph))):
        usual, extra = specs[(scope.turn + index) % len(specs)]
        wishes = usual.traits() | {"capture": usual.capture}
        wishes |= {name: max(wishes[name], _LEAST_COLUMNS) for name in COLUMNS if name in wishes}
        spec = with_formats(scope, wishes, quant, None)
        if spec is not None and (not check.startswith("graph") or scope.graph_level(spec) == scope.graph_level(usual)):
            yield f"in={quant.name}", spec, extra


def matrix_of(draw: Draw, name: str) -> Matrix:
    """Its parts are the draw's own tensors."""
    return Matrix(
        weight_format := draw.spec.tensors()[name].format,
        {role: draw.weights[key] for role in weight_format.grids if (key := tensor_name(name, role)) in draw.weights},
    )


def rescale(draw: Draw, name: str, exponent: int) -> None:
    """Multiply a matrix by 2^exponent, through whichever of its tensors has the range."""
    matrix = matrix_of(draw, name)
    role = next(role for role in ("global_scale", "scale", "values") if role in matrix.parts)
    tensor = matrix.parts[role]
    if matrix.format.scale_code == "e8m0":
        tensor.copy_(tensor.int() + exponent)
    elif matrix.format.grids[role].as_given:
        draw.weights[tensor_name(name, role)] = tensor.float() * 2.0**exponent
    else:
        tensor.mul_(2.0**exponent)


def _traits(quant: hal.QuantSpec, prefix: str = "") -> dict[str, Any]:
    traits = {prefix + name: value for name, value in quant_traits(quant).items()}
    return traits | ({"has_shared": True} if prefix else {})
