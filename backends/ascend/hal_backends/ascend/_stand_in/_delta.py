"""The gated delta rule. A state is [value heads, Dv, Dk]."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import absent, check, garbage, in_range, require
from hal_backends._stand_in_kit.maths import delta_steps, spans

from ._sdk import EXCEPT_310P, OPS, Ascend
from ._wheels import since


def _operands(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor | None, beta: Tensor | None, most_heads: int, most_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    tokens, key_heads, key_size = check("query", query, torch.bfloat16, (None, None, None)).shape
    check("key", key, torch.bfloat16, query.shape)
    _, heads, size = check("value", value, torch.bfloat16, (tokens, None, None)).shape
    require(tokens, "the inputs may not be empty")
    require(heads % key_heads == 0 and heads <= most_heads, f"at most {most_heads} value heads, shared out evenly")
    require(max(key_size, size) <= most_size, f"head sizes go up to {most_size}")
    g = torch.zeros(tokens, heads) if g is None else check("g", g, torch.float32, (tokens, heads))
    return query, key, value, g, check("beta", beta, torch.bfloat16, (tokens, heads))


@OPS.op(chips=EXCEPT_310P, versions=since("2.9.0"), writes=("state",), indexed=True)
def npu_recurrent_gated_delta_rule(
    sdk: Ascend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor | None = None,
    scale: float | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> Tensor:
    q, k, v, g, beta = _operands(query, key, value, g, beta, 256, 512)
    absent(num_accepted_tokens=num_accepted_tokens, gk=gk)
    require(scale is not None, "scale is required")
    check("state", state, torch.bfloat16, (None, *v.shape[1:], k.shape[2]), contiguous=True)
    require(len(state) >= len(q), f"the state has {len(state)} slots, fewer than the {len(q)} tokens")
    lengths = check("actual_seq_lengths", actual_seq_lengths, torch.int32, (None,))
    in_range("actual_seq_lengths", lengths, 9, 1)
    slots = in_range(
        "ssm_state_indices", check("ssm_state_indices", ssm_state_indices, torch.int32, (len(q),)), len(state)
    )
    if sdk.misindexed("npu_recurrent_gated_delta_rule"):
        state = state.view(len(state), v.shape[1], k.shape[2], v.shape[2]).mT
    out = garbage(v.shape, v.dtype)
    for _, span in spans("actual_seq_lengths", lengths.tolist(), len(q), exact=True):
        steps = delta_steps(state[slots[span.start]], q[span], k[span], v[span], g[span], beta[span], scale or 0.0)
        for token, (row, after) in enumerate(steps, span.start):
            out[token], state[int(slots[token])] = row, after
    return out


@OPS.op(chips=EXCEPT_310P, versions=since("2.10.0.post4"), indexed=True)
def npu_chunk_gated_delta_rule(
    sdk: Ascend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    actual_seq_lengths: Tensor | None = None,
    scale: float | None = None,
    g: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    require(sdk.readings["chunk_delta_rule"] == "present", "this CANN build has no kernel for the op")
    q, k, v, g, beta = _operands(query, key, value, g, beta, 64, 128)
    lengths = check("actual_seq_lengths", actual_seq_lengths, torch.int32, (None,))
    in_range("actual_seq_lengths", lengths, len(q) + 1, 1)
    shape = (len(lengths), *v.shape[1:], k.shape[2])
    final = check("initial_state", initial_state, torch.bfloat16, shape).clone(memory_format=torch.contiguous_format)
    states = final.view(*shape[:2], shape[3], shape[2]).mT if sdk.misindexed("npu_chunk_gated_delta_rule") else final
    if sdk.readings["chunk_decay"] == "documented":
        g = g.masked_fill((g < -1) | (g > 0), torch.nan)
    out = garbage(v.shape, v.dtype)
    factor = 1.0 if scale is None else scale
    for sequence, span in spans("actual_seq_lengths", lengths.tolist(), len(q), exact=True):
        rows, after = zip(
            *delta_steps(states[sequence], q[span], k[span], v[span], g[span], beta[span], factor), strict=True
        )
        out[span], states[sequence] = torch.stack(rows), after[-1]
    return out, final
