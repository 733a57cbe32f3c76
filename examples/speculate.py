"""Speculative decoding on a tiny hybrid model, from one graph, with the tokens of plain greedy decoding.

python examples/speculate.py

The model is a random Granite 4-H, with a Mamba-2 layer and an attention layer, so nothing is downloaded.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import hal
from hal.models import Decoder, Token, generate, load
from hal.models.testing import random_checkpoint

DRAFTS = 4
Drafter = Callable[[list[int]], list[int]]  # from a sequence's tokens to DRAFTS guesses at the next ones


def look_up(tokens: list[int]) -> list[int]:
    """Guess that the last token is followed by what followed it before. A draft model would go here."""
    earlier = [index for index, token in enumerate(tokens[:-1]) if token == tokens[-1]]
    return (tokens[earlier[-1] + 1 if earlier else -1 :] * DRAFTS)[:DRAFTS]


@torch.inference_mode()
def speculate(model: Decoder, prompts: list[list[int]], count: int, draft: Drafter) -> tuple[list[list[int]], int]:
    """`count` new tokens for each prompt, and how many steps of verifying that took."""
    device, size = model.backend.device, len(prompts)
    width = -(-(max(map(len, prompts)) + count + DRAFTS) // model.block_size)
    cache, sequences = model.new_cache(size * width, size), [list(prompt) for prompt in prompts]

    def batch_of(slots: list[int], query_lens: list[int], kv_lens: list[int]) -> hal.Batch:
        tables = [range(slot * width, (slot + 1) * width) for slot in slots]
        return hal.Batch.create(query_lens, kv_lens, tables, model.block_size, device, state_slots=slots)

    def verify(tokens: Tensor, drafts: Tensor, batch: hal.Batch) -> tuple[Tensor, Tensor]:
        """Each sequence brings its last token and its drafts. Nothing here reads a tensor on the host."""
        chosen = model.logits(model(tokens, cache, batch, drafts=drafts)).argmax(1).view(-1, 1 + DRAFTS)
        is_right = chosen[:, :-1] == tokens.view(-1, 1 + DRAFTS)[:, 1:]
        accepted = is_right.cumprod(1).sum(1).minimum(drafts)
        model.commit(cache, batch, accepted)  # the states take the accepted drafts; the others' keys get overwritten
        return chosen, accepted

    for slot, tokens in enumerate(sequences):
        hidden = model(torch.tensor(tokens, device=device), cache, batch_of([slot], [len(tokens)], [len(tokens)]))
        tokens.append(int(model.logits(hidden[-1:]).argmax()))

    runner = hal.GraphRunner(model.backend, verify, [hal.Bucket(size * (1 + DRAFTS), size, width)], per_sequence=[1])
    steps = 0
    while running := [slot for slot in range(size) if len(sequences[slot]) < len(prompts[slot]) + count]:
        new = [token for slot in running for token in (sequences[slot][-1], *draft(sequences[slot]))]
        batch = batch_of(running, [1 + DRAFTS] * len(running), [len(sequences[slot]) + DRAFTS for slot in running])
        drafts = torch.full((len(running),), DRAFTS, dtype=torch.int32, device=device)
        chosen, accepted = runner(torch.tensor(new, device=device), drafts, batch)
        for slot, tokens, right in zip(running, chosen.tolist(), accepted.tolist(), strict=True):
            sequences[slot] += tokens[: right + 1]  # the accepted drafts, and the model's own token after them
        steps += 1
    return [tokens[len(prompt) :][:count] for tokens, prompt in zip(sequences, prompts, strict=True)], steps


def greedy(model: Decoder, prompts: list[list[int]], count: int) -> list[list[int]]:
    made = [event for event in generate(model, prompts, count) if isinstance(event, Token)]
    return [[token.id for token in made if token.request == request] for request in range(len(prompts))]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        random_checkpoint("granitemoehybrid", Path(folder), vocab_size=12, tie_word_embeddings=False)
        model = load(folder, dtype=torch.float32, capture=True, max_drafts=DRAFTS)
    prompts, count = [[5, 1, 4, 8], [6, 3, 3, 9, 2, 7, 11]], 48
    answers, steps = speculate(model, prompts, count, look_up)
    print(*answers, sep="\n")
    if answers != greedy(model, prompts, count):
        raise SystemExit("plain greedy decoding gives other tokens")
    print(f"The tokens of plain greedy decoding, in {steps} steps instead of {count - 1}.")


if __name__ == "__main__":
    main()
