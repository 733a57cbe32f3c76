import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.models import CheckReport, Shard, check, model_specs, read_capabilities, read_config
from hal.models._families import FAMILIES
from hal.models._tiny_sizes import SIZES
from hal.vendor import AttentionKernel, ExpertsKernel, Limit, Plugin, Target, one_of

SCHEMA = Path(__file__).parents[2] / "docs" / "capabilities.schema.json"
QWEN = {"model_type": "qwen3_moe", "torch_dtype": "bfloat16", "head_dim": 128, "num_hidden_layers": 4}
INT8 = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
PER_TOKEN = INT8 | {"strategy": "token", "dynamic": True}


class Acme(Plugin):
    interface = 1

    def kernels(self, target):
        attention = {"dtype": one_of("float16"), "block_size": one_of(128)}
        experts = {"dtype": one_of("float16", "bfloat16"), "intermediate_size": Limit(multiple_of=2)}
        return [AttentionKernel.declare("flash", attention, graph="decode"), ExpertsKernel.declare("grouped", experts)]


ACME = hal.Backend("acme", Acme(), Target(device="cpu", chip="A1", dtypes=("float16", "bfloat16"))).capabilities


def op(report, role):
    (found,) = [op for op in report.ops if op.role == role]
    return found


def compressed(weights=INT8, inputs=None, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    layout = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"group_0": group}}
    return QWEN | {"quantization_config": layout | others}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN, indent=2))
    return tmp_path / "config.json"


def test_every_reason_is_given_with_a_change_that_works():
    attention = op(check(QWEN, ACME), "attention")
    assert (attention.support.kernel, attention.support.native, attention.layers) == ("portable", False, (0, 1, 2, 3))
    assert attention.support.reasons == (
        "acme attention kernel flash: block_size is 16; supported: 128",
        "acme attention kernel flash: dtype is bfloat16; supported: float16",
    )
    assert attention.hints == ("--dtype float16 with --block-size 128 makes it native",)
    changed = op(check(QWEN, ACME, dtype="float16", block_size=128), "attention")
    assert (changed.support.kernel, changed.support.graph, changed.hints) == ("flash", "decode", ())


def test_strict_graph_and_dtype_decide_the_answer():
    assert check(QWEN, ACME)
    strict = check(QWEN, ACME, strict=True)
    assert not strict and "No: strict rules out the fallback for input_norm" in str(strict)
    captured = op(check(QWEN, ACME, graph=True), "moe")
    assert captured.support.parts["experts"].kernel == "portable"
    assert captured.hints == ("no --graph makes more of it native",)
    wide = check(QWEN, ACME, dtype="float32")
    assert not wide and op(wide, "head").hints[0] == "--dtype bfloat16 lets the fallback run it"


@pytest.mark.parametrize("quant", ["fp8", "int4"])
def test_a_format_that_a_kernel_does_not_claim_falls_back_by_name(quant):
    experts = op(check(QWEN, ACME, quant=quant), "moe").support.parts["experts"]
    assert experts.kernel == "portable" and f"quant is {quant}" in " ".join(experts.reasons)


def test_every_rank_of_an_uneven_split_is_checked():
    report = check(QWEN | {"moe_intermediate_size": 11}, ACME, tp_size=2)
    found = {
        o.spec["experts"]["intermediate_size"]: o.support.parts["experts"].kernel for o in report.ops if o.role == "moe"
    }
    assert found == {6: "grouped", 5: "portable"}
    assert op(report, "attention").spec["num_heads"] == 16


