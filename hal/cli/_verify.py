"""`hal verify`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Option

import hal
from hal import models
from hal.cli._conform import import_suite
from hal.cli._run import parse_ids
from hal.core.terminal import printable

_PROMPT = "Explain in three sentences why the sky is blue."
_PROBLEMS_SHOWN = 4


def verify(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    backend: Annotated[str | None, Option(help="By default, the best one on this machine.")] = None,
    emulate: Annotated[bool, Option("--emulate", help="Run --backend without its hardware.")] = False,
    option: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="An option of the emulation.")] = None,
    device: Annotated[str | None, Option(help="Such as cuda:1.")] = None,
    prompt: Annotated[str, Option(help="The text to run.")] = _PROMPT,
    tokens: Annotated[str | None, Option(help="The prompt as token ids, such as 5,8,13.")] = None,
    chat: Annotated[bool, Option(help="Put the prompt in the model's chat template.")] = True,
    decode_steps: Annotated[int, Option(min=0, help="How many follow the prefill.")] = 2,
    dtype: Annotated[str | None, Option(help="By default, the checkpoint's.")] = None,
    quant: Annotated[str | None, Option(help="Quantise while loading, as in fp8 or int4+g32+zero+int8.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens in one step.")] = 512,
    max_position: Annotated[int, Option(min=1, help="The longest prompt plus answer.")] = 8192,
    save: Annotated[Path, Option(help="Where the first wrong call goes.")] = Path("wrong-call.pt"),
) -> None:
    """Run a prompt, hold each op call to the reference, and name the first that is wrong."""
    emulation = import_suite("hal_conformance._options").parse_emulation(emulate, option or [])
    if save.is_dir() or not save.parent.is_dir():
        raise hal.InvalidInput(f"--save is {save}; expected a file in a folder that exists")
    chosen = hal.get_backend(backend, device=device, emulate=emulation)
    ids = parse_ids(tokens) if tokens else models.encode_prompt(models.load_tokenizer(model), prompt, chat=chat)
    log = Console(stderr=True)
    decoder = models.load(
        model,
        chosen,
        dtype=dtype,
        quant=quant,
        max_tokens=max_tokens,
        max_position=max_position,
        progress=lambda layers: track(layers, f"Loading on {chosen.name}", console=log, transient=True),
    )
    found = import_suite("hal_conformance._verify").verify(
        decoder, ids, decode_steps, lambda ops: track(ops, "Comparing", console=log, transient=True)
    )
    _print_errors(found.errors)
    for label in found.uncompared:
        print(printable(f"Not compared, since its routing is near a tie: {label}"))
    calls = sum(map(len, found.errors.values()))
    if not (failure := found.failure):
        evidence = chosen.capabilities.target.evidence
        print(printable(f"{chosen.name} ({evidence}) passed: all {calls} compared calls are within tolerance."))
        return
    build = failure.call.build
    print(
        printable(f"FAILED {failure.call.label}: {build.spec.op} kernel {build.kernel}, after {calls - 1} right calls")
    )
    for problem in failure.problems[:_PROBLEMS_SHOWN]:
        print(printable(f"  {problem}"))
    import_suite("hal_conformance._saved_call").save_call(failure.call, save)
    options = import_suite("hal_conformance._options").Options(emulate=emulation, device=device, replay=save)
    print(printable(f"Saved to {shlex.quote(str(save))}. To run it again: {options.command(chosen.name)}"))
    raise typer.Exit(1)


def _print_errors(errors: dict[Any, list[float]]) -> None:
    table = Table("op", "kernel", "calls", "worst error / tolerance", box=None)
    for (op, kernel), shares in errors.items():
        table.add_row(printable(op), printable(kernel), str(len(shares)), f"{max(shares):.3g}" if shares else "")
    Console(highlight=False, markup=False, emoji=False).print(table)
