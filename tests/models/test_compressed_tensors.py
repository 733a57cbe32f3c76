"""Checkpoints that the compressed-tensors library itself writes, and reads back for the expected values."""

import pytest
import torch

import hal

pytest.importorskip("compressed_tensors")
import quantised_checkpoints as files
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import save_file

from hal.models import load
from hal.models.testing import assert_close, random_checkpoint, stepped_logits

IDS = torch.arange(30) * 37 % 96
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
IGNORE = ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$", "re:.*in_proj_b$", "model.layers.1.self_attn.k_proj"]


def as_linears(w13, w2):
    """The library quantises Linear modules only."""
    expert = torch.nn.Module()
    for name, weight in zip(("gate_proj", "up_proj", "down_proj"), (*w13.chunk(2), w2), strict=True):
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight.copy_(weight)
        expert.add_module(name, linear)
    return expert


def write(family, folder, layout, scheme, strategy="channel", split=True, ignore=IGNORE, weights=None):
    """Returns the model with the weights that the files stand for, and the stored tensors."""
    size = 64 if weights else 46  # which packs into 11.5 words
    model = random_checkpoint(family, folder, moe_intermediate_size=size)
    stacked = {layer.mlp: layer.mlp.experts for layer in model.model.layers if split}
    for block, experts in stacked.items():
        block.experts = torch.nn.ModuleList(map(as_linears, experts.gate_up_proj, experts.down_proj))
    group = {"targets": ["Linear"], "weights": weights or INT8 | {"strategy": strategy}}
    if scheme == "w8a8":
        group["input_activations"] = INT8 | {"strategy": "token", "dynamic": True}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=ignore))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            for name, value in files.scales_of(module.weight, module.quantization_scheme.weights).items():
                if (parameter := getattr(module, name, None)) is not None:
                    parameter.copy_(value.view_as(parameter))
    compressor = ModelCompressor.from_pretrained_model(model, layout)
    compressor.compress_model(model)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(stored, folder / "model.safetensors")
    compressor.update_config(str(folder))

    compressor.decompress_model(model)
    for block, experts in stacked.items():
        for index, expert in enumerate(block.experts):
            experts.gate_up_proj[index] = torch.cat([expert.gate_proj.weight, expert.up_proj.weight])
            experts.down_proj[index] = expert.down_proj.weight
        block.experts = experts
    return model, stored


@pytest.mark.parametrize(
    ("family", "layout", "scheme", "options"),
    [
        ("qwen3_moe", "int-quantized", "w8a8", {}),
        ("qwen3_moe", "int-quantized", "w8a16", {"strategy": "tensor", "ignore": []}),
        ("qwen3_moe", "pack-quantized", "w8a16", {}),
        ("qwen3_5_moe", "pack-quantized", "w8a16", {}),
        ("qwen3_5_moe", "int-quantized", "w8a8", {}),
        ("qwen3_5_moe", "pack-quantized", "w8a16", {"split": False}),
    ],
)
@torch.no_grad()
def test_the_model_computes_with_the_stored_integers(tmp_path, family, layout, scheme, options):
    stock, stored = write(family, tmp_path, layout, scheme, **options)
    assert any(name.endswith("weight_packed") for name in stored) == (layout == "pack-quantized")
    model = load(tmp_path, hal.get_backend("cpu"))
    moe = model.layers[0].feed_forward.moe
    assert model.layers[0].mixer.output.spec.quant.scheme == scheme
    if options.get("split", True):
        assert moe.spec.experts.quant.scheme == scheme
        assert moe.weights()["w13"].min() == -128  # which the library uses, and hal.quantize does not
    else:  # the library leaves stacked experts in float
        assert moe.spec.experts.quant is None
    (found,) = stepped_logits(model, [IDS], [24])
    assert_close(found, stock(IDS[None]).logits[0], torch.float32, scheme if scheme == "w8a8" else None)


@pytest.mark.parametrize(
    ("stored_as", "scheme"),
    [
        (files.FP8_BLOCK, "fp8_group"),
        (files.FP8_TENSOR, "fp8_row"),
        (files.MXFP8, "mxfp8"),
        (files.MXFP4, "mxfp4"),
        (files.NVFP4, "nvfp4"),
        (files.int4(32, symmetric=False), "int4"),
    ],
)
@torch.no_grad()
def test_the_other_formats_load_as_the_library_saves_them(cpu, tmp_path, stored_as, scheme):
    stock, _ = write("qwen3_moe", tmp_path, stored_as[0], scheme, weights=stored_as[1], ignore=IGNORE[:2])
    model = load(tmp_path, cpu)
    assert model.layers[0].feed_forward.moe.spec.experts.quant.scheme == scheme
    assert_close(stepped_logits(model, [IDS], [24])[0], stock.float()(IDS[None]).logits[0], torch.float32)
