"""Decoding from a graph of all the layers gives transformers' results, whatever happens between the steps."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("transformers")

import hal
from hal.integrations.transformers import accelerate, restore
from hal.integrations.transformers._decoding import PATIENCE
from hal.integrations.transformers._versions import CACHE

# The one name for the cache that every supported version takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

IDS = torch.randint(1, 61, (2, 140), generator=torch.Generator().manual_seed(0))
WARM = 3 + PATIENCE + 2  # a prompt, and steps until two have been replayed


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def replays(monkeypatch):
    calls, original = [], hal.GraphRunner.__call__
    monkeypatch.setattr(hal.GraphRunner, "__call__", lambda *args: calls.append(1) or original(*args))
    return calls


def pair(model):
    fast = copy.deepcopy(model)
    accelerate(fast)
    return fast, model


def decode(model, cache, start, stop):
    return torch.cat([model(IDS[:, at : at + 1], past_key_values=cache).logits for at in range(start, stop)], 1)


def warm_cache(model):
    cache = model(IDS[:, :3], use_cache=True).past_key_values
    decode(model, cache, 3, WARM)
    return cache


def fork(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_replayed_steps_across_a_new_buffer(tiny_model, replays, monkeypatch, family):
    fast, stock = pair(tiny_model(family, attention="sdpa"))
    cache = fast(IDS[:, :100], use_cache=True).past_key_values
    steps = [decode(fast, cache, 100, 135)]
    monkeypatch.setattr(hal.MoE, "__call__", None)
    steps.append(decode(fast, cache, 135, 140))
    close(torch.cat(steps, 1), stock(IDS).logits[:, 100:])
    assert len(replays) == 40 - PATIENCE - 1  # the step that outgrows the first buffer runs as usual


def test_replayed_steps_in_bfloat16_are_as_close_to_float32_as_stock(tiny_model, replays):
    models = pair(tiny_model("granitemoe", attention="sdpa", dtype=torch.bfloat16))
    exact = copy.deepcopy(models[1]).float()(IDS[:, :30]).logits[:, WARM:]
    ours, theirs = ((decode(model, warm_cache(model), WARM, 30) - exact).norm(dim=-1).median() for model in models)
    assert ours < 1.25 * theirs and len(replays) == 2 + 30 - WARM


def steer(layer, args, out):
    out.data.mul_(2)


def edit_values(layer, args, kwargs):
    kwargs[CACHE].layers[1].values[:, :, 0] *= -4


CHANGES = {
    "a hook edits the cache between two layers": lambda model: model.model.layers[1].register_forward_pre_hook(
        edit_values, with_kwargs=True
    ),
    "a hook on the experts' activation": lambda model: model.model.layers[1].mlp.experts.act_fn.register_forward_hook(
        steer
    ),
    "a router's top_k": lambda model: setattr(model.model.layers[1].mlp.gate, "top_k", 1),
    "attention's scale": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "a norm's epsilon": lambda model: setattr(model.model.layers[1].input_layernorm, "variance_epsilon", 1.0),
    "a hook edits a layer's output in place": lambda model: model.model.layers[0].register_forward_hook(steer),
    "a hook inside a layer": lambda model: model.model.layers[1].self_attn.o_proj.register_forward_hook(steer),
    "a norm's weight": lambda model: model.model.layers[1].input_layernorm.weight.data.neg_(),
    "new experts": lambda model: setattr(
        experts := model.model.layers[1].mlp.experts, "down_proj", torch.nn.Parameter(-experts.down_proj)
    ),
    "other angles": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "fewer layers": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "restored": restore,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed(tiny_model, replays, change):
    results = []
    for model in pair(tiny_model("qwen3_moe", attention="sdpa")):
        cache = warm_cache(model)
        CHANGES[change](model)
        results.append(decode(model, cache, WARM, WARM + 3))
    close(*results)
    assert 2 <= len(replays) <= 3  # one wrong guess ends the replays


def test_a_replay_spares_the_keys_of_a_cache_with_the_same_history(tiny_model, replays):
    fast, stock = pair(tiny_model("qwen3_moe", attention="sdpa"))
    first = warm_cache(fast)
    second = fork(first)
    decode(fast, first, WARM, WARM + 1)
    decode(fast, second, 50, 51)
    close(decode(fast, first, WARM + 1, WARM + 2), stock(IDS[:, : WARM + 2]).logits[:, -1:])
    assert len(replays) == 4


def test_a_copy_of_the_model_carries_on_with_the_cache(tiny_model):
    results = []
    for model in pair(tiny_model("granitemoe", attention="sdpa")):
        cache, other = warm_cache(model), copy.deepcopy(model)
        other.model.layers[1].self_attn.o_proj.weight.neg_()
        other.model.layers[0].residual_multiplier = 2.0
        steps = [decode(turn, cache, at, at + 1) for at, turn in enumerate([other, model, other], WARM)]
        results.append(torch.cat(steps, 1))
    close(*results)


def test_a_cache_is_regrouped_cropped_and_reset_between_replays(tiny_model, replays):
    results = []
    for model in pair(tiny_model("qwen3_moe", attention="sdpa")):
        cache = warm_cache(model)
        cache.batch_repeat_interleave(2)
        steps = [model(IDS[:, :2].reshape(4, 1), past_key_values=cache).logits]
        cache.batch_select_indices(torch.tensor([3, 0]))
        steps.append(decode(model, cache, 20, 30))
        cache.crop(-4)
        steps.append(decode(model, cache, 30, 40))
        cache.reset()
        results.append([*steps, decode(model, cache, 40, 42)])
    close(*results)
    assert len(replays) == 4


def test_threads_decode_from_one_prefix(tiny_model, replays):
    fast, stock = pair(tiny_model("qwen3_moe", attention="sdpa"))
    starts, prefix = (20, 40, 60), warm_cache(fast)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(torch.no_grad()(lambda at: decode(fast, fork(prefix), at, at + 12)), starts))
    expected = [stock(torch.cat([IDS[:, :WARM], IDS[:, at : at + 12]], 1)).logits[:, WARM:] for at in starts]
    close(results, expected)
    assert len(replays) > 2


def test_a_graph_keeps_neither_old_weights_nor_its_cache(tiny_model, replays, request):
    fast, _ = pair(tiny_model("qwen3_moe", attention="sdpa"))
    gc.disable()
    request.addfinalizer(gc.enable)
    kept, dropped = warm_cache(fast), warm_cache(fast)
    keys = weakref.ref(dropped.layers[1].keys.untyped_storage())
    weights = weakref.ref(fast.model.layers[1].mlp.experts.down_proj.untyped_storage())
    assert len(replays) == 4 and keys() is not None and weights() is not None
    del dropped
    assert keys() is None
    fast.bfloat16()
    assert weights() is None and kept.get_seq_length() == WARM


def test_a_quantised_model_in_inference_mode(tiny_model, replays):
    model = tiny_model("granitemoe", attention="sdpa")
    accelerate(model, quant="w8a16")
    with torch.inference_mode():
        cache = warm_cache(model)
    close(decode(model, cache, WARM, WARM + 2), model(IDS[:, : WARM + 2]).logits[:, -2:])
    assert len(replays) == 4
