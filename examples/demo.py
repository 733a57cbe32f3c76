"""Answer a prompt with `hal.models` on the `cpu` backend, then time stock transformers on the same prompt."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

import hal
from hal.models import Refused, encode_prompt, generate, load, load_tokenizer, stop_tokens
from hal.models.testing import Stopwatch, time_transformers


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    prompt: str = "Explain in three sentences why the sky is blue.",
    max_new_tokens: Annotated[int, typer.Option(min=2)] = 128,
    stock_tokens: Annotated[int, typer.Option(min=2, help="How many tokens to time transformers for.")] = 16,
) -> None:
    """Answer through hal's cpu backend, with tokens/s beside stock transformers'."""
    backend, tokenizer = hal.get_backend("cpu"), load_tokenizer(model)
    decoder, ids = load(model, backend, capture=True), encode_prompt(tokenizer, prompt)
    ours, answer = Stopwatch([ids]), []
    for event in ours.watch(generate(decoder, [ids], max_new_tokens, stop=stop_tokens(model, tokenizer), graph=True)):
        if isinstance(event, Refused):
            raise hal.InvalidInput(event.reason)
        answer.append(event.id)
    print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n", flush=True)
    dtype = decoder.specs.dtype
    del decoder

    stock = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, trust_remote_code=False)
    time_transformers(stock, ids[:8], 2)  # brings its memory-mapped weights in
    theirs, _ = time_transformers(stock, ids, stock_tokens)

    target = backend.capabilities.target
    table = Table("tokens/s", "hal", "transformers", "speed-up", caption=f"{target.chip}; {target.sdk}")
    for phase, fast, slow in (("prefill", ours.prefill, theirs.prefill), ("decode", ours.decode, theirs.decode)):
        if fast and slow:
            table.add_row(phase, f"{fast:.1f}", f"{slow:.1f}", f"{fast / slow:.1f}x")
    Console(highlight=False).print(table)


if __name__ == "__main__":
    try:
        typer.run(main)
    except hal.HalError as error:
        raise SystemExit(f"demo: {error}") from None
