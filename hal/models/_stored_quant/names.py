"""Which modules a config's lists name. Each library has its own rule."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from pydantic_core import SchemaError, SchemaValidator, core_schema

from hal.core.errors import InvalidInput
from hal.core.files import brief
from hal.models._stored_quant.storage import Aliases, NotCovered

Matcher = Callable[[Aliases], bool]
_MAX_PATTERNS = 1000
_PLAIN = re.compile(r"\w+(\.\w+)*")


def aliases(module: str, has_vision_tower: bool, published: Mapping[str, str] | None = None) -> Aliases:
    """For a module of the text model, as "layers.0.mlp". Wrappers with a vision tower nest it in two ways."""
    name = module if module == "lm_head" else f"model.{module}"
    names = [name, f"model.language_model.{module}", f"language_model.{name}"] if has_vision_tower else [name]
    for ours, theirs in (published or {}).items():
        names += [name.replace(ours, theirs) for name in names if ours in name]
    return tuple(names)


def lineage(names: Aliases) -> Iterator[str]:
    """Each name, and then those of the modules around it."""
    for name in names:
        while name:
            yield name
            name = name.rpartition(".")[0]


def is_routed_expert(names: Aliases) -> bool:
    return ".experts." in names[0] or names[0].endswith(("moe.input_linear", "moe.output_linear"))


def check_count(patterns: int) -> None:
    if patterns > _MAX_PATTERNS:
        raise InvalidInput(f"the config's quantization_config has over {_MAX_PATTERNS} groups and patterns")


def expressions(patterns: Sequence[str], then: str = "") -> Matcher:
    """Regular expressions that match from the start of a name."""
    if not patterns:
        return lambda names: False
    check_count(len(patterns))
    either = "|".join(f"(?:{pattern})" for pattern in patterns)
    try:
        # pydantic's regex engine takes linear time, so no pattern in a downloaded config can hang the check.
        expression = SchemaValidator(core_schema.str_schema(pattern=f"^(?:{either}){then}"))
    except SchemaError:
        raise NotCovered(f"module patterns that are broken or look around, in {brief(list(patterns))}") from None
    return lambda names: any(map(expression.isinstance_python, names))


def globs(entries: Sequence[str]) -> Matcher:
    """Shell patterns, for a module or one around it."""
    plain = {entry for entry in entries if _PLAIN.fullmatch(entry)}
    patterns = [re.escape(entry).replace(r"\*", ".*").replace(r"\?", ".") for entry in entries if entry not in plain]
    matches = expressions(patterns, r"(?:\.|$)")
    return lambda names: not plain.isdisjoint(lineage(names)) or matches(names)


def prefixes_and_suffixes(entries: Sequence[str]) -> Matcher:
    """transformers' rule: a name's last parts, or an expression for the module or one around it."""
    plain = {entry for entry in entries if _PLAIN.fullmatch(entry)}
    matches = expressions([entry.removesuffix(".") for entry in entries if entry not in plain], r"(?:\.|$)")

    def suffixes(names: Aliases) -> Iterator[str]:
        return (name.split(".", parts)[-1] for name in names for parts in range(name.count(".") + 1))

    return lambda names: not plain.isdisjoint((*lineage(names), *suffixes(names))) or matches(names)
