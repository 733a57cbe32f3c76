"""The scripts in examples/."""

import pytest
import torch

pytest.importorskip("transformers")
import by_hand
import perplexity

import moe_lm
import moe_lm.testing
from hal import models
from hal.models import load, testing

IDS = torch.arange(20) * 37 % 96


def test_perplexity_scores_each_window_as_transformers_does(cpu, hybrid):
    folder, stock = hybrid
    windows = IDS.view(2, 10)
    found = perplexity.losses(load(folder, cpu), windows)
    assert len(found) == 18 and found.mean() == pytest.approx(stock(windows, labels=windows).loss.item(), rel=1e-4)


@torch.no_grad()
def test_the_model_written_by_hand_gives_transformers_greedy_tokens(cpu, tmp_path):
    stock = testing.random_checkpoint("qwen3_moe", tmp_path)
    tensors, prompt = stock.state_dict(), IDS[:7].tolist()
    answer = by_hand.Model(cpu, lambda name, *shape: tensors[name], torch.float32).generate(prompt, 12)
    assert stock(torch.tensor([prompt + answer[:-1]])).logits[0, -12:].argmax(1).tolist() == answer


def test_the_model_written_by_hand_runs_as_a_script(capsys):
    by_hand.main()
    assert capsys.readouterr().out.splitlines()[0].count(",") == 15


def test_moe_lm_keeps_its_names():
    for name in ("Decoder", "Ranks", "Refused", "Token", "generate", "load"):
        assert getattr(moe_lm, name) is getattr(models, name)
    assert moe_lm.testing.assert_matches_transformers is testing.assert_matches_transformers
