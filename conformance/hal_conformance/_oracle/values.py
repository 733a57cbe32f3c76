"""Holding one tensor against its expected values, and saying what went wrong."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hal_conformance._tolerances import tolerance

# Fewer elements than this say little about the typical error.
_ENOUGH_FOR_RMS = 256


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    error: float | None = None  # the worst, as a share of its tolerance

    def measured(self, share: float) -> None:
        self.error = max(self.error or 0.0, min(share, 1e9))


def compare_values(
    found: Findings, name: str, axes: str, got: Tensor, want: Tensor, allowed: Tensor, judged: Tensor
) -> None:
    """`judged` is a mask over the first axes."""
    rows, allowed = ... if judged.all() else judged, allowed.expand(got.shape)
    wanted, limits = want[rows], allowed[rows]
    if not (count := wanted.numel()):
        return
    if not (np.isfinite(wanted.numpy()).all() and np.isfinite(limits.numpy()).all()):
        raise ArithmeticError(f"the reference's {name} is not finite")
    errors = (got[rows].double() - wanted).abs_().div_(limits).nan_to_num_(torch.inf, torch.inf)
    typical = float(errors.norm()) / count**0.5 / tolerance("typical") if count >= _ENOUGH_FOR_RMS else 0.0
    worst = float(errors.max())
    found.measured(max(worst, typical))
    if max(worst, typical) <= 1:
        return
    shares = errors.new_zeros(got.shape)
    shares[rows] = errors
    at = tuple(int(index) for index in torch.unravel_index(shares.argmax(), shares.shape))
    sample = f"{name}{list(at)} is {float(got[at]):.6g}; expected {float(want[at]):.6g} +- {float(allowed[at]):.2g}"
    if worst > 1:
        wrong = shares > 1
        summary = f"{int(wrong.sum())} of {count} elements are wrong, in {extent(wrong, axes)}"
    else:
        wrong, summary = judged, f"each element is near enough, but the RMS error is {typical:.2f} times its tolerance"
    found.problems.append(f"{sample}. {summary}{_pattern(got[wrong].double(), want[wrong].double())}")


def extent(wrong: Tensor, axes: str) -> str:
    spans = []
    for axis, name in enumerate(axes.split(", ")[: wrong.dim()]):
        hit = wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1).nonzero()[:, 0].tolist()
        if len(hit) == wrong.shape[axis]:
            spans.append(f"every {name}")
        else:
            spans.append(f"{name} {', '.join(map(str, hit))}" if len(hit) < 5 else f"{name} {hit[0]} to {hit[-1]}")
    return "; ".join(spans)


def _pattern(got: Tensor, want: Tensor) -> str:
    """What the wrong elements have in common, which often names the cause."""
    if got.isnan().any():
        return ". NaN comes from padding, an unused slot, fresh memory, a read out of bounds, 0/0 or inf-inf"
    if got.isinf().any():
        return ". Something overflowed"
    if not got.any():
        return ". They are all zero, as if never computed"
    factor = float((got * want).sum() / want.square().sum())
    if len(got) > 3 and (got - factor * want).norm() < 0.25 * min((got - want).norm(), got.norm()):
        return f". They are about {factor:.4g} times the expected values"
    return ""
