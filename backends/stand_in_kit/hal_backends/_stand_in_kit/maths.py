"""The arithmetic that the vendors' ops have in common, in float32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .checks import check, garbage, in_range, require

# 1024 products of int8 values sum to at most 2**24, which float32 holds exactly.
_EXACT_DEPTH = 1024
# A long prefill is done in pieces, to bound the memory that its scores take.
_MOST_SCORES = 1 << 22


def rms(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Normalises over the trailing axes that `weight` spans. Returns the result and 1 / rms."""
    x = x.float()
    inverse = (x.square().mean(tuple(range(-weight.dim(), 0)), keepdim=True) + eps).rsqrt()
    return x * inverse * weight.float(), inverse


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, adjacent: bool) -> Tensor:
    """Turns pairs of leading channels, one pair for each column of `cos`; the other channels pass through."""
    half = cos.shape[-1]
    first, second = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if adjacent else (slice(half), slice(half, 2 * half))
    a, b = x[..., first].float(), x[..., second].float()
    result = x.to(torch.float32, copy=True)
    result[..., first] = a * cos - b * sin
    result[..., second] = b * cos + a * sin
    return result


def rotate_widened(x: Tensor, cos: Tensor, sin: Tensor, *, adjacent: bool) -> Tensor:
    """The same, from tables that hold a value for every channel."""
    half = x.shape[-1] // 2
    quarter_turn = rotate(x, torch.zeros(half), torch.ones(half), adjacent=adjacent)
    return x.float() * cos.float() + quarter_turn * sin.float()


def top_k(scores: Tensor, k: int, *, ties: str = "lower") -> Tensor:
    """Ids of the best `k`, best first."""
    if ties == "higher":
        return scores.shape[-1] - 1 - top_k(scores.flip(-1), k)
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :k]


def keep_groups(scores: Tensor, groups: int, keep: int, rated_by: int) -> Tensor:
    """Sets to -inf all but the `keep` groups whose best `rated_by` scores sum highest."""
    grouped = scores.unflatten(-1, (groups, -1))
    kept = top_k(grouped.topk(rated_by).values.sum(-1), keep)
    dropped = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter_(1, kept, False)
    return grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)


