"""`hal info`: every backend, why it is or is not available, and its capabilities."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import hal
from hal.core.limits import NEWEST
from hal.core.terminal import printable, printable_json
from hal.ops.registry import definitions
from hal.vendor import Claims, all_options


def info(
    backend: Annotated[str | None, typer.Option(help="Show only this one. Exits 1 if it cannot run here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --backend: the document for `hal check`.")] = False,
    emulate: Annotated[bool, typer.Option("--emulate", help="Describe --backend without its hardware.")] = False,
) -> None:
    """Show every backend, whether it can run here, and what it can do."""
    console = Console(highlight=False, markup=False, emoji=False)
    if backend is None and not emulate:
        statuses, default = hal.list_backends(), _default()
        if as_json:
            document = {"format_version": 1, "default": default, "backends": list(map(_as_json, statuses))}
            print(json.dumps(document, indent=2))
            return
        for status in sorted(statuses, key=lambda status: status.capabilities is None):
            if status.capabilities:
                _show(console, status.capabilities, is_default=status.name == default)
            else:
                console.print(
                    Text.assemble(
                        (printable(f"{status.name}: not available"), "bold"), printable(f"\n  {status.problem}\n")
                    )
                )
        return
    try:
        capabilities = hal.get_backend(backend, emulate=emulate).capabilities
    except hal.BackendUnavailable as error:
        if all(status.name != backend for status in hal.list_backends()):
            raise
        typer.echo(f"hal: {error}", err=True)
        raise typer.Exit(1) from error
    if as_json:
        print(printable_json(capabilities.model_dump_json(indent=2)))
    else:
        _show(console, capabilities, is_default=False)


def _default() -> str | None:
    try:
        return hal.get_backend().name
    except hal.BackendUnavailable:
        return None


def _as_json(status: hal.BackendStatus) -> dict[str, Any]:
    return {
        "name": status.name,
        "entry_point": status.entry_point,
        "available": status.capabilities is not None,
        "problem": status.problem,
        "capabilities": status.capabilities and status.capabilities.model_dump(mode="json"),
    }


def _show(console: Console, capabilities: hal.Capabilities, *, is_default: bool) -> None:
    target = capabilities.target
    console.print(printable(f"{capabilities.backend}: available{' (the default)' if is_default else ''}"), style="bold")
    facts = [
        target.device,
        target.chip,
        target.sdk,
        f"evidence: {target.evidence}",
        f"collectives: {target.collective}",
    ]
    console.print("  " + printable("; ".join(filter(None, facts))))
    table = Table("op", "kernel", "graph", "limits", box=None, padding=(0, 0, 0, 2))
    for op in definitions():
        native = [claims for claims in capabilities.kernels if claims.op == op and claims.native]
        for claims in native:
            table.add_row(op, Text(printable(claims.name)), claims.graph, Text(printable(_limits(claims))))
        if op in target.gaps or not native:
            composed = any(claims.op == op and claims.composed for claims in capabilities.kernels)
            fallback = "its parts' kernels run" if composed else "the portable tier is in use"
            table.add_row(
                op, "composed" if composed else "portable", "any", Text(printable(target.gaps.get(op, fallback)))
            )
    console.print(table, "")


def _limits(claims: Claims) -> str:
    """Only where the kernel takes less than the whole op."""
    everything = all_options(definitions()[claims.op].spec_type, revision=NEWEST)
    terms = [f"{trait}: {limit}" for trait, limit in claims.limits.items() if limit != everything.get(trait)]
    if absent := [trait for trait in everything if trait not in claims.limits]:
        terms.append(f"default only: {', '.join(absent)}")
    return "; ".join(terms) or "none"
