"""What the kernels of the delta net and of Mamba-2 share: a sequence's slot and marks, the gates, and a row's layout.

Per token:  S *= exp(g);  S += k u';  out = S'q.  The delta net has unit q and k, and u = beta (v - S'k). Mamba-2, which
passes no `b`, has u = step v and adds skip v to the output.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .common import Block, Pointer, Scalar, sigmoid, softplus

_EPS = tl.constexpr(1e-6)


class Weights(NamedTuple):
    taps: torch.Tensor  # [conv size, channels], oldest first
    conv_bias: torch.Tensor | None
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    skip: torch.Tensor | None
    key_heads: int
    per_channel: bool = False
    bound: float | None = None


class Sequences(NamedTuple):
    """A batch and its marks, in the order in which the kernels take them. No `query_start` means decode."""

    query_start: torch.Tensor | None
    kv_lens: torch.Tensor
    slots: torch.Tensor
    drafts: torch.Tensor | None = None
    save_lens: torch.Tensor | None = None
    save_slots: torch.Tensor | None = None


@triton.jit
def state_of(
    sequence: Scalar, query_len: Scalar, kv_lens: Pointer, slots: Pointer, sequences: Scalar, slot_count: Scalar
) -> tuple[Scalar, Scalar, Scalar]:
    """A sequence's slot, whether to read the state in it, and whether to write it."""
    slot = tl.load(slots + sequence, mask=sequence < sequences, other=-1)
    kv_len = tl.load(kv_lens + sequence, mask=sequence < sequences, other=0)
    keeps = (slot >= 0) & (slot < slot_count) & (kv_len > 0) & (query_len > 0)
    return slot.to(tl.int64), keeps & (kv_len > query_len), keeps


@triton.jit
def settled_tokens(
    sequence: Scalar, query_len: Scalar, drafts: Pointer, sequences: Scalar, DRAFTS: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """How many of a sequence's new tokens are no drafts, and how many of those go in chunks. The rest go one by one."""
    settled, chunked = query_len, query_len
    if drafts is not None:
        count = tl.load(drafts + sequence, mask=sequence < sequences, other=0)
        settled = tl.maximum(query_len - tl.minimum(tl.maximum(count, 0), DRAFTS), 0)
        chunked = tl.where(settled > 1, settled, 0)
    return settled, chunked


@triton.jit
def save_of(
    sequence: Scalar,
    query_len: Scalar,
    settled: Scalar,
    kv_lens: Pointer,
    save_lens: Pointer,
    save_slots: Pointer,
    sequences: Scalar,
    slot_count: Scalar,
) -> tuple[Scalar, Scalar]:
    """The index among its new tokens of the one after which a sequence's state is saved, or -1, and the slot."""
    real = sequence < sequences
    earlier = tl.load(kv_lens + sequence, mask=real, other=0) - query_len
    count = tl.load(save_lens + sequence, mask=real, other=0) - earlier
    slot = tl.load(save_slots + sequence, mask=real, other=-1)
    is_valid = (count > 0) & (count <= settled) & (slot >= 0) & (slot < slot_count)
    return tl.where(is_valid, count - 1, -1), slot.to(tl.int64)


@triton.jit
def columns_of(
    head: Scalar, heads: Scalar, key_heads: Scalar, KEY: tl.constexpr, VALUE: tl.constexpr, MAMBA: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """Where a head's q, k and v start in a row, which is [q, k, v], or for Mamba-2 [v, k, q]."""
    shared, keys = head // (heads // key_heads) * KEY, key_heads * KEY
    if MAMBA:
        q, k, v = heads * VALUE + keys + shared, heads * VALUE + shared, head * VALUE
    else:
        q, k, v = shared, keys + shared, 2 * keys + head * VALUE
    return q, k, v


@triton.jit
def decay_gate(a: Block, a_log: Pointer, dt_bias: Block, bound: Scalar, wanted: Block) -> tuple[Block, Block]:
    """The log of the decay, and Mamba-2's step. Both are 0 where not wanted. `dt_bias` holds values."""
    gate, rate = tl.load(a, mask=wanted, other=0.0).to(tl.float32) + dt_bias, tl.exp(tl.load(a_log))
    step = softplus(gate)
    g = -rate * step if bound is None else bound * sigmoid(rate * gate)
    return tl.where(wanted, g, 0.0), tl.where(wanted, step, 0.0)


@triton.jit
def beta_gate(b: Block, wanted: Block) -> Block:
    return tl.where(wanted, sigmoid(tl.load(b, mask=wanted, other=0.0).to(tl.float32)), 0.0)


@triton.jit
def inverse_length(x: Block, AXIS: tl.constexpr) -> Block:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS) + _EPS)
