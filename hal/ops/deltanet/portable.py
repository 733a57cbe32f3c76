import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.batch import Batch
from hal.core.pools import put_rows
from hal.ops.deltanet.spec import DeltaNetKernel, DeltaNetState
from hal.ops.portable_math import host_lengths, locate_rows, may_sync, without_autocast

_CHUNK = 64


class PortableDeltaNet(DeltaNetKernel):
    """The convolution and the gates, then `rule`, which can be overridden."""

    @without_autocast
    def __call__(self, qkv: Tensor, a: Tensor, b: Tensor, state: DeltaNetState, batch: Batch) -> Tensor:
        spec = self.spec
        q, k, v = self._convolve(qkv, state, batch).split(spec.widths, 1)
        q, k = (x.unflatten(1, (-1, spec.key_dim)) for x in (q, k))
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        log_decay = -self.tensors["a_log"].exp() * F.softplus(a.float() + self.tensors["dt_bias"])
        v = v.unflatten(1, (-1, spec.value_dim))
        return self.rule(q, k, v, log_decay, b.float().sigmoid(), state, batch).to(qkv.dtype)

    def sequence_states(self, state: DeltaNetState, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For each sequence: a slot that is safe to read, whether to write it, and whether to start from it."""
        assert batch.state_slots is not None
        query_lens = batch.query_start.diff()
        active = (batch.state_slots >= 0) & (batch.state_slots < state.num_slots) & (query_lens > 0)
        active = active & (batch.kv_lens > 0)
        return torch.where(active, batch.state_slots, 0).long(), active, active & (batch.kv_lens > query_lens)

    def read_states(self, state: DeltaNetState, batch: Batch) -> Tensor:
        """A copy of the recurrent state that each sequence starts from: zeros for a new or an inactive one."""
        slots, _, resumes = self.sequence_states(state, batch)
        return torch.where(resumes[:, None, None, None], state.recurrent[slots], 0)

    def write_states(self, memory: Tensor, state: DeltaNetState, batch: Batch) -> None:
        """Store one recurrent state for each sequence, except for the inactive ones."""
        slots, active, _ = self.sequence_states(state, batch)
        put_rows(state.recurrent, (slots,), memory.to(state.recurrent.dtype), active)

    def rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: DeltaNetState, batch: Batch
    ) -> Tensor:
        """The delta rule, updating `state.recurrent`. All float32: q and k [T, key heads, key_dim], normalised, with q
        not yet scaled; v [T, value heads, value_dim]; the gates [T, value heads].
        """
        spec = self.spec
        heads = torch.arange(spec.num_value_heads, device=q.device) // (spec.num_value_heads // spec.num_key_heads)
        tokens = (q[:, heads] * spec.key_dim**-0.5, k[:, heads], v, log_decay[..., None], beta[..., None])
        memory = self.read_states(state, batch).float()
        if may_sync(spec) and not batch.decode_only:
            out = v.new_zeros(v.shape)
            for sequence, (start, query_len, _) in enumerate(host_lengths(batch)):
                for first in range(start, start + query_len, _CHUNK):
                    rows = slice(first, min(first + _CHUNK, start + query_len))
                    result, memory[sequence] = _chunk(memory[sequence], *(x[rows].transpose(0, 1) for x in tokens))
                    out[rows] = result.transpose(0, 1)
        else:
            out, memory = _in_lockstep(memory, tokens, batch)
        self.write_states(memory, state, batch)
        return out

    def _convolve(self, qkv: Tensor, state: DeltaNetState, batch: Batch) -> Tensor:
        weight, reach = self.tensors["conv_weight"], self.spec.conv_size - 1
        total = qkv * weight[:, reach]
        if reach:
            slots, active, resumes = self.sequence_states(state, batch)
            history = torch.where(resumes[:, None, None], state.conv[slots], 0)
            inputs = torch.cat([qkv, history.flatten(0, 1)])

            def at(sequence: Tensor, offset: Tensor) -> Tensor:
                """A sequence's input by its offset from the first new token; negative reaches into the history."""
                new, old = batch.query_start[sequence] + offset, len(qkv) + (sequence + 1) * reach + offset
                return inputs[torch.where(offset >= 0, new, old).clamp(0, len(inputs) - 1)]

            sequence, offset, _ = locate_rows(batch)
            for back in range(1, reach + 1):
                total = total + at(sequence, offset - back) * weight[:, reach - back]
            latest = batch.query_start.diff()[:, None] + torch.arange(-reach, 0, device=qkv.device)
            put_rows(state.conv, (slots,), at(torch.arange(len(slots), device=qkv.device)[:, None], latest), active)
        return F.silu(total)


def _in_lockstep(memory: Tensor, tokens: tuple[Tensor, ...], batch: Batch) -> tuple[Tensor, Tensor]:
    """Fixed shapes: step i advances every sequence that has an i-th token."""
    sequence, offset, real = locate_rows(batch)
    rows, out = batch.query_start[:-1].long(), torch.zeros_like(tokens[2])
    for _ in range(batch.max_query_len):
        q, k, v, log_decay, beta = (x[rows.clamp(max=batch.num_tokens - 1)].unsqueeze(2) for x in tokens)
        decayed = memory * log_decay.exp()
        updated = decayed + k.mT * (beta * (v - k @ decayed))
        memory = torch.where((rows < batch.query_start[1:])[:, None, None, None], updated, memory)
        out = torch.where((real & (offset == 0))[:, None, None], (q @ updated)[sequence, :, 0], out)
        rows, offset = rows + 1, offset - 1
    return out, memory


def _chunk(memory: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The rule for [heads, n, *] tokens at once, as matmuls."""
    index = torch.arange(q.shape[1], device=q.device)
    later = index[:, None] > index
    # Summed per pair: a difference of running sums would lose small decays that follow a large one.
    between = torch.where(later, log_decay, 0).cumsum(1).exp()
    since_start = log_decay.cumsum(1).exp()
    solve = _unit_lower_inverse(torch.where(later, beta * between * (k @ k.mT), 0), index)
    corrections = solve @ (beta * (v - since_start * (k @ memory)))
    out = since_start * (q @ memory) + torch.where(later.T, 0, between * (q @ k.mT)) @ corrections
    return out, since_start[:, -1:] * memory + (k.mT * between[:, -1:]) @ corrections


def _unit_lower_inverse(lower: Tensor, index: Tensor) -> Tensor:
    """(I + lower)^-1, by inverting diagonal blocks of doubling size."""
    inverse, size = (index[:, None] == index).float().expand_as(lower), 1
    while size < len(index):
        block = index // size
        corner = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ torch.where(corner, lower, 0) @ inverse
        size *= 2
    return inverse
