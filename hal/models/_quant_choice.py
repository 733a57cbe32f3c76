"""Which format each op runs in: the caller's, or else the one that holds what the checkpoint stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hal import QuantSpec
from hal.formats.registry import FORMATS
from hal.models._stored_quant import Storage
from hal.models._stored_quant.matrix import common_format
from hal.models._stored_quant.names import aliases
from hal.models._stored_quant.storage import CACHE_SCALES, FLOAT_ACTIVATIONS

ACTIVATIONS = "activations"  # as `quant`: keep the checkpoint's formats, and quantise their inputs


def with_activations(quant: QuantSpec) -> QuantSpec:
    """With the 8-bit activations that the format takes, if it takes any."""
    kinds = FORMATS[quant.scheme].choices.get("activations")
    return quant.model_copy(update={"activations": kinds[0]}) if kinds else quant


@dataclass
class QuantChoice:
    storage: Storage | None
    has_vision_tower: bool
    asked: QuantSpec | None
    quantize_activations: bool
    decoded: list[str] = field(default_factory=list)
    """The quantised modules that share an op with one of another format."""
    published: Mapping[str, str] = field(default_factory=dict)

    def of_layer_op(self, modules: list[str]) -> QuantSpec | None:
        return self.asked or self.stored(modules)

    def stored(self, modules: list[str]) -> QuantSpec | None:
        if self.storage is None:
            return None
        names = {module: aliases(module, self.has_vision_tower, self.published) for module in modules}
        layouts = {module: self.storage.layout_of(names[module]) for module in modules}
        quant = common_format(layout.quant if layout else None for layout in layouts.values())
        if quant is None:
            self.decoded += [module for module, layout in layouts.items() if layout]
        return with_activations(quant) if quant and self.quantize_activations else quant

    def notes(self, cache_dtype: str | None) -> list[str]:
        notes = list(self.storage.notes) if self.storage else []
        if self.asked or self.quantize_activations:
            notes = [note for note in notes if note != FLOAT_ACTIVATIONS]
        if cache_dtype == "fp8":
            notes = [note for note in notes if note != CACHE_SCALES]
        if self.decoded:
            others = f" and {len(self.decoded) - 1} more" if len(self.decoded) > 1 else ""
            notes.append(f"decoded to float, to share an op with a module of another format: {self.decoded[0]}{others}")
        return notes
