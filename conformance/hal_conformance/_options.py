"""What one run was asked to do."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal import InvalidInput
from hal.ops.registry import definitions
from hal_conformance._cases import EFFORTS
from hal_conformance._suite import suite_of


@dataclass(frozen=True)
class Options:
    """The arguments of `hal conform`, which docs/conformance.md explains."""

    backend: str | None = None
    emulate: bool | Mapping[str, Any] = False
    device: str | None = None
    ops: Sequence[str] = ()
    cases: Sequence[str] = ()
    full: bool = False
    effort: str | None = None
    world_size: int = 1
    seed: int = 0
    timeout: float | None = None
    waivers: Path | str | None = None
    fail_fast: bool = False
    model: str | None = None
    replay: Path | str | None = None

    def __post_init__(self) -> None:
        for name in ("ops", "cases"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        for op in self.ops:
            if op not in definitions():
                raise InvalidInput(f"op is {op!r}; expected one of {', '.join(definitions())}")
            suite_of(op)
        if self.effort not in (None, *EFFORTS):
            raise InvalidInput(f"effort is {self.effort!r}; expected one of {', '.join(EFFORTS)}")
        if self.model is not None and self.replay is not None:
            raise InvalidInput("model and replay are both given; expected one of them")
        if self.world_size > 1 and (self.model is not None or self.replay is not None):
            raise InvalidInput("world_size is above 1; a model's specs and a saved call are tested on one rank")
        if self.world_size < 1:
            raise InvalidInput(f"world_size is {self.world_size}; expected 1 or more")
        if self.timeout is not None and not 0 < self.timeout < 1e6:
            raise InvalidInput(f"timeout is {self.timeout}; expected a positive number of seconds, under a million")

    @property
    def selection(self) -> list[str]:
        given = [("--op", op) for op in self.ops] + [("--case", pattern) for pattern in self.cases]
        return [word for pair in given for word in pair]

    def command(self, backend: str, *selection: str) -> str:
        """The command that runs `selection` as this run did."""
        words = ["hal", "conform", "--backend", backend]
        if self.emulate is not False:
            words.append("--emulate")
        for name, value in self.emulate.items() if isinstance(self.emulate, Mapping) else ():
            words += ["--option", f"{name}={value if _parse(str(value)) == value else json.dumps(value)}"]
        given = {"device": self.device, "effort": self.effort, "seed": self.seed, "timeout": self.timeout}
        given |= {"model": self.model, "replay": None if self.replay is None else str(self.replay)}
        given["world-size"] = self.world_size if self.world_size > 1 else None
        words += [word for name, value in given.items() if value for word in (f"--{name}", str(value))]
        if self.full:
            words.append("--full")
        return shlex.join([*words, *selection])


def parse_emulation(emulate: bool, options: Sequence[str]) -> bool | dict[str, Any]:
    """`--emulate` and each `--option NAME=VALUE`, as `hal.get_backend` takes them."""
    if options and not emulate:
        raise InvalidInput("--option sets up an emulation; expected --emulate with it")
    for option in options:
        if not option.partition("=")[0].isidentifier() or "=" not in option:
            raise InvalidInput(f"--option is {option!r}; expected NAME=VALUE")
    return {name: _parse(value) for name, _, value in (option.partition("=") for option in options)} or emulate


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
