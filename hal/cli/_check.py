"""`hal check`: will this model run here?"""

import os
from pathlib import Path
from typing import Annotated

import typer

import hal
from hal.core.terminal import printable_json


def check(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a folder or a config.json.")],
    backend: Annotated[str | None, typer.Option(help="By default, the best one on this machine.")] = None,
    chip: Annotated[str | None, typer.Option(help="Answer for a chip that --backend knows, without it.")] = None,
    capabilities: Annotated[
        Path | None, typer.Option(help="Answer from a file saved by `hal info --backend NAME --json`.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="bfloat16, float16 or float32; by default the model's.")] = None,
    state_dtype: Annotated[str | None, typer.Option(help="Of the delta net's state; by default the model's.")] = None,
    quant: Annotated[
        str | None, typer.Option(help="As in fp8 or int4+g32+zero+int8; by default the checkpoint's.")
    ] = None,
    head_quant: Annotated[str | None, typer.Option(help="The same, for the output head.")] = None,
    cache_dtype: Annotated[str | None, typer.Option(help="fp8 or int8; by default the model's dtype.")] = None,
    tp: Annotated[int, typer.Option("--tp", "--tp-size", help="Tensor-parallel ranks.")] = 1,
    ep: Annotated[int, typer.Option("--ep", "--ep-size", help="Expert-parallel groups of --tp ranks each.")] = 1,
    block_size: Annotated[int | None, typer.Option(help="Of the KV cache; by default the backend's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in one step.")] = None,
    max_position: Annotated[int | None, typer.Option(help="The longest context; by default the model's.")] = None,
    graph: Annotated[bool, typer.Option("--graph", help="Count only kernels that can be captured.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Count only native kernels.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Say which kernel would run each op of a model, and why no better one. No weights are loaded."""
    from hal import models

    if capabilities is None:
        answerer = _backend_or_chip(backend or os.environ.get("HAL_BACKEND", "").strip() or None, chip)
    else:
        answerer = models.read_capabilities(capabilities)
        if chip is not None:
            raise hal.InvalidInput("--chip and --capabilities were both given; expected at most one")
        if backend not in (None, answerer.backend):
            raise hal.InvalidInput(f"--backend is {backend}, but {capabilities} describes {answerer.backend}")
    report = models.check(
        model,
        answerer,
        dtype=dtype,
        state_dtype=state_dtype,
        quant=quant,
        head_quant=head_quant,
        cache_dtype=cache_dtype,
        tp_size=tp,
        ep_size=ep,
        block_size=block_size,
        max_tokens=max_tokens,
        max_position=max_position,
        graph=graph,
        strict=strict,
    )
    print(printable_json(report.model_dump_json(indent=2)) if as_json else report)
    raise typer.Exit(0 if report else 1)


def _backend_or_chip(name: str | None, chip: str | None) -> hal.Backend | hal.Capabilities:
    if name is None:
        if chip is not None:
            raise hal.InvalidInput("--chip needs --backend, which says whose chip it is")
        return hal.get_backend()
    if chip is not None:
        chips = hal.known_capabilities(name)
        if found := next((known for key, known in chips.items() if key.lower() == chip.lower()), None):
            return found
        raise hal.InvalidInput(f"--chip is {chip}; {name} knows: {', '.join(chips) or 'none'}")
    try:
        return hal.get_backend(name)
    except hal.BackendUnavailable as error:
        if chips := hal.known_capabilities(name):
            raise hal.BackendUnavailable(f"{error}\nTo ask without the card, add --chip {'|'.join(chips)}") from error
        raise
