"""A dynamic cache grows and is read in place, and still behaves as transformers' own."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

pytest.importorskip("transformers")

from transformers import DynamicCache

import hal
from hal.integrations.transformers import accelerate

# The one name for the cache that every supported version takes.
pytestmark = pytest.mark.filterwarnings("ignore::hal.FallbackWarning", "ignore:`past_key_values` is deprecated")

IDS = torch.randint(1, 61, (3, 140), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(140) >= torch.tensor([[0], [5], [37]])).long()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def pair(model):
    fast = copy.deepcopy(model)
    accelerate(fast)
    return fast, model


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_decoding_copies_no_old_keys_until_the_buffer_is_full(tiny_model, monkeypatch, family):
    fast, stock = pair(tiny_model(family))
    for copied_into in (hal.KVCache, hal.LatentCache):
        monkeypatch.setattr(copied_into, "write", None)
    cache, steps, keys, stop = DynamicCache(config=fast.config), [], [], 0
    for ids in IDS.split([90, 1, 1, 34, 1, 1, 1, 1, 10], 1):
        stop += ids.shape[1]
        steps.append(fast(ids, attention_mask=LEFT[:, :stop], past_key_values=cache).logits)
        keys.append(cache.layers[0].keys)
    close(torch.cat(steps, 1)[LEFT.bool()], stock(IDS, attention_mask=LEFT).logits[LEFT.bool()])
    memory = [tensor.untyped_storage().data_ptr() for tensor in keys]
    assert memory == [memory[0]] * 6 + [memory[-1]] * 3 and memory[0] != memory[-1]


def shallow_copy(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


@pytest.mark.parametrize("fork", [shallow_copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_two_caches_with_one_history_stay_apart(tiny_model, fork):
    fast, stock = pair(tiny_model("qwen3_moe"))
    first = fast(IDS[:, :4], use_cache=True).past_key_values
    assert type(first) is DynamicCache
    branches = [(first, IDS[:, 4:6]), (fork(first), IDS[:, 6:8])]
    for cache, ids in branches:
        fast(ids[:, :1], past_key_values=cache)
    for cache, ids in branches:
        close(fast(ids[:, 1:], past_key_values=cache).logits, stock(torch.cat([IDS[:, :4], ids], 1)).logits[:, -1:])


def test_a_fork_that_edits_its_keys_spares_the_prefix(tiny_model):
    results = []
    for model in pair(tiny_model("qwen3_moe")):
        prefix = model(IDS[:, :4], use_cache=True).past_key_values
        fork = shallow_copy(prefix)
        model(IDS[:, 4:5], past_key_values=fork)
        fork.layers[0].keys.neg_()
        results.append(model(IDS[:, 5:6], past_key_values=prefix).logits)
    close(*results)


@pytest.mark.parametrize("name", ["keys", "values"])
def test_new_data_in_a_cache_is_read(tiny_model, name):
    results = []
    for model in pair(tiny_model("qwen3_moe")):
        cache = model(IDS[:, :4], use_cache=True).past_key_values
        tensor = getattr(cache.layers[0], name)
        tensor.data = tensor.round()
        results.append(model(IDS[:, 4:5], past_key_values=cache).logits)
    close(*results)


def test_a_crop_overwrites_no_keys_that_were_handed_out(tiny_model):
    fast, stock = pair(tiny_model("qwen3_moe"))
    cache = fast(IDS[:, :6], use_cache=True).past_key_values
    keys = cache.layers[0].keys
    before = keys.clone()
    cache.crop(-2)
    close(fast(IDS[:, 8:9], past_key_values=cache).logits, stock(IDS[:, [0, 1, 2, 3, 8]]).logits[:, -1:])
    assert torch.equal(keys, before)


def test_a_window_lets_go_of_a_long_prompt(tiny_model):
    fast, _ = pair(tiny_model("mixtral"))
    cache = fast(IDS[:1].repeat(1, 4), use_cache=True).past_key_values
    prompt_bytes = cache.layers[0].keys.untyped_storage().nbytes()
    fast(IDS[:1, :1], past_key_values=cache)
    assert cache.layers[0].keys.untyped_storage().nbytes() < prompt_bytes / 3


def test_a_buffer_goes_with_its_cache(tiny_model, request):
    fast, _ = pair(tiny_model("qwen3_moe"))
    gc.disable()
    request.addfinalizer(gc.enable)
    cache = fast(IDS[:, :6], use_cache=True).past_key_values
    buffer = weakref.ref(cache.layers[0].keys._base)
    assert buffer() is not None
    del cache
    assert buffer() is None