def test_shards_cover_everything_once():
    assert [list(Shard(ep_size=3, ep_rank=r).experts(7)) for r in range(3)] == [[0, 1, 2], [3, 4], [5, 6]]
    assert [list(Shard(tp_size=4, tp_rank=r).kv_heads(2)) for r in range(4)] == [[0], [0], [1], [1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 3}, "tp_size is 3; expected a divisor of the model's 32 heads"),
        ({"ep_size": 200}, "ep_size is 200; expected at most the model's 128 experts"),
        ({"tp_size": 0}, "tp_size is 0"),
        ({"dtype": "int8"}, "dtype is int8"),
        ({"quant": "w4"}, "'w4'"),
    ],
)
def test_impossible_options_are_named(options, message):
    with pytest.raises(hal.InvalidInput, match=message):
        check(QWEN, ACME, **options)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ({"model_type": "deepseek_v3", "num_key_value_heads": 8}, "num_key_value_heads"),
        ({"model_type": "deepseek_v32", "indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"model_type": "granitemoehybrid", "time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ({"model_type": "qwen3_5_moe_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": "dbrx"}, "the architecture 'dbrx'"),
        ({"model_type": "gemma4"}, "hidden_size_per_layer_input is 256"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv"),
        ({"model_type": "qwen3_5_moe", "text_config": {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
        ({"model_type": "qwen3_next", "num_hidden_layers": 1, "layer_types": ["ring"]}, "'ring'"),
        (QWEN | {"quantization": {"bits": 4, "group_size": 64}}, "'bits': 4"),
        (QWEN | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        (QWEN | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (QWEN | {"hidden_act": "mish"}, "'mish'"),
        (QWEN | {"per_layer_config": {"1": {"head_dim": 64}}}, "per_layer_config"),
        (compressed(INT8 | {"type": "float"}), "fp8 per channel"),
        (compressed(INT8 | {"strategy": "group", "group_size": 128}), "int8 per group"),
        (compressed(INT8 | {"num_bits": 4}), "int4"),
        (compressed(INT8 | {"symmetric": False}), "asymmetric"),
        (compressed(inputs=INT8 | {"strategy": "tensor"}), "static int8 per tensor"),
        (compressed(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (compressed(ignore=["re:("]), "patterns"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (QWEN | {"architectures": ["LLaDAMoEModel"]}, "the architecture 'LLaDAMoEModel'"),
        (QWEN | {"architectures": ["Qwen3MoeForSequenceClassification"]}, "Qwen3MoeForSequenceClassification"),
        ({"model_type": "new", "quantization_config": {"quant_method": "hqq"}}, "weights quantised as 'hqq'"),
        ({"model_type": "new", "text_config": {"quantization_config": {"quant_method": "aqlm"}}}, "'aqlm'"),
        ({"model_type": "new", "architectures": ["DeepseekV3ForCausalLM"], "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "new", "architectures": ["MixtralForCausalLM"], "hidden_size": "big"}, "'new' is not one"),
        ({"model_type": "new", "text_config": QWEN}, "'new' around the text model"),
        ({"model_type": "ernie4_5_moe", "use_bias": True}, "use_bias"),
        ({"model_type": "glm4_moe", "rope_scaling": {"type": "yarn", "factor": 2.0}}, "odd rotary size, 21"),
        (QWEN | {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        (QWEN | {"torch_dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        (QWEN | {"quantize": "w8a8_dynamic"}, "w8a8_dynamic"),
    ],
)
def test_a_part_without_an_op_is_named_and_the_answer_is_no(model, named):
    report = check(model, hal.get_backend("reference"))
    assert not report
    assert named in " ".join(report.not_covered)
    assert str(report).endswith("No: parts of the model are not covered.")


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quant_model_description_w8a8.json", "quantize_config.json"])
def test_a_quantisation_described_beside_the_config_is_no_yes(config, name):
    assert check(config.parent, ACME)
    (config.parent / name).write_text("{}")
    assert name in check(config.parent, ACME).not_covered[0]


def test_settings_that_change_nothing_are_no_obstacle():
    assert check(QWEN | {"architectures": ["Qwen3MoeForCausalLM"], "quantization_config": {}}, ACME)
    assert check(compressed(sparsity_config={"format": "dense"}), ACME)
    granite = {"model_type": "granitemoehybrid", "num_hidden_layers": 1, "position_embedding_type": "rope"}
    assert check(granite | {"layers_block_type": ["attention"]}, ACME)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_classes_that_transformers_has_for_a_family_are_its_own(family):
    auto = pytest.importorskip("transformers.models.auto.modeling_auto")
    tables = [auto.MODEL_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    tables.append(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    names = [table[family] for table in tables if family in table]
    assert names
    needed = {"num_experts_per_tok": 6, "n_routed_experts": 64, "head_dim": 128}
    needed |= {"hunyuan_v1_moe": {"num_experts": 6}, "qwen4_exp": SIZES["qwen4_exp"]}.get(family, {})
    specs = model_specs({"model_type": family, "architectures": names, **needed})
    assert "the architecture" not in " ".join(specs.not_covered)


def test_a_new_model_type_is_read_as_the_family_that_its_architectures_name():
    config = QWEN | {"model_type": "new", "architectures": ["Qwen3MoeForCausalLM"]}
    report = check(config, ACME)
    assert report and report.family == "qwen3_moe" and "'new' is read as qwen3_moe" in report.notes[0]


def rope_and_notes(config):
    specs = model_specs(config)
    return specs.layers[-1]["qkv"].rope, " ".join(specs.notes)


def test_adding_rope_scaling_keeps_what_only_rope_parameters_say():
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}
    parameters = {"rope_theta": 1e6, "partial_rotary_factor": 0.5, "mrope_section": [24, 20, 20]}
    config = {"model_type": "qwen3_5_moe_text", "rope_parameters": parameters}
    rope, notes = rope_and_notes(config | yarn)
    assert rope.model_copy(update={"scaling": None}) == rope_and_notes(config)[0]
    assert (rope.theta, rope.scaling.factor) == (1e6, 4) and "keeps rope_theta" in notes
    assert rope_and_notes(config | yarn | {"rope_theta": 500.0})[0].theta == 500  # as transformers reads it


def test_only_the_level_that_transformers_reads_counts_and_the_other_is_named():
    rope, notes = rope_and_notes(QWEN | {"rope_theta": 500.0, "text_config": {"rope_theta": 9.0}})
    assert rope.theta == 500 and "text_config is ignored" in notes
    nested = {"model_type": "qwen3_vl_moe", "text_config": {"rope_theta": 9.0, "head_dim": 128}}
    rope, notes = rope_and_notes(nested | {"rope_scaling": {"type": "linear", "factor": 2.0}})
    assert (rope.theta, rope.scaling) == (9, None) and "the outer rope_scaling is ignored" in notes


def test_text_from_a_file_cannot_steer_the_terminal(run, config, tmp_path):
    red = "x\x1b[31m"
    document = ACME.model_dump(mode="json")
    document["target"]["chip"] = red
    (saved := tmp_path / "acme.json").write_text(json.dumps(document))
    shown = [run("check", config, "--capabilities", saved)]
    for change in ({"model_type": red}, {"torch_dtype": red}):
        config.write_text(json.dumps(QWEN | change))
        shown.append(run("check", config, "--backend", "reference"))
    assert all("\x1b" not in out + err and "x\\x1b[31m" in out + err for _, out, err in shown)


def test_a_plugins_text_cannot_steer_the_terminal(run, monkeypatch):
    def probe(self, device):
        raise hal.BackendUnavailable("x\x1b[31m")

    monkeypatch.setattr("hal_backends.biren.BirenPlugin.probe", probe)
    out = run("info")[1]
    assert "\x1b" not in out and "x\\x1b[31m" in out


def test_a_norm_across_heads_cannot_be_divided():
    assert check({"model_type": "olmoe"}, ACME, ep_size=2)
    assert "across heads" in check({"model_type": "olmoe"}, ACME, tp_size=2).not_covered[0]


def test_a_vision_tower_is_named_and_the_answer_is_for_the_text_model():
    report = check({"model_type": "qwen3_vl_moe", "text_config": {"head_dim": 128, "dtype": "float16"}}, ACME)
    assert report and "vision tower is not covered" in report.notes[0]
    assert report.options["dtype"] == "float16"


def test_an_int8_checkpoint_is_checked_module_by_module():
    ignore = ["lm_head", "re:.*layers\\.1\\.self_attn.*", "model.layers.2.self_attn.k_proj", "re:(.*)*(.*)*!"]
    specs = model_specs(compressed(inputs=PER_TOKEN, ignore=ignore))
    assert [layer["qkv"].quant and layer["qkv"].quant.scheme for layer in specs.layers] == ["w8a8", None, None, "w8a8"]
    assert [bool(layer["output"].quant) for layer in specs.layers] == [True, False, True, True]
    assert specs.layers[1]["moe"].experts.quant.scheme == "w8a8"
    assert specs.final["head"].quant is None
    assert model_specs(compressed()).final["head"].quant.scheme == "w8a16"


def test_the_command_exits_0_1_and_2(run, config):
    code, out, _ = run("check", config.parent, "--backend", "reference", "--json")
    assert code == 0 and CheckReport.model_validate_json(out).family == "qwen3_moe"
    assert run("check", config, "--backend", "ascend", "--chip", "a2", "--strict", "--quant", "fp8")[0] == 1
    assert run("check", config, "--backend", "nobody")[0] == 2
    assert run("check", config, "--chip", "h100")[0] == 2
    code, _, err = run("check", config.parent / "absent")
    assert code == 2 and "No such file" in err


def test_a_saved_document_answers_as_the_live_backend_does(run, config, tmp_path):
    (saved := tmp_path / "cpu.json").write_text(run("info", "--backend", "cpu", "--json")[1], "utf-16")
    live = json.loads(run("check", config, "--backend", "cpu", "--graph", "--json")[1])
    away = json.loads(run("check", config, "--capabilities", saved, "--graph", "--json")[1])
    assert away["ops"] == live["ops"] and (live["live"], away["live"]) == (True, False)
    assert run("check", config, "--capabilities", saved, "--backend", "cuda")[0] == 2


@pytest.mark.parametrize("backend", ["cuda", "ascend", "biren", "corex"])
def test_known_chips_answer_and_their_documents_fit_the_schema(run, config, backend):
    jsonschema = pytest.importorskip("jsonschema")
    chips = hal.known_capabilities(backend)
    assert chips
    for chip, capabilities in chips.items():
        jsonschema.validate(json.loads(capabilities.model_dump_json()), json.loads(SCHEMA.read_text()))
        dtype = min(capabilities.target.dtypes)
        code, out, _ = run("check", config, "--backend", backend, "--chip", chip, "--dtype", dtype, "--json")
        assert (code, json.loads(out)["target"]["chip"]) == (0, capabilities.target.chip)
    assert f"knows: {', '.join(chips)}" in run("check", config, "--backend", backend, "--chip", "x")[2]


def test_a_chip_that_was_never_run_is_not_shown_as_evidence_from_a_device():
    a2, hybrid = hal.known_capabilities("ascend")["a2"], {"model_type": "qwen3_5_moe"}
    report = check(hybrid, a2)
    table = str(report).split("\n\n")[1]
    assert "declared, pending a trial" in table and "device" not in table
    assert op(report, "deltanet").hints == ("--state-dtype bfloat16 makes it native",)


def test_the_published_schema_is_current():
    published, current = json.loads(SCHEMA.read_text()), hal.Capabilities.model_json_schema()
    assert published == {"$schema": published["$schema"], **current}, "run `make schema`"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2, and this hal reads 1"),
        ({"format_version": None}, "not a capability document"),
        ({"kernels": [{"op": "norm"}]}, "kernels.0.name is missing"),
        ({"kernels": [{"op": "norm", "name": "n", "limits": {"colour": {}}}]}, "'colour' of norm"),
    ],
)
def test_a_newer_or_broken_document_is_refused(tmp_path, change, message):
    (path := tmp_path / "acme.json").write_text(json.dumps(ACME.model_dump(mode="json") | change))
    with pytest.raises(hal.InvalidInput, match=message):
        read_capabilities(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_endings_read_alike(config, encoding):
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_config(config) == QWEN


BROKEN = {
    "is empty": b" \n",
    "line 1, column 17, where the file ends": b'{"model_type": 1',
    "at 'version https": b"version https://git-lfs",
    "not text in UTF-8": b'{"a": "\xe9"}',
    "expected an object": b"[1]",
    "nested too deeply": b"[" * 200_000,
    "at most 64 levels": b'{"a":' * 70 + b"1" + b"}" * 70,
    "too large": b" " * (17 << 20),
    "model_type is missing": b"{}",
    "num_hidden_layers is 1000000000": {"num_hidden_layers": 10**9},
    "hidden_size is '2048'": {"hidden_size": "2048"},
    "num_local_experts is True": {"num_local_experts": True},
    "rms_norm_eps is nan": {"rms_norm_eps": float("nan")},
    "rope_scaling.factor is -1": {"rope_scaling": {"type": "yarn", "factor": -1}},
    "num_experts_per_tok is 200": {"num_experts_per_tok": 200},
    "num_key_value_heads, 5": {"num_key_value_heads": 5},
    "num_experts is 8 and num_local_experts is 9": {"num_experts": 8, "num_local_experts": 9},
    "gives RoPE for 'full_attention'": {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
    "rotary_dim is 7": {"head_dim": 7},
    "dtype is float64": {"torch_dtype": "float64"},
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_config_exits_2_and_names_the_cause(run, config, message):
    content = BROKEN[message]
    config.write_bytes(content if isinstance(content, bytes) else json.dumps(QWEN | content).encode())
    code, out, err = run("check", config, "--backend", "reference")
    assert (code, out) == (2, "") and message in err and len(err) < 500


VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**31 - 1, 10**400, 0.5, 1e308, 5e-324, "", "yarn", [], [1], ["a"], {}]
)
ROPE = st.dictionaries(st.sampled_from(["factor", "mscale", "mscale_all_dim", "rope_theta", "beta_fast"]), VALUES)


@settings(max_examples=400)
@given(st.data())
def test_any_config_gets_an_answer_or_a_named_error(data):
    family = data.draw(st.sampled_from(list(FAMILIES)))
    names = [*FAMILIES[family].defaults, "dtype", "text_config", "quantization_config", "rope_scaling", "auto_map"]
    fields = data.draw(st.dictionaries(st.sampled_from(names), VALUES | ROPE.map({"type": "yarn"}.__or__), max_size=3))
    try:
        specs = model_specs({"model_type": family, "num_hidden_layers": 4} | fields)
    except hal.InvalidInput as error:
        assert "config" in str(error)
    else:
        halves = 1 if family == "nemotron_h" else 2  # its layers have a mixer or a feed-forward network, not both
        found = [("output" in layer) + bool({"moe", "mlp"} & set(layer)) for layer in specs.layers]
        assert specs.not_covered or set(found) == {halves}


@pytest.mark.slow
def test_the_check_imports_neither_transformers_nor_the_models_code(config):
    config.write_text(json.dumps(QWEN | {"auto_map": {"AutoConfig": "custom.Config"}}))
    (config.parent / "custom.py").write_text("raise SystemExit(9)")
    program = "import sys; sys.modules['transformers'] = None; import hal.cli; hal.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "check", "."], cwd=config.parent, capture_output=True, text=True
    )
    assert done.returncode == 0 and "own code was not run" in done.stdout, done.stderr
