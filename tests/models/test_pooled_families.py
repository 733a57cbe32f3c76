"""What the families with pooled rows need beyond test_families.py."""

import copy
import functools
import re
from dataclasses import replace

import pytest
import torch

import hal

pytest.importorskip("compressed_tensors")
import quantised_checkpoints as files
import transformers
from safetensors.torch import load_file

from hal.models import Ranks, Shard, load, model_specs
from hal.models.testing import SIZES, assert_close, assert_matches_transformers, random_checkpoint, stepped_logits

IDS = torch.arange(31) * 37 % 96
V4 = {"model_type": "deepseek_v4", **SIZES["deepseek_v4"]}
FAMILIES = ["deepseek_v4", pytest.param("glm5_next", marks=pytest.mark.extended)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's folder, which no test changes, and the logits of IDS."""

    @functools.cache
    @torch.no_grad()
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, random_checkpoint(family, folder)(IDS[None], use_cache=False).logits[0]

    return saved


def step(model, cache, ids, end, slot=1, **marks):
    batch = hal.Batch.create([len(ids)], [end], [range(8, -1, -1)], 4, state_slots=[slot])
    marks = {name: torch.tensor([value], dtype=torch.int32) for name, value in marks.items()}
    return model.logits(model(ids, cache, batch, **marks))


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_may_end_anywhere_and_a_slot_may_be_used_again(cpu, saved, family):
    folder, expected = saved(family)
    model = load(folder, cpu, block_size=4)
    cache = model.new_cache(9, 2)
    for chunks in ([31], [1, 1, 3, 12, 3, 11]):
        ends = torch.tensor(chunks).cumsum(0).tolist()
        logits = [step(model, cache, ids, end) for ids, end in zip(IDS.split(chunks), ends, strict=True)]
        assert_close(torch.cat(logits), expected, torch.float32)


@pytest.mark.parametrize("family", FAMILIES)
def test_rejected_drafts_leave_no_trace_and_a_state_may_be_saved_inside_a_group(cpu, saved, family):
    folder, expected = saved(family)
    model = load(folder, cpu, block_size=4, max_drafts=5, saves_state=True)
    cache = model.new_cache(9, 2)
    step(model, cache, IDS[:11], 11)
    step(model, cache, torch.cat([IDS[11:17], IDS[:4]]), 21, drafts=5, save_lens=13, save_slots=0)
    model.commit(cache, hal.Batch.create([1], [21], state_slots=[1]), torch.tensor([1]))
    assert_close(step(model, cache, IDS[17:], 31), expected[17:], torch.float32)
    assert_close(step(model, cache, IDS[13:], 31, slot=0), expected[13:], torch.float32)


def test_with_more_ranks_than_output_groups_the_shares_add_up(cpu, saved, monkeypatch):
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))

    def share(size, rank):
        ranks = Ranks(Shard(tp_size=size, tp_rank=rank))
        model = load(saved("deepseek_v4")[0], cpu, ranks=ranks)
        mixer = model.layers[2].mixer
        return mixer(x, mixer.new_cache(1, 1), model.whole_sequence(9))

    monkeypatch.setattr("hal.models._runner.loader.Loader.moe", lambda *_, **__: None)  # it would need a process group
    torch.testing.assert_close(sum(share(4, rank) for rank in range(4)), share(1, 0))


def as_published(tensors):
    """transformers writes a few names back otherwise than DeepSeek published them."""
    changes = {r"^model\.": "", r"attn\.norm\.": "attn.kv_norm.", "weight_scale_inv$": "scale"}
    changes |= {"^embed_tokens": "embed", "^lm_head": "head", r"^hc_head\.hc_": "hc_head_"}
    for pattern, replacement in changes.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


