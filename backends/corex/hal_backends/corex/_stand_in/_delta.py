"""The gated delta rule: private bindings that take only positional arguments. The pool is [slots, Hv, Dv, Dk]."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, absent, check, in_range, require
from hal_backends._stand_in_kit.maths import delta_steps, lengths_from_offsets, spans

from ._sdk import OPS, SINCE_07, Corex


def _scan(
    sdk: Corex,
    op: str,
    operands: tuple[Tensor, ...],
    lengths: list[int],
    slots: Tensor,
    resumed: list[int],
    scale: float,
    l2norm: bool,
) -> None:
    q, k, v, out, g, beta, state = operands
    tokens, key_heads, key_size = check("q", q, HALF, (None, None, None), contiguous=True).shape
    check("k", k, q.dtype, q.shape, contiguous=True)
    _, heads, size = check("v", v, q.dtype, (tokens, None, None), contiguous=True).shape
    check("out", out, q.dtype, v.shape, contiguous=True)
    check("g", g, torch.float32, (tokens, heads), contiguous=True)
    check("beta", beta, q.dtype, (tokens, heads), contiguous=True)
    # The vendor's tests run the chunked op on a float32 pool, at slot 0. Both points are open only for decode.
    decodes = op == "fused_recurrent_gated_delta_rule"
    narrow = decodes and sdk.readings["state_dtype"] == "bfloat16"
    dtypes = torch.bfloat16 if narrow else (torch.bfloat16, torch.float32)
    check("state", state, dtypes, (None, heads, size, key_size), contiguous=True)
    require(heads % key_heads == 0, "the value heads must be a multiple of the key heads")
    require(sdk.readings["empty_sequence"] == "allowed" or min(lengths) > 0, "a sequence is empty")
    places = in_range("the state slots", slots, len(state)).tolist()
    if l2norm:
        q, k = (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if sdk.misindexed(op):
        state = state.view(len(state), heads, key_size, size).mT
    for sequence, span in spans("cu_seqlens", lengths, tokens):
        if decodes and places[sequence] == 0 and sdk.readings["null_slot"] == "skipped":
            out[span] = torch.nan
            continue
        held = state[places[sequence]]
        start = held if resumed[sequence] else torch.zeros_like(held)
        rows, after = zip(*delta_steps(start, q[span], k[span], v[span], g[span], beta[span], scale), strict=True)
        out[span] = torch.stack(rows)
        held.copy_(after[-1])


@OPS.op(
    module="infer", versions=SINCE_07, writes=("out", "state"), syncs="reads a CPU copy of the lengths", indexed=True
)
def chunk_gated_delta_rule(
    sdk: Corex,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    has_initial: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_cpu: Tensor,
    slots: Tensor,
    scale: float,
    out_index: Tensor | None,
    /,
) -> None:
    absent(out_index=out_index)
    lengths = lengths_from_offsets("cu_seqlens", cu_seqlens)
    require(lengths == lengths_from_offsets("cu_seqlens_cpu", cu_seqlens_cpu), "the two copies of the lengths differ")
    resumed = check("has_initial", has_initial, torch.int32, (len(lengths),), contiguous=True).tolist()
    check("slots", slots, torch.int32, (len(lengths),), contiguous=True)
    _scan(sdk, "chunk_gated_delta_rule", (q, k, v, out, g, beta, state), lengths, slots, resumed, scale, False)


@OPS.op(module="infer", versions=SINCE_07, writes=("out", "state"), indexed=True)
def fused_recurrent_gated_delta_rule(
    sdk: Corex,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    slots_2d: Tensor,
    scale: float,
    l2norm: bool,
    n_accepted: Tensor | None,
    out_index: Tensor | None,
    /,
) -> None:
    absent(n_accepted=n_accepted, out_index=out_index)
    lengths = lengths_from_offsets("cu_seqlens", cu_seqlens)
    require(max(lengths) <= 1, "without speculation a sequence has one token")
    slots = check("slots_2d", slots_2d, torch.int32, (len(lengths), 1), contiguous=True)[:, 0]
    operands = (q, k, v, out, g, beta, state)
    _scan(sdk, "fused_recurrent_gated_delta_rule", operands, lengths, slots, [1] * len(lengths), scale, l2norm)
