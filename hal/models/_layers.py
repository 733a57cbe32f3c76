"""The specs of one decoder layer, for one rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from hal.core.errors import InvalidInput
from hal.core.spec import Spec
from hal.formats.quant import QuantSpec
from hal.models._config import Config
from hal.models._files import brief
from hal.models._rope import rope_gaps, rope_spec
from hal.models._shard import Shard
from hal.ops.attention.spec import AttentionSpec
from hal.ops.deltanet.spec import DeltaNetSpec
from hal.ops.experts.spec import ExpertsSpec
from hal.ops.linear.spec import LinearSpec
from hal.ops.moe.spec import MoESpec
from hal.ops.norm.spec import NormSpec
from hal.ops.qkv.spec import QKVSpec
from hal.ops.router.spec import RouterSpec

Specs = dict[str, Spec[Any]]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_DENSE_MODULES: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_NO_OP = {
    "latent": ["latent attention (MLA), with its projections and cache"],
    "compressed": ["compressed and sparse attention, with its indexer", "hyper-connections between layers"],
}


def mixer_kinds(config: Config) -> list[str]:
    """For each layer, what mixes its tokens."""
    style, layers = config.family.mixers, range(config.num_hidden_layers)
    if style in _NO_OP:
        return [style for _ in layers]
    if style == "mamba":
        kinds = _listed(config, "layer_types") or ["mamba" for _ in layers]
        return [{"attention": FULL, LINEAR: "mamba"}.get(kind, kind) for kind in kinds]
    if listed := _listed(config, "layer_types"):
        return listed
    if style == "delta":
        return [LINEAR if (i + 1) % config.full_attention_interval else FULL for i in layers]
    if style == "alternating":
        return [FULL if i % 2 else SLIDING for i in layers]
    sliding = config.use_sliding_window and config.sliding_window is not None
    if style == "qwen2":
        return [SLIDING if sliding and i % 2 == 0 and i < config.max_window_layers else FULL for i in layers]
    return [SLIDING if sliding else FULL for _ in layers]


def feed_forward_kinds(config: Config) -> list[str]:
    """For each layer: "dense", "moe" or "hash_moe"."""
    if listed := _listed(config, "mlp_layer_types"):
        return listed
    dense = {*(config.mlp_only_layers or ()), *range(min(config.first_k_dense_replace or 0, config.num_hidden_layers))}
    return [
        "dense"
        if i in dense or not config.num_experts or (i + 1) % config.decoder_sparse_step
        else ("hash_moe" if i < config.num_hash_layers else "moe")
        for i in range(config.num_hidden_layers)
    ]


def _listed(config: Config, name: str) -> list[str] | None:
    kinds, layers = getattr(config, name), config.num_hidden_layers
    # DeepSeek-V4 lists its prediction layers too.
    if kinds is not None and (len(kinds) < layers or (len(kinds) > layers and name == "layer_types")):
        raise InvalidInput(f"the config's {name} has {len(kinds)} entries; expected num_hidden_layers, {layers}")
    return kinds and kinds[:layers]


@dataclass
class LayerBuilder:
    """Makes specs, and collects in `gaps` the parts that have none."""

    config: Config
    dtype: torch.dtype
    state_dtype: torch.dtype | None
    shard: Shard
    block_size: int | None
    max_position: int
    common: dict[str, Any]
    gaps: list[str] = field(default_factory=list)

    def layer(self, mixer: str, feed_forward: str, quant_of: Callable[..., QuantSpec | None]) -> Specs:
        """`quant_of(*modules)` gives the scheme of the op that holds those modules of this layer."""
        norm = self.norm()
        mixing = self._mixer(mixer, quant_of)
        return {"input_norm": norm, **mixing, "post_norm": norm, **self._feed_forward(feed_forward, quant_of)}

    def norm(self) -> NormSpec:
        config = self.config
        return NormSpec(
            size=config.hidden_size,
            dtype=self.dtype,
            eps=config.rms_norm_eps,
            offset=config.family.norm_offset,
            input_scale=config.residual_multiplier,
            **self.common,
        )

    def linear(self, inputs: int, outputs: int, quant: QuantSpec | None, has_bias: bool = False) -> LinearSpec:
        return LinearSpec(
            in_features=inputs, out_features=outputs, dtype=self.dtype, has_bias=has_bias, quant=quant, **self.common
        )

    def _gap(self, *parts: str) -> Specs:
        self.gaps += parts
        return {}

    def _mixer(self, kind: str, quant_of: Callable[..., QuantSpec | None]) -> Specs:
        style = self.config.family.mixers
        if style in _NO_OP:
            return self._gap(*_NO_OP[style])
        if kind == FULL or (kind == SLIDING and style in ("uniform", "qwen2", "alternating")):
            return self._attention(kind == SLIDING, quant_of)
        if kind == LINEAR and style == "delta":
            return self._delta_net(quant_of)
        return self._gap(f"layers of type {brief(kind)}")

    def _attention(self, sliding: bool, quant_of: Callable[..., QuantSpec | None]) -> Specs:
        config, family = self.config, self.config.family
        if sliding and not (config.use_sliding_window and config.sliding_window):
            raise InvalidInput("the config has sliding_attention layers, but its sliding_window is off or missing")
        all_heads, all_kv_heads = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads
        if all_heads % all_kv_heads:
            raise InvalidInput(
                f"the config's num_attention_heads is {all_heads}; "
                f"expected a multiple of num_key_value_heads, {all_kv_heads}"
            )
        heads, head_dim = len(self.shard.heads(all_heads)), config.head_dim or config.hidden_size // all_heads
        attention = AttentionSpec(
            num_heads=heads,
            num_kv_heads=len(self.shard.kv_heads(all_kv_heads)),
            head_dim=head_dim,
            dtype=self.dtype,
            block_size=self.block_size,
            scale=config.attention_multiplier,
            window=config.sliding_window if sliding else None,
            has_sinks=family.router == "gpt_oss",
            **self.common,
        )
        # The ranks' outputs are summed, so only the first one adds the bias.
        has_bias = config.attention_bias and family.output_bias and self.shard.tp_rank == 0
        output = self.linear(heads * head_dim, config.hidden_size, quant_of("self_attn.o_proj"), has_bias)

        gaps = rope_gaps(config)
        if config.clip_qkv is not None:
            gaps.append("clip_qkv, a clamp between the QK-norm and RoPE")
        if family.qk_norm == "across_heads" and self.shard.tp_size > 1:
            gaps.append("a QK-norm across heads that lie on different tensor-parallel ranks")
        if gaps:
            return self._gap(*gaps) | {"attention": attention, "output": output}
        qk_norm: Any = {"kind": family.qk_norm, "eps": config.rms_norm_eps, "offset": family.norm_offset}
        qkv = QKVSpec(
            attention=attention,
            hidden_size=config.hidden_size,
            rope=rope_spec(config, head_dim, self.max_position),
            qk_norm=qk_norm if family.qk_norm and config.use_qk_norm else None,
            has_bias=config.attention_bias,
            quant=quant_of("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output_gate=family.output_gate,
            **self.common,
        )
        return {"qkv": qkv, "attention": attention, "output": output}

    def _delta_net(self, quant_of: Callable[..., QuantSpec | None]) -> Specs:
        config, hidden = self.config, self.config.hidden_size
        if _ACTIVATIONS.get(config.hidden_act) != "silu":
            return self._gap(f"a delta net whose convolution ends in {brief(config.hidden_act)}")
        deltanet = DeltaNetSpec(
            num_key_heads=len(self.shard.heads(config.linear_num_key_heads)),
            num_value_heads=len(self.shard.heads(config.linear_num_value_heads)),
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            dtype=self.dtype,
            conv_size=config.linear_conv_kernel_dim,
            state_dtype=self.state_dtype or (config.mamba_ssm_dtype and getattr(torch, config.mamba_ssm_dtype)),
            **self.common,
        )
        values = deltanet.widths[2]
        return {
            "delta_input": self.linear(hidden, sum(deltanet.widths) + values, quant_of(*config.family.delta_modules)),
            # Few rows, and they set how fast the state decays: never quantised.
            "delta_gates": self.linear(hidden, 2 * deltanet.num_value_heads, None),
            "deltanet": deltanet,
            "delta_norm": self.norm().replace(size=deltanet.value_dim, offset=0.0, gated=True, input_scale=1.0),
            "output": self.linear(values, hidden, quant_of("linear_attn.out_proj")),
        }

    def _feed_forward(self, kind: str, quant_of: Callable[..., QuantSpec | None]) -> Specs:
        config, family = self.config, self.config.family
        if family.router != "gpt_oss" and config.hidden_act not in _ACTIVATIONS:
            return self._gap(f"the activation {brief(config.hidden_act)}")
        if kind in ("moe", "hash_moe"):
            return self._moe(kind == "hash_moe", quant_of)
        if kind != "dense":
            return self._gap(f"feed-forward layers of type {brief(kind)}")
        size, modules = config.intermediate_size, _DENSE_MODULES
        if family.mixers == "mamba":
            size, modules = config.shared_expert_intermediate_size, family.shared_modules
        if not size:
            raise InvalidInput("the config has layers without experts, and no intermediate size for them")
        return {"mlp": self._experts(1, 1, size, quant_of(*modules)).replace(has_bias=config.mlp_bias)}

    def _experts(self, count: int, top_k: int, size: int, quant: QuantSpec | None) -> ExpertsSpec:
        config, gpt_oss = self.config, self.config.family.router == "gpt_oss"
        kind = "gpt_oss" if gpt_oss else _ACTIVATIONS[config.hidden_act]
        activation: Any = {"kind": kind, "limit": config.swiglu_limit, "alpha": config.swiglu_alpha}
        return ExpertsSpec(
            num_experts=count,
            top_k=top_k,
            hidden_size=config.hidden_size,
            intermediate_size=len(self.shard.channels(size)),
            dtype=self.dtype,
            activation=activation,
            has_bias=gpt_oss,
            quant=quant,
            **self.common,
        )

    def _moe(self, hashed: bool, quant_of: Callable[..., QuantSpec | None]) -> Specs:
        config, family, shard = self.config, self.config.family, self.shard
        count, top_k, style = config.num_experts, config.num_experts_per_tok, family.router
        if not top_k or top_k > count:
            raise InvalidInput(f"the config's num_experts_per_tok is {brief(top_k)}; expected 1 to its {count} experts")
        if config.scoring_func not in _SCORINGS:
            return self._gap(f"router scores of type {brief(config.scoring_func)}")
        if style == "deepseek_v2" and config.topk_method not in ("greedy", "group_limited_greedy"):
            return self._gap(f"routing by {brief(config.topk_method)}")
        shared_size = config.shared_expert_intermediate_size or config.moe_intermediate_size * (
            config.n_shared_experts or 0
        )
        if shared_size and config.mlp_bias:
            return self._gap("a shared expert with biases")

        scoring: Any = "sigmoid" if style == "deepseek_v3" else _SCORINGS[config.scoring_func]
        grouped = config.topk_method != "greedy" and config.n_group != config.topk_group
        if grouped and not (config.n_group and config.topk_group):
            raise InvalidInput("the config gives one of n_group and topk_group; expected both")
        router = RouterSpec(
            num_experts=count,
            top_k=top_k,
            scoring=scoring,
            renormalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
            num_groups=(grouped and config.n_group) or 1,
            top_groups=(grouped and config.topk_group) or 1,
            has_selection_bias=style in ("deepseek_v3", "deepseek_v4") and not hashed,
            hashed=hashed,
            **self.common,
        )
        experts = self._experts(count, top_k, config.moe_intermediate_size, quant_of(*family.expert_modules))
        shared: Any = None
        if shared_size:
            size, quant = len(shard.channels(shared_size)), quant_of(*family.shared_modules)
            shared = {"intermediate_size": size, "has_gate": family.shared_gate, "quant": quant}
        moe = MoESpec(
            router=router,
            experts=experts.replace(num_local_experts=len(shard.experts(count)) if shard.ep_size > 1 else None),
            shared=shared,
            has_logit_bias=style == "gpt_oss",
            router_dtype=torch.float32 if style in ("deepseek_v2", "deepseek_v3") else None,
            tp_size=shard.tp_size,
            ep_size=shard.ep_size,
            **self.common,
        )
        return {"moe": moe}
