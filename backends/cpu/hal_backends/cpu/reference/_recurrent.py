"""The walk through each sequence's tokens that the delta net and Mamba-2 share, with drafts and saving."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal_backends.cpu.reference._shared import check_range, sequences, silu


class Token(NamedTuple):
    """S = exp(log_decay) * S + outer(key, update), and out = query @ S + skipped. Each is [heads or key heads, *]."""

    key: Tensor
    update: Tensor
    log_decay: Tensor
    query: Tensor
    skipped: Tensor | float = 0.0


Rule = Callable[[int, Tensor, Tensor], Token]  # from a row, its convolved inputs and the state before it


def walk(
    kernel: Any, x: Tensor, rule: Rule, state: hal.RecurrentState, batch: hal.Batch, marks: Mapping[str, Tensor]
) -> Tensor:
    spec, sizes = kernel.spec, kernel.spec.state_sizes
    assert batch.state_slots is not None
    check_range("state slot", batch.state_slots[batch.kv_lens > 0], state.num_slots)
    weight, bias = kernel.tensors["conv_weight"].double(), kernel.tensors.get("conv_bias", 0)
    out = x.new_zeros(len(x), sizes.heads, sizes.value_dim)
    for sequence, rows, kv_len in sequences(batch):
        slot = int(batch.state_slots[sequence])
        if slot < 0:
            continue
        mark = {name: int(values[sequence]) for name, values in marks.items()}
        drafts = min(max(mark.get("drafts", 0), 0), spec.max_drafts, len(rows))
        if kv_len == len(rows):
            state.conv[slot], state.recurrent[slot] = 0, 0
        history, memory = state.conv[slot].double(), state.recurrent[slot].double()
        for length, row in enumerate(rows, kv_len - len(rows) + 1):
            window = torch.cat([history, x[row, None].double()])
            token = rule(row, silu((window * weight.T).sum(0) + bias), memory)
            history, memory = window[1:], _advanced(memory, token.key, token.update, token.log_decay)
            out[row] = read(token.query, memory) + token.skipped
            if (draft := length - (kv_len - drafts) - 1) >= 0:
                assert state.draft_inputs is not None and state.draft_updates is not None
                state.draft_inputs[slot, draft] = x[row]
                state.draft_updates[slot, draft] = torch.cat([part.flatten() for part in token[:3]])
                continue
            if length == kv_len - drafts:
                state.conv[slot], state.recurrent[slot] = history, memory
            if length == mark.get("save_lens") and 0 <= mark["save_slots"] < state.num_slots:
                state.conv[mark["save_slots"]], state.recurrent[mark["save_slots"]] = history, memory
    return out


def commit(kernel: Any, state: hal.RecurrentState, batch: hal.Batch, accepted: Tensor) -> None:
    sizes = kernel.spec.state_sizes
    assert batch.state_slots is not None and state.draft_inputs is not None and state.draft_updates is not None
    check_range("state slot", batch.state_slots[batch.kv_lens > 0], state.num_slots)
    for sequence, _, _ in sequences(batch):
        slot = int(batch.state_slots[sequence])
        if slot < 0:
            continue
        history, memory = state.conv[slot], state.recurrent[slot].double()
        for draft in range(min(int(accepted[sequence]), kernel.spec.max_drafts)):
            key, update, log_decay = state.draft_updates[slot, draft].double().split(sizes.update_widths)
            per_head = (update.view(sizes.heads, -1), log_decay.view(sizes.heads, -1))
            memory = _advanced(memory, key.view(sizes.key_heads, -1), *per_head)
            history = torch.cat([history, state.draft_inputs[slot, draft, None]])[1:]
        state.conv[slot], state.recurrent[slot] = history, memory


def _advanced(memory: Tensor, key: Tensor, update: Tensor, log_decay: Tensor) -> Tensor:
    """Each of the three is [heads, *], and the key may have fewer heads."""
    return memory * log_decay.exp()[:, :, None] + _shared(key, len(memory))[:, :, None] * update[:, None]


def read(x: Tensor, memory: Tensor) -> Tensor:
    """x @ S for each head."""
    return (_shared(x, len(memory))[:, None] @ memory)[:, 0]


def _shared(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // len(x), 0)
