"""What the families with an indexer or with a history of tokens need beyond test_families.py."""

import pytest
import torch

import hal

pytest.importorskip("transformers")

from hal.models import load, model_specs
from hal.models.testing import SIZES, assert_close, assert_matches_transformers, random_checkpoint

# Token 7 ends a text, which no n-gram may reach into.
IDS = torch.tensor([5, 7, 9, 11, 7, 7, 3, 60, 2, 7, *range(20, 41)])


@pytest.mark.parametrize(
    "family", ["qwen4_moe", *(pytest.param(each, marks=pytest.mark.extended) for each in ("minimax_m3_vl", "lfm2_moe"))]
)
@torch.no_grad()
def test_chunks_may_end_anywhere_and_a_slot_may_be_used_again(cpu, tmp_path, family):
    expected = random_checkpoint(family, tmp_path)(IDS[None]).logits[0]
    model = load(tmp_path, cpu, block_size=4)
    cache = model.new_cache(8, 2)
    for chunks in ([31], [1, 1, 2, 12, 4, 11]):
        end, logits = 0, []
        for ids in IDS.split(chunks):
            end += len(ids)
            batch = hal.Batch.create([len(ids)], [end], [range(7, -1, -1)], 4, state_slots=[1])
            logits.append(model.logits(model(ids, cache, batch)))
        assert_close(torch.cat(logits), expected, torch.float32)


@pytest.mark.parametrize("family", ["qwen4_moe", pytest.param("lfm2_moe", marks=pytest.mark.extended)])
@torch.no_grad()
def test_rejected_drafts_leave_no_trace_and_a_state_may_be_saved_inside_a_group(cpu, tmp_path, family):
    expected = random_checkpoint(family, tmp_path)(IDS[None]).logits[0]
    model = load(tmp_path, cpu, block_size=4, max_drafts=3, saves_state=True)
    cache = model.new_cache(8, 2)

    def step(ids, end, slot, **marks):
        batch = hal.Batch.create([len(ids)], [end], [range(8)], 4, state_slots=[slot])
        logits = model.logits(model(ids, cache, batch, **{name: torch.tensor([each]) for name, each in marks.items()}))
        if "drafts" in marks:
            model.commit(cache, batch, torch.tensor([0]))
        return logits

    step(IDS[:11], 11, 0)
    step(torch.cat([IDS[11:16], IDS[:3]]), 19, 0, drafts=3, save_lens=13, save_slots=1)
    assert_close(step(IDS[16:], 31, 0), expected[16:], torch.float32)
    assert_close(step(IDS[13:], 31, 1), expected[13:], torch.float32)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen4_moe", {"ple_layer_ids": [3, 1], "num_hidden_layers": 4, "ngram_size": 4, "eos_token_id": [7, 9]}),
        ("qwen4", {"indexer_compress_ratio": 1, "layer_types": ["full_attention"] * 2}),
        ("cohere2_moe", {"rms_norm_eps": 1e-3, "expert_selection_fn": "sigmoid", "norm_topk_prob": False}),
        ("cohere2_moe", {"shared_expert_combination_strategy": "sum", "prefix_dense_intermediate_size": None}),
        ("laguna", {"gating": "per-element"}),
        ("hunyuan_v1_moe", {"attention_bias": True}),
    ],
)
def test_variants_of_the_configs(cpu, family, sizes):
    assert_matches_transformers(cpu, family, sizes=sizes, steps=9, block_size=4)


def test_ngrams_need_token_ids(cpu, tmp_path):
    random_checkpoint("qwen4_moe", tmp_path)
    model = load(tmp_path, cpu)
    with pytest.raises(hal.InvalidInput, match="expected ids, and not embeddings"):
        model(torch.zeros(2, 64), model.new_cache(1, 1), model.whole_sequence(2))


def test_minimax_m3_is_read_under_its_published_names():
    sparse = {"sparse_attention_freq": [0, 1], "sparse_topk_blocks": 8, "sparse_block_size": 64}
    config = {"model_type": "minimax_m3", "architectures": ["MiniMaxM3ForCausalLM"], "num_hidden_layers": 2}
    specs = model_specs(config | {"sparse_attention_config": sparse, "moe_layer_freq": [0, 1]})
    dense, indexed = specs.layers
    assert not specs.not_covered and "mlp" in dense and "indexer" not in dense
    assert (indexed["attention"].top_k, indexed["attention"].index_span, indexed["indexer"].local_groups) == (8, 64, 1)
    assert model_specs(config | {"sparse_attention_config": {"sparse_init_block": 1}}).not_covered


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("minimax_m3_vl", {"num_key_value_heads": 4}, "2 index heads; expected one for each of 4 KV heads"),
        ("minimax_m3_vl", {"moe_layer_freq": 1}, "moe_layer_freq is 1; expected a flag for each layer"),
        ("glm_moe_dsa", {"num_hidden_layers": 1, "indexer_types": ["shared"]}, "no layer before it has an indexer"),
        ("glm_moe_dsa", {"num_hidden_layers": 1, "indexer_types": ["own"]}, "indexer_types holds 'own'"),
        ("qwen4", {"indexer_head_dim": 8}, "index heads are 8 wide; expected at least RoPE's 16"),
        ("qwen4", {"indexer_budget": 2}, "keeps 2 tokens; expected a group, 3"),
        ("qwen4_moe", {"eos_token_id": None}, "no eos_token_id"),
        ("qwen4_moe", {"ple_embed_dim": 25}, "expected a multiple of its 4 n-gram heads"),
    ],
)
def test_an_impossible_config_is_named(family, fields, words):
    with pytest.raises(hal.InvalidInput, match=words):
        model_specs({"model_type": family, **SIZES[family], **fields})
