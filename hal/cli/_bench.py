"""`hal bench`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import hal
from hal.core.files import read_document
from hal.core.terminal import printable, printable_json


class _Model(str, Enum):
    qwen3 = "qwen3-30b-a3b"
    granite = "granite-1b-a400m"
    tiny = "tiny"


class _DType(str, Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def _check_quants(names: list[str] | None) -> list[str] | None:
    from pydantic import ValidationError

    for name in names or ():
        try:
            if name != "none":
                hal.QuantSpec(scheme=name)
        except ValidationError as error:
            raise typer.BadParameter(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    return names


def bench(
    backend: Annotated[str | None, typer.Option(help="The backend to time; by default the best one here.")] = None,
    op: Annotated[list[str] | None, typer.Option(help="Time only this op, such as experts. Repeatable.")] = None,
    model: Annotated[_Model, typer.Option(help="Whose layer sizes to use, with random weights.")] = _Model.qwen3,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=65536, help="Tokens per call; by default 1, 8, 64, 512. Repeatable.")
    ] = None,
    dtype: Annotated[
        _DType, typer.Option(help="Of activations, and of weights that are not quantised.")
    ] = _DType.bfloat16,
    quant: Annotated[
        list[str] | None,
        typer.Option(callback=_check_quants, help="none, or a format such as w8a8, fp8 or int4+g32+int8. Repeatable."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time given to each contender in each case.")] = 1.0,
    baselines: Annotated[bool, typer.Option(help="Check and time plain torch too.")] = True,
    tune: Annotated[bool, typer.Option("--tune", help="First find and store this device's best tile sizes.")] = False,
    tune_for: Annotated[
        str | None, typer.Option(help="Tune for this Hugging Face name, folder or config.json rather than --model.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    compare: Annotated[Path | None, typer.Option(help="A report saved with --json. Exit 1 on a regression.")] = None,
    slowdown: Annotated[float, typer.Option(min=1, help="With --compare: how many times slower a case may be.")] = 1.25,
) -> None:
    """Time each op beside plain torch and the device's floors. Exits 1 if an op and its baseline disagree."""
    import torch

    from hal.runtime import bench as _bench

    options = _bench.Options(
        model=model.value,
        dtype=getattr(torch, dtype.value),
        tokens=tuple(tokens or _bench.Options.tokens),
        quants=tuple(None if name == "none" else name for name in quant or ["none"]),
        seconds=seconds,
        baselines=baselines,
    )
    saved = None
    if compare:
        saved = read_document(compare, _bench.Report, kind="bench report", remedy="save one with hal bench --json")
    chosen = hal.get_backend(backend)
    progress = Console(stderr=True)

    if tune or tune_for:
        specs: list[hal.Spec[Any]] = []
        if tune_for:
            from hal.models import model_specs

            for scheme in options.quants:
                for layer in model_specs(tune_for, dtype=options.dtype, quant=scheme).layers:
                    specs += layer.values()
        progress.print(
            printable(_bench.tune(chosen, options, specs, tokens)), highlight=False, markup=False, soft_wrap=True
        )

    def announce(case: _bench.Case) -> None:
        # No spinner: its thread would take processor time from the kernels.
        if progress.is_terminal:
            progress.print(f"timing {case.op.support.op}: {case.name}", style="dim", highlight=False)

    report = _bench.run(chosen, op or (), options, announce)
    if as_json:
        print(printable_json(report.model_dump_json(indent=2)))
    else:
        Console().print(report)
    lost = report.regressions(saved, slowdown) if saved else []
    if saved:
        for line in [*(f"REGRESSION: {each}" for each in lost), f"{len(lost)} regressions against {compare}"]:
            print(printable(line), file=sys.stderr)
    if lost or not report.results or any(result.disagrees_with for result in report.results):
        raise typer.Exit(1)
