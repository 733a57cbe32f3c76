"""What kind each layer of a model is. Layers with equal plans have equal specs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hal import InvalidInput, QuantSpec
from hal.models._config import Config, RopeParameters
from hal.models._family import FULL, LINEAR, Family
from hal.models._rope import layer_rope

QuantOf = Callable[[list[str]], QuantSpec | None]
"""From the modules that an op holds, as "layers.0.self_attn.o_proj", to its format."""
# Granite 4's configs have two names for each type of layer.
_MAMBA_NAMES = {"attention": FULL, LINEAR: "mamba"}


class Quants(NamedTuple):
    """The weight format of each op that a layer may have."""

    qkv: QuantSpec | None = None
    attention_output: QuantSpec | None = None
    delta_input: QuantSpec | None = None
    delta_output: QuantSpec | None = None
    experts: QuantSpec | None = None
    shared: QuantSpec | None = None
    dense: QuantSpec | None = None


class LayerPlan(NamedTuple):
    mixer: str
    feed_forward: str
    rope: RopeParameters | None
    quants: Quants


def plan_layers(config: Config, quant_of: QuantOf) -> list[LayerPlan]:
    modules = _modules(config.family)
    plans = []
    for layer, (mixer, feed_forward) in enumerate(zip(_mixers(config), _feed_forwards(config), strict=True)):
        ops = ["delta_input", "delta_output"] if mixer == LINEAR else ["qkv", "attention_output"]
        ops += ["dense"] if feed_forward == "dense" else ["experts", "shared"]
        quants = {op: quant_of([f"layers.{layer}.{name}" for name in modules[op]]) for op in ops}
        plans.append(LayerPlan(mixer, feed_forward, layer_rope(config, layer, mixer), Quants(**quants)))
    return plans


def _modules(family: Family) -> dict[str, tuple[str, ...]]:
    """For each field of `Quants`, the published modules that the op holds."""
    names = family.names
    gate = ("self_attn.gate_proj",) if family.output_gate == "apart" else ()
    return {
        "qkv": (names.query[0], "self_attn.k_proj", "self_attn.v_proj", *gate),
        "attention_output": ("self_attn.o_proj",),
        "delta_input": names.delta_input,
        "delta_output": ("linear_attn.out_proj",),
        "experts": tuple(name.format(0) for name in names.experts[0]),
        "shared": names.shared[0],
        "dense": names.dense[0],
    }


def _mixers(config: Config) -> list[str]:
    family, listed = config.family, _listed(config, "layer_types")
    if not listed:
        return [family.layer_type(config, layer) for layer in range(config.num_hidden_layers)]
    return [_MAMBA_NAMES.get(kind, kind) for kind in listed] if "mamba" in family.mixers else listed


def _feed_forwards(config: Config) -> list[str]:
    """For each layer: "dense", "moe" or "hash_moe"."""
    if listed := _listed(config, "mlp_layer_types"):
        return ["moe" if kind == "sparse" else kind for kind in listed]
    last = config.num_hidden_layers if config.moe_layer_end_index == -1 else config.moe_layer_end_index
    first, dense = config.first_k_dense_replace or 0, set(config.mlp_only_layers or ())

    def kind(layer: int) -> str:
        sparse = first <= layer <= last and (layer + 1) % config.decoder_sparse_step == 0 and layer not in dense
        if not (sparse and config.num_experts):
            return "dense"
        return "hash_moe" if layer < config.num_hash_layers else "moe"

    return [kind(layer) for layer in range(config.num_hidden_layers)]


def _listed(config: Config, name: str) -> list[str] | None:
    kinds, layers = getattr(config, name), config.num_hidden_layers
    # DeepSeek-V4 lists its prediction layers too.
    if kinds is not None and (len(kinds) < layers or (len(kinds) > layers and name == "layer_types")):
        raise InvalidInput(f"the config's {name} has {len(kinds)} entries; expected num_hidden_layers, {layers}")
    return kinds and kinds[:layers]
