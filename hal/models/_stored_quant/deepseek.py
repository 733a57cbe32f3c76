"""`quant_method: "fp8"`, as DeepSeek began it: blocks of fp8, and later MXFP8 and experts in fp4."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from hal import QuantSpec
from hal.core.files import brief
from hal.models._config import Fields
from hal.models._family import Family
from hal.models._stored_quant import modelopt
from hal.models._stored_quant.matrix import StoredMatrix
from hal.models._stored_quant.module import FP4_PAIRS, StoredModule
from hal.models._stored_quant.names import is_routed_expert, prefixes_and_suffixes
from hal.models._stored_quant.storage import (
    CACHE_SCALES,
    FLOAT_ACTIVATIONS,
    Aliases,
    Block,
    Layout,
    NotCovered,
    Storage,
    fp8_format,
    refuse_unknown,
)


class _Config(Fields):
    quant_method: str
    fmt: str | None = None
    activation_scheme: str | None = None
    weight_block_size: Annotated[tuple[int, int], Field(strict=False)] | None = None
    scale_fmt: str | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    expert_dtype: str | None = None
    store_dtype: str | None = None
    moe_quant_algo: str | None = None
    mxfp4_block_size: int | None = None
    kv_cache_scheme: Any = None


_CHOICES = {
    "fmt": ("e4m3", "float8_e4m3fn"),
    "activation_scheme": ("dynamic", "static"),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8", "fp4"),
    "store_dtype": ("fp8", "mxfp4"),
    "moe_quant_algo": ("NVFP4",),
    "mxfp4_block_size": (32,),
    "kv_cache_scheme": ("static", "dynamic"),
}
_HARMLESS = ("act_per_tensor", "dequantize")
# What ModelOpt adds when it requantises the experts of such a checkpoint.
_OF_MODELOPT = ("producer", "quant_algo", "group_size", "ignore", "quantized_layers", "config_groups")


def parse(quantization: Mapping[str, Any], family: Family | None) -> Storage:
    config = _Config.model_validate(quantization)
    known = [*_Config.model_fields, *_HARMLESS, *(_OF_MODELOPT if config.moe_quant_algo else ())]
    if config.weight_block_size is None:
        known.append("weight_per_tensor")
    refuse_unknown("fp8", quantization, known)
    for name, choices in _CHOICES.items():
        if getattr(config, name) not in (None, *choices):
            raise NotCovered(f"a variant of fp8 weights in which {name} is {brief(getattr(config, name))}")

    experts = usual = _usual_layout(config)
    if config.moe_quant_algo:
        experts = modelopt.NVFP4
    elif config.expert_dtype == "fp4" or config.store_dtype == "mxfp4":
        experts = _FP4
    ignored = prefixes_and_suffixes([*(config.modules_to_not_convert or ()), *(config.ignored_layers or ())])

    def layout_of(names: Aliases) -> Layout | None:
        # DeepSeek lists nothing, though its head is float.
        if names[0] == "lm_head" or ignored(names):
            return None
        return experts if is_routed_expert(names) else usual

    notes = (FLOAT_ACTIVATIONS, CACHE_SCALES) if config.kv_cache_scheme == "static" else (FLOAT_ACTIVATIONS,)
    return Storage(layout_of, usual, notes)


def _usual_layout(config: _Config) -> Layout:
    is_mx = config.quant_method.lower() == "mxfp8"
    block: Block = config.weight_block_size or ((1, 32) if is_mx else (None, None))
    if block in ((1, 32), (32, 32)) and (is_mx or config.scale_fmt == "ue8m0"):
        return Layout(QuantSpec(scheme="mxfp8"), block, _read)
    if is_mx:
        raise NotCovered(f"MXFP8 weights in blocks of {brief(block)}")
    return Layout(fp8_format(block), block, _read)


def _read(module: StoredModule, layout: Layout) -> StoredMatrix:
    """The codes' dtype says whether they are fp4, since not every config does."""
    scale = module.choose(f"{module.weight}_scale_inv", f"{module.weight}_scale", f"{module.name}.scale")
    if layout is _FP4 or module.dtype(module.weight) in FP4_PAIRS:
        codes = module.packed(module.weight, FP4_PAIRS, 2)
        return module.matrix(_FP4, codes, scale=module.e8m0_scales(scale, _FP4.block))
    scales = module.e8m0_scales if layout.quant.scheme == "mxfp8" else module.float_scales
    return module.matrix(layout, module.e4m3_codes(), scale=scales(scale, layout.block))


_FP4 = Layout(QuantSpec(scheme="mxfp4"), (1, 32), _read)
