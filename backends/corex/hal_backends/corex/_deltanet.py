"""The gated delta rule, through ixformer's private bindings, which take positional arguments only."""

from itertools import accumulate

import torch
from torch import Tensor

from hal_backends._adapter_kit.deltanet import SdkDeltaNet


class DeltaRule(SdkDeltaNet):
    needs = ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule")

    def decode(self, tokens: list[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, beta = tokens
        out, (pool, slots) = torch.empty_like(v), _pool(memory)
        starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        scale, l2norm = self.spec.key_dim**-0.5, False  # q and k are normalised already
        self.plugin.sdk.fused_recurrent_gated_delta_rule(
            q, k, v, out, log_decay, beta, pool, starts, slots[:, None], scale, l2norm, None, None
        )
        return out, pool[1:]

    def prefill(self, tokens: list[Tensor], memory: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, beta = tokens
        out, (pool, slots) = torch.empty_like(v), _pool(memory)
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        scale, has_initial = self.spec.key_dim**-0.5, torch.ones_like(slots)
        self.plugin.sdk.chunk_gated_delta_rule(
            q, k, v, out, log_decay, beta, pool, has_initial, starts.to(q.device), starts, slots, scale, None
        )
        return out, pool[1:]


def _pool(memory: Tensor) -> tuple[Tensor, Tensor]:
    """A pool and its slots. Slot 0 stays unused, because the ops may take it for padding."""
    slots = torch.arange(1, len(memory) + 1, dtype=torch.int32, device=memory.device)
    return torch.cat([torch.zeros_like(memory[:1]), memory]), slots
