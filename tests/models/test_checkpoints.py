"""A checkpoint loads as transformers loads it, or is refused with the cause."""

import fnmatch
import json
import sys
import warnings

import pytest
import torch

import hal

pytest.importorskip("transformers")
import transformers
from safetensors.torch import load_file, save_file

from hal.models import find_folder, load, stop_tokens
from hal.models.testing import assert_close, random_checkpoint, stepped_logits

IDS = torch.arange(20) * 37 % 96
OUTPUT = "model.layers.0.self_attn.o_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def stock(tmp_path):
    return random_checkpoint("qwen3_moe", tmp_path)


def configure(folder, file="config.json", **fields):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))


def in_two_shards(folder, first):
    """Shard 1 holds the true OUTPUT and shard 2 everything, with a wrong OUTPUT. The index puts `first` in shard 1."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file({OUTPUT: tensors[OUTPUT]}, folder / "1.safetensors")
    save_file(tensors | {OUTPUT: -tensors[OUTPUT]}, folder / "2.safetensors")
    places = {name: "2.safetensors" for name in tensors if name != OUTPUT} | {first: "1.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


@torch.no_grad()
def assert_same_logits(model, stock):
    assert_close(stepped_logits(model, [IDS], [17])[0], stock(IDS[None]).logits[0], torch.float32)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(
        {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in change(load_file(path)).items()},
        path,
    )


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "granitemoe"])
def test_experts_load_one_by_one_or_stacked(cpu, tmp_path, family, stacked):
    stock = random_checkpoint(family, tmp_path, stacked=stacked)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "model.safetensors")) == stacked
    assert_same_logits(load(tmp_path, cpu), stock)


@pytest.mark.parametrize("size", [32, 64], ids=["square w13", "square w2"])
def test_transposed_experts_are_told_apart_when_one_matrix_is_square(cpu, tmp_path, size):
    stock = random_checkpoint("qwen3_vl_moe", tmp_path, stacked=True, moe_intermediate_size=size)
    assert_same_logits(load(tmp_path, cpu), stock)
    rewrite(tmp_path, lambda tensors: {name: t.mT if ".experts." in name else t for name, t in tensors.items()})
    assert_same_logits(load(tmp_path, cpu), stock)


def test_a_checkpoint_in_several_files(cpu, hybrid, tmp_path):
    hybrid[1].save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(load(tmp_path, cpu), hybrid[1])
    min(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(hal.InvalidInput, match=r"00001-of.*is missing"):
        load(tmp_path, cpu)


def test_a_damaged_checkpoint_is_named(cpu, tmp_path):
    random_checkpoint("granitemoe", tmp_path)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    fields = json.loads(config.read_text())
    for change, error, message in [
        ({"intermediate_size": 40}, hal.InvalidInput, r"has shape \[6, 96, 64\]; the config implies \[6, 80, 64\]"),
        ({"num_hidden_layers": 3}, hal.InvalidInput, "has no tensor layers.2"),
        ({"quantization_config": {"quant_method": "hqq"}}, hal.Unsupported, "hqq"),
        ({"model_type": "mixtral"}, hal.Unsupported, "GraniteMoeForCausalLM"),
    ]:
        config.write_text(json.dumps(fields | change))
        with pytest.raises(error, match=message):
            load(tmp_path, cpu)
    config.write_text(json.dumps(fields))
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(hal.InvalidInput, match="cut short"):
        load(tmp_path, cpu)


def test_a_stored_head_comes_before_the_tie_flag(cpu, tmp_path, stock):
    configure(tmp_path, tie_word_embeddings=True)
    model = load(tmp_path, cpu)
    assert not model.specs.tied_embeddings
    assert_same_logits(model, stock)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_tied_weights_load_under_either_name_or_both(cpu, tmp_path, names):
    stock = random_checkpoint("granitemoe", tmp_path)

    def rename(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        return tensors | dict.fromkeys(names, table)

    rewrite(tmp_path, rename)
    model = load(tmp_path, cpu)
    assert model.specs.tied_embeddings
    assert_same_logits(model, stock)


def test_the_index_chooses_between_two_copies(cpu, tmp_path, stock):
    in_two_shards(tmp_path, OUTPUT)
    assert_same_logits(load(tmp_path, cpu), stock)


@pytest.mark.parametrize("index", [True, False])
def test_two_copies_that_nothing_chooses_between_are_refused(cpu, tmp_path, stock, index):
    in_two_shards(tmp_path, "another")
    if not index:
        (tmp_path / INDEX).unlink()
    with pytest.raises(hal.InvalidInput, match=r"twice.*o_proj.weight in 1.safetensors and as .* in 2.safetensors"):
        load(tmp_path, cpu)


def test_a_single_file_comes_before_an_index_and_other_files(cpu, tmp_path, stock):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {OUTPUT: "model-00001-of-00002.safetensors"}}))
    save_file({OUTPUT: torch.zeros(64, 128)}, tmp_path / "consolidated.safetensors")
    assert_same_logits(load(tmp_path, cpu), stock)


def test_the_config_may_name_the_file(cpu, tmp_path, stock):
    (tmp_path / "model.safetensors").rename(tmp_path / "chosen.safetensors")
    save_file({OUTPUT: torch.zeros(64, 128)}, tmp_path / "model.safetensors")
    configure(tmp_path, transformers_weights="chosen.safetensors")
    assert_same_logits(load(tmp_path, cpu), stock)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (INDEX, {"weight_map": {OUTPUT: "../other.safetensors"}}, "expected a file inside"),
        (INDEX, {"weight_map": {OUTPUT: 1}}, "is 1; expected a file"),
        (INDEX, {"metadata": {}}, "weight_map is null"),
        ("adapter_config.json", {}, "holds an adapter"),
        ("pytorch_model.bin", {}, "no .safetensors file"),
    ],
)
def test_files_that_cannot_be_followed_are_named(cpu, tmp_path, stock, name, content, message):
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(hal.InvalidInput, match=message):
        load(tmp_path, cpu)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.mlp.experts.6.up_proj.weight",
        "lm_head.bias",
        f"{OUTPUT}_scale",
    ],
)
def test_a_tensor_of_the_text_model_that_the_config_leaves_out_is_refused(cpu, tmp_path, stock, name):
    rewrite(tmp_path, lambda tensors: tensors | {name: torch.ones(4)})
    with pytest.raises(hal.InvalidInput, match=f"{name.removeprefix('model.')}.*has no place"):
        load(tmp_path, cpu)


def test_layers_past_the_last_are_left_out_with_a_warning_unless_they_predict_tokens(cpu, tmp_path, stock):
    harmless = ["mtp.fc.weight", "model.visual.proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    rewrite(tmp_path, lambda tensors: tensors | dict.fromkeys(harmless, torch.ones(4)))
    configure(tmp_path, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="no place for 'layers.1.input_layernorm.weight' and"):
        assert_same_logits(load(tmp_path, cpu), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    configure(tmp_path, num_nextn_predict_layers=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(tmp_path, cpu)


def test_a_config_without_a_dtype_runs_in_that_of_its_weights(cpu, tmp_path, stock):
    configure(tmp_path, dtype=None)
    assert_same_logits(load(tmp_path, cpu), stock)


@pytest.mark.parametrize(
    ("generation", "outer", "inner", "expected"),
    [
        ([7, 8], 5, 6, {7, 8}),
        (None, 5, 6, {5}),
        (None, None, [6, 0], {0, 6}),
        (0, 5, None, {0}),
        (None, None, None, set()),
    ],
)
def test_stop_tokens_come_from_the_first_place_that_names_any(tmp_path, generation, outer, inner, expected):
    config = {"model_type": "qwen3_vl_moe", "eos_token_id": outer, "text_config": {"eos_token_id": inner}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if generation is None:
        stock = transformers.GenerationConfig.from_model_config(config).eos_token_id
        assert expected == set(stock if isinstance(stock, list) else [stock]) - {None}
    else:
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}), "utf-16")
    assert stop_tokens(tmp_path) == expected


def test_a_stop_token_that_is_no_id_is_refused(tmp_path, stock):
    configure(tmp_path, "generation_config.json", eos_token_id="</s>")
    with pytest.raises(hal.InvalidInput, match=r"eos_token_id is '</s>' in .*generation_config.json"):
        stop_tokens(tmp_path)


def test_without_safetensors_the_extra_is_named(cpu, hybrid, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(hal.InvalidInput, match=r"hal-ops\[hub\]"):
        load(hybrid[0], cpu)


def test_the_folder_of_a_hugging_face_name_has_its_tokenizer_too(tmp_path, monkeypatch):
    files = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"}

    def download(name, allow_patterns, tqdm_class):
        for pattern in allow_patterns:
            for file in fnmatch.filter(files | {"pytorch_model.bin"}, pattern):
                (tmp_path / file).write_text("{}")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert {path.name for path in find_folder("some/model").iterdir()} == files
