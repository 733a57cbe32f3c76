"""An MoE block whose routed experts work in a narrower space than the residual, as in Nemotron 3 Super and Kimi K3."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hal.models._runner.feed_forward import DenseBlock, SparseBlock
from hal.models._runner.loader import Loader, Specs


class LatentExpertsBlock(SparseBlock):
    """The router and the shared expert read the whole input."""

    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        super().__init__(load, layer, specs, whole)
        names = load.family.names

        def projection(role: str, module: str) -> Any:
            spec, name = specs[role], f"{layer}.{module}"
            return load.projection(name, spec, [load.checkpoint.matrix(name, spec.out_features, spec.in_features)])

        self.input, self.output = map(projection, ("experts_input", "experts_output"), names.latent_experts)
        self.norm = self.shared = None
        if "experts_norm" in specs:
            self.norm = load.norm(f"{layer}.{names.latent_experts_norm}", specs["experts_norm"])
        if "mlp" in specs:
            self.shared = DenseBlock(load, layer, specs, whole, names.shared)

    def __call__(self, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        routed = self.moe(self.input(x), logits=self.logits(x.float()), exchange=self.exchange)
        out = self.output(routed if self.norm is None else self.norm(routed))
        return out if self.shared is None else out + self.shared(x)