def quantise(x: Tensor, *, ties: str, zero_row: str) -> tuple[Tensor, Tensor]:
    """Symmetric int8 per row. Returns the values and the float32 scales."""
    scale = x.abs().amax(-1) / 127
    steps = (x / scale[..., None]).nan_to_num(0, 0, 0)
    steps = steps.round() if ties == "even" else (steps + 0.5 * steps.sign()).trunc()
    if zero_row == "nan":
        scale = scale.masked_fill(scale == 0, torch.nan)
    return steps.clamp(-127, 127).to(torch.int8), scale


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, accumulated in float32, or exactly in int32 for int8 operands."""
    if x.dtype != torch.int8:
        return x.float() @ weight.float()
    parts = zip(x.split(_EXACT_DEPTH, 1), weight.split(_EXACT_DEPTH), strict=True)
    return torch.stack([(a.float() @ b.float()).int() for a, b in parts]).sum(0, dtype=torch.int32)


def spans(name: str, sizes: Sequence[int], rows: int, *, exact: bool = False) -> Iterator[tuple[int, slice]]:
    """The index and the rows of each non-empty group, for consecutive groups of the given sizes."""
    require(all(size >= 0 for size in sizes), f"{name} gives a group of negative size")
    require(sum(sizes) == rows if exact else sum(sizes) <= rows, f"{name} covers {sum(sizes)} rows of {rows}")
    start = 0
    for index, size in enumerate(sizes):
        if size:
            yield index, slice(start, start + size)
        start += size


def differences(totals: Sequence[int]) -> list[int]:
    """Sizes from running totals that have no leading 0."""
    return [end - start for start, end in pairwise([0, *totals])]


def lengths_from_offsets(name: str, offsets: Tensor | None, count: int | None = None) -> list[int]:
    """Sizes from an int32 tensor of running totals that starts at 0."""
    totals = check(name, offsets, torch.int32, (None if count is None else count + 1,), contiguous=True).tolist()
    require(totals[:1] == [0], f"{name} must start at 0")
    return differences(totals[1:])


def read_pages(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """The first `length` rows of one sequence, from a cache viewed as [blocks, block_size, heads, D]."""
    needed = -(-length // cache.shape[1])
    require(0 <= needed <= len(pages), f"a KV length of {length} needs {needed} blocks; the table has {len(pages)}")
    return cache[in_range("the block table", pages[:needed], len(cache))].flatten(0, 1)[:length]


def write_slots(cache: Tensor, rows: Tensor, slots: Tensor, *, negative: str) -> None:
    """Stores `rows` in a cache viewed as [blocks, block_size, ...]. A negative slot may "skip", "wrap" or "error"."""
    capacity = cache.shape[0] * cache.shape[1]
    if negative == "skip":
        rows, slots = rows[slots >= 0], slots[slots >= 0]
    elif negative == "wrap":
        slots = torch.where(slots < 0, slots + capacity, slots)
    slots = in_range("the slots", slots, capacity)
    # Writes to one slot race, so what it then holds is undefined.
    contested = torch.bincount(slots)[slots] > 1
    if contested.any():
        rows = rows.clone()
        rows[contested] = garbage((), rows.dtype)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def band(queries: int, keys: int, left: int | None, right: int | None, *, top_left: bool = False) -> Tensor:
    """True where a key lies more than `left` before, or `right` after, the query's own. None is no bound."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (0 if top_left else keys - queries)
    return (ahead < (-queries - keys if left is None else -left)) | (
        ahead > (queries + keys if right is None else right)
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    hidden: Tensor | None = None,
    *,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One sequence, each operand [tokens, heads, D]. Returns the output and the [tokens, heads] log-sum-exp.

    A query that sees no key gets NaN, and a hidden key's NaN value spreads, as 0 * NaN does on a device.
    """
    queries, heads = q.shape[:2]
    if not len(k):
        return garbage((queries, heads, v.shape[-1]), torch.float32), garbage((queries, heads), torch.float32)
    step = max(1, _MOST_SCORES // (heads * len(k)))
    if queries > step:
        k, v = k.float(), v.float()
        masks = [None] * -(-queries // step) if hidden is None else hidden.split(step)
        pieces = zip(q.split(step), masks, strict=True)
        parts = (attend(rows, k, v, scale, mask, softcap=softcap, sinks=sinks) for rows, mask in pieces)
        outs, totals = zip(*parts, strict=True)
        return torch.cat(outs), torch.cat(totals)
    grouped = q.float().transpose(0, 1).reshape(k.shape[1], -1, q.shape[-1])
    scores = (grouped @ k.float().permute(1, 2, 0)).view(heads, queries, len(k)).mul_(scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if hidden is not None:
        scores.masked_fill_(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(heads, queries, 1)], -1)
    weights = scores.softmax(-1)
    total = scores.amax(-1) - weights.amax(-1).log()
    out = weights[..., : len(k)].reshape(k.shape[1], -1, len(k)) @ v.float().transpose(0, 1)
    return out.view(heads, queries, -1).transpose(0, 1), total.T


def delta_steps(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each token's output and the state after it, which is [value heads, Dv, Dk] and is reused."""
    state = state.to(torch.float32, copy=True)
    share = v.shape[1] // k.shape[1]
    queries, keys = ((x.float().repeat_interleave(share, 1)[..., None]) for x in (q, k))
    decays, betas = g.exp()[..., None, None], beta.float()[..., None, None]
    for query, key, value, decay, rate in zip(queries * scale, keys, v.float()[..., None], decays, betas, strict=True):
        state *= decay
        state.baddbmm_(rate * (value - state @ key), key.mT)
        yield (state @ query)[..., 0], state


def attend_listed(
    q: Tensor, rows: Tensor, indices: Tensor, counts: Tensor | None, scale: float, width: int, sinks: Tensor | None
) -> Tensor:
    """Each query over the `rows` [slots, 1, D] that its line of `indices` names. Their first `width` are the values.

    An index that is no row is skipped, and so is a line's tail past its entry in `counts`.
    """
    listed = (indices >= 0) & (indices < len(rows))
    if counts is not None:
        listed &= torch.arange(indices.shape[1]) < in_range("topk_length", counts, indices.shape[1] + 1)[:, None]
    out = garbage((*q.shape[:2], width), q.dtype)
    for token, (line, kept) in enumerate(zip(indices, listed, strict=True)):
        keys = rows[line[kept]].float()
        out[token] = attend(q[token, None], keys, keys[..., :width], scale, sinks=sinks)[0][0]
    return out
