"""Drafts and saved states in whole models."""

import random

import pytest
import torch

import hal

pytest.importorskip("transformers")
import speculate

from hal.models import load
from hal.models.testing import SIZES, random_checkpoint, row_errors

IDS = torch.arange(20) * 37 % 96
IN_CI = ("granitemoehybrid", "qwen3_5_moe", "kimi_linear")
FAMILIES = [pytest.param(family, marks=() if family in IN_CI else pytest.mark.extended) for family in SIZES]


def loaded(family, folder, backend, **options):
    # A tied random model tends to repeat its last token. Gemma 4's wrapper stays tied, but varies at this size.
    sizes = {"intermediate_size": 64} if family == "gemma4" else {}
    random_checkpoint(family, folder, tie_word_embeddings=False, **sizes)
    return load(folder, backend, capture=True, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_gives_the_tokens_of_greedy_decoding(cpu, tmp_path, family):
    model, prompts = loaded(family, tmp_path, cpu, max_drafts=speculate.DRAFTS), [IDS[:7].tolist(), IDS[9:12].tolist()]
    answers, rng, seen = speculate.greedy(model, prompts, 30), random.Random(0), []
    whole = {prompt[0]: prompt + answer for prompt, answer in zip(prompts, answers, strict=True)}

    def right_for_a_while(tokens):
        seen.append(right := rng.randrange(speculate.DRAFTS + 1))
        following = whole[tokens[0]][len(tokens) :][: speculate.DRAFTS]
        return [token if index < right else (token + 1) % 96 for index, token in enumerate(following)]

    found, steps = speculate.speculate(model, prompts, 24, right_for_a_while)
    assert len({*answers[0], *answers[1]}) > 6
    assert found == [answer[:24] for answer in answers]
    assert set(seen) == set(range(speculate.DRAFTS + 1)) and steps < 16


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_resumes_from_a_state_that_another_saved(cpu, tmp_path, family):
    model = loaded(family, tmp_path, cpu, saves_state=True, block_size=8)
    cache, saving = model.new_cache(5, 2), {"save_lens": torch.tensor([8]), "save_slots": torch.tensor([1])}
    expected = model(IDS, cache, hal.Batch.create([20], [20], [[0, 1, 2]], 8, state_slots=[0]), **saving)
    found = model(IDS[8:], cache, hal.Batch.create([12], [20], [[0, 3, 4]], 8, state_slots=[1]))
    assert row_errors(found, expected[8:]).max() < 1e-4


def test_the_example_runs_as_a_script(capsys):
    speculate.main()
    assert "The tokens of plain greedy decoding" in capsys.readouterr().out
