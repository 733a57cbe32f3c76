"""The specs of a residual of several streams."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hal import HyperConnectionSpec

if TYPE_CHECKING:
    from hal.models._layers import LayerBuilder, Specs


def stream_specs(builder: LayerBuilder, role: str) -> Specs:
    """Before a mixer ("mixer_streams"), a feed-forward ("feed_forward_streams") or the head ("final_streams")."""
    config, final = builder.config, role == "final_streams"
    kind, count, hidden = config.family.streams, config.hc_mult, config.hidden_size
    if kind is None:
        return {}
    if kind == "gated":
        return {
            f"{role}_norm": builder.norm().replace(offset=0.0),
            # Beside the low-rank gates' input, the gain of each stream.
            f"{role}_down": builder.linear(count * hidden, config.hc_lowrank + (0 if final else count), None),
            f"{role}_up": builder.linear(config.hc_lowrank, count * hidden, None),
        }
    is_mean = role not in config.family.names.streams
    spec = HyperConnectionSpec(
        hidden_size=hidden,
        num_streams=count,
        dtype=builder.dtype,
        mixes=kind == "mixed",
        final=final,
        sinkhorn_steps=config.hc_sinkhorn_iters,
        eps=0.0 if is_mean else config.hc_eps,
        norm_eps=config.rms_norm_eps,
        post_scale=config.hc_magnitude,
        post_eps=0.0 if kind == "mixed" else config.hc_eps,
        **builder.common,
    )
    return {role: spec}
