"""The specs of Kimi delta attention and of Mamba-2 as a layer's mixer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hal import DeltaNetSpec, InvalidInput, Mamba2Spec
from hal.core.files import brief

if TYPE_CHECKING:
    from hal.models._layer_plan import LayerPlan
    from hal.models._layers import LayerBuilder, Specs

_SILU = ("silu", "swish")


def kda_specs(builder: LayerBuilder, plan: LayerPlan) -> Specs:
    """The decay and the output's gate are each projected whole, or through a pair with the rank of one head."""
    config = builder.config
    if (activation := config.conv_act or config.hidden_act) not in _SILU:
        return builder._gap(f"a delta net whose convolution ends in {brief(activation)}")
    heads, size = len(builder.shard.heads(config.linear_num_key_heads)), config.linear_key_head_dim
    deltanet = DeltaNetSpec(
        num_key_heads=heads,
        num_value_heads=heads,
        key_dim=size,
        value_dim=size,
        decay_per_channel=True,
        decay_bound=config.linear_lower_bound,
        **builder.recurrent_fields(),
    )
    is_whole = {"kda_decay": config.full_rank_decay, "kda_output_gate": config.use_full_rank_gate}
    pairs, width = [role for role in is_whole if not is_whole[role]], heads * size
    norm = builder.norm().replace(size=size, offset=0.0, gated=True, gate_activation="sigmoid", input_scale=1.0)
    quant = builder._joined(plan.quants.kda_input, width)
    return {
        "kda_input": builder.linear(config.hidden_size, (3 + sum(is_whole.values())) * width, quant),
        # Few rows, and they set how fast the state changes: never quantised.
        "kda_gates": builder.linear(config.hidden_size, heads + len(pairs) * size, None),
        **dict.fromkeys(pairs, builder.linear(size, width, None)),
        "deltanet": deltanet,
        "delta_norm": norm,
        "output": builder._output(width, plan.quants.kda_output),
    }


def mamba_specs(builder: LayerBuilder, plan: LayerPlan) -> Specs:
    config, shard = builder.config, builder.shard
    if (activation := config.conv_act or config.hidden_act) not in _SILU:
        return builder._gap(f"a Mamba layer whose convolution ends in {brief(activation)}")
    heads, groups, size = config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_head
    if heads % groups:
        raise InvalidInput(f"the config has {heads} Mamba heads; expected a multiple of its {groups} groups")
    mamba = Mamba2Spec(
        num_heads=len(shard.heads(heads)),
        head_dim=config.mamba_expand * config.hidden_size // heads if size == "auto" else size,
        num_groups=len(shard.kv_heads(groups)),
        state_size=config.mamba_d_state,
        **builder.recurrent_fields(),
    )
    width, keys, _ = mamba.widths
    quant = builder._joined(plan.quants.mamba_input, width, keys)
    specs: Specs = {
        "mamba_input": builder.linear(config.hidden_size, width + sum(mamba.widths) + mamba.num_heads, quant),
        "mamba2": mamba,
    }
    if shard.tp_size <= groups:  # otherwise a group spans ranks, and the runner sums its squares over them
        gate = {"gated": True, "gate_first": True, "num_groups": mamba.num_groups}
        specs["mamba_norm"] = builder.norm().replace(size=width, offset=0.0, input_scale=1.0, **gate)
    return specs | {"output": builder._output(width, plan.quants.mamba_output)}
