"""What `accelerate` moved, and what stayed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import hal
from hal.integrations.transformers._replacement import Replacement


@dataclass(frozen=True)
class Entry:
    """One module of the model."""

    name: str
    module_class: str
    op: str | None
    support: hal.Support | None
    """The kernel that runs it, or None if transformers does."""
    reasons: tuple[str, ...]
    """Why it stayed, or why some of its calls went back to transformers."""
    quant: hal.QuantSpec | None = None
    """The format of its matrices, if `accelerate` quantised them."""


class Report:
    """Print it. It follows the model, so after a run it also names the calls that went back to transformers."""

    def __init__(self, backend: hal.Backend, found: Mapping[str, Replacement | Absorbed | Entry]) -> None:
        self.backend = backend
        self._found = found

    @property
    def moved(self) -> dict[str, Entry]:
        """By module name: what runs on the backend. A module leaves this if all its calls go back."""
        return {entry.name: entry for entry in self._entries() if entry.support}

    @property
    def kept(self) -> dict[str, Entry]:
        """By module name: what transformers still runs. Modules that only hold others are not listed."""
        return {entry.name: entry for entry in self._entries() if not entry.support}

    def __repr__(self) -> str:
        moved, kept = self.moved, self.kept
        lines = [f"{len(moved)} modules run on {self.backend.name} ({self.backend.device}):", *_grouped(moved)]
        return "\n".join([*lines, f"{len(kept)} stay with transformers:", *_grouped(kept)] if kept else lines)

    def _entries(self) -> list[Entry]:
        ran = any(isinstance(item, Replacement) and item.has_run for item in self._found.values())
        return [item if isinstance(item, Entry) else _entry(name, item, ran) for name, item in self._found.items()]


class Absorbed(NamedTuple):
    """A module whose work its parent's op does."""

    module_class: str
    parent: Replacement


def _entry(name: str, item: Replacement | Absorbed, model_has_run: bool) -> Entry:
    runner = item.parent if isinstance(item, Absorbed) else item
    reasons = tuple(runner.reasons)
    if model_has_run and runner.may_be_bypassed and not (runner.has_run or reasons):
        reasons = ("its parent reads its weight, and has not called it",)
    support = runner.support if runner.has_run or not reasons else None
    return Entry(name, item.module_class, runner.op, support, reasons, runner.quant)


def _grouped(entries: Mapping[str, Entry]) -> list[str]:
    """One line for all the layers that share a fate."""
    groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, entry in entries.items():
        if entry.support:
            kernel, *parts = str(entry.support).split("\n  ")
            kernel += f", in {entry.quant.name}" if entry.quant else ""
            verdict = (kernel, *parts, *(f"some calls went back: {why}" for why in entry.reasons))
        else:
            verdict = (f"{entry.module_class}: {'; '.join(entry.reasons)}",)
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), verdict].append(name)
    labels = [
        f"{key[0]} x{len(names)}" if len(names) > 1 else names[0] or "(the model)" for key, names in groups.items()
    ]
    width = max(map(len, labels), default=0)
    return [
        f"  {label:{width}}  " + "\n      ".join(verdict) for label, (_, verdict) in zip(labels, groups, strict=True)
    ]
