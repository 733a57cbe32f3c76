"""NVIDIA's ModelOpt: one `quant_algo` for the model, or one for each module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hal import QuantSpec
from hal.core.files import brief
from hal.models._config import Fields
from hal.models._family import Family
from hal.models._stored_quant.matrix import StoredMatrix
from hal.models._stored_quant.module import E4M3, FLOATS, FP4_PAIRS, StoredModule
from hal.models._stored_quant.names import aliases, globs, lineage
from hal.models._stored_quant.storage import (
    CACHE_SCALES,
    FLOAT_ACTIVATIONS,
    Aliases,
    Layout,
    NotCovered,
    Storage,
    fp8_format,
)

_MIXED = "MIXED_PRECISION"


class _Algorithm(Fields):
    quant_algo: str | None = None
    group_size: int | None = None
    has_zero_point: bool = False
    pre_quant_scale: bool = False


class _Config(_Algorithm):
    quantized_layers: dict[str, _Algorithm] | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: dict[str, Any] | str | None = None


def parse(quantization: Mapping[str, Any], family: Family | None) -> Storage:
    config = _Config.model_validate(quantization.get("quantization", quantization))
    cache = config.kv_cache_quant_algo or config.kv_cache_scheme
    if isinstance(cache, dict) and (cache.get("type"), cache.get("num_bits")) == ("float", 8):
        cache = "FP8"
    if cache and cache != "FP8":
        raise NotCovered(f"a cache quantised as {brief(cache)}")

    listed = config.quantized_layers or {}
    if config.quant_algo == _MIXED and not listed:
        raise NotCovered(f"ModelOpt's {_MIXED} without quantized_layers")
    if any("embed" in name for name in listed):
        raise NotCovered("quantised embeddings")
    layouts = {name: _layout(algorithm) for name, algorithm in listed.items()}
    usual = None if config.quant_algo == _MIXED or (cache and not config.quant_algo) else _layout(config)
    ignored = globs([*(config.ignore or ()), *(config.exclude_modules or ())])

    def layout_of(names: Aliases) -> Layout | None:
        return None if ignored(names) else next((layouts[name] for name in lineage(names) if name in layouts), usual)

    # ModelOpt splits plain stacks into modules, and packs transposed ones in a layout of its own.
    transposed = family and family.names.stacks in ("transposed", "interleaved")
    if transposed and (
        any(".experts" in name for name in listed) or layout_of(aliases("layers.0.mlp.experts.down_proj", False))
    ):
        raise NotCovered("ModelOpt's layout of transposed stacks of experts")
    with_activations = any(each.quant_algo in _WITH_ACTIVATIONS for each in (config, *listed.values()))
    notes = {FLOAT_ACTIVATIONS: with_activations, CACHE_SCALES: cache}
    return Storage(layout_of, usual, tuple(note for note, applies in notes.items() if applies))


def _layout(algorithm: _Algorithm) -> Layout:
    name = algorithm.quant_algo
    if name not in _LAYOUTS:
        raise NotCovered(f"weights quantised as ModelOpt's {brief(name)}")
    if algorithm.has_zero_point or algorithm.pre_quant_scale:
        raise NotCovered(f"ModelOpt's {name} with has_zero_point or pre_quant_scale")
    layout = _LAYOUTS[name]
    if layout.block[1] and algorithm.group_size not in (None, layout.block[1]):
        raise NotCovered(f"ModelOpt's {name} in groups of {brief(algorithm.group_size)}")
    return layout


def _read_fp8(module: StoredModule, layout: Layout) -> StoredMatrix:
    scales = module.e8m0_scales if layout.quant.scheme == "mxfp8" else module.float_scales
    return module.matrix(layout, module.e4m3_codes(), scale=scales(f"{module.weight}_scale", layout.block))


def _read_nvfp4(module: StoredModule, layout: Layout) -> StoredMatrix:
    return module.matrix(
        layout,
        module.packed(module.weight, FP4_PAIRS, 2),
        scale=module.grid(f"{module.weight}_scale", E4M3, layout.block),
        global_scale=module.grid(f"{module.weight}_scale_2", FLOATS, (None, None)),
    )


NVFP4 = Layout(QuantSpec(scheme="nvfp4"), (1, 16), _read_nvfp4)
_FP8_BLOCKS = {"FP8": (None, None), "FP8_PER_CHANNEL_PER_TOKEN": (1, None), "FP8_PB_WO": (128, 128)}
_LAYOUTS: dict[str | None, Layout] = {
    **{name: Layout(fp8_format(block), block, _read_fp8) for name, block in _FP8_BLOCKS.items()},
    "MXFP8": Layout(QuantSpec(scheme="mxfp8"), (1, 32), _read_fp8),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_WITH_ACTIVATIONS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4")
