"""The answer of `hal check`, as data and as text."""

from __future__ import annotations

from itertools import groupby
from typing import Literal

from pydantic import Field, JsonValue

from hal.core.capabilities import Support, Target
from hal.core.terminal import printable
from hal.core.types import Model


class OpCheck(Model):
    """One distinct spec of the model."""

    role: str
    layers: tuple[int, ...] = Field(description="Empty for the ops after the last layer.")
    spec: dict[str, JsonValue]
    support: Support
    ok: bool
    hints: tuple[str, ...] = Field((), description="Changes of options that were tried and give a better kernel.")


class Memory(Model):
    """What one rank holds, as the specs imply it. Kernels' scratch is not counted."""

    weight_bytes: int = Field(description="On the first rank, which holds the most.")
    least_weight_bytes: int = Field(description="On the last rank.")
    cache_bytes_per_token: int = Field(description="Keys and values, of all layers.")

    def __str__(self) -> str:
        weights = " to ".join(dict.fromkeys(map(_size, (self.least_weight_bytes, self.weight_bytes))))
        return f"Memory on each rank: {weights} of weights, and {_size(self.cache_bytes_per_token)} of cache a token"


class CheckReport(Model):
    """Truthy if every part of the text model has an op, and every op a kernel. `str` gives the table."""

    format_version: Literal[1] = 1
    ok: bool
    family: str
    backend: str
    target: Target
    live: bool = Field(description="False if capabilities answered, and no device was asked.")
    options: dict[str, JsonValue]
    ops: tuple[OpCheck, ...]
    not_covered: tuple[str, ...]
    notes: tuple[str, ...]
    memory: Memory | None = Field(None, description="None if a part of the model is not covered.")

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        settings = [name if value is True else f"{name}={value}" for name, value in self.options.items() if value]
        target = "; ".join(filter(None, [self.target.chip, self.target.sdk]))
        lines = [f"{self.family} on {self.backend} ({target})", ", ".join(settings), "", *self._table()]
        roles = [op.role for op in self.ops]
        alike: dict[tuple[str, ...], list[str]] = {}
        for op in self.ops:
            name = op.role if roles.count(op.role) == 1 else f"{op.role} (layers {_spans(op.layers)})"
            alike.setdefault((*op.support.reasons, *(f"try: {hint}" for hint in op.hints)), []).append(name)
        for details, names in alike.items():
            lines += _section(", ".join(dict.fromkeys(names)), details)
        lines += _section("Not covered", self.not_covered) + _section("Notes", self.notes)
        lines += ["", str(self.memory)] if self.memory else []
        return printable("\n".join([*lines, "", self._verdict()]))

    def _table(self) -> list[str]:
        rows: list[tuple[str, ...]] = [("op", "layers", "kernel", "tier", "graph", "evidence")]
        for op in self.ops:
            rows += self._rows(op.role, _spans(op.layers), op.support)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self.ops else []

    def _rows(self, name: str, layers: str, support: Support) -> list[tuple[str, ...]]:
        cells = ("none", "unsupported", "", "")
        if support.kernel is not None:
            partly = any(part.native for part in support.parts.values())
            tier = "native" if support.native else "partly native" if partly else "fallback"
            cells = (support.kernel, tier, support.graph, self._evidence(support))
        parts = (row for role, part in support.parts.items() for row in self._rows(f"  {role}", "", part))
        return [(name, layers, *cells), *parts]

    def _evidence(self, support: Support) -> str:
        return support.evidence if support.verified else f"{support.evidence}, pending a trial"

    def _verdict(self) -> str:
        def roles(ops: list[OpCheck]) -> str:
            return ", ".join(dict.fromkeys(op.role for op in ops))

        missing = roles([op for op in self.ops if not op.support])
        fallbacks = roles([op for op in self.ops if op.support and not op.support.native])
        if self.ok:
            return f"Yes: the text model runs, {f'with a fallback for {fallbacks}' if fallbacks else 'all native'}."
        causes = {
            "parts of the model are not covered": self.not_covered,
            f"no kernel runs {missing}": missing,
            f"strict rules out the fallback for {fallbacks}": fallbacks and self.options["strict"],
        }
        return f"No: {'; '.join(cause for cause, applies in causes.items() if applies)}."


def _size(count: int) -> str:
    unit, factor = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / factor:,.1f} {unit}"


def _section(title: str, items: list[str] | tuple[str, ...]) -> list[str]:
    return ["", f"{title}:", *(f"  {item}" for item in items)] if items else []


def _spans(layers: tuple[int, ...]) -> str:
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ",".join(spans if len(spans) <= 4 else [*spans[:2], "..", spans[-1]])
