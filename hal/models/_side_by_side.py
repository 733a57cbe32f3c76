"""The specs of Gemma 4's feed-forward: a dense MLP and the experts side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hal.models._layers import LayerBuilder, Specs


def side_by_side(builder: LayerBuilder, dense: Specs, sparse: Specs) -> Specs:
    """The router has a norm of its own and a scale for each expert, so it runs apart from the MoE op."""
    if "moe" not in sparse:
        return dense
    moe: Any = sparse["moe"]
    norm, logits = builder.norm(), builder.linear(moe.experts.hidden_size, moe.experts.num_experts, None)
    routing: Specs = {"router_norm": norm, "router_logits": logits.replace(dtype="float32"), "router": moe.router}
    return dense | {"mlp_output_norm": norm} | routing | {"moe_norm": norm, "moe": moe, "moe_output_norm": norm}
