"""The compressed-tensors library: groups of modules, each with its own arguments and format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from hal import InvalidInput, QuantSpec
from hal.core.files import brief
from hal.models._config import Fields
from hal.models._family import Family
from hal.models._stored_quant.matrix import StoredMatrix, take_rows
from hal.models._stored_quant.module import E4M3, FLOATS, FP4_PAIRS, WORDS, StoredModule, nibbles
from hal.models._stored_quant.names import Matcher, check_count, expressions, is_routed_expert
from hal.models._stored_quant.storage import (
    CACHE_SCALES,
    FLOAT_ACTIVATIONS,
    Aliases,
    Block,
    Layout,
    NotCovered,
    Storage,
    fp8_format,
    int4_format,
)


class _Arguments(Fields):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: Annotated[tuple[int, int], Field(strict=False)] | None = None
    dynamic: bool | str | None = False
    actorder: bool | str | None = None

    def __str__(self) -> str:
        words = [] if self.symmetric else ["asymmetric"]
        size = f" of {self.group_size}" if "group" in self.unit else ""
        return " ".join([*words, self.codes, f"per {self.unit}{size}"])[:80]

    @property
    def codes(self) -> str:
        return f"{'fp' if self.type == 'float' else self.type}{self.num_bits}"

    @property
    def unit(self) -> str:
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def block(self) -> Block | None:
        by_group = (1, self.group_size) if self.group_size else None
        blocks = {"tensor": (None, None), "channel": (1, None), "block": self.block_structure}
        return by_group if self.unit in ("group", "tensor_group") else blocks.get(self.unit)


class _Group(Fields):
    targets: list[str]
    format: str | None = None
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None


class _Config(Fields):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: _Arguments | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def parse(quantization: Mapping[str, Any], family: Family | None) -> Storage:
    config = _Config.model_validate(quantization)
    groups, ignore, cache = list((config.config_groups or {}).values()), config.ignore or [], config.kv_cache_scheme
    if config.transform_config:
        raise NotCovered("a checkpoint with a transform_config")
    # "dense" only records how many weights happen to be zero.
    if config.sparsity_config and config.sparsity_config.get("format") != "dense":
        raise NotCovered(f"weights stored as {brief(config.sparsity_config.get('format'))}, by their sparsity_config")
    if cache and not (cache.codes == "fp8" and cache.symmetric and cache.unit in ("tensor", "attn_head")):
        raise NotCovered(f"a kv_cache_scheme of {cache}")
    if not groups and not cache:
        raise NotCovered("compressed-tensors without config_groups")
    targets = [name for group in groups for name in group.targets]
    check_count(len(groups) + sum(name.startswith("re:") for name in (*ignore, *targets)))
    if any(name == "Embedding" or "embed_tokens" in name for name in targets):
        raise NotCovered("quantised embeddings")

    layouts = [(group.targets, _layout(group, config.format)) for group in groups]
    ignored = _matcher(ignore)
    # A group that names a module comes first, then one whose pattern matches it, then one that takes every Linear.
    named = {name: layout for names, layout in layouts for name in names}
    rules = [(_matcher(names), layout) for names, layout in layouts]

    def layout_of(names: Aliases) -> Layout | None:
        if ignored(names):
            return None
        chosen = [named[name] for name in names if name in named] or [one for matches, one in rules if matches(names)]
        # A stack of experts is no Linear.
        is_stack = is_routed_expert(names) and not names[0].split(".")[-2].isdecimal()
        return chosen[0] if chosen else None if is_stack else named.get("Linear")

    distinct = {layout for _, layout in layouts}
    unused = any(
        group.input_activations and layout.quant.scheme != "w8a8"
        for group, (_, layout) in zip(groups, layouts, strict=True)
    )
    notes = {FLOAT_ACTIVATIONS: unused, CACHE_SCALES: cache}
    usual = distinct.pop() if len(distinct) == 1 else named.get("Linear")
    return Storage(layout_of, usual, tuple(note for note, applies in notes.items() if applies))


def _matcher(entries: list[str]) -> Matcher:
    plain, matches = set(entries), expressions([entry[3:] for entry in entries if entry.startswith("re:")])
    return lambda names: not plain.isdisjoint(names) or matches(names)


def _layout(group: _Group, default_format: str | None) -> Layout:
    weights, stored_as = group.weights, group.format or default_format
    if weights is None or group.output_activations:
        raise NotCovered("a checkpoint that quantises outputs, or activations alone")
    if weights.actorder in (True, "group", "dynamic"):
        raise NotCovered("weights whose actorder reorders their groups")
    block, quant = weights.block, _format(weights, group.input_activations)
    if block is None or quant is None:
        raise NotCovered(f"weights quantised as {weights}")
    read, formats = _READERS[quant.scheme if quant.scheme in _READERS else weights.codes]
    if stored_as not in formats:
        raise NotCovered(f"{weights} in the compressed-tensors format {brief(stored_as)}")
    return Layout(quant, block, read)


def _format(weights: _Arguments, inputs: _Arguments | None) -> QuantSpec | None:
    block = weights.block
    if block is None or not (weights.symmetric or weights.codes == "int4"):
        return None
    match weights.codes, weights.unit, block:
        case "int8", "channel" | "tensor", _:
            per_token = inputs and inputs.dynamic is True and inputs.unit == "token" and inputs.symmetric
            if inputs and not (per_token and inputs.codes == "int8"):
                raise NotCovered(f"activations quantised as {'dynamic' if inputs.dynamic else 'static'} {inputs}")
            return QuantSpec(scheme="w8a8" if inputs else "w8a16")
        case "int4", "group" | "channel", _:
            return int4_format(block[1], not weights.symmetric)
        case "fp4", "tensor_group", (1, 16):
            return QuantSpec(scheme="nvfp4")
        case "fp4" | "fp8", "group", (1, 32):
            return QuantSpec(scheme=f"mx{weights.codes}")
        case "fp8", "tensor" | "channel" | "block" | "group", _:
            return fp8_format(block)
    return None


def _read_int8(module: StoredModule, layout: Layout) -> StoredMatrix:
    name, scale = module.weight, module.grid(_symmetric_scale(module), FLOATS, layout.block)
    if f"{name}_packed" in module.tensors:
        return module.matrix(layout, module.packed(f"{name}_packed", WORDS, 4), _minus_128, scale=scale)
    return module.matrix(layout, module.tensor(name, ("int8",), *module.plain_shape()), scale=scale)


def _minus_128(codes: Tensor, rows: range) -> Tensor:
    return (take_rows(codes, rows) ^ 128).view(torch.int8)


def _read_int4(module: StoredModule, layout: Layout) -> StoredMatrix:
    name, (rows, groups) = module.weight, module.blocks(layout.block)
    scale = f"{name}_scale" if layout.quant.zero_point else _symmetric_scale(module)
    grids = {"scale": module.grid(scale, FLOATS, layout.block)}
    if layout.quant.zero_point:  # packed down the rows
        words = module.tensor(f"{name}_zero_point", WORDS, -(-rows // 8), groups)
        grids["zero"] = nibbles(words.mT)[..., :rows].mT
    return module.matrix(layout, module.packed(f"{name}_packed", WORDS, 8), take_rows, **grids)


def _read_fp8(module: StoredModule, layout: Layout) -> StoredMatrix:
    scales = module.e8m0_scales if layout.quant.scheme == "mxfp8" else module.float_scales
    return module.matrix(layout, module.e4m3_codes(), scale=scales(_symmetric_scale(module), layout.block))


def _read_fp4(module: StoredModule, layout: Layout) -> StoredMatrix:
    codes, scale = module.packed(f"{module.weight}_packed", FP4_PAIRS, 2), _symmetric_scale(module)
    if layout.quant.scheme == "mxfp4":
        return module.matrix(layout, codes, scale=module.e8m0_scales(scale, layout.block))
    divisor = module.grid(f"{module.weight}_global_scale", FLOATS, (None, None))
    return module.matrix(layout, codes, scale=module.grid(scale, E4M3, layout.block), global_scale=1 / divisor.float())


def _symmetric_scale(module: StoredModule) -> str:
    """The scale's name. Older files keep a zero point of 0 beside it."""
    zero = f"{module.weight}_zero_point"
    if zero in module.tensors and module.tensors.read(zero).float().any():
        raise InvalidInput(f"{zero} is not zero; expected symmetric weights, as the config says")
    return f"{module.weight}_scale"


# By hal's scheme, or else by the codes: the reader, and the library's formats that it reads.
_READERS = {
    "int8": (_read_int8, ("int-quantized", "naive-quantized", "pack-quantized")),
    "int4": (_read_int4, ("pack-quantized",)),
    "fp8": (_read_fp8, ("float-quantized", "naive-quantized")),
    "mxfp8": (_read_fp8, ("mxfp8-quantized",)),
    "mxfp4": (_read_fp4, ("mxfp4-pack-quantized",)),
    "nvfp4": (_read_fp4, ("nvfp4-pack-quantized",)),
}
