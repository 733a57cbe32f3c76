"""The `hal` command. Exit 0 means yes, 1 means no, and 2 means that the call or its input was wrong."""

import sys
from typing import Annotated

import typer

from hal import CollectiveError, HalError, Unsupported, __version__
from hal.cli._bench import bench
from hal.cli._check import check
from hal.cli._conform import conform
from hal.cli._info import info
from hal.cli._new_backend import new_backend
from hal.cli._run import run
from hal.cli._verify import verify
from hal.core.terminal import printable, printable_diagnostics

__all__ = ["main"]

app = typer.Typer(
    help="One interface for the MoE and attention ops of LLM inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (info, check, run, verify, conform, bench, new_backend):
    app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hal {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print hal's version.")
    ] = False,
) -> None:
    pass


@printable_diagnostics()
def main() -> None:
    try:
        app()
    except HalError as error:
        print(printable(f"hal: {error}"), file=sys.stderr)
        sys.exit(1 if isinstance(error, Unsupported | CollectiveError) else 2)
