"""At build, the ranks of a group compare specs and share their errors, so that none waits for a rank that gave up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from hal.core.collectives import gather_objects
from hal.core.errors import InvalidInput
from hal.core.spec import Spec


def take_groups(spec: Spec[Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the spec's process groups from `arguments`, and return those of more than one rank."""
    groups = {name: arguments.pop(name) for name in spec._group_fields() if name in arguments}
    for name, group in groups.items():
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise InvalidInput(f"{name} is {type(group).__name__}; expected a process group that this rank belongs to")
    groups = {name: group for name, group in groups.items() if group.size() > 1}
    if len(groups) == 2:
        first, second = (set(dist.get_process_group_ranks(group)) for group in groups.values())
        if len(first & second) > 1:
            raise InvalidInput(f"{' and '.join(groups)} share ranks {sorted(first & second)}; expected only this one")
    return groups


@contextmanager
def agreement(groups: dict[str, Any], device: torch.device) -> Iterator[Callable[[Spec[Any]], None]]:
    """Yields a function to call with the spec. If the block fails on any rank, or specs differ, all ranks raise."""
    specs: list[Spec[Any]] = []
    try:
        yield specs.append
    except Exception as error:
        if groups:
            _compare(groups, device, None, f"rank {dist.get_rank()} could not build: {error}")
        raise
    if groups and (problem := _compare(groups, device, specs[0], None)):
        raise InvalidInput(problem)


def _compare(groups: dict[str, Any], device: torch.device, spec: Spec[Any] | None, problem: str | None) -> str | None:
    fields = _flatten(spec.model_dump(mode="json")) if spec else {}
    divided = spec._group_fields() if spec else {}
    # The first group goes again, so that what the second one found reaches the whole grid.
    for name in [*groups, *list(groups)[:-1]]:
        reports = gather_objects((dist.get_rank(), fields, problem), groups[name], device)
        problem = next((found for _, _, found in reports if found), None) or _difference(name, reports, divided[name])
    return problem


def _difference(group: str, reports: list[tuple[int, dict[str, Any], None]], divided: set[str]) -> str | None:
    for field in sorted({field for _, fields, _ in reports for field in fields} - divided):
        values = {rank: fields.get(field) for rank, fields, _ in reports}
        if len(set(map(repr, values.values()))) > 1:
            found = ", ".join(f"{value} on rank {rank}" for rank, value in values.items())
            return f"the ranks of {group} disagree on the spec: {field} is {found}"
    return None


def _flatten(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
