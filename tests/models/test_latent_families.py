"""What is particular to the families with latent attention. test_families.py compares each with transformers."""

import pytest
import torch

import hal

pytest.importorskip("transformers")
import transformers

from hal.models import check, load, model_specs
from hal.models._families import latent
from hal.models.testing import (
    assert_close,
    assert_matches_transformers,
    random_checkpoint,
    row_errors,
    stepped_logits,
)

IDS = torch.arange(23) * 37 % 80
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
IN_CI = ("glm_moe_dsa",)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.extended) for name in latent.FAMILIES]
)
@torch.no_grad()
def test_a_prompt_in_chunks_matches_transformers(cpu, tmp_path, family):
    stock, model = random_checkpoint(family, tmp_path), load(tmp_path, cpu, block_size=4)
    cache, found, start = model.new_cache(6, 1), [], 0
    for stop in (3, 10, 11, 23):
        batch = hal.Batch.create([stop - start], [stop], [range(5, -1, -1)], 4, state_slots=[0])
        found.append(model.logits(model(IDS[start:stop], cache, batch)))
        start = stop
    assert_close(torch.cat(found), stock(IDS[None], use_cache=False).logits[0], torch.float32)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("wrapper", "family"), [("kimi_k25", "deepseek_v3"), ("mistral3", "mistral4")])
@torch.no_grad()
def test_the_text_model_loads_out_of_its_wrapper(cpu, tmp_path, wrapper, family):
    text = random_checkpoint(family, tmp_path / "text")
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text.config.to_dict(), vision_config=dict(TOWER), tie_word_embeddings=False
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    (found,) = stepped_logits(load(tmp_path / "whole", cpu), [IDS], [20])
    assert_close(found, text(IDS[None]).logits[0], torch.float32)


@pytest.mark.parametrize(("cache_dtype", "bound"), [(None, 1e-5), ("fp8", 0.08), ("int8", 0.02)])
@torch.no_grad()
def test_the_cache_takes_the_memory_that_the_check_says(cpu, tmp_path, cache_dtype, bound):
    stock, model = random_checkpoint("deepseek_v3", tmp_path), load(tmp_path, cpu, cache_dtype=cache_dtype)
    error = row_errors(stepped_logits(model, [IDS], [20])[0], stock(IDS[None]).logits[0]).median()
    assert (1e-4 if cache_dtype else 0) < error < bound
    memory = check(tmp_path, cpu, cache_dtype=cache_dtype).memory
    assert memory.cache_bytes_per_token * model.block_size == sum(cache.nbytes for cache in model.new_cache(1, 1))


def test_deepseek_v3_has_yarn_in_its_scale_and_caches_one_row_on_each_rank(cpu):
    yarn = {
        "type": "yarn",
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    }
    config = {"model_type": "kimi_k2", "rope_scaling": yarn}
    front = model_specs(config).layers[0]["latent_qkv"]
    assert front.attention.scale == pytest.approx(1.8739 / 192**0.5, rel=1e-4)
    assert front.rope.amplitude == 1
    assert check(config, cpu, tp_size=8).memory.cache_bytes_per_token == 61 * 576 * 2


@pytest.mark.extended
@pytest.mark.parametrize("options", [{"quant": "w8a16"}, {"quant": "w8a8", "calibration": range(96)}], ids=str)
def test_quantising_while_loading(cpu, options):
    sizes = {"rope_parameters": {"rope_theta": 100.0}, "n_group": 1, "topk_group": 1}
    assert_matches_transformers(cpu, "deepseek_v3", sizes=sizes, steps=8, **options)
