"""`hal run`: stream a model's answers to several prompts, run as one batch."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import torch.distributed as dist
import typer
from rich.console import Console
from rich.progress import track

import hal
from hal import models
from hal.core.files import read_text
from hal.core.terminal import printable
from hal.models._runner.offloaded import check_offloading
from hal.models._runner.sampling import Sampler
from hal.models._runner.stream import stream
from hal.models._runner.timing import Stopwatch

# Few tokens hold more characters, so this much of a calibration text fills a step.
_CHARACTERS_PER_TOKEN = 50
_MAX_CALIBRATION_BYTES = 2**30


class Exchange(str, Enum):
    replicated = "replicated"
    all_to_all = "all-to-all"


def run(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    prompt: Annotated[list[str] | None, typer.Option(help="Give it once for each request.")] = None,
    tokens: Annotated[list[str] | None, typer.Option(help="A request as token ids, such as 5,8,13.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
    chat: Annotated[bool, typer.Option(help="Put each prompt in the model's chat template.")] = True,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Draw from the likeliest tokens that make up this share.")] = 1.0,
    seed: Annotated[int, typer.Option(help="The same seed gives the same answers.")] = 0,
    backend: Annotated[str | None, typer.Option(help="By default, the best one on this machine.")] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run --backend without its hardware.")] = False,
    experts_backend: Annotated[
        str | None, typer.Option(help="Keep the MoE layers on this one, such as cpu if they do not fit the card.")
    ] = None,
    graph: Annotated[
        bool | None,
        typer.Option("--graph/--no-graph", help="Decode from captured graphs; by default where that is proven."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="By default, the checkpoint's.")] = None,
    state_dtype: Annotated[str | None, typer.Option(help="Of the delta net's state; by default the model's.")] = None,
    quant: Annotated[str | None, typer.Option(help="Quantise while loading, as in fp8 or int4+g32+zero+int8.")] = None,
    head_quant: Annotated[str | None, typer.Option(help="The same, for the output head.")] = None,
    cache_dtype: Annotated[str | None, typer.Option(help="fp8 or int8; by default the model's dtype.")] = None,
    calibration: Annotated[Path | None, typer.Option(help="A text file to set w8a8's smoothing from.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in one step.")] = 512,
    max_position: Annotated[int, typer.Option(min=1, help="The longest prompt plus answer.")] = 8192,
    block_size: Annotated[int | None, typer.Option(help="Of the KV cache; by default the backend's.")] = None,
    tp: Annotated[int, typer.Option(help="Under torchrun: tensor-parallel ranks. The rest divide the experts.")] = 1,
    exchange: Annotated[Exchange, typer.Option(help="Expert-parallel ranks run all requests, or their own.")] = (
        Exchange.replicated
    ),
) -> None:
    """Stream a model's answers to one or more prompts, run as one batch."""
    texts, lists = prompt or [], tokens or []
    if not texts and not lists:
        raise hal.InvalidInput("there is no request; give --prompt or --tokens")
    # Whatever can be refused is refused before any weights are fetched.
    Sampler(temperature, top_p, seed)
    chosen = _backend_of_rank(backend, emulate)
    apart = None if experts_backend is None else hal.get_backend(experts_backend)
    options: dict[str, Any] = {"dtype": dtype, "state_dtype": state_dtype, "quant": quant, "block_size": block_size}
    options |= {"head_quant": head_quant, "cache_dtype": cache_dtype}
    options |= {"max_tokens": max_tokens, "max_position": max_position}
    with _joined(chosen, tp, exchange) as ranks:
        speaks = ranks.shard.tp_rank == ranks.shard.ep_rank == 0
        log = Console(stderr=True, quiet=not speaks, highlight=False, markup=False, emoji=False, soft_wrap=True)
        if apart:
            check_offloading(bool(graph), ranks)
            graph = False
        graph = _check(model, chosen, ranks, graph, options, log)
        tokenizer = models.load_tokenizer(model) if texts or calibration else None
        stop = models.stop_tokens(model, tokenizer)
        requests = [models.encode_prompt(tokenizer, text, chat=chat) for text in texts] + list(map(parse_ids, lists))
        decoder = models.load(
            model,
            chosen,
            ranks=ranks,
            experts_backend=apart,
            calibration=_calibration_ids(calibration, tokenizer, max_tokens) if calibration else (),
            capture=graph,
            progress=lambda layers: track(layers, f"Loading on {chosen.name}", console=log),
            **options,
        )
        if apart:
            log.print(f"{apart.name} holds {decoder.expert_bytes / 1e6:.1f} MB of experts")
        if dist.is_initialized():
            print(f"rank {dist.get_rank()} holds {decoder.expert_bytes / 1e6:.1f} MB of experts", file=sys.stderr)

        def decode(ids: list[int]) -> str:
            return tokenizer.decode(ids, skip_special_tokens=True) if tokenizer else ",".join(map(str, ids))

        events = models.generate(
            decoder, requests, max_new_tokens, stop=stop, graph=graph, temperature=temperature, top_p=top_p, seed=seed
        )
        stopwatch, titles = Stopwatch(requests), [_one_line(title) for title in (*texts, *lists)]
        answers = stream(stopwatch.watch(events), titles, decode, _write if speaks else lambda text: None)
    if stopwatch.times:
        log.print(f"{chosen.name} ({chosen.capabilities.target.evidence}{', graphs' if graph else ''}): {stopwatch}")
    if None in answers:
        raise typer.Exit(2)


