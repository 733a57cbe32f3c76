"""`accelerate(model, quant=...)`."""

import copy

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")

from transformers import AutoModelForCausalLM

import hal
from hal.integrations.transformers import accelerate, restore

pytestmark = pytest.mark.filterwarnings("ignore::hal.FallbackWarning")

IDS = torch.randint(1, 61, (2, 9), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def error(ours, theirs):
    """The median passes over the few tokens whose routing is a near-tie."""
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median()


def parameter_bytes(model):
    with torch._C.DisableTorchFunctionSubclass():
        return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("family", "quant", "bound"),
    [("granitemoe", "w8a16", 0.02), ("gpt_oss", "mxfp4", 0.5), ("deepseek_v3", "fp8_row", 0.15)],
)
def test_saving_and_restoring_give_the_weights_that_ran(tiny_model, tmp_path, family, quant, bound):
    model = tiny_model(family)
    exact, size = logits(model), parameter_bytes(model)
    report = accelerate(model, quant=quant)
    quantised = logits(model)
    assert 1e-4 < error(quantised, exact) < bound
    assert parameter_bytes(model) < 0.35 * size
    assert f", in {quant}" in str(report)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(model), quantised) and parameter_bytes(model) < 0.35 * size
    restore(model)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    for floats in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        torch.testing.assert_close(logits(floats), quantised, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("quant", ["w8a8", "int4+g32+zero"])
def test_reading_the_weights_never_rounds_them_again(tiny_model, quant):
    model = tiny_model("qwen3_moe", dtype=torch.bfloat16)
    accelerate(model, quant=quant)
    expected = logits(model)
    model.state_dict()
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    assert torch.equal(logits(model), expected)


def test_new_weights_are_quantised_in_their_turn(tiny_model):
    model, other = tiny_model("qwen3_moe"), tiny_model("qwen3_moe", seed=1)
    accelerate(model, quant="w8a8")
    logits(model)
    model.load_state_dict(other.state_dict())
    accelerate(other, quant="w8a8")
    assert torch.equal(logits(model), logits(other))


def test_the_head_routers_and_gates_stay_float(tiny_model):
    model = tiny_model("qwen3_5_moe_text")
    before = copy.deepcopy(model.state_dict())
    report = accelerate(model, quant=hal.QuantSpec("w8a16"))
    changed = {name.rpartition(".")[0] for name, w in model.state_dict().items() if not torch.equal(w, before[name])}
    assert changed == {name for name, entry in report.moved.items() if entry.quant}
    projections = {f"{stem}_proj" for stem in ("q", "k", "v", "o", "out", "gate", "up", "down")}
    assert {name.rpartition(".")[2] for name in changed} == {"experts", "in_proj_qkv", "in_proj_z", *projections}


def test_a_matrix_that_the_format_cannot_hold_stays_float():
    model = nn.Sequential(nn.Linear(32, 7), nn.Linear(7, 4))
    report = accelerate(model, quant="mxfp4")
    assert [entry.quant for entry in report.moved.values()] == [hal.QuantSpec("mxfp4"), None]
