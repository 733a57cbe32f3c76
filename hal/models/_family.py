"""What an entry in the table of families can say. docs/extending.md shows how to add one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from hal.models._config import Config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
KDA, MAMBA = "kimi_delta_attention", "mamba"
NONE = "none"  # in a layer that has only a mixer, or only a feed-forward
INDEXED, CONV = "indexed_attention", "conv"
CHUNKED = "chunked_attention"
Network = tuple[str, ...]
"""The modules of a gated MLP: gate, up and down, or the joined gate and up, and down. `{}` is an expert's number.

Without a gate, they are up and down.
"""


def network(module: str) -> Network:
    return tuple(f"{module}.{name}_proj" for name in ("gate", "up", "down"))


STACKED_EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


@dataclass(frozen=True)
class Names:
    """Where a layer's tensors are stored. Each tuple lists what transformers loads, with the published name first."""

    norms: Mapping[str, str] = field(
        default_factory=lambda: {"input_norm": "input_layernorm", "post_norm": "post_attention_layernorm"}
    )
    """By role. A layer has these norms and no others."""
    streams: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By role, each hyper-connection, with `{}` for fn, base or scale. With no final one, a mean ends the model."""
    other_norms: Mapping[str, str] = field(default_factory=dict)
    """For some of those names, the one that transformers uses in memory."""
    query: tuple[str, ...] = ("self_attn.q_proj",)
    joined_qkv: str | None = None
    """A published module that holds the rows of q, k and v, in place of their own."""
    qk_norms: tuple[str, str] | None = ("self_attn.q_norm", "self_attn.k_norm")
    """None for norms without weights."""
    attention_output: str = "self_attn.o_proj"
    sinks: tuple[str, ...] = ("self_attn.sinks",)
    delta_input: tuple[str, ...] = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z")
    """The published modules that hold the delta net's q, k, v and z."""
    delta_norm: tuple[str, ...] = ("linear_attn.norm",)
    mamba: str = "mamba"
    router: tuple[str, ...] = ("mlp.gate",)
    selection_bias: tuple[str, ...] = ("mlp.gate.e_score_correction_bias",)
    token_table: tuple[str, ...] = ()
    """Of a hashed router."""
    experts: tuple[Network, ...] = (network("mlp.experts.{}"), STACKED_EXPERTS)
    shared: tuple[Network, ...] = (network("mlp.shared_experts"),)
    dense: tuple[Network, ...] = (network("mlp"),)
    latent_experts: tuple[str, ...] = ()
    """The projections into and out of the routed experts' space, where that is narrower than the residual."""
    latent_experts_norm: str = ""
    published: Mapping[str, str] = field(default_factory=dict)
    """Parts of the runner's names, each with what the family's checkpoints have in its place."""
    layer_scale: str | None = None
    """One number that multiplies the residual at the layer's end."""
    final_norm: str = "norm"
    stacks: Literal["plain", "transposed", "either", "interleaved"] = "plain"
    """Stacked experts are [E, out, in], or transposed. Interleaved ones are transposed, and alternate gate and up."""


@dataclass(frozen=True)
class IndexerStyle:
    """How a family makes its indexer's queries and keys. The defaults are DeepSeek-V3.2's.

    Modules are listed as in `Names`, and an empty tuple means that the family has none.
    """

    layer_types: tuple[str, ...] = (INDEXED,)
    """The types of layer that attend to chosen keys."""
    query: tuple[str, ...] = ("self_attn.indexer.wq_b",)
    key: tuple[str, ...] = ("self_attn.indexer.wk",)
    """If it is the query's module too, it holds the queries' rows and then the key's."""
    weights: tuple[str, ...] = ("self_attn.indexer.weights_proj",)
    query_norm: tuple[str, ...] = ()
    key_norm: tuple[str, ...] = ("self_attn.indexer.k_norm",)
    key_norm_kind: Literal["layer", "rms"] = "layer"
    eps: float | None = 1e-6
    """None is the config's."""
    pairing: Literal["half", "adjacent"] | None = "half"
    """The angles are those of the layer's attention. None rotates nothing."""
    rotates_last: bool = False
    pooling: Literal["mean", "gated", "overlapping"] | None = None
    """Keys are normed after a mean, and before gated pooling. Overlapping pooling norms and rotates them itself."""
    gate: tuple[str, ...] = ()
    gate_bias: tuple[str, ...] = ()
    per_head: bool = False
    """Each KV head has an index head, which chooses for it."""


