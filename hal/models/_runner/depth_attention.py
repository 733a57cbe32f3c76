"""Kimi K3's residual: each branch reads a softmax-weighted mean of the sums of earlier blocks of layers."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hal.models._runner.loader import Loader

_MODULES = {
    "mixer_streams": "self_attention_res",
    "feed_forward_streams": "mlp_res",
    "final_streams": "output_attn_res",
}


class BlockSums(NamedTuple):
    finished: tuple[Tensor, ...]  # the embeddings, and then the sum of each block's outputs
    running: Tensor | None  # the sum so far in the current block


class DepthAttention:
    def __init__(self, load: Loader, prefix: str, role: str, block_size: int) -> None:
        """`prefix` is "layers.N." or, before the head, empty."""
        module, hidden = prefix + _MODULES[role], load.config.hidden_size
        gains, query = load.vector(f"{module}_norm.weight", hidden), load.vector(f"{module}_proj.weight", 1, hidden)
        self.query, self.eps = gains.float() * query[0].float(), load.config.rms_norm_eps
        self.starts_block = role == "mixer_streams" and int(prefix.split(".")[1]) % block_size == 0

    def __call__(self, x: Tensor, residual: BlockSums | None) -> tuple[Tensor, BlockSums]:
        finished, running = residual or ((), None)
        running = x if running is None else running + x
        sums = torch.stack([*finished, running], 1).float()
        scores = (sums * self.query).sum(2) * torch.rsqrt(sums.square().mean(2) + self.eps)
        mixed = (scores.softmax(1)[:, None] @ sums)[:, 0].to(x.dtype)
        return mixed, BlockSums((*finished, running), None) if self.starts_block else BlockSums(finished, running)
