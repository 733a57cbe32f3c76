"""Gemma 4's feed-forward: a dense MLP and the experts side by side."""

from __future__ import annotations

from torch import Tensor

from hal.models._runner.feed_forward import DenseBlock, SparseBlock
from hal.models._runner.loader import Loader, Specs


class SideBySideBlock(SparseBlock):
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        super().__init__(load, layer, specs, whole)
        count, hidden = specs["router_logits"].out_features, specs["router_logits"].in_features
        self.dense = DenseBlock(load, layer, specs, whole)
        self.mlp_output_norm = load.norm(f"{layer}.post_feedforward_layernorm_1", specs["mlp_output_norm"])
        gain = load.vector(f"{layer}.router.scale", hidden).float() / hidden**0.5
        self.router_norm = load.backend.build(specs["router_norm"], weight=gain)
        self.router = load.backend.build(specs["router"])
        self.expert_scales = load.vector(f"{layer}.router.per_expert_scale", count).float()
        self.moe_norm = load.norm(f"{layer}.pre_feedforward_layernorm_2", specs["moe_norm"])
        self.moe_output_norm = load.norm(f"{layer}.post_feedforward_layernorm_2", specs["moe_output_norm"])

    def both(self, x: Tensor, residual: Tensor) -> Tensor:
        """x is the residual as normed for the dense MLP."""
        weights, ids = self.router(self.logits(self.router_norm(residual).float()))
        routing = weights * self.expert_scales[ids], ids
        routed = self.moe(self.moe_norm(residual), routing=routing, exchange=self.exchange)
        return self.mlp_output_norm(self.dense(x)) + self.moe_output_norm(routed)
