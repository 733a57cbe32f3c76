"""How a checkpoint stores its matrices, from its `quantization_config`. Each spelling has a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from hal.core.errors import InvalidInput
from hal.core.files import brief, explain
from hal.models._family import Family
from hal.models._stored_quant import awq, compressed_tensors, deepseek, gpt_oss, gptq, modelopt
from hal.models._stored_quant.storage import NotCovered, Storage

__all__ = ["NotCovered", "Storage", "storage_of"]

_SPELLINGS: dict[str, Callable[[Mapping[str, Any], Family | None], Storage]] = {
    "awq": awq.parse,
    "compressed-tensors": compressed_tensors.parse,
    "fp8": deepseek.parse,
    "gptq": gptq.parse,
    "modelopt": modelopt.parse,
    "mxfp4": gpt_oss.parse,
    "mxfp8": deepseek.parse,
}


def storage_of(quantization: Mapping[str, Any], family: Family | None = None) -> Storage:
    """Raises `NotCovered` for whatever is not understood."""
    method = quantization.get("quant_method") or ("modelopt" if "quant_algo" in quantization else None)
    if not isinstance(method, str) or method.lower() not in _SPELLINGS:
        raise NotCovered(f"weights quantised as {brief(method or quantization)}")
    try:
        return _SPELLINGS[method.lower()](quantization, family)
    except ValidationError as error:
        raise InvalidInput(f"the config's quantization_config is not valid: {explain(error)}") from None
