"""Comparing the runner with transformers: logits on small random checkpoints, and speed."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

import hal
from hal.models._families import FAMILIES
from hal.models._runner.decoder import Decoder
from hal.models._runner.load import load
from hal.models._runner.timing import Stopwatch
from hal.models._tiny_sizes import SIZES, TOWERS

__all__ = ["assert_matches_transformers", "random_checkpoint"]


def random_checkpoint(family: str, folder: Path, *, stacked: bool = False, **sizes: Any) -> Any:
    """Save a seeded model of `SIZES[family] | sizes` with transformers, and return it in float32.

    Every weight is exact in bfloat16, so that a run in any dtype starts from the same numbers.
    """
    fields = copy.deepcopy(SIZES[family] | sizes)
    plain = {"experts_implementation": "eager", "attn_implementation": "eager"}
    if family in TOWERS:
        config = transformers.AutoConfig.for_model(family, text_config=fields, **copy.deepcopy(TOWERS[family]))
        model = transformers.AutoModelForImageTextToText.from_config(config, **plain)
    else:
        model_type = f"{family}_text" if FAMILIES[family].has_vision_tower else family
        config = transformers.AutoConfig.for_model(model_type, **fields)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING  # Mistral 4 is listed only as the other
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
        model = auto.from_config(config, **plain)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        selection_biases = [
            (name, buffer) for name, buffer in model.named_buffers() if name.endswith(("_bias", "layer_scalar"))
        ]
        for name, weight in (*model.named_parameters(), *selection_biases):
            noise = torch.randn(weight.shape, generator=generator)
            if weight.dim() > 1:
                noise /= 1 if "embed_tokens" in name else weight.shape[-1] ** 0.5
            else:  # a norm keeps its neutral value, 0 or 1, as its centre
                noise = 0.3 * noise + (weight if "norm" in name else 0)
            weight.copy_(noise.bfloat16())
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):  # each token's experts, in a hashed router
                order = torch.rand(len(table), config.n_routed_experts, generator=generator).argsort(1)
                table.copy_(order[:, : table.shape[1]])
    model.save_pretrained(folder, save_original_format=not stacked)
    return model.eval()


def stepped_logits(
    model: Decoder,
    inputs: Sequence[Tensor],
    prompt_lens: Sequence[int],
    *,
    graph: bool = False,
    positions: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """The logits of every token: all prompts in one step, then the rest of each input a token at a time.

    An input is token ids or embeddings; its `positions` are [axes, tokens]. Blocks are interleaved and in reverse.
    """
    count, device = len(inputs), model.backend.device
    width = -(-max(map(len, inputs)) // model.block_size)
    tables = [range(count * width - 1 - i, -1, -count) for i in range(count)]
    cache = model.new_cache(count * width, count)
    step: Callable[..., Tensor] = lambda x, batch: model(x, cache, batch)  # noqa: E731
    if graph:
        buckets = [hal.Bucket(count + 1, count + 1, width, True), hal.Bucket(sum(prompt_lens) + 3, count + 1, width)]
        step = runner = hal.GraphRunner(model.backend, step, buckets)
    spans, logits = {i: slice(0, length) for i, length in enumerate(prompt_lens)}, [list[Tensor]() for _ in inputs]
    while spans:
        lengths = [span.stop - span.start for span in spans.values()]
        batch = hal.Batch.create(
            lengths,
            [span.stop for span in spans.values()],
            [tables[i] for i in spans],
            model.block_size,
            device,
            state_slots=[count - 1 - i for i in spans],
            positions=torch.cat([positions[i][:, span] for i, span in spans.items()], 1) if positions else None,
        )
        hidden = step(torch.cat([inputs[i][span] for i, span in spans.items()]).to(device), batch)
        for i, rows in zip(spans, model.logits(hidden).cpu().split(lengths), strict=True):
            logits[i].append(rows)
        spans = {i: slice(span.stop, span.stop + 1) for i, span in spans.items() if span.stop < len(inputs[i])}
    assert not graph or runner.captured, "no step ran from a graph"
    return [torch.cat(rows) for rows in logits]


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each token's distance from the expected logits, relative to their size."""
    return ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf)


def assert_close(found: Tensor, expected: Tensor, dtype: torch.dtype, quant: str | None = None) -> None:
    errors = row_errors(found, expected)
    if dtype is torch.float32 and not quant:
        assert errors.max() < 1e-4, f"logits are off by up to {errors.max():.2g}: {errors}"
        return
    # Rounding sends the odd token to another expert, which is no fault; so a fifth of the tokens may be further off.
    bound = 0.08 if quant else {torch.bfloat16: 0.04, torch.float16: 0.005}[dtype]
    assert errors.quantile(0.8, interpolation="lower") < bound and errors.max() < 1, f"logits are off by {errors}"


@torch.no_grad()
def assert_matches_transformers(
    backend: hal.Backend,
    family: str,
    *,
    dtype: torch.dtype = torch.float32,
    sizes: dict[str, Any] | None = None,
    prompt_lens: Sequence[int] = (7, 3),
    steps: int = 32,
    graph: bool = False,
    quant: str | None = None,
    **options: Any,
) -> list[Any]:
    """Compare prefill and `steps` decode steps with transformers in float32. `options` go to `load`.

    `sizes` override config fields of `SIZES[family]`. The M-RoPE families get different positions on each axis.
    Returns the `Support` of every op in the model, for a test to see which kernels ran.
    """
    with tempfile.TemporaryDirectory() as folder:
        stock = random_checkpoint(family, Path(folder), **(sizes or {}))
        options.setdefault("max_tokens", sum(prompt_lens) + 3)
        model = load(folder, backend, dtype=dtype, capture=graph, quant=quant, **options)
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randint(model.specs.vocab_size, (n + steps,), generator=generator) for n in prompt_lens]
    positions = None
    if FAMILIES[family].mrope_section:
        positions = [torch.stack([t := torch.arange(len(ids)), t // 3, t % 5]) for ids in inputs]
    found = stepped_logits(model, inputs, prompt_lens, graph=graph, positions=positions)
    expected = [
        stock(ids[None], position_ids=positions[i][:, None] if positions else None, use_cache=False).logits[0]
        for i, ids in enumerate(inputs)
    ]
    assert_close(torch.cat(found), torch.cat(expected), dtype, quant)
    return [op.support for op in ops_of(model)]


def ops_of(model: Decoder) -> list[Any]:
    holders = [model, *(part for layer in model.layers for part in (layer, layer.mixer, layer.feed_forward))]
    holders += [layer.ngrams for layer in model.layers if layer.ngrams]
    holders += [indexer for layer in model.layers if (indexer := getattr(layer.mixer, "indexer", None))]
    return [value for holder in filter(None, holders) for value in vars(holder).values() if isinstance(value, hal.Op)]


def time_transformers(model: Any, prompt: Sequence[int], new_tokens: int) -> tuple[Stopwatch, list[int]]:
    """Time a transformers model's own greedy `generate`, and return its tokens too."""
    moments: list[float] = []  # the streamer gets the prompt first, and then each token
    streamer = SimpleNamespace(put=lambda tokens: moments.append(perf_counter()), end=lambda: None)
    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=new_tokens, streamer=streamer
    )
    stopwatch = Stopwatch([prompt])
    stopwatch.times[0] = [moment - moments[0] for moment in moments[1:]]
    return stopwatch, out[0, len(prompt) :].tolist()
