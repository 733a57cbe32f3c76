"""LFM2's mixer: a short causal convolution between two gates."""

from __future__ import annotations

from torch import Tensor

import hal
from hal.models._runner.history import convolved, new_history
from hal.models._runner.loader import Loader, Specs


class ShortConv:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        name, hidden = f"{layer}.conv", load.config.hidden_size
        own, matrix = load.ranks.shard.heads(hidden), load.checkpoint.matrix(f"{name}.in_proj", 3 * hidden, hidden)
        rows = [matrix.rows(own, part * hidden) for part in range(3)]
        self.input = load.projection(f"{name}.input", specs["conv_input"], rows)
        weight = load.vector(f"{name}.conv.weight", hidden, 1, load.config.linear_conv_kernel_dim)
        self.weight, self.dtype = weight[own.start : own.stop, 0].T.float(), load.dtype
        self.output = load.output(f"{name}.out_proj", specs["output"], whole["output"], own)

    def new_cache(self, num_blocks: int, num_slots: int) -> Tensor:
        taps, width = self.weight.shape
        return new_history(num_slots, taps - 1, width, self.dtype, self.weight.device)

    def __call__(self, x: Tensor, ring: Tensor, batch: hal.Batch) -> Tensor:
        before, after, x = self.input(x).chunk(3, 1)
        return self.output(after * convolved(before * x, self.weight, ring, batch))
