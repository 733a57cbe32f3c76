"""Tokens per second."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter

from hal.models._runner.engine import Refused, Token


class Stopwatch:
    """Notes how long after the start each request's tokens came. Prefill lasts until every request has one."""

    def __init__(self, prompts: Sequence[Sequence[int]]) -> None:
        self.prompts = prompts
        self.times: dict[int, list[float]] = {}

    def watch(self, events: Iterable[Token | Refused]) -> Iterator[Token | Refused]:
        start = perf_counter()
        for event in events:
            if isinstance(event, Token):
                self.times.setdefault(event.request, []).append(perf_counter() - start)
            yield event

    @property
    def prefill(self) -> float:
        return sum(len(self.prompts[request]) for request in self.times) / self._prefill_seconds

    @property
    def decode(self) -> float | None:
        later = [time - self._prefill_seconds for own in self.times.values() for time in own]
        return sum(time > 0 for time in later) / max(later) if max(later) > 0 else None

    @property
    def _prefill_seconds(self) -> float:
        return max(own[0] for own in self.times.values())

    def __str__(self) -> str:
        return f"prefill {self.prefill:.1f} tokens/s" + (f", decode {self.decode:.1f} tokens/s" if self.decode else "")
