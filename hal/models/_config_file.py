"""A config as it is saved: where it lies, and which of its levels says what."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hal.core.files import read_json
from hal.models._hub import ModelName, find_config

RawConfig = Mapping[str, Any]
# These tools may leave config.json as it was, and describe their quantisation in a file beside it.
# By file: the tool, and its quant_method if the file has this key.
_QUANTISERS = {
    "hf_quant_config.json": ("ModelOpt", "modelopt", "quantization"),
    "quant_model_description*.json": ("ModelSlim", None, None),
    "quantize_config.json": ("GPTQ", "gptq", "bits"),
    "quant_config.json": ("AWQ", "awq", "w_bit"),
}
_QUANTISED_DTYPE = re.compile(r"(torch\.)?(float[48]|u?int[48])")


def read_config(model: ModelName) -> dict[str, Any]:
    """The config of a `config.json`, a folder or a Hugging Face name. No weights are fetched, and no code is run.

    A quantisation that only a file beside the config describes is put in `quantization_config`.
    """
    path = find_config(model, list(_QUANTISERS))
    config = read_json(path)
    if "model_type" in config and not outermost(config, "quantization_config"):
        for pattern, (tool, method, key) in _QUANTISERS.items():
            if found := min(path.parent.glob(pattern), default=None):
                beside = read_json(found) if method else {}
                if key in beside:
                    return config | {"quantization_config": {"quant_method": method} | beside}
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
    if isinstance(quantization, Mapping) and quantization.get("quant_method") == "fp8":
        # DeepSeek-V4 names its experts' format outside quantization_config, and engines take silence for fp4.
        experts = outermost(raw, "expert_dtype") or ("fp4" if raw.get("model_type") == "deepseek_v4" else None)
        quantization = {"expert_dtype": experts, **quantization}
    return dtype, {"quant_method": quantization} if isinstance(quantization, str) else quantization
