"""The vLLM plugin. It does nothing unless `HAL_VLLM` asks for it; docs/integrations.md is the guide."""

import os

import hal

__all__ = ["register"]

_PARTS = ("moe", "attention", "linear", "norm", "quant", "latent", "deltanet")


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM calls it in each of its processes, and calling it again is safe."""
    setting = os.environ.get("HAL_VLLM", "")
    if parts := _wanted_parts(setting):
        from hal.integrations.vllm._registration import register_parts

        register_parts(parts, by_name=any(part in setting.lower() for part in parts))


def _wanted_parts(setting: str) -> list[str]:
    words = setting.lower().replace(",", " ").split()
    if words in ([], ["0"], ["false"], ["off"]):
        return []
    if words in (["1"], ["true"], ["on"]):
        return list(_PARTS)
    if not set(words) <= set(_PARTS):
        raise hal.InvalidInput(f"HAL_VLLM is {setting!r}; expected 0, 1, or a list out of {','.join(_PARTS)}")
    return [part for part in _PARTS if part in words]
