"""Generation for several prompts at once, over a paged cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate, chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.models._runner.decoder import Decoder
from hal.models._runner.sampling import Sampler


class Token(NamedTuple):
    request: int
    id: int
    last: bool


class Refused(NamedTuple):
    request: int
    reason: str


@dataclass
class _Sequence:
    request: int
    slot: int
    tokens: list[int]
    limit: int
    cached: int = 0
    blocks: list[int] = field(default_factory=list)


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 64,
    *,
    stop: Collection[int] = (),
    graph: bool = False,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> Iterator[Token | Refused]:
    """Each request's tokens as they are made, on every rank. A bad request is refused, and the others finish.

    A `temperature` of 0 is greedy. Above it, tokens are drawn from the likeliest ones that make up `top_p`.
    `graph` needs a model loaded with capture=True. The call allocates the cache and captures; iterating runs the steps.
    """
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
        raise hal.InvalidInput(f"max_new_tokens is {max_new_tokens!r}; expected a count of at least 1")
    if graph and not model.specs.final["head"].capture:
        raise hal.InvalidInput("graph is True; expected a model that was loaded with capture=True")
    sampler = Sampler(temperature, top_p, seed)
    accepted, refused = [], []
    for request, prompt in enumerate(prompts):
        if isinstance(prompt, Tensor | np.ndarray):
            prompt = prompt.tolist()
        if reason := _objection(model, prompt, max_new_tokens):
            refused.append(Refused(request, reason))
        else:
            accepted.append((request, [int(token) for token in prompt]))
    if not accepted:
        return iter(refused)

    ranks = model.ranks
    own = accepted if ranks.exchange == "replicated" else accepted[ranks.shard.ep_rank :: ranks.shard.ep_size]
    running = [_Sequence(request, slot, p, len(p) + max_new_tokens) for slot, (request, p) in enumerate(own)]
    free = list(range(max(1, sum(-(-sequence.limit // model.block_size) for sequence in running))))
    cache = model.new_cache(len(free), max(1, len(running)))

    def forward(tokens: Tensor, batch: hal.Batch) -> Tensor:
        return model(tokens, cache, batch)

    longest = max(len(prompt) for _, prompt in accepted) + max_new_tokens
    step = _from_graphs(model, forward, len(accepted), longest) if graph else forward
    tokens = _tokens(model, step, sampler, running, free, len(accepted), stop)
    return chain(refused, _closing(step, tokens) if isinstance(step, hal.GraphRunner) else tokens)


def _closing(runner: hal.GraphRunner, tokens: Iterator[Token]) -> Iterator[Token]:
    """An exception would keep the graphs alive while its handler destroys the process group."""
    with closing(runner):
        yield from tokens


def _tokens(
    model: Decoder,
    step: Callable[..., Tensor],
    sampler: Sampler,
    running: list[_Sequence],
    free: list[int],
    unfinished: int,
    stop: Collection[int],
) -> Iterator[Token]:
    # A rank whose own requests are done keeps stepping: the others' tokens still need its experts.
    while unfinished:
        made = []
        for sequence, token in _advance(model, step, sampler, running, free):
            sequence.tokens.append(token)
            made.append(Token(sequence.request, token, token in stop or len(sequence.tokens) == sequence.limit))
            if made[-1].last:
                running.remove(sequence)
        for tokens in model.ranks.gather(made):
            unfinished -= sum(token.last for token in tokens)
            yield from tokens


def _objection(model: Decoder, prompt: Any, max_new_tokens: int) -> str | None:
    vocabulary, context = model.specs.vocab_size, model.specs.max_position
    if not isinstance(prompt, Sequence) or isinstance(prompt, str | bytes):
        return f"the prompt is {type(prompt).__name__}; expected a list of token ids"
    if not prompt:
        return "the prompt is empty"
    if len(prompt) + max_new_tokens > context:
        return f"too long: {len(prompt)} prompt tokens and {max_new_tokens} new ones exceed the context of {context}"
    for token in prompt:
        if not isinstance(token, Integral) or isinstance(token, bool) or not 0 <= int(token) < vocabulary:
            return f"the prompt holds {token!r}; expected token ids from 0 to {vocabulary - 1}"
    return None


@torch.inference_mode()
def _advance(
    model: Decoder, step: Callable[..., Tensor], sampler: Sampler, running: list[_Sequence], free: list[int]
) -> list[tuple[_Sequence, int]]:
    """Run up to `max_tokens` uncached tokens, and choose the next token of each sequence that is then up to date."""
    chosen, counts, tokens = [], [], list[int]()
    for sequence in running:
        new = sequence.tokens[sequence.cached : sequence.cached + model.max_tokens - len(tokens)]
        if not new:
            break
        sequence.cached += len(new)
        while len(sequence.blocks) * model.block_size < sequence.cached:
            sequence.blocks.append(free.pop())
        chosen.append(sequence)
        counts.append(len(new))
        tokens += new
    device = model.backend.device
    batch = hal.Batch.create(
        query_lens=counts,
        kv_lens=[sequence.cached for sequence in chosen],
        block_tables=[sequence.blocks for sequence in chosen],
        block_size=model.block_size,
        device=device,
        state_slots=[sequence.slot for sequence in chosen],
    )
    hidden = step(torch.tensor(tokens, dtype=torch.int64, device=device), batch)
    ready = [(s, end - 1) for s, end in zip(chosen, accumulate(counts), strict=True) if s.cached == len(s.tokens)]
    if len(ready) < len(tokens):
        hidden = hidden[[row for _, row in ready]]
    sequences = [sequence for sequence, _ in ready]
    next_tokens = sampler.choose(model.logits(hidden), [(s.request, s.cached) for s in sequences])
    return list(zip(sequences, next_tokens, strict=True))


def _from_graphs(model: Decoder, forward: Callable[..., Tensor], sequences: int, longest: int) -> hal.GraphRunner:
    """Graphs for the decode steps. Prefill runs eagerly: it is long enough to hide its launches."""
    sequences, width = min(sequences, model.max_tokens), -(-longest // model.block_size)
    sizes = {min(2**power, sequences) for power in range(sequences.bit_length() + 1)}
    buckets = [hal.Bucket(size, size, width, decode_only=True) for size in sorted(sizes)]
    runner, device = hal.GraphRunner(model.backend, forward, buckets), model.backend.device
    one = hal.Batch.create([1], [1], [[0]], model.block_size, device, state_slots=[0])
    runner.prepare(torch.zeros(1, dtype=torch.int64, device=device), one)
    return runner
