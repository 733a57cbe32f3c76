"""The gated delta net."""

import torch
from torch import Tensor

import hal
from hal.vendor import DeltaNetKernel
from hal_backends.cpu.reference._shared import check_range, one_launch, sequences, silu, softplus


class DeltaNet(DeltaNetKernel):
    @one_launch
    def __call__(self, qkv: Tensor, a: Tensor, b: Tensor, state: hal.DeltaNetState, batch: hal.Batch) -> Tensor:
        spec = self.spec
        assert batch.state_slots is not None
        check_range("state slot", batch.state_slots[batch.kv_lens > 0], state.num_slots)
        conv_weight, a_log, dt_bias = (self.tensors[name].double() for name in ("conv_weight", "a_log", "dt_bias"))
        decay, beta = (-a_log.exp() * softplus(a.double() + dt_bias)).exp(), b.double().sigmoid()
        out = qkv.new_zeros(len(qkv), spec.num_value_heads, spec.value_dim)
        for sequence, rows, kv_len in sequences(batch):
            slot = int(batch.state_slots[sequence])
            if slot < 0:
                continue
            history, memory = state.conv[slot].double(), state.recurrent[slot].double()
            if kv_len == len(rows):
                history, memory = torch.zeros_like(history), torch.zeros_like(memory)
            for row in rows:
                window = torch.cat([history, qkv[row, None].double()])
                history = window[1:]
                q, k, v = silu((window * conv_weight.T).sum(0)).split(spec.widths)
                q, k, v = self._unit(q) / spec.key_dim**0.5, self._unit(k), v.view(-1, 1, spec.value_dim)
                memory = memory * decay[row, :, None, None]
                memory = memory + k.mT * beta[row, :, None, None] * (v - k @ memory)
                out[row] = (q @ memory)[:, 0]
            state.conv[slot], state.recurrent[slot] = history, memory
        return out

    def _unit(self, x: Tensor) -> Tensor:
        """Normalised, as [value heads, 1, key_dim]."""
        spec = self.spec
        x = x.view(-1, 1, spec.key_dim).repeat_interleave(spec.num_value_heads // spec.num_key_heads, 0)
        return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
