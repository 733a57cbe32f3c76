"""The experts on `cpu`, while the rest runs on an accelerator."""

import pytest
import torch

import hal
from hal import models
from hal.models._runner.offloaded import Offloaded

pytest.importorskip("transformers")


def test_an_emulated_card_runs_all_but_the_experts(hybrid, cpu, run, monkeypatch):
    monkeypatch.setenv("HAL_TRIAL", "0")
    folder, stock = hybrid
    card, ids = hal.get_backend("cuda", emulate=True), torch.tensor([5, 8, 13])
    model = models.load(folder, card, dtype="float32", experts_backend=cpu)
    assert {layer.feed_forward.moe._kernel.backend.name for layer in model.layers} == {"cpu"}
    assert model.head._kernel.backend.name == model.layers[0].input_norm._kernel.backend.name == "cuda"
    expected = stock.float()(ids[None]).logits[0].detach()
    logits = model.logits(model(ids, model.new_cache(1, 1), model.whole_sequence(3)))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)

    command = ("run", folder, "--tokens", "5,8,13", "--max-new-tokens", 1, "--dtype", "float32")
    command += ("--backend", "cuda", "--emulate", "--experts-backend", "cpu")
    status, out, err = run(*command)
    assert status == 0 and out.split()[-1] == str(int(expected[-1].argmax())) and "cpu holds" in err
    status, _, err = run(*command, "--graph")
    assert status == 2 and "a graph cannot span two backends" in err


def test_tensors_travel_there_and_back():
    """An emulated card's tensors lie on the CPU, so meta stands for the other device here."""
    seen = []

    def op(x, *, routing, exchange):
        seen.extend(tensor.device.type for tensor in (x, *routing))
        return torch.ones(2)

    out = Offloaded(op, torch.device("meta"))(torch.ones(2), routing=(torch.ones(2),) * 2, exchange="replicated")
    assert seen == ["meta"] * 3 and out.is_cpu
    assert Offloaded(lambda x: torch.ones(2), torch.device("meta"))(torch.ones(2, device="meta")).is_meta