def _backend_of_rank(name: str | None, emulate: bool) -> hal.Backend:
    backend = hal.get_backend(name, emulate=emulate)
    if backend.device.type == "cpu" or "LOCAL_RANK" not in os.environ:
        return backend
    return hal.get_backend(backend.name, device=f"{backend.device.type}:{os.environ['LOCAL_RANK']}")


@contextmanager
def _joined(backend: hal.Backend, tp_size: int, exchange: Exchange) -> Iterator[models.Ranks]:
    try:
        yield models.Ranks.join(backend, tp_size, "all_to_all" if exchange is Exchange.all_to_all else "replicated")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _check(
    model: str, backend: hal.Backend, ranks: models.Ranks, graph: bool | None, options: dict[str, Any], log: Console
) -> bool:
    """Stop where `hal check` says no. Returns whether to decode from graphs."""
    config, shard = models.read_config(model), ranks.shard
    report = models.check(config, backend, tp_size=shard.tp_size, ep_size=shard.ep_size, graph=bool(graph), **options)
    if not report:
        raise hal.Unsupported(f"{model} does not run here.\n{report}")
    for note in report.notes:
        log.print(printable(f"Note: {note}"))
    if graph is not None:
        return graph
    capturable = all(op.support.native and op.support.graph != "none" for op in report.ops)
    # A processor replays graphs in the same way whichever build of the kernels it has, proven or on trial.
    proven = backend.device.type == "cpu" or all(op.support.verified for op in report.ops)
    return capturable and proven and report.target.evidence == "device" and not dist.is_initialized()


def _calibration_ids(path: Path, tokenizer: Any, max_tokens: int) -> list[int]:
    text = "\n".join(read_text(path, _MAX_CALIBRATION_BYTES).splitlines())
    if not text.strip():
        raise hal.InvalidInput(f"{path} is empty; expected text like the model's inputs")
    return tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * max_tokens])


def parse_ids(text: str) -> list[Any]:
    """What is no number is passed on, for `generate` to refuse that request alone."""
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    return [int(word) if word.isdecimal() and len(word) < 20 else word for word in words]


def _one_line(title: str) -> str:
    title = " ".join(title.encode(errors="replace").decode().split())
    return title if len(title) <= 100 else f"{title[:97]}..."


def _write(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer may hold what the terminal's encoding lacks
    print(printable(text), end="", flush=True)
