"""The 8-bit cache through the runner, with the static scales that checkpoints store."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import hal
from hal.models import Ranks, Shard, check, load
from hal.models.testing import row_errors, stepped_logits

IDS = torch.arange(12) * 37 % 96
ATTENTION = "model.layers.1.self_attn"


def with_scales(hybrid, folder, scales):
    shutil.copy(hybrid[0] / "config.json", folder)
    scales = {f"{ATTENTION}.{name}": torch.tensor(scale) for name, scale in scales.items()}
    save_file(load_file(hybrid[0] / "model.safetensors") | scales, folder / "model.safetensors")
    return folder


@torch.no_grad()
def error(model, stock, **options):
    return row_errors(stepped_logits(model, [IDS], [9], **options)[0], stock(IDS[None]).logits[0]).median()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("cache_dtype", "bound"), [("fp8", 0.05), ("int8", 0.01)])
def test_the_model_stays_close_to_transformers_in_the_memory_that_the_check_says(hybrid, backend, cache_dtype, bound):
    backend = hal.get_backend(backend)
    model = load(hybrid[0], backend, cache_dtype=cache_dtype, capture=True, max_tokens=16)
    assert 1e-4 < error(model, hybrid[1], graph=True) < bound
    cache = model.new_cache(1, 1)[1]
    pools = [cache.k, cache.v, *((cache.k_scale, cache.v_scale) if cache_dtype == "int8" else ())]
    memory = check(hybrid[0], backend, cache_dtype=cache_dtype).memory
    assert memory.cache_bytes_per_token * model.block_size == sum(pool.nbytes for pool in pools)


@pytest.mark.parametrize(
    ("scales", "k", "v"),
    [
        ({}, [1, 1], [1, 1]),
        ({"k_scale": [0.5], "v_scale": [0.25], "q_scale": [3.0]}, [0.5, 0.5], [0.25, 0.25]),
        ({"k_scale": [[[0.5]], [[2.0]]], "v_scale": [[[0.25]], [[4.0]]]}, [0.5, 2], [0.25, 4]),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, [0.5, 0.5], [0.25, 0.25]),
        ({"k_cache.scale": 0.5, "v_cache.scale": 0.25}, [0.5, 0.5], [0.25, 0.25]),
        ({"kv_scale": 0.5}, [0.5, 0.5], [0.5, 0.5]),
    ],
)
def test_each_spelling_of_the_scales_reaches_the_cache(cpu, hybrid, tmp_path, scales, k, v):
    cache = load(with_scales(hybrid, tmp_path, scales), cpu, cache_dtype="fp8").new_cache(1, 1)[1]
    assert (cache.k_scale.tolist(), cache.v_scale.tolist()) == (k, v)


def test_a_rank_gets_its_own_heads_scales(cpu, hybrid, tmp_path, monkeypatch):
    built = {}
    monkeypatch.setattr(cpu, "build", lambda spec, **tensors: built.update({spec.op: tensors}))
    folder = with_scales(hybrid, tmp_path, {"k_scale": [0.5, 2.0], "v_scale": [0.25]})
    load(folder, cpu, cache_dtype="fp8", ranks=Ranks(Shard(tp_size=2, tp_rank=1)))
    assert [built["attention"][name].tolist() for name in ("k_scale", "v_scale")] == [[2], [0.25]]


def test_the_scales_act_on_an_fp8_cache_alone(cpu, hybrid, tmp_path):
    folder = with_scales(hybrid, tmp_path, {"kv_scale": 1e-4})  # clips nearly everything
    assert error(load(folder, cpu, cache_dtype="fp8"), hybrid[1]) > 0.1
    assert error(load(folder, cpu, cache_dtype="int8"), hybrid[1]) < 0.01
    assert error(load(folder, cpu), hybrid[1]) < 1e-4


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"k_scale": 0.5}, "no tensor layers.1.self_attn.v_scale"),
        ({"kv_scale": 0.0}, "positive scales"),
        ({"kv_scale": [1.0, 1.0, 1.0]}, "1 or 2"),
        ({"k_scale": 0.5, "v_scale": 0.5, "kv_scale": 2.0}, "kv_scale.*has no place"),
    ],
)
def test_scales_that_cannot_be_applied_are_refused(cpu, hybrid, tmp_path, scales, message):
    with pytest.raises(hal.InvalidInput, match=message):
        load(with_scales(hybrid, tmp_path, scales), cpu, cache_dtype="fp8")


def test_the_commands_take_a_cache_dtype(run, hybrid):
    assert run("run", hybrid[0], "--tokens", "5,8", "--max-new-tokens", 2, "--cache-dtype", "int8")[0] == 0
    assert "0.1 kB of cache a token" in run("check", hybrid[0], "--cache-dtype", "fp8")[1]
    assert run("check", hybrid[0], "--cache-dtype", "int4")[0] == 2
