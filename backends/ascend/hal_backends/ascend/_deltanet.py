"""The gated delta rule. The convolution and the gates stay in torch."""

import torch
from torch import Tensor

from hal import Batch, DeltaNetState
from hal.portable import PortableDeltaNet
from hal_backends._adapter_kit.deltanet import SdkDeltaNet


class ChunkedDeltaNet(SdkDeltaNet):
    needs: tuple[str, ...] = ("npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule")

    def decode(self, tokens: list[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, beta = tokens
        slots = torch.arange(len(q), dtype=torch.int32, device=q.device)
        out = self.plugin.sdk.npu_recurrent_gated_delta_rule(
            q,
            k,
            v,
            memory,
            beta=beta,
            g=log_decay,
            scale=self.spec.key_dim**-0.5,
            actual_seq_lengths=torch.ones_like(slots),
            ssm_state_indices=slots,
        )
        return out, memory

    def prefill(self, tokens: list[Tensor], memory: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, beta = tokens
        return self.plugin.sdk.npu_chunk_gated_delta_rule(
            q,
            k,
            v,
            beta=beta,
            g=log_decay,
            scale=self.spec.key_dim**-0.5,
            actual_seq_lengths=torch.tensor(lengths, dtype=torch.int32, device=q.device),
            initial_state=memory,
        )


class RecurrentDeltaNet(ChunkedDeltaNet):
    """Prefills in torch, for the CANN builds that lack the chunked op."""

    needs = ("npu_recurrent_gated_delta_rule",)

    def rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: DeltaNetState, batch: Batch
    ) -> Tensor:
        rule = SdkDeltaNet.rule if batch.decode_only else PortableDeltaNet.rule
        return rule(self, q, k, v, log_decay, beta, state, batch)
