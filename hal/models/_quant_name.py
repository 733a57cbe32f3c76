"""A weight format with its choices, in one word: "int4-g32-zp-a8"."""

from __future__ import annotations

import re
from typing import Any

from hal import QuantSpec
from hal.core.files import brief
from hal.formats.registry import FORMATS

ACTIVATIONS = "a8"
_GROUP = re.compile(r"g([0-9]{1,9})")


def parse_quant(name: Any) -> Any:
    """Whatever is no string is left to pydantic."""
    if not isinstance(name, str):
        return name
    scheme, *choices = name.strip().lower().split("-")
    quant = QuantSpec(scheme=scheme)
    for choice in choices:
        if group := _GROUP.fullmatch(choice):
            quant = quant.model_copy(update={"group_size": int(group[1])})
        elif choice == "zp":
            quant = quant.model_copy(update={"zero_point": True})
        elif choice != ACTIVATIONS:
            raise ValueError(f"quant is {brief(name)}; expected a format and any of -g32, -zp and -a8")
        elif not (quant := with_activations(quant)).activations:
            raise ValueError(f"quant is {brief(name)}; {scheme} takes no -a8")
    return quant


def with_activations(quant: QuantSpec) -> QuantSpec:
    """With the 8-bit activations that the format takes, if it takes any."""
    kinds = FORMATS[quant.scheme].choices.get("activations")
    return quant.model_copy(update={"activations": kinds[0]}) if kinds else quant


def quant_name(quant: QuantSpec) -> str:
    choices = {f"g{quant.group_size}": quant.group_size, "zp": quant.zero_point, ACTIVATIONS: quant.activations}
    return "-".join([quant.scheme, *(choice for choice, made in choices.items() if made)])
