"""The delta rule through an SDK."""

import torch
from torch import Tensor

from hal import Batch, DeltaNetState
from hal.portable import PortableDeltaNet
from hal.vendor import ActiveSequences
from hal_backends._adapter_kit.padding import with_padding_rows


class SdkDeltaNet(PortableDeltaNet):
    """Runs an SDK's delta rule on a copy of the batch's states.

    The SDKs can neither skip a padding row nor start a decoded sequence from zero, and would do both in the pool.
    """

    state_layout = "value_major"

    def decode(self, tokens: list[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        """One token a sequence, to (out, new memory).

        `tokens` is contiguous q, k, v, log decay and beta; `memory` is [sequences, value heads, value_dim, key_dim].
        """
        raise NotImplementedError

    def prefill(self, tokens: list[Tensor], memory: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: DeltaNetState, batch: Batch
    ) -> Tensor:
        dtype = self.spec.dtype
        tokens = [x.contiguous() for x in (q.to(dtype), k.to(dtype), v.to(dtype), log_decay, beta.to(dtype))]
        memory = self.read_states(state, batch).transpose(2, 3).contiguous()
        if batch.decode_only:
            out, memory = self.decode(tokens, memory)
        else:
            real = ActiveSequences.of(batch)
            if not real.tokens:
                return torch.zeros_like(v)
            out, final = self.prefill([x[: real.tokens] for x in tokens], memory[real.select], real.query_lens)
            memory[real.select] = final
        self.write_states(memory.transpose(2, 3), state, batch)
        return with_padding_rows(out, batch.num_tokens)
