"""Which modules a checkpoint stores in int8, from its `quantization_config`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

from hal.core.errors import InvalidInput
from hal.core.files import brief, explain
from hal.models._config import Fields

_MAX_PATTERNS = 1000


class NotCovered(Exception):
    """The checkpoint's weights are stored in a form that no op takes."""


class _Arguments(Fields):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    dynamic: bool | str | None = False

    def __str__(self) -> str:
        words = [] if self.symmetric else ["asymmetric"]
        return " ".join([*words, f"{'fp' if self.type == 'float' else self.type}{self.num_bits}", f"per {self.unit}"])

    @property
    def unit(self) -> str:
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def is_int8(self) -> bool:
        return (self.type, self.num_bits, self.symmetric) == ("int", 8, True)


class _Group(Fields):
    targets: list[str]
    format: str | None = None
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None


class _CompressedTensors(Fields):
    config_groups: dict[str, _Group]
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def stored_schemes(quantization: Mapping[str, Any]) -> Callable[[str], str | None]:
    """A function from a module's name to "w8a8", "w8a16" or None."""
    method = quantization.get("quant_method")
    if method != "compressed-tensors":
        raise NotCovered(f"weights quantised as {brief(method or quantization)}")
    try:
        layout = _CompressedTensors.model_validate(quantization)
    except ValidationError as error:
        raise InvalidInput(f"the config's quantization_config is not valid: {explain(error)}") from None
    for name in ("kv_cache_scheme", "transform_config"):
        if getattr(layout, name):
            raise NotCovered(f"a checkpoint with a {name}")
    # "dense" only records how many weights happen to be zero.
    if layout.sparsity_config and layout.sparsity_config.get("format") != "dense":
        raise NotCovered(f"weights stored as {brief(layout.sparsity_config.get('format'))}, by their sparsity_config")
    ignore = layout.ignore or []
    groups = [(group.targets, _scheme(group, layout.format)) for group in layout.config_groups.values()]
    patterns = sum(name.startswith("re:") for names in (ignore, *(targets for targets, _ in groups)) for name in names)
    if patterns + len(groups) > _MAX_PATTERNS:
        raise InvalidInput(f"the config's quantization_config has over {_MAX_PATTERNS} groups and patterns")
    if any("Embedding" in targets or any("embed_tokens" in name for name in targets) for targets, _ in groups):
        raise NotCovered("quantised embeddings")
    ignored = _matcher(ignore)
    # A group that names a module comes before one that takes every Linear.
    rules = [(_matcher(targets), scheme) for targets, scheme in groups]
    otherwise = next((scheme for targets, scheme in groups if "Linear" in targets), None)
    return lambda module: None if ignored(module) else next((s for names, s in rules if names(module)), otherwise)


def _scheme(group: _Group, default_format: str | None) -> str:
    weights, inputs = group.weights, group.input_activations
    if weights is None or group.output_activations:
        raise NotCovered("a checkpoint that quantises outputs, or activations alone")
    if not weights.is_int8 or weights.unit not in ("channel", "tensor"):
        raise NotCovered(f"weights quantised as {weights}")
    if inputs and not (inputs.is_int8 and inputs.dynamic is True and inputs.unit == "token"):
        raise NotCovered(f"activations quantised as {'dynamic' if inputs.dynamic else 'static'} {inputs}")
    stored_as = group.format or default_format
    if stored_as not in ("int-quantized", "naive-quantized", "pack-quantized"):
        raise NotCovered(f"the compressed-tensors format {brief(stored_as)}")
    return "w8a8" if inputs else "w8a16"


def _matcher(names: list[str]) -> Callable[[str], bool]:
    plain = set(names)
    patterns = [f"(?:{name[3:]})" for name in names if name.startswith("re:")]
    if not patterns:
        return plain.__contains__
    try:
        # pydantic's regex engine takes linear time, so no pattern in a downloaded config can hang the check.
        expression = SchemaValidator(core_schema.str_schema(pattern=f"^(?:{'|'.join(patterns)})"))
    except SchemaError:
        raise NotCovered(f"module patterns that are broken or look around, in {brief(patterns)}") from None
    return lambda module: module in plain or expression.isinstance_python(module)
