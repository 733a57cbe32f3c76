"""Which modules `accelerate(model, quant=...)` quantises."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from torch import nn

import hal
from hal.integrations.transformers._experts import Experts
from hal.integrations.transformers._linear import Linear
from hal.integrations.transformers._replacement import Replacement


def read_quant(quant: object) -> hal.QuantSpec | None:
    try:
        return None if quant is None else hal.QuantSpec.model_validate(quant)
    except ValidationError as error:
        raise hal.InvalidInput(f"quant is {quant!r}: {error.errors()[0]['msg']}") from None


def quantize(model: nn.Module, quant: hal.QuantSpec) -> None:
    sensitive = {inner for module in model.modules() for part in _sensitive(module) for inner in part.modules()}
    for module in model.modules():
        replacement = Replacement.of(module)
        if isinstance(replacement, Experts | Linear) and not replacement.tied and module not in sensitive:
            replacement.quantize(module, quant)


def _sensitive(module: Any) -> Iterator[nn.Module]:
    """The head, and the small projections that choose or gate: there rounding costs much and saves little."""
    if hasattr(module, "get_output_embeddings") and (head := module.get_output_embeddings()) is not None:
        yield head
    if replacement := Replacement.of(module):
        yield from replacement.gates(module)
    if type(module).__name__.endswith("Router"):
        yield module
    for experts in filter(Experts.recognises, module.children()):
        widths = (1, getattr(experts, "num_experts", 1))
        yield from (inner for inner in module.modules() if getattr(inner, "out_features", None) in widths)
