"""Finding a token's sequence, and a row of a cache that holds one for each token or for each group of tokens."""

import torch
import triton
import triton.language as tl

from .._gpu import Gpu
from .common import Block, Pointer, Scalar


@triton.jit
def find_token(
    token: Scalar, query_start: Pointer, kv_lens: Pointer, sequences: Scalar
) -> tuple[Scalar, Scalar, Scalar]:
    """(Its sequence, how many tokens it sees, the first token of the next sequence). A padding row sees none.

    No `query_start` means a decode batch.
    """
    if query_start is None:
        sequence, end = token, token + 1
    else:
        sequence = tl.full((), 0, tl.int32)
        for first in range(1, sequences + 1, 256):
            later = first + tl.arange(0, 256)
            starts = tl.load(query_start + later, mask=later <= sequences, other=0)
            sequence += tl.sum(((later <= sequences) & (starts <= token)).to(tl.int32), 0)
        end = tl.maximum(tl.load(query_start + sequence + 1, mask=sequence < sequences, other=1 << 30), token + 1)
    kv_len = tl.load(kv_lens + sequence, mask=sequence < sequences, other=0)
    return sequence, tl.maximum(kv_len - (end - 1 - token), 0), end


@triton.jit(do_not_specialize=["sequences"])
def _locate_tokens(query_start: Pointer, kv_lens: Pointer, owners: Pointer, seen: Pointer, sequences: Scalar) -> None:
    sequence, count, _ = find_token(tl.program_id(0), query_start, kv_lens, sequences)
    tl.store(owners + tl.program_id(0), sequence)
    tl.store(seen + tl.program_id(0), count)


def locate_tokens(
    gpu: Gpu, tokens: int, query_start: torch.Tensor, kv_lens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's sequence, and how many tokens it sees.

    It has a launch of its own for kernels whose gathers are masked by that count: when the count comes from a loop,
    Triton forgets that the rows are aligned.
    """
    owners, seen = gpu.empty(tokens, dtype=torch.int32), gpu.empty(tokens, dtype=torch.int32)
    gpu.launch(_locate_tokens, (tokens,), query_start, kv_lens, owners, seen, len(kv_lens), num_warps=1)
    return owners, seen


@triton.jit
def find_rows(
    table: Pointer, row: Block, used: Block, pages: Scalar, PAGE: tl.constexpr, RATIO: tl.constexpr
) -> tuple[Block, Block]:
    """The page of each of a sequence's rows, and its place there. A pooled row lives with its group's last token."""
    token = row.to(tl.uint32) * RATIO + (RATIO - 1)  # unsigned, division is a shift
    page = tl.load(table + (token // PAGE).to(tl.int32), mask=used, other=0)
    return tl.minimum(tl.maximum(page, 0), pages - 1), token % PAGE // RATIO  # a bad table must not fault


@triton.jit
def row_slot(slot: Block, PAGE: tl.constexpr, RATIO: tl.constexpr) -> Block:
    """A token's slot as the number of a row in the whole cache. It stays negative if it is."""
    return tl.where(slot < 0, -1, slot // PAGE * ((PAGE + RATIO - 1) // RATIO) + slot % PAGE // RATIO)
