"""What kind each layer of a model is. Layers with equal plans have equal specs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from hal import InvalidInput, QuantSpec
from hal.core.files import brief
from hal.models._config import Config, RopeParameters
from hal.models._family import CONV, FULL, INDEXED, KDA, LINEAR, MAMBA, NONE, Family
from hal.models._rope import layer_rope

QuantOf = Callable[[list[str]], QuantSpec | None]
"""From the modules that an op holds, as "layers.0.self_attn.o_proj", to its format."""
Indexing = Literal["own", "shared"] | None
"""Whether a layer attends to the keys that its own indexer chooses, to those of the latest one before it, or to all."""
_INDEXINGS: dict[str, Indexing] = {"full": "own", "F": "own", "shared": "shared", "S": "shared"}
_MIXER_OPS: dict[str, tuple[str, ...]] = {LINEAR: ("delta_input", "delta_output"), CONV: ("conv_input", "conv_output")}
_MIXER_OPS |= {KDA: ("kda_input", "kda_output"), MAMBA: ("mamba_input", "mamba_output"), NONE: ()}
# Granite 4's configs have two names for each type of layer.
_MAMBA_NAMES = {"attention": FULL, LINEAR: MAMBA}
_OLDER_NAMES = {"deepseek_sparse_attention": INDEXED}


class Quants(NamedTuple):
    """The weight format of each op that a layer may have."""

    qkv: QuantSpec | None = None
    attention_output: QuantSpec | None = None
    output_gate: QuantSpec | None = None
    delta_input: QuantSpec | None = None
    delta_output: QuantSpec | None = None
    kda_input: QuantSpec | None = None
    kda_output: QuantSpec | None = None
    mamba_input: QuantSpec | None = None
    mamba_output: QuantSpec | None = None
    conv_input: QuantSpec | None = None
    conv_output: QuantSpec | None = None
    index_query: QuantSpec | None = None
    index_key: QuantSpec | None = None
    experts: QuantSpec | None = None
    shared: QuantSpec | None = None
    experts_input: QuantSpec | None = None
    experts_output: QuantSpec | None = None
    dense: QuantSpec | None = None


class LayerPlan(NamedTuple):
    mixer: str
    feed_forward: str
    rope: RopeParameters | None
    quants: Quants
    indexer: Indexing = None
    has_ngrams: bool = False
    heads: int | None = None
    """Of attention, where the layers differ."""


def plan_layers(config: Config, quant_of: QuantOf) -> list[LayerPlan]:
    modules = _modules(config.family) | _latent_modules(config)
    plans: list[LayerPlan] = []
    heads = _listed(config, "num_attention_heads_per_layer")
    for layer, (mixer, feed_forward) in enumerate(zip(_mixers(config), _feed_forwards(config), strict=True)):
        ops = list(_MIXER_OPS.get(mixer, ("qkv", "attention_output")))
        ops += ["output_gate"] if "qkv" in ops and "output_gate" in modules else []
        ops += {"dense": ["dense"], NONE: []}.get(feed_forward, ["experts", "shared"])
        ops += ["experts_input", "experts_output"] if config.moe_latent_size and "experts" in ops else []
        ops += ["dense"] if config.family.dense_beside_experts else []
        indexer = _indexing(config, layer, mixer, plans)
        ops += ["index_query", "index_key"] if indexer == "own" else []
        absent = "self_attn.v_proj" if config.attention_k_eq_v and mixer == FULL else None
        quants = {op: quant_of([f"layers.{layer}.{name}" for name in modules[op] if name != absent]) for op in ops}
        plan = LayerPlan(mixer, feed_forward, layer_rope(config, layer, mixer, feed_forward), Quants(**quants), indexer)
        has_ngrams = layer + 1 in (config.ple_layer_ids or ())
        plans.append(plan._replace(has_ngrams=has_ngrams, heads=heads[layer] if heads else None))
    return plans


def _modules(family: Family) -> dict[str, tuple[str, ...]]:
    """For each field of `Quants`, the published modules that the op holds."""
    names = family.names
    gate = ("self_attn.gate_proj",) if family.output_gate == "apart" else ()
    others = ("attn.wq_a", "attn.wkv") if family.pools_rows else ("self_attn.k_proj", "self_attn.v_proj", *gate)
    return {
        "qkv": (names.joined_qkv,) if names.joined_qkv else (names.query[0], *others),
        "attention_output": (names.attention_output,),
        "delta_input": names.delta_input,
        "delta_output": ("linear_attn.out_proj",),
        "kda_input": tuple(f"self_attn.{of}_proj" for of in "qkv"),
        "kda_output": ("self_attn.o_proj",),
        "mamba_input": (f"{names.mamba}.in_proj",),
        "mamba_output": (f"{names.mamba}.out_proj",),
        "conv_input": ("conv.in_proj",),
        "conv_output": ("conv.out_proj",),
        "index_query": family.indexer.query[:1] if family.indexer else (),
        "index_key": family.indexer.key[:1] if family.indexer else (),
        "experts": tuple(name.format(0) for name in names.experts[0]),
        "shared": names.shared[0],
        "experts_input": names.latent_experts[:1],
        "experts_output": names.latent_experts[1:],
        "dense": names.dense[0],
    }


def _latent_modules(config: Config) -> dict[str, tuple[str, ...]]:
    if (style := config.family.latent) is None:
        return {}
    query = ("q_a_proj", "q_b_proj") if config.q_lora_rank else ("q_proj",)
    modules = {"qkv": (*query, "kv_a_proj_with_mqa"), "output_gate": style.gate[:1]}
    return {op: tuple(f"{style.module}.{name}" for name in names) for op, names in modules.items() if names}


def _mixers(config: Config) -> list[str]:
    family, listed = config.family, _listed(config, "layer_types")
    if not listed:
        return [family.layer_type(config, layer) for layer in range(config.num_hidden_layers)]
    names = _MAMBA_NAMES if MAMBA in family.mixers else {LINEAR: KDA} if KDA in family.mixers else {}
    return [(_OLDER_NAMES | names).get(kind, kind) for kind in listed]


def _indexing(config: Config, layer: int, mixer: str, earlier: list[LayerPlan]) -> Indexing:
    if not (config.family.indexer and mixer in config.family.indexer.layer_types):
        return None
    name = "index_topk_pattern" if config.indexer_types is None else "indexer_types"
    if listed := _listed(config, name):
        kind = listed[layer]
    else:
        kind = (
            "shared" if max(layer - config.index_skip_topk_offset + 1, 0) % max(config.index_topk_freq, 1) else "full"
        )
    if kind not in _INDEXINGS:
        raise InvalidInput(f"the config's {name} holds {brief(kind)}; expected 'full' or 'shared'")
    if _INDEXINGS[kind] == "shared" and not any(plan.indexer for plan in earlier):
        raise InvalidInput(f"the config has layer {layer} share indices, but no layer before it has an indexer")
    return _INDEXINGS[kind]


def _feed_forwards(config: Config) -> list[str]:
    """For each layer: "dense", "moe" or "hash_moe"."""
    if listed := _listed(config, "mlp_layer_types"):
        return ["moe" if kind == "sparse" else kind for kind in listed]
    last = config.num_hidden_layers if config.moe_layer_end_index == -1 else config.moe_layer_end_index
    first, dense = config.first_k_dense_replace or 0, set(config.mlp_only_layers or ())

    def kind(layer: int) -> str:
        sparse = first <= layer <= last and (layer + 1) % config.decoder_sparse_step == 0 and layer not in dense
        if config.moe_layers is not None:
            sparse = layer in config.moe_layers
        if not (sparse and config.num_experts):
            return "dense"
        return "hash_moe" if layer < config.num_hash_layers else "moe"

    return [kind(layer) for layer in range(config.num_hidden_layers)]


def _listed(config: Config, name: str) -> list[Any] | None:
    kinds, layers = getattr(config, name), config.num_hidden_layers
    # DeepSeek-V4 lists its prediction layers too.
    if kinds is not None and (len(kinds) < layers or (len(kinds) > layers and name == "layer_types")):
        raise InvalidInput(f"the config's {name} has {len(kinds)} entries; expected num_hidden_layers, {layers}")
    return kinds and kinds[:layers]