@torch.no_grad()
def test_v4_in_its_published_names_and_formats(cpu, tmp_path):
    fp8 = files.transformers_fp8((128, 128), "ue8m0")
    writers = {r"\.experts\.": files.deepseek_fp4, r"(wq_[ab]|attn\.wkv|wo_[ab]|shared_experts\.w.)\.weight": fp8}
    sizes = dict.fromkeys(("hidden_size", "head_dim", "q_lora_rank", "o_lora_rank", "moe_intermediate_size"), 128)
    spelling = replace(files.SPELLINGS["deepseek-v4"], family="deepseek_v4", writers=writers, sizes=sizes)
    expected = files.write(spelling, tmp_path)
    files.edit(tmp_path, as_published)
    published = {"embed.weight", "head.weight", "hc_head_fn", "layers.1.attn.indexer.compressor.ape"}
    published |= {"layers.0.attn.wo_a.scale", "layers.0.ffn.experts.0.w1.scale", "layers.0.ffn.gate.tid2eid"}
    assert published <= load_file(tmp_path / "model.safetensors").keys()
    model = load(tmp_path, cpu)
    mixer, moe = model.layers[1].mixer, model.layers[1].feed_forward.moe
    in_fp8 = [mixer.input, mixer.query, mixer.indexer.query, *mixer.groups, mixer.output]
    assert {op.spec.quant.name for op in in_fp8} == {moe.spec.shared.quant.name} == {"fp8"}
    assert moe.spec.experts.quant.name == "mxfp4" and mixer.pooling_input.spec.quant is None
    assert_close(stepped_logits(model, [files.IDS], [9])[0], expected, torch.float32)


@pytest.mark.extended
def test_v4_at_its_own_ratios_and_window(cpu):
    sizes = {"compress_rate_csa": 4, "compress_rate_hca": 128, "sliding_window": 128, "max_position_embeddings": 512}
    assert_matches_transformers(cpu, "deepseek_v4", sizes=sizes, prompt_lens=(253, 126), steps=6, graph=True)


@pytest.mark.extended
@pytest.mark.parametrize(
    "options", [{"quant": "w8a8", "calibration": range(96)}, {"quant": "w8a16", "cache_dtype": "int8"}]
)
def test_v4_quantised_while_loading(cpu, options):
    assert_matches_transformers(cpu, "deepseek_v4", sizes={"index_topk": 16}, steps=8, **options)


@pytest.mark.parametrize(
    ("fields", "shard", "words"),
    [
        ({"compress_ratios": [0, 4, 8]}, {}, "expected a list of 0, 4 and 128"),
        ({"compress_rates": {"window": 2}}, {}, "expected a ratio for compressed_sparse_attention"),
        ({"o_groups": 3}, {}, "o_groups is 3; expected a divisor of its 4 heads"),
        ({"num_attention_heads": 6}, {"tp_size": 3}, "expected a divisor or multiple of the 2 output groups"),
    ],
)
def test_an_impossible_v4_is_named(fields, shard, words):
    with pytest.raises(hal.InvalidInput, match=words):
        model_specs(V4 | fields, shard=Shard(**shard))


@pytest.mark.extended
@pytest.mark.parametrize(
    "sizes",
    [
        {"linear_attn_config": {"num_heads": 2, "head_dim": 8, "gate_lower_bound": None, "safe_gate": False}},
        {"linear_attn_config": {"num_heads": 2, "head_dim": 8, "gate_lower_bound": None}, "hc_mult": 3},
        {"index_kpool": 1, "hc_mult": 1, "hc_eps": 0.05, "hc_sinkhorn_iters": 2},
        {"num_hidden_layers": 4, "layer_types": None, "mlp_layer_types": None, "indexer_types": None},
    ],
)
def test_variants_of_glm(cpu, sizes):
    config = {"model_type": "glm5_next_text", **SIZES["glm5_next"], **sizes}
    written = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict()
    assert model_specs(config).layers == model_specs(written).layers
    assert_matches_transformers(cpu, "glm5_next", sizes=sizes, steps=9, block_size=4)
