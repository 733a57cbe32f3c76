"""A config as it is saved: where it lies, and which of its levels says what."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hal.core.files import read_json
from hal.models._hub import ModelName, find_config

RawConfig = Mapping[str, Any]
# These tools may leave config.json as it was, and describe their quantisation in a file beside it.
_QUANTISERS = {
    "hf_quant_config.json": "ModelOpt",
    "quant_model_description*.json": "ModelSlim",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}
_QUANTISED_DTYPE = re.compile(r"(torch\.)?(float[48]|u?int[48])")


def read_config(model: ModelName) -> dict[str, Any]:
    """The config of a `config.json`, a folder or a Hugging Face name. No weights are fetched, and no code is run.

    A quantisation that only a file beside the config describes is named in `quantization_config`.
    """
    path = find_config(model, list(_QUANTISERS))
    config = read_json(path)
    if "model_type" in config and not outermost(config, "quantization_config"):
        for pattern, tool in _QUANTISERS.items():
            if found := min(path.parent.glob(pattern), default=None):
                return config | {"quantization_config": {"quant_method": f"{tool}, in {found.name}"}}
    return config


def levels(raw: RawConfig) -> list[RawConfig]:
    """The config, and then its text model's if it has one."""
    text = raw.get("text_config")
    return [raw, text] if isinstance(text, Mapping) else [raw]


def outermost(raw: RawConfig, *names: str) -> Any:
    """A field that describes the whole checkpoint, and that writers put at either level."""
    return next((level[name] for level in levels(raw) for name in names if level.get(name)), None)


def storage(raw: RawConfig) -> tuple[Any, Any]:
    """The dtype and the quantisation that the config names, unchecked. Either may be None."""
    dtype = outermost(raw, "dtype", "torch_dtype")
    quantization = outermost(raw, "quantization_config", "compression_config", "quantization", "quantize")
    if isinstance(dtype, str) and _QUANTISED_DTYPE.match(dtype):
        dtype, quantization = None, quantization or dtype
    return dtype, {"quant_method": quantization} if isinstance(quantization, str) else quantization