@dataclass(frozen=True)
class LatentStyle:
    """How a family's latent attention differs from DeepSeek-V3's."""

    module: str = "self_attn"
    eps: float | None = 1e-6
    """Of the two latents' norms. None is the config's."""
    gate: tuple[str, ...] = ()
    """The spellings, inside `module`, of a projection whose sigmoid multiplies the result."""
    gate_per_head: bool = False
    has_temperature: bool = False
    """Queries grow with their position, by RoPE's `llama_4_scaling_beta`."""


def all_full(config: Config, layer: int) -> str:
    return FULL


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]
    """By `Config`'s names. A config's other fields are ignored, as the family's code in transformers ignores them."""
    title: str = ""
    """Its name in docs/families.md."""
    lacks: tuple[str, ...] = ()
    """For that page: what its models may have, and hal does not run."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """`Config` fields that no config can change."""
    assumes: Mapping[str, list[Any]] = field(default_factory=dict)
    """Fields that the specs do not follow, with their usual values. Any other value is not covered."""
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By `Config`'s names, what this family's configs call a field."""
    restated: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda text: {}
    """The fields that transformers' config class works out from a config's others, to be read in their place."""
    other_types: tuple[str, ...] = ()
    """The model types that transformers reads as this family."""
    borrows: str = ""
    """The family whose classes transformers runs it with, which its `architectures` may then name."""
    class_stems: tuple[str, ...] = ()
    """How its `architectures` may start, in lower case, beside its model_type without underscores."""
    names: Names = Names()
    has_vision_tower: bool = False
    wrappers: tuple[str, ...] = ()
    """The model types that put a vision tower around this family, whose config is then their text_config."""
    untested_wrappers: tuple[str, ...] = ()
    """Those of `wrappers` that transformers lacks, so that no test can compare with it."""
    text_ties_head: bool = False
    """The head is inside the text model, so the outer config has no say in whether it is tied."""

    mixers: tuple[str, ...] = (FULL,)
    """The types of layer that the family has."""
    layer_type: Callable[[Config, int], str] = all_full
    """A layer's type, where the config lists none."""
    norm_offset: float = 0.0
    norms_only_moe_output: bool = False
    """A dense layer has no `feed_forward_output_norm`."""
    parallel_branches: bool = False
    """The mixer and the feed-forward read the same input."""
    streams: Literal["mixed", "unmixed", "gated"] | None = None
    """A residual of `hc_mult` streams: hyper-connections with or without their mixing matrix, or Qwen's gated form."""

    qk_norm: Literal["per_head", "across_heads"] | None = None
    norms_after_rope: bool = False
    norms_values: bool = False
    sliding_kv_factor: int = 1
    """Sliding layers have this many times the config's KV heads."""
    output_gate: Literal["in_query", "apart"] | None = None
    softplus_gate: bool = False
    """Attention's output is gated by the softplus of `g_proj`, for each head or as the config's `gating` says."""
    output_bias: bool = True
    """Whether `attention_bias` reaches the output projection too."""
    sinks: bool | Literal["sliding"] = False
    rope_layers: Literal["all", "sliding", "sliding_and_dense", "by_type"] = "all"
    """Which layers rotate. With "by_type", the config's rope_parameters hold a set for each type of layer."""
    scales_rope: bool = True
    """False where the family scales it in a way of its own, whatever type the config names."""
    rope_pairing: Literal["half", "adjacent"] = "half"
    mrope_section: tuple[int, int, int] | None = None
    mrope_interleaved: bool = True

    latent: LatentStyle | None = None
    """Its layers of attention, of whatever type, are latent."""
    indexer: IndexerStyle | None = None
    pools_rows: bool = False
    """Every layer has DeepSeek-V4's attention, with the pooling ratio that `compress_rates` gives its type."""

    gated_experts: bool = True
    """Also of the shared expert and of dense layers."""
    selection_bias: bool = False
    own_routing: Literal["biased_logits", "sparse_mixer"] | None = None
    """A rule of _runner/routing.py, in place of the router op."""
    float32_router: bool = False
    expert_bias: bool = False
    """The router and the routed experts have biases."""
    shared_gate: bool = False
    weight_input: bool = False
    dense_beside_experts: bool = False
    """Gemma 4's form: a dense MLP and the experts side by side, each between norms of its own."""
    limits_only_routed: bool = False
    """`swiglu_limit` reaches neither the shared expert nor dense layers."""
