"""What a spec says about its matrices' format, and the traits and tensors that follow."""

from collections.abc import Mapping
from itertools import product
from typing import Any, Literal

import torch
from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from hal.core.errors import InvalidInput
from hal.core.spec import FLAG, Option, Weight
from hal.core.types import Model, Scalar
from hal.formats.activations import ROUNDINGS
from hal.formats.format import FLOAT, MatrixPart, WeightFormat, tensor_name
from hal.formats.registry import FORMATS

_ADDED: dict[Scalar, int] = {name: each.revision for name, each in FORMATS.items() if each.revision > 1}
_MOST_RANKS = 64  # that a message suggests
_GROUP_SIZES = (32, 64, 128)
QUANT_OPTIONS = {
    "quant": Option(None, (None, *FORMATS), added=_ADDED),
    "smooth": FLAG,
    "group_size": Option(None, (None, *_GROUP_SIZES), revision=2),
    "zero_point": Option(False, (False, True), revision=2),
    "activations": Option(None, (None, *ROUNDINGS), revision=2),
}
_CHOICES = ("group_size", "zero_point", "activations")
_WORDS: dict[str, tuple[str, Scalar]] = {
    **{f"g{size}": ("group_size", size) for size in _GROUP_SIZES},
    "zero": ("zero_point", True),
    **{name: ("activations", name) for name in ROUNDINGS},
}


class QuantSpec(Model):
    """The format of quantised weights. docs/quantisation.md describes each.

    Also given by name, with any choices after it: "w8a8", "mxfp4+int8" or "int4+g32+zero".
    """

    scheme: str
    smooth: bool = False
    """Smoothing vectors may be given. `build` sets this when it gets one."""
    group_size: int | None = None
    """For int4, how many inputs share a scale: 32, 64, or by default 128."""
    zero_point: bool = False
    """For int4: each group has a zero point of its own, in place of 8."""
    activations: Literal["int8", "fp8"] | None = None
    """What each product's inputs are quantised to. By default they keep the op's dtype."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        fields = {"scheme": value} if isinstance(value, str) else value
        if not isinstance(fields, dict) or not isinstance(name := fields.get("scheme"), str):
            return fields
        scheme, *words = name.split("+")
        fields = fields | {"scheme": scheme}
        for word in words:
            if word not in _WORDS:
                raise ValueError(f"quant is {name!r}; expected one of {', '.join(_WORDS)} after each +")
            field, choice = _WORDS[word]
            if fields.get(field) and fields[field] != choice:
                raise ValueError(f"quant is {name!r}, and {field} is already {fields[field]}; expected one value")
            fields[field] = choice
        named = FORMATS.get(scheme, FLOAT)
        if "group_size" in named.choices and fields.get("group_size") is None:
            fields["group_size"] = named.grids["scale"].columns
        return fields

    @model_validator(mode="after")
    def _check(self) -> "QuantSpec":
        if self.scheme not in FORMATS:
            raise ValueError(f"quant is {self.scheme!r}; expected one of {', '.join(FORMATS)}")
        if self.smooth and not self._smooths:
            expected = " or ".join(name for name, each in FORMATS.items() if "smooth" in each.grids)
            raise ValueError(f"smooth needs quantised activations; scheme is {self.scheme}, expected {expected}")
        for name in _CHOICES:
            value, taken = getattr(self, name), FORMATS[self.scheme].choices.get(name, ())
            if value != QUANT_OPTIONS[name].plain and value not in taken:
                expected = " or ".join(map(str, taken)) or f"no {name}"
                raise ValueError(f"{name} is {value}; {self.scheme} takes {expected}")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_choices(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Saved trial verdicts are keyed by a spec's dump, which must therefore not grow."""
        return {name: value for name, value in serialize(self).items() if value or name not in _CHOICES}

    @property
    def name(self) -> str:
        """The scheme and its choices, as `quant` takes them. Smoothing, which the tensors imply, is left out."""
        words = [word for word, (field, choice) in _WORDS.items() if getattr(self, field) == choice]
        return "+".join([self.scheme, *words])

    def check_shards(self, name: str, size: int, ranks: int) -> None:
        """Refuse to share a matrix's `size` inputs evenly among `ranks` if that would cut a block."""
        block = self._format.block("columns")
        if ranks > 1 and block > 1 and size % (ranks * block):
            working = [count for count in range(1, min(size, _MOST_RANKS) + 1) if size % (count * block) == 0] or [1]
            raise InvalidInput(
                f"tp_size is {ranks}, which cuts the {size} inputs of {name} inside {self.name}'s blocks of {block}; "
                f"expected a tp_size of {', '.join(map(str, working))}"
            )

    def finer(self) -> "QuantSpec":
        """The format that holds these weights exactly and can be cut or joined at any row. Most are their own."""
        return self.model_copy(update={"scheme": self._format.finer or self.scheme})

    @property
    def _format(self) -> WeightFormat:
        return FORMATS[self.scheme].variant(self)

    @property
    def _smooths(self) -> bool:
        return "smooth" in FORMATS[self.scheme].grids


def variants() -> list[QuantSpec]:
    """Every format, with every combination of its choices."""
    found = []
    for scheme, weight_format in FORMATS.items():
        plain = QuantSpec(scheme=scheme)
        values = [dict.fromkeys((getattr(plain, name), *weight_format.choices.get(name, ()))) for name in _CHOICES]
        found += [plain.model_copy(update=dict(zip(_CHOICES, chosen, strict=True))) for chosen in product(*values)]
    return found


def quant_traits(quant: QuantSpec | None) -> dict[str, Scalar]:
    if quant is None:
        return {name: option.plain for name, option in QUANT_OPTIONS.items()}
    return {name: getattr(quant, "scheme" if name == "quant" else name) for name in QUANT_OPTIONS}


def matrix_tensors(name: str, shape: tuple[int, ...], dtype: torch.dtype, quant: QuantSpec | None) -> dict[str, Weight]:
    """The tensors that store a [..., out, in] matrix."""
    weight_format = quant._format if quant else FLOAT
    packed = weight_format.grids["values"].columns or 1
    if shape[-1] % packed:
        raise InvalidInput(f"{name} has {shape[-1]} columns; {weight_format.name} expects a multiple of {packed}")
    tensors: dict[str, Weight] = {}
    for role, grid in weight_format.grids.items():
        if role == "smooth" and not (quant and quant.smooth):
            continue
        stored = grid.dtype if quant else dtype
        tensors[tensor_name(name, role)] = MatrixPart(
            grid.shape(shape),
            "matrix" if stored or grid.as_given else "vector",
            stored,
            required=role != "smooth",
            alias=grid.alias,
            format=weight_format,
            role=role,
            matrix=name,
            matrix_shape=shape,
        )
    return tensors


def implied_quant(quant: QuantSpec | None, arguments: Mapping[str, Any], *matrices: str) -> QuantSpec | None:
    if quant and quant._smooths and any(tensor_name(name, "smooth") in arguments for name in matrices):
        return quant.model_copy(update={"smooth": True})
    return quant
