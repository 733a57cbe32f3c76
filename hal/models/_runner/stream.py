"""Writing several answers in order while they grow."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hal.models._runner.engine import Refused, Token


def stream(
    events: Iterable[Token | Refused],
    titles: list[str],
    decode: Callable[[list[int]], str],
    write: Callable[[str], object],
) -> list[list[int] | None]:
    """Write the answers in order, each as it grows, and return their tokens; None stands for a refused request."""
    answers: list[list[int] | None] = [[] for _ in titles]
    ends: dict[int, str] = {}
    current, written = 0, ""
    for event in events:
        if isinstance(event, Refused):
            answers[event.request], ends[event.request] = None, f"refused: {event.reason}\n\n"
        else:
            answers[event.request] = [*(answers[event.request] or ()), event.id]
            if event.last:
                ends[event.request] = "\n\n"
        while current < len(titles):
            text = f"> {titles[current]}\n{decode(answers[current] or [])}"
            # The last token may hold only part of a character.
            text = text + ends[current] if current in ends else text.rstrip("\ufffd")
            write(text[len(written) :])
            if current not in ends:
                written = text
                break
            current, written = current + 1, ""
    return answers
