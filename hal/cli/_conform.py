"""`hal conform`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from hal import InvalidInput


def import_suite(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidInput(f"this command needs {error.name}; run: pip install 'hal-ops[conformance]'") from None


def conform(
    backend: Annotated[str | None, Option(help="The backend to test; by default the one that hal would pick.")] = None,
    emulate: Annotated[bool, Option("--emulate", help="Use the backend's way to run without its hardware.")] = False,
    option: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="An option of the emulation.")] = None,
    device: Annotated[str | None, Option(help="Such as cuda:1.")] = None,
    op: Annotated[list[str] | None, Option(help="Only this op; may be repeated.")] = None,
    case: Annotated[list[str] | None, Option(help="Only cases with this in their id; a glob, may be repeated.")] = None,
    full: Annotated[bool, Option("--full", help="Add real models' shapes and offsets past 2^31.")] = False,
    effort: Annotated[str | None, Option(help="light, standard or thorough; by default from the evidence.")] = None,
    world_size: Annotated[int, Option(help="Add tensor and expert parallelism over this many processes.")] = 1,
    seed: Annotated[int, Option(help="Changes the data and the generated cases.")] = 0,
    timeout: Annotated[float | None, Option(help="Seconds after which a case counts as hung.")] = None,
    waivers: Annotated[Path | None, Option(help="A TOML file of known failures, each with its reason.")] = None,
    fail_fast: Annotated[bool, Option("--fail-fast", help="Stop at the first failure.")] = False,
    list_cases: Annotated[bool, Option("--list", help="Print the cases' ids, and run nothing.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    junit: Annotated[Path | None, Option(help="Write JUnit XML here.")] = None,
    html: Annotated[Path | None, Option(help="Write a self-contained HTML report here.")] = None,
    model: Annotated[
        str | None, Option(help="Test only the specs of this Hugging Face name, folder or config.")
    ] = None,
    replay: Annotated[Path | None, Option(help="Run only the call that `hal verify` saved in this file.")] = None,
    compare: Annotated[Path | None, Option(help="A report saved with --json. Exit 1 only on a regression.")] = None,
) -> None:
    """Test every kernel of a backend against the reference."""
    import_suite("jinja2")
    passed = import_suite("hal_conformance._command").conform(
        backend=backend,
        emulate=emulate,
        emulation=option or [],
        device=device,
        ops=op or [],
        cases=case or [],
        full=full,
        effort=effort,
        world_size=world_size,
        seed=seed,
        timeout=timeout,
        waivers=waivers,
        fail_fast=fail_fast,
        list_cases=list_cases,
        as_json=as_json,
        junit=junit,
        html=html,
        model=model,
        replay=replay,
        compare=compare,
    )
    raise typer.Exit(0 if passed else 1)
