"""LFM2's mixer: a short causal convolution between two gates."""

from __future__ import annotations

from torch import Tensor

import hal
from hal.core.speculation import check_accepted
from hal.models._runner.history import Convolution
from hal.models._runner.loader import Loader, Specs


class ShortConv:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        name, hidden = f"{layer}.conv", load.config.hidden_size
        own, matrix = load.ranks.shard.heads(hidden), load.checkpoint.matrix(f"{name}.in_proj", 3 * hidden, hidden)
        rows = [matrix.rows(own, part * hidden) for part in range(3)]
        self.input = load.projection(f"{name}.input", specs["conv_input"], rows)
        weight = load.vector(f"{name}.conv.weight", hidden, 1, load.config.linear_conv_kernel_dim)
        self.conv = Convolution(load, weight[own.start : own.stop])
        self.output = load.output(f"{name}.out_proj", specs["output"], whole["output"], own)

    def new_cache(self, num_blocks: int, num_slots: int) -> Tensor:
        return self.conv.new_ring(num_slots)

    def commit(self, ring: Tensor, batch: hal.Batch, accepted: Tensor) -> None:
        """A ring needs no more: the next step's lengths say which drafts were accepted."""
        check_accepted(self.conv, batch, accepted)

    def __call__(self, x: Tensor, ring: Tensor, batch: hal.Batch, **marks: Tensor) -> Tensor:
        before, after, x = self.input(x).chunk(3, 1)
        return self.output(after * self.conv(before * x, ring, batch, marks))
