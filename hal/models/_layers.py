"""The specs of one decoder layer, for one rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from hal import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    InvalidInput,
    LinearSpec,
    MoESpec,
    NormSpec,
    QKVSpec,
    QuantSpec,
    QueryTemperature,
    RouterSpec,
    Spec,
)
from hal.core.files import brief
from hal.models._config import Config
from hal.models._family import CHUNKED, CONV, FULL, INDEXED, KDA, LINEAR, MAMBA, NONE, SLIDING
from hal.models._indexer_layers import chosen_keys, indexer_layer, rope_of
from hal.models._latent_layers import latent_layer
from hal.models._layer_plan import LayerPlan, Quants
from hal.models._ngram_layers import ngram_specs
from hal.models._pooled_layers import pooled_layer
from hal.models._recurrent_layers import kda_specs, mamba_specs
from hal.models._rope import rope_gaps, rope_spec
from hal.models._shard import Shard
from hal.models._side_by_side import side_by_side
from hal.models._stored_quant.matrix import joined_format
from hal.models._stream_layers import stream_specs

Specs = dict[str, Spec[Any]]

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
    "gpt_oss": "gpt_oss",
    "situ": "situ",
}
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


@dataclass
class LayerBuilder:
    """Makes specs, and collects in `gaps` the parts that have none."""

    config: Config
    dtype: torch.dtype
    state_dtype: torch.dtype | None
    shard: Shard
    block_size: int | None
    cache_dtype: Literal["fp8", "int8"] | None
    max_position: int
    common: dict[str, Any]
    is_quantised: bool
    """The checkpoint is, so its blocks are given."""
    gaps: list[str] = field(default_factory=list)
    state_options: dict[str, Any] = field(default_factory=dict)
    """`max_drafts` and `saves_state`, where they are asked for: fields of every spec with a state."""

    def layer(self, plan: LayerPlan) -> Specs:
        """The specs by role, in the order in which they run."""
        norms = dict.fromkeys(self.config.family.names.norms, self.norm())
        for role, branch in (("input_norm", plan.mixer), ("post_norm", plan.feed_forward)):
            if branch == NONE:
                del norms[role]
        if self.config.family.norms_only_moe_output and plan.feed_forward == "dense":
            del norms["feed_forward_output_norm"]

        def norm(role: str) -> Specs:
            return {role: norms[role]} if role in norms else {}

        mixing = ngram_specs(self) if plan.has_ngrams else {}
        mixing |= stream_specs(self, "mixer_streams") | norm("input_norm") | self._mixer(plan)
        mixing |= norm("mixer_output_norm") | stream_specs(self, "feed_forward_streams")
        return mixing | norm("post_norm") | self._feed_forward(plan) | norm("feed_forward_output_norm")

    def final(self) -> Specs:
        """What comes between the last layer and the head. Gated streams have their own norm."""
        norm: Specs = {} if self.config.family.streams == "gated" else {"final_norm": self.norm()}
        return stream_specs(self, "final_streams") | norm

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

    def recurrent_fields(self) -> dict[str, Any]:
        """What the specs of the delta net and of Mamba-2 share."""
        config = self.config
        state_dtype = self.state_dtype or (config.mamba_ssm_dtype and getattr(torch, config.mamba_ssm_dtype))
        fields = {"dtype": self.dtype, "state_dtype": state_dtype, "conv_size": config.linear_conv_kernel_dim}
        return fields | self.state_options | self.common

    def _joined(self, quant: QuantSpec | None, *heights: int) -> QuantSpec | None:
        """For an op whose matrix is joined from runs of so many rows."""
        return joined_format(quant, heights) if quant and self.is_quantised else quant

    def _output(self, inputs: int, quant: QuantSpec | None, has_bias: bool = False) -> LinearSpec:
        """A mixer's last projection, of which each rank holds `inputs` columns."""
        ranks, block = self.shard.tp_size, column_block(quant)
        if ranks > 1 and quant and inputs % block:
            sizes = [size for size in range(1, min(ranks, 1024)) if size == 1 or inputs * ranks % (size * block) == 0]
            raise InvalidInput(
                f"tp_size is {ranks}, which cuts the output projection's {quant.scheme} blocks of {block} columns; "
                f"expected {' or '.join(map(str, sizes))}"
            )
        return self.linear(inputs, self.config.hidden_size, quant, has_bias)

    def _gap(self, *parts: str) -> Specs:
        self.gaps += parts
        return {}

    def _mixer(self, plan: LayerPlan) -> Specs:
        if plan.mixer not in self.config.family.mixers:
            return self._gap(f"layers of type {brief(plan.mixer)}")
        if self.config.family.pools_rows:
            return pooled_layer(self, plan)
        if plan.mixer == NONE:
            return {}
        if plan.mixer in (KDA, MAMBA):
            return (kda_specs if plan.mixer == KDA else mamba_specs)(self, plan)
        builders = dict.fromkeys((FULL, SLIDING, CHUNKED, INDEXED), self._attention)
        if self.config.family.latent and plan.mixer in (FULL, INDEXED):
            return latent_layer(self, plan)
        return (builders | {LINEAR: self._delta_net, CONV: self._short_conv})[plan.mixer](plan)

    def _attention(self, plan: LayerPlan) -> Specs:
        config, family, sliding = self.config, self.config.family, plan.mixer == SLIDING
        if sliding and not (config.use_sliding_window and config.sliding_window):
            raise InvalidInput("the config has sliding_attention layers, but its sliding_window is off or missing")
        if plan.mixer == CHUNKED and not config.attention_chunk_size:
            raise InvalidInput("the config has chunked_attention layers, but its attention_chunk_size is null")
        all_heads = plan.heads or config.num_attention_heads
        all_kv_heads = (config.num_key_value_heads or all_heads) * (family.sliding_kv_factor if sliding else 1)
        head_dim = config.head_dim or config.hidden_size // all_heads
        if plan.mixer == FULL:
            all_kv_heads, head_dim = (
                config.num_global_key_value_heads or all_kv_heads,
                config.global_head_dim or head_dim,
            )
        if all_heads % all_kv_heads:
            raise InvalidInput(
                f"the config's num_attention_heads is {all_heads}; "
                f"expected a multiple of num_key_value_heads, {all_kv_heads}"
            )
        heads = len(self.shard.heads(all_heads))
        attention = AttentionSpec(
            num_heads=heads,
            num_kv_heads=len(self.shard.kv_heads(all_kv_heads)),
            head_dim=head_dim,
            dtype=self.dtype,
            block_size=self.block_size,
            scale=config.attention_multiplier,
            window=config.sliding_window if sliding else None,
            chunk=config.attention_chunk_size if plan.mixer == CHUNKED else None,
            value_dim=config.value_head_dim,
            has_sinks=sliding if family.sinks == "sliding" else family.sinks,
            cache_dtype=self.cache_dtype,
            **(chosen_keys(self, all_kv_heads) if plan.indexer else {}),
            **self.common,
        )
        # The ranks' outputs are summed, so only the first one adds the bias.
        has_bias = config.attention_bias and family.output_bias and self.shard.tp_rank == 0
        output = self._output(heads * attention.value_size, plan.quants.attention_output, has_bias)

        gaps = rope_gaps(config, plan.rope, head_dim) if plan.rope else []
        if config.clip_qkv is not None:
            gaps.append("clip_qkv, a clamp between the QK-norm and RoPE")
        if family.qk_norm == "across_heads" and self.shard.tp_size > 1:
            gaps.append("a QK-norm across heads that lie on different tensor-parallel ranks")
        rope = None if gaps or not plan.rope else rope_spec(config, plan.rope, head_dim, self.max_position)
        if family.norms_after_rope and rope and rope.amplitude != 1:
            gaps.append("a QK-norm after a rotation that scales")
        if gaps:
            return self._gap(*gaps) | {"attention": attention, "output": output}
        qk_norm: Any = {"kind": family.qk_norm, "eps": config.rms_norm_eps, "offset": family.norm_offset}
        qk_norm["norms_values"] = family.norms_values
        # Llama 4 norms in the layers that rotate, and tempers the queries of the others.
        is_unrotated = config.no_rope_layer_interval and not plan.rope
        temperature = None
        if is_unrotated and config.attn_temperature_tuning and config.attn_scale:
            temperature = QueryTemperature(strength=config.attn_scale, period=config.floor_scale, offset=1)
        keys, values = (attention.num_kv_heads * size for size in (head_dim, attention.value_size))
        queries = head_dim if family.output_gate == "in_query" else heads * head_dim
        qkv = QKVSpec(
            attention=attention,
            hidden_size=config.hidden_size,
            rope=rope,
            qk_norm=qk_norm if family.qk_norm and config.use_qk_norm and not is_unrotated else None,
            has_bias=config.attention_bias,
            quant=self._joined(plan.quants.qkv, queries, keys, values),
            keys_as_values=config.attention_k_eq_v and plan.mixer == FULL,
            temperature=temperature,
            output_gate=family.output_gate is not None,
            **self.common,
        )
        specs: Specs = {"qkv": qkv} | indexer_layer(self, plan, config.hidden_size, rope_of(qkv))
        specs["attention"] = attention
        if family.softplus_gate:
            width = heads if config.gating in (True, "per-head") else heads * head_dim
            specs["output_gate"] = self.linear(config.hidden_size, width, None)
        return specs | {"output": output}

    def _short_conv(self, plan: LayerPlan) -> Specs:
        hidden = self.config.hidden_size
        channels = len(self.shard.heads(hidden))
        return {
            "conv_input": self.linear(hidden, 3 * channels, self._joined(plan.quants.conv_input, channels)),
            "output": self._output(channels, plan.quants.conv_output),
        }

    def _delta_net(self, plan: LayerPlan) -> Specs:
        config, hidden = self.config, self.config.hidden_size
        if _ACTIVATIONS.get(config.hidden_act) != "silu":
            return self._gap(f"a delta net whose convolution ends in {brief(config.hidden_act)}")
        deltanet = DeltaNetSpec(
            num_key_heads=len(self.shard.heads(config.linear_num_key_heads)),
            num_value_heads=len(self.shard.heads(config.linear_num_value_heads)),
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            **self.recurrent_fields(),
        )
        keys, _, values = deltanet.widths
        # Qwen3-Next stores its rows in groups, one for each key head.
        groups = deltanet.num_key_heads if config.family.names.delta_input[0].endswith("qkvz") else 1
        input_quant = self._joined(plan.quants.delta_input, keys // groups, values // groups)
        norm = self.norm().replace(size=deltanet.value_dim, offset=0.0, gated=True, input_scale=1.0)
        return {
            "delta_input": self.linear(hidden, sum(deltanet.widths) + values, input_quant),
            # Few rows, and they set how fast the state decays: never quantised.
            "delta_gates": self.linear(hidden, 2 * deltanet.num_value_heads, None),
            "deltanet": deltanet,
            "delta_norm": norm.replace(gate_activation=config.output_gate_type or "silu"),
            "output": self._output(values, plan.quants.delta_output),
        }

    def _feed_forward(self, plan: LayerPlan) -> Specs:
        config, kind = self.config, plan.feed_forward
        if kind == NONE and NONE in config.family.mixers:
            return {}
        if config.hidden_act not in _ACTIVATIONS:
            return self._gap(f"the activation {brief(config.hidden_act)}")
        if kind == "moe" and config.family.dense_beside_experts:
            dense = self._feed_forward(plan._replace(feed_forward="dense"))
            return side_by_side(self, dense, self._moe(False, plan.quants))
        if kind in ("moe", "hash_moe"):
            return self._moe(kind == "hash_moe", plan.quants)
        if kind != "dense":
            return self._gap(f"feed-forward layers of type {brief(kind)}")
        # Where Granite has no routed experts, its shared one is the dense MLP.
        names = config.family.names
        size = config.shared_expert_intermediate_size if names.dense == names.shared else config.intermediate_size
        if not size:
            raise InvalidInput("the config has layers without experts, and no intermediate size for them")
        return {"mlp": self._experts(1, 1, size, plan.quants.dense, config.mlp_bias)}

    def _experts(self, count: int, top_k: int, size: int, quant: QuantSpec | None, has_bias: bool) -> ExpertsSpec:
        config = self.config
        kind = _ACTIVATIONS[config.hidden_act]
        limit = None if count == 1 and config.family.limits_only_routed else config.swiglu_limit
        activation: Any = {"kind": kind, "limit": limit, "alpha": config.swiglu_alpha}
        if kind == "situ":  # a cap so large that it does nothing stands for none
            caps = config.activation_situ_beta or 1.0, config.activation_situ_linear_beta or 1e15
            activation |= {"gate_cap": caps[0], "up_cap": caps[1]}
        return ExpertsSpec(
            num_experts=count,
            top_k=top_k,
            hidden_size=config.hidden_size,
            intermediate_size=len(self.shard.channels(size, column_block(quant))),
            dtype=self.dtype,
            activation=activation,
            gated=config.family.gated_experts,
            has_bias=has_bias,
            quant=self._joined(quant, 1 if config.family.names.stacks == "interleaved" else size),
            **self.common,
        )

    def _moe(self, hashed: bool, quants: Quants) -> Specs:
        config, family, shard = self.config, self.config.family, self.shard
        count, top_k = config.num_experts, config.num_experts_per_tok
        if not top_k or top_k > count:
            raise InvalidInput(f"the config's num_experts_per_tok is {brief(top_k)}; expected 1 to its {count} experts")
        if config.scoring_func not in _SCORINGS:
            return self._gap(f"router scores of type {brief(config.scoring_func)}")
        if "topk_method" in family.defaults and config.topk_method not in ("greedy", "group_limited_greedy"):
            return self._gap(f"routing by {brief(config.topk_method)}")
        shared_size = config.shared_expert_intermediate_size or config.moe_intermediate_size * (
            config.n_shared_experts or 0
        )
        if shared_size and config.mlp_bias:
            return self._gap("a shared expert with biases")

        scoring: Any = _SCORINGS[config.scoring_func]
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
            has_selection_bias=family.selection_bias and not hashed,
            hashed=hashed,
            **self.common,
        )
        experts = self._experts(count, top_k, config.moe_intermediate_size, quants.experts, family.expert_bias)
        shared: Any = None
        if shared_size:
            size = len(shard.channels(shared_size, column_block(quants.shared)))
            quant = self._joined(quants.shared, shared_size)
            shared = {"intermediate_size": size, "has_gate": family.shared_gate, "quant": quant}
        moe = MoESpec(
            router=router,
            experts=experts.replace(
                weight_input=family.weight_input,
                num_local_experts=len(shard.experts(count)) if shard.ep_size > 1 else None,
            ),
            shared=shared,
            has_logit_bias=family.expert_bias,
            router_dtype=torch.float32 if family.float32_router else None,
            tp_size=shard.tp_size,
            ep_size=shard.ep_size,
            **self.common,
        )
        logits: Specs = {"router_logits": self.linear(config.hidden_size, count, None).replace(dtype=torch.float32)}
        if config.moe_latent_size:
            return logits | self._latent_experts(moe, config.moe_latent_size, shared_size, quants)
        if shared and family.limits_only_routed:  # the op would give its shared expert the routed ones' activation
            return {"moe": moe.replace(shared=None), "mlp": self._experts(1, 1, shared_size, quants.shared, False)}
        return (logits if family.own_routing else {}) | {"moe": moe}

    def _latent_experts(self, moe: MoESpec, size: int, shared_size: int, quants: Quants) -> Specs:
        """The routed experts between two projections, which are whole on every rank, and the shared one beside them."""
        hidden = self.config.hidden_size
        specs: Specs = {
            "experts_input": self.linear(hidden, size, quants.experts_input),
            "moe": moe.replace(experts=moe.experts.replace(hidden_size=size), shared=None, router_dtype=None),
        }
        if self.config.latent_moe_use_norm:
            specs["experts_norm"] = self.norm().replace(size=size)
        specs["experts_output"] = self.linear(size, hidden, quants.experts_output)
        return specs | ({"mlp": self._experts(1, 1, shared_size, quants.shared, False)} if shared_size else {})


def column_block(quant: QuantSpec | None) -> int:
    """Ranks divide a matrix's inputs in runs of this many."""
    return quant._format.block("columns") if quant else 1
