"""What `hal check` makes of each spelling of a `quantization_config`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.models import Shard, check, model_specs

QWEN = {"model_type": "qwen3_moe", "dtype": "bfloat16", "head_dim": 128, "num_hidden_layers": 12}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
GPTQ = {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq"}


def compressed(stored_as, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


def quantised(quantization, **fields):
    return QWEN | {"quantization_config": quantization} | fields


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [64, 64]}, "64 x 64"),
        (FP8 | {"weight_block_size": [32, 32]}, "32 x 32"),
        (FP8 | {"expert_dtype": "int2"}, "int2"),
        (FP8 | {"hadamard": True}, "hadamard"),
        ({"quant_method": "mxfp4"}, "in another family"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (NVFP4 | {"group_size": 32}, "groups of 32"),
        (NVFP4 | {"kv_cache_quant_algo": "NVFP4"}, "cache quantised as 'NVFP4'"),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION"}, "without quantized_layers"),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "8 bits"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"bits": 3}, "3 bits"),
        (compressed("pack-quantized", actorder="group"), "actorder"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("mxfp4-pack-quantized", type="float", num_bits=6), "fp6"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(cpu, quantization, named):
    report = check(quantised(quantization), cpu)
    assert not report and named in report.not_covered[0] and report.memory is None


@pytest.mark.parametrize(
    ("quantization", "in_float"),
    [
        (FP8 | {"modules_to_not_convert": ["model.layers.1", "gate", "model.layers.2.mlp.gate"]}, [1]),
        (FP8 | {"ignored_layers": ["model.layers.1.*.experts", "3.mlp.experts.0.up_proj"]}, [1, 3, 10, 11]),
        (NVFP4 | {"ignore": ["model.layers.1.*", "model.layers.2.mlp.gate"]}, [1]),
        (NVFP4 | {"exclude_modules": ["model.layers.1*"]}, [1, 10, 11]),
        (GPTQ | {"dynamic": {r"+:.*\.0\.mlp": {}, r"-:.*layers\.[01]\.": {}}}, [1]),
        (AWQ | {"modules_to_not_convert": ["layers.4.", "mlp.gate"]}, [4]),
    ],
)
def test_each_librarys_rule_decides_what_stays_in_float(quantization, in_float):
    layers = model_specs(quantised(quantization)).layers
    assert [index for index, layer in enumerate(layers) if layer["moe"].experts.quant is None] == in_float


def test_a_vision_towers_names_for_the_text_model_are_understood():
    text = {"num_hidden_layers": 2, "quantization_config": NVFP4 | {"ignore": ["model.language_model.layers.1.mlp*"]}}
    layers = model_specs({"model_type": "qwen3_5_moe", "text_config": text}).layers
    assert [bool(layer["moe"].shared.quant) for layer in layers] == [True, False]


@pytest.mark.parametrize(("fields", "scheme"), [({}, "mxfp4"), ({"expert_dtype": "fp8"}, "fp8")])
def test_deepseek_v4s_experts_are_fp4_unless_it_says_otherwise(fields, scheme):
    moe = model_specs({"model_type": "deepseek_v4", "quantization_config": FP8} | fields).layers[0]["moe"]
    assert (moe.experts.quant.scheme, moe.shared.quant.scheme) == (scheme, "fp8")


def test_autoawqs_own_file_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    (tmp_path / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "zero_point": True}))
    assert model_specs(tmp_path).layers[0]["qkv"].quant.name == "int4+g64+zero"


def test_ranks_divide_whole_blocks_or_hear_which_sizes_work(cpu):
    shares = [model_specs(quantised(FP8), shard=Shard(tp_size=4, tp_rank=rank)).layers[0]["moe"] for rank in range(4)]
    assert [moe.experts.intermediate_size for moe in shares] == [256, 256, 128, 128]
    memory = check(quantised(FP8), cpu, tp_size=4).memory
    assert memory.weight_bytes - memory.least_weight_bytes == 12 * 128 * 3 * (128 * 2048 + 16 * 4)
    with pytest.raises(hal.InvalidInput, match="at most the model's 6 blocks of 128 channels"):
        check(quantised(FP8), cpu, tp_size=8)
    with pytest.raises(hal.InvalidInput, match=r"blocks of 128 columns; expected 1 or 2$"):
        check(quantised(FP8, head_dim=8), cpu, tp_size=4)


@pytest.mark.parametrize(
    ("quant", "message"),
    [("int4+g48", "48"), ("w8a16+int8", "takes no activations"), ("activations", "are float"), ("fp8-x", "fp8-x")],
)
def test_a_wrong_format_name_is_refused(quant, message):
    with pytest.raises(hal.InvalidInput, match=message):
        model_specs(QWEN, quant=quant)


KEYS = (
    "weight_block_size group_size bits dynamic ignore quantization quantized_layers kv_cache_scheme quant_algo version"
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 256) | st.text("a.*([\\", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a(", max_size=2), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=100)
@given(
    st.sampled_from([FP8, NVFP4, GPTQ, AWQ, compressed("pack-quantized")]),
    st.dictionaries(st.sampled_from([*KEYS.split(), "modules_to_not_convert"]), VALUES, max_size=2),
)
def test_any_quantization_config_gets_an_answer_or_a_named_error(quantization, changes):
    try:
        specs = model_specs(quantised(quantization | changes, num_hidden_layers=1))
    except hal.InvalidInput as error:
        assert "quantization_config" in str(error)
    else:
        assert "moe" in specs.layers[0]
