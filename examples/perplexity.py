"""How much each weight format raises a model's perplexity on a text.

python examples/perplexity.py MODEL Isaac.Newton-Opticks.txt --quant fp8 --quant int4+g32+int8 --head-quant w8a16
"""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import hal
from hal.models import Decoder, load, load_tokenizer


@torch.no_grad()
def losses(model: Decoder, windows: Tensor) -> Tensor:
    """The negative log-likelihood of each token but the first of its window."""
    batch = model.whole_sequence(windows.shape[1] - 1)
    cache, found = model.new_cache(batch.block_table.shape[1], 1), []
    for window in windows.to(model.backend.device):
        logits = model.logits(model(window[:-1], cache, batch))
        found.append(torch.nn.functional.cross_entropy(logits, window[1:], reduction="none").cpu())
    return torch.cat(found).double()


def main(
    model: str,
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    windows: Annotated[int, typer.Option(min=1)] = 6,
    window: Annotated[int, typer.Option(min=2, help="Tokens scored in each window.")] = 512,
    backend: str | None = None,
    quant: Annotated[list[str] | None, typer.Option(help="Once for each format; by default the int8 ones.")] = None,
    head_quant: Annotated[str | None, typer.Option(help="The head's format in all but the first run.")] = None,
    cache_dtype: Annotated[list[str] | None, typer.Option(help="Once for each 8-bit cache to score.")] = None,
) -> None:
    """Score the start of TEXT as the model is stored, and in each format. The tokens after it calibrate w8a8."""
    chosen, scored, data = hal.get_backend(backend), windows * (window + 1), text.read_bytes()
    # Without its line breaks, so that the prose is scored and not its wrapping.
    words = data.decode(json.detect_encoding(data)).split()
    ids = load_tokenizer(model).encode(" ".join(words[: scored + window]))
    if len(ids) < scored + window:
        raise hal.InvalidInput(f"{text} has {len(ids)} tokens; expected at least {scored + window}")
    runs: dict[str, dict[str, Any]] = {"as stored": {}}
    for name in quant or ([] if cache_dtype else ["w8a16", "w8a8"]):
        runs[name] = {"quant": name, "head_quant": head_quant}
        if name == "w8a8":
            runs["w8a8, smoothed"] = runs[name] | {"calibration": ids[scored:]}
    runs |= {f"{name} cache": {"cache_dtype": name} for name in cache_dtype or ()}
    baseline = None
    for name, options in runs.items():
        decoder = load(model, chosen, max_tokens=window, max_position=window, **options)
        found = losses(decoder, torch.tensor(ids[:scored]).view(windows, -1))
        del decoder
        line = f"{name:15} perplexity {math.exp(found.mean()):.3f} on {len(found)} tokens"
        if baseline is None:
            baseline = found
        else:
            change = found - baseline
            line += f", {math.expm1(change.mean()):+.2%} (standard error {change.std() / len(change) ** 0.5:.2%})"
        print(line, flush=True)


if __name__ == "__main__":
    try:
        typer.run(main)
    except (hal.HalError, UnicodeDecodeError) as error:
        raise SystemExit(f"perplexity: {error}") from None
