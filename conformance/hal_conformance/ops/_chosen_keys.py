"""Judging an indexer's choice soundly: it is right if some scores within rounding of the true ones make it the best."""

import math
from typing import Any

import torch
from torch import Tensor

import hal
from hal_conformance._oracle.values import Findings
from hal_conformance._tolerances import tolerance, unit_of


def relative_margin(spec: hal.IndexerSpec) -> float:
    """How far a score may move, over the sum of its terms' sizes."""
    return tolerance("index score") * unit_of(spec) + tolerance("near-tie")


def judge_sequence(
    found: Findings,
    sample: Any,
    first_row: int,
    indices: Tensor,
    q: Tensor,
    weights: Tensor | None,
    keys: Tensor,
    seen: Tensor,
) -> None:
    """`indices` is [queries, 1 or heads, num_indices], and `seen` counts the tokens that each query sees."""
    spec = sample.spec
    visible = (-(-(seen // spec.pool_ratio) // spec.group_size))[:, None, None]
    counts = visible.clamp(max=spec.top_k)
    # Expanded groups ascend, so every one but the last is whole and starts at a multiple of its size.
    span = spec.tokens_per_candidate if spec.expands else 1
    chosen = indices[..., ::span][..., : spec.top_k].long() // span
    is_used = (torch.arange(spec.top_k) < counts).expand(chosen.shape)

    def refuse(wrong: Tensor, expectation: str) -> bool:
        if wrong.any():
            query, head, place = wrong.nonzero()[0].tolist()
            found.problems.append(
                f"{_name(spec, first_row + query, head)} is {indices[query, head, :12].tolist()}..., for a query that "
                f"sees {int(seen[query])} tokens and {int(visible[query])} candidates; {expectation}. "
                f"{int(wrong.any(2).sum())} rows of this sequence are wrong, this one at {place}"
            )
        return bool(wrong.any())

    if refuse(is_used & (chosen < 0), "expected as many as it sees, up to top_k, before any -1"):
        return
    if refuse(is_used & (chosen >= visible), "expected only candidates that it sees"):
        return
    most = int(visible[-1])
    candidates = torch.arange(most + 1)  # no query sees the last
    times = torch.zeros(*chosen.shape[:2], most + 1).scatter_add_(2, chosen.where(is_used, most), is_used.float())
    if refuse(times > 1, "expected distinct candidates"):
        return
    if spec.expands:
        if refuse(indices != _tokens(spec, times > 0, seen), "expected its groups' visible tokens in order, then -1"):
            return
    elif refuse(~is_used & (indices != -1), "expected -1 after them"):
        return
    if most <= spec.top_k:  # every candidate is chosen
        return
    is_local = (candidates < visible) & (candidates >= visible - spec.local_groups)
    if spec.local_groups and refuse(is_local & (times == 0), f"expected the last {spec.local_groups} among them"):
        return

    scores, margins = _scores(sample, q, weights, keys)
    low, high = sample.by_candidate(scores - margins, seen), sample.by_candidate(scores + margins, seen)
    middle = (low + high) / 2
    # With NaN or infinity among a query's scores, any valid choice will do.
    is_finite = (middle.isfinite() | (candidates >= visible)).all(2)
    taken = high.masked_fill((times == 0) | is_local, math.inf).min(2)
    passed = low.masked_fill(times > 0, -math.inf).max(2)
    compared = is_finite & taken.values.isfinite() & passed.values.isfinite()
    worse, better = (middle.gather(2, side.indices[..., None])[..., 0] for side in (taken, passed))
    allowed = (taken.values - worse) + (better - passed.values)
    shares = torch.where(compared, (better - worse) / allowed, 0)
    found.measured(worst := max(float(shares.max()), 0.0))
    if worst > 1:
        at = query, head = tuple(map(int, torch.unravel_index(shares.argmax(), shares.shape)))
        found.problems.append(
            f"{_name(spec, first_row + query, head)} has candidate {int(taken.indices[at])}, of score "
            f"{float(worse[at]):.7g}, and lacks {int(passed.indices[at])}, of {float(better[at]):.7g}; that is no "
            f"near-tie, as the margin is {float(allowed[at]):.2g}. "
            f"{int((shares > 1).sum())} of this sequence's {shares.numel()} choices are wrong"
        )


def _scores(sample: Any, q: Tensor, weights: Tensor | None, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each key's score, and how far rounding can move it: in proportion to its terms, since they may cancel."""
    spec, q, keys = sample.spec, q.double(), keys.double()
    dots = q @ keys.T
    terms = dots if spec.per_head else dots.relu_()
    summing = tolerance("float32") * (q.square() @ keys.square().T).sqrt_()
    margins = summing.add_(terms.abs(), alpha=relative_margin(spec))
    floor = tolerance("underflow" if spec.dtype is torch.float16 else "flush")
    if spec.per_head:
        return terms, margins + floor
    sizes = None if weights is None else weights.abs()
    return sample.sum_heads(terms, weights), sample.sum_heads(margins, sizes) + floor


def _tokens(spec: hal.IndexerSpec, is_chosen: Tensor, seen: Tensor) -> Tensor:
    """What a choice expands to."""
    is_kept = is_chosen.repeat_interleave(spec.tokens_per_candidate, 2)
    tokens, seen = torch.arange(is_kept.shape[2]), seen[:, None, None]
    is_kept = (is_kept | (tokens >= seen - seen % spec.pool_ratio)) & (tokens < seen)
    places = torch.where(is_kept, is_kept.cumsum(2) - 1, spec.num_indices)
    expanded = torch.full((*is_kept.shape[:2], spec.num_indices + 1), -1)
    return expanded.scatter_(2, places, tokens.expand(places.shape))[..., :-1]


def _name(spec: hal.IndexerSpec, row: int, head: int) -> str:
    return f"indices[{row}, {head}]" if spec.per_head else f"indices[{row}]"
