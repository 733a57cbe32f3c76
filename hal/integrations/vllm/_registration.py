"""Enters our classes in vLLM's registries. Nothing of vLLM's own is replaced."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import vllm
from vllm.logger import init_logger
from vllm.platforms import current_platform

_TESTED_VERSIONS = ("0.32",)
_ONLY_ON_CPU = ("norm", "latent", "deltanet")
_AMX_IN_VLLM = ("quant", "latent", "deltanet")

logger = init_logger("vllm.hal")  # under "vllm", so that it follows vLLM's logging settings
registered: set[str] = set()


def register_parts(parts: Sequence[str], *, by_name: bool) -> None:
    if current_platform.is_out_of_tree():
        # Its plugin takes the same extension points later, and fails if one is taken.
        platform = type(current_platform).__name__
        logger.warning_once("hal: HAL_VLLM is ignored, as %s comes with layers of its own", platform)
        return
    if ".".join(vllm.__version__.split(".")[:2]) not in _TESTED_VERSIONS:
        tested = ", ".join(_TESTED_VERSIONS)
        logger.warning_once("hal: the plugin is untested with vLLM %s; it was tested with %s", vllm.__version__, tested)
    for part in parts:
        if part in registered:
            continue
        if reason := _reason_to_leave(part, by_name):
            logger.info_once("hal: %s keeps vLLM's own path: %s", part, reason)
            continue
        try:
            _REGISTER[part]()
            registered.add(part)
        except (ImportError, AttributeError) as error:
            logger.warning("hal: %s keeps vLLM's own path, as this vLLM lacks what the plugin uses: %s", part, error)


def _reason_to_leave(part: str, by_name: bool) -> str | None:
    on_cpu = current_platform.is_cpu()
    if part in _ONLY_ON_CPU and not on_cpu:
        return "the plugin serves it only on the CPU"
    if by_name:
        return None
    if part in ("linear", "quant") and not on_cpu:
        return "vLLM has kernels tuned for this device; name it in HAL_VLLM to use hal's"
    if part == "linear" and torch.cpu._is_avx512_bf16_supported():
        return "vLLM's oneDNN kernels are as fast with AVX-512 BF16; name it in HAL_VLLM to use hal's"
    if part in _AMX_IN_VLLM and torch.cpu._is_amx_tile_supported():
        return "vLLM's kernels use AMX, and hal's do not; name it in HAL_VLLM to use hal's"
    return None


def _register_moe() -> None:
    from hal.integrations.vllm._moe import HalFusedMoEMethod

    _take_slot(HalFusedMoEMethod)


def _register_linear() -> None:
    from hal.integrations.vllm._linear import LAYERS

    for layer in LAYERS:
        _take_slot(layer)


def _register_norm() -> None:
    from hal.integrations.vllm._norm import HalRMSNorm

    _take_slot(HalRMSNorm)


def _register_latent() -> None:
    from hal.integrations.vllm._latent import HalLatentWrapper

    _take_slot(HalLatentWrapper)


def _register_deltanet() -> None:
    from hal.integrations.vllm._deltanet import HalGatedDeltaNet

    _take_slot(HalGatedDeltaNet)


def _register_quant() -> None:
    from vllm.model_executor.layers import quantization

    from hal.integrations.vllm._quant_configs import CONFIGS

    for name, ours in CONFIGS.items():
        # The public way to ask would import every format that vLLM has.
        if other := quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG.get(name):
            logger.warning("hal: %s is left to %s, which another plugin registered", name, other)
        else:
            quantization.register_quantization_config(name)(ours)


def _register_attention() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # The CPU platform ignores a choice of backend, but honours a class registered for its own.
    slot = AttentionBackendEnum.CPU_ATTN if current_platform.is_cpu() else AttentionBackendEnum.CUSTOM
    if slot.is_overridden():
        logger.warning("hal: attention is left to %s, which another plugin registered", slot.get_path())
        return
    from hal.integrations.vllm._attention import HalAttentionBackend, StockLatentWrapper

    register_backend(slot)(HalAttentionBackend)
    if slot is AttentionBackendEnum.CUSTOM:
        _take_slot(StockLatentWrapper)
        logger.info("hal: attention runs on hal only with --attention-backend CUSTOM")


def _take_slot(ours: type) -> None:
    from vllm.model_executor.custom_op import op_registry_oot

    stock = ours.__bases__[-1]
    if other := op_registry_oot.get(stock.__name__):
        logger.warning("hal: %s is left to %s, which another plugin registered", stock.__name__, other)
    else:
        stock.register_oot(ours)  # type: ignore[attr-defined]


_REGISTER = {
    "moe": _register_moe,
    "attention": _register_attention,
    "linear": _register_linear,
    "norm": _register_norm,
    "quant": _register_quant,
    "latent": _register_latent,
    "deltanet": _register_deltanet,
}
