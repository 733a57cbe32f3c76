"""How a checkpoint stores its matrices, from its `quantization_config`. Each spelling has a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from hal.core.errors import InvalidInput
from hal.core.files import brief, explain
from hal.models._family import Family
from hal.models._stored_quant import awq, compressed_tensors, deepseek, gpt_oss, gptq, modelopt
from hal.models._stored_quant.storage import NotCovered, Storage

__all__ = ["NotCovered", "Storage", "storage_of"]


@dataclass(frozen=True)
class Spelling:
    parse: Callable[[Mapping[str, Any], Family | None], Storage]
    formats: tuple[str, ...]
    """Those that its matrices load as, for docs/families.md."""


_FP8 = ("fp8", "fp8_group", "fp8_row", "fp8_tensor", "mxfp8")
# By quant_method.
SPELLINGS = {
    "awq": Spelling(awq.parse, ("int4",)),
    "compressed-tensors": Spelling(compressed_tensors.parse, ("w8a8", "w8a16", *_FP8, "mxfp4", "nvfp4", "int4")),
    "fp8": Spelling(deepseek.parse, (*_FP8, "mxfp4", "nvfp4")),
    "gptq": Spelling(gptq.parse, ("int4",)),
    "modelopt": Spelling(modelopt.parse, (*_FP8, "nvfp4")),
    "mxfp4": Spelling(gpt_oss.parse, ("mxfp4",)),
    "mxfp8": Spelling(deepseek.parse, ("mxfp8", "mxfp4", "nvfp4")),
}


def storage_of(quantization: Mapping[str, Any], family: Family | None = None) -> Storage:
    """Raises `NotCovered` for whatever is not understood."""
    method = quantization.get("quant_method") or ("modelopt" if "quant_algo" in quantization else None)
    if not isinstance(method, str) or method.lower() not in SPELLINGS:
        raise NotCovered(f"weights quantised as {brief(method or quantization)}")
    try:
        return SPELLINGS[method.lower()].parse(quantization, family)
    except ValidationError as error:
        raise InvalidInput(f"the config's quantization_config is not valid: {explain(error)}") from None
