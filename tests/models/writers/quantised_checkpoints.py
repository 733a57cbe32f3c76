"""Small checkpoints in every spelling, each beside the weights that it stands for.

The codes come from compressed-tensors and transformers, which also decode them. Where neither writes a spelling, their
tensors are renamed or repacked here; test_other_writers.py holds that to the spelling's own library.
"""

import functools
import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hal.models.testing import random_checkpoint

IDS = torch.arange(12) * 37 % 96
# Two blocks of 128 each way; and sizes at which every join is off a boundary, and last blocks are short.
WHOLE = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 256, "num_experts": 3, "num_hidden_layers": 1}
RAGGED = {"hidden_size": 192, "moe_intermediate_size": 160, "num_experts": 3}
MATRICES = r"layers.*(_proj\w*|\.w[123])(\.weight)?$"
EXPERTS = rf"(?=.*\.experts\.).*{MATRICES}"

FP8_TENSOR = "float-quantized", {"type": "float", "strategy": "tensor"}
FP8_ROW = "float-quantized", {"type": "float", "strategy": "channel"}
FP8_BLOCK = "float-quantized", {"type": "float", "strategy": "block", "block_structure": [128, 128]}
_MX = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}
MXFP8 = "mxfp8-quantized", _MX
MXFP4 = "mxfp4-pack-quantized", _MX | {"num_bits": 4}
NVFP4 = "nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def int4(group, symmetric=True):
    return "pack-quantized", {"num_bits": 4, "group_size": group, "symmetric": symmetric}


def scheme_of(stored_as, targets=("Linear",)):
    return QuantizationScheme(targets=list(targets), weights=stored_as[1], format=stored_as[0])


def scales_of(weight, arguments):
    """What calibration gives the library, by the names of a module's parameters."""
    rows, columns = weight.shape
    by_strategy = {"tensor": weight.shape, "channel": (1, columns), "block": arguments.block_structure}
    height, width = by_strategy.get(arguments.strategy, (1, arguments.group_size))
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    found = {}
    if arguments.strategy == "tensor_group":
        # A power of two, since the library decodes to bfloat16; and another one for each matrix.
        largest = generate_gparam(*weight.aminmax()).log2().floor()
        found["weight_global_scale"] = (largest - (weight[0, :3] > 0).sum()).exp2()
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, *found.values())
    if (arguments.type, arguments.num_bits) == ("int", 4):
        scale = scale.half().float()  # GPTQ and AWQ store them so
    return found | {"weight_scale": scale, "weight_zero_point": zero}


# A writer takes a float matrix, and returns its tensors by suffix and the weights that they stand for.
def compressed(stored_as):
    def write(weight):
        scheme, compressor = scheme_of(stored_as), BaseCompressor.get_value_from_registry(stored_as[0])
        stored = compressor.compress({"weight": weight} | scales_of(weight, scheme.weights), scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    return write


def respelled(writer, change):
    def write(weight):
        stored, decoded = writer(weight)
        return change(stored), decoded

    return write


def transformers_fp8(block, scale_fmt="float"):
    def write(weight):
        config = SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
        codes, scale = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"m.weight": weight}).values()
        decoded = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
        return {"weight": codes, "weight_scale_inv": scale}, decoded

    return write


def deepseek_fp4(weight):
    stored, _ = compressed(MXFP4)(weight)
    codes, scale = stored["weight_packed"].view(torch.int8), stored["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scale}, Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)


def gpt_oss(stack):
    stored, _ = compressed(MXFP4)(stack.mT.flatten(0, 1))
    scales = stored["weight_scale"].unflatten(0, (len(stack), -1))
    blocks = stored["weight_packed"].view(*scales.shape, 16)
    return {"weight_blocks": blocks, "weight_scales": scales}, convert_moe_packed_tensors(blocks, scales)


def _codes_and_zeros(stored):
    """[in, out] and [groups, out], from 0 to 15."""
    rows, groups = stored["weight_scale"].shape
    codes = unpack_from_int32(stored["weight_packed"], 4, stored["weight_shape"])
    zeros = torch.zeros(rows, groups, dtype=torch.int8)
    if "weight_zero_point" in stored:
        zeros = unpack_from_int32(stored["weight_zero_point"], 4, (rows, groups), packed_dim=0)
    return codes.T + 8, zeros.T + 8


def _words(nibbles, dim=1):
    return pack_to_int32(nibbles.contiguous() - 8, 4, packed_dim=dim)


def gptq(group, symmetric=True, version=1):
    def change(stored):
        codes, zeros = _codes_and_zeros(stored)
        return {
            "qweight": _words(codes, 0),
            "qzeros": _words(zeros) - (0x11111111 if version == 1 else 0),
            "scales": stored["weight_scale"].T.half(),
            "g_idx": torch.arange(len(codes), dtype=torch.int32) // (len(codes) // len(zeros)),
        }

    return respelled(compressed(int4(group, symmetric)), change)


def awq(group):
    def write(weight):
        stored, _ = compressed(int4(group, symmetric=False))(weight)
        codes, zeros = (
            n.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for n in _codes_and_zeros(stored)
        )
        tensors = {"qweight": _words(codes), "qzeros": _words(zeros), "scales": stored["weight_scale"].T.half()}
        back = AutoAWQConverter(group_size=group).process({f"m.{name}": tensor for name, tensor in tensors.items()})
        back = {name[2:]: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in back.items()}
        compressor = BaseCompressor.get_value_from_registry("pack-quantized")
        return tensors, compressor.decompress(back, scheme_of(int4(group, symmetric=False)))["weight"]

    return write


def _as_modelopt(stored):
    tensors = {"weight": stored.get("weight_packed", stored.get("weight")), "weight_scale": stored["weight_scale"]}
    if "weight_global_scale" in stored:
        tensors["weight_scale_2"] = 1 / stored["weight_global_scale"].reshape(())
    return tensors | {"input_scale": torch.tensor(0.02)}


def modelopt(stored_as, reshape=lambda scale: scale):
    return respelled(compressed(stored_as), lambda t: _as_modelopt(t | {"weight_scale": reshape(t["weight_scale"])}))


@dataclass
class Spelling:
    config: dict
    writers: dict
    """By a pattern for tensors' names. The first that matches writes; None leaves the tensor in float."""
    formats: str
    """Of the first layer's first projection, its output projection and its experts, once loaded."""
    sizes: dict = field(default_factory=lambda: WHOLE)
    family: str = "qwen3_moe"
    stacked: bool = False
    file: str | None = None
    """Holds the config in place of config.json."""
    top_level: dict = field(default_factory=dict)


def _fp8(writers, formats, block=(128, 128), config=(), **others):
    fields = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block, **dict(config)}
    return Spelling(fields, writers, formats, **others)


def _compressed(groups, formats, ignore=("lm_head", "re:.*gate$"), **others):
    """`groups` maps a pattern, or "Linear", to a format."""
    targets = {target: [target if target == "Linear" else f"re:.*{target}"] for target in groups}
    schemes = {f"group_{i}": scheme_of(groups[target], targets[target]) for i, target in enumerate(groups)}
    stored_as = "mixed-precision" if len(groups) > 1 else next(iter(groups.values()))[0]
    config = QuantizationConfig(config_groups=schemes, ignore=list(ignore), format=stored_as).model_dump(mode="json")
    writers = {name[3:]: None for name in ignore if name.startswith("re:")}
    writers |= {MATRICES if target == "Linear" else target: compressed(each) for target, each in groups.items()}
    return Spelling(config, writers, formats, **others)


def _modelopt(algorithm, writer, formats, **others):
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*.mlp.gate"]}
    return Spelling(config, {MATRICES: writer}, formats, **others)


_BLOCKS, _UE8M0 = transformers_fp8((128, 128)), {"scale_fmt": "ue8m0"}
_V4 = {EXPERTS: deepseek_fp4, MATRICES: transformers_fp8((128, 128), "ue8m0")}
_SHORT_BLOCKS = respelled(
    compressed(FP8_BLOCK), lambda t: {"weight": t["weight"], "weight_scale_inv": t["weight_scale"]}
)
_MIMO = respelled(compressed(MXFP4), lambda t: {"weight": t["weight_packed"], "weight_scale": t["weight_scale"]})
_FLOAT_SCALES = respelled(
    transformers_fp8((32, 32), "ue8m0"), lambda t: t | {"weight_scale_inv": t["weight_scale_inv"].float()}
)
_HYBRID = {"family": "qwen3_5_moe", "sizes": RAGGED | {"shared_expert_intermediate_size": 64}}
_GPT_OSS = {"family": "gpt_oss", "sizes": {"hidden_size": 96, "intermediate_size": 160, "num_local_experts": 3}}
_MIXED_LAYERS = {
    "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    **{
        f"model.layers.0.linear_attn.{name}": {"quant_algo": "FP8"} for name in ("in_proj_qkv", "in_proj_z", "out_proj")
    },
    **{f"model.layers.{layer}.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16} for layer in (0, 1)},
}
# DeepSeek-V3's head, whose 192 query rows two ranks cut inside a block. The row's projection ends in a short block.
_LATENT_SIZES = {"hidden_size": 256, "q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128}
_LATENT_SIZES |= {"qk_rope_head_dim": 64, "v_head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
_LATENT_SIZES |= {"moe_intermediate_size": 256, "num_hidden_layers": 1, "first_k_dense_replace": 0}
_LATENT = {"family": "deepseek_v3", "sizes": _LATENT_SIZES}

SPELLINGS = {
    "deepseek": _fp8({MATRICES: _BLOCKS}, "fp8 fp8 fp8"),
    "deepseek-short-blocks": _fp8({MATRICES: _SHORT_BLOCKS}, "fp8_group fp8 fp8_group", sizes=RAGGED),
    "deepseek-delta-net": _fp8(
        {MATRICES: _SHORT_BLOCKS},
        "fp8_group fp8 fp8_group",
        family="qwen3_next",
        sizes=RAGGED | {"linear_key_head_dim": 64},
    ),
    "deepseek-stacked": _fp8({MATRICES: _BLOCKS}, "fp8 fp8 fp8", stacked=True),
    "deepseek-transposed": _fp8(
        {"self_attn": None, f"language_model.{MATRICES}": _BLOCKS},
        "float float fp8",
        config={"ignored_layers": ["model.language_model.layers.0.self_attn"]},
        family="qwen3_vl_moe",
        sizes=WHOLE | {"head_dim": 32, "hidden_size": 384},
    ),
    "deepseek-per-tensor": _fp8({MATRICES: transformers_fp8(None)}, "fp8_row fp8_tensor fp8_row", block=None),
    "deepseek-v4": _fp8(_V4, "fp8 fp8 mxfp4", config=_UE8M0, top_level={"expert_dtype": "fp4"}),
    "deepseek-v4.1": _fp8(
        {EXPERTS: deepseek_fp4, MATRICES: _FLOAT_SCALES},
        "mxfp8 mxfp8 mxfp4",
        block=(32, 32),
        config=_UE8M0 | {"expert_dtype": "fp4"},
        sizes=RAGGED,
    ),
    "mimo": _fp8({EXPERTS: _MIMO, MATRICES: _BLOCKS}, "fp8 fp8 mxfp4", config={"store_dtype": "mxfp4"}),
    "minimax-mxfp8": _fp8(
        {MATRICES: transformers_fp8((1, 32), "ue8m0")}, "mxfp8 mxfp8 mxfp8", (1, 32), {"quant_method": "mxfp8"}
    ),
    "gpt-oss": Spelling(
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
        {r"experts\.\w+_proj$": gpt_oss},
        "float float mxfp4",
        **_GPT_OSS,
    ),
    "compressed-fp8-tensor": _compressed({"Linear": FP8_TENSOR}, "fp8_row fp8_tensor fp8_row"),
    "compressed-fp8-row": _compressed({"Linear": FP8_ROW}, "fp8_row fp8_row fp8_row", **_HYBRID),
    "compressed-fp8-block": _compressed({"Linear": FP8_BLOCK}, "fp8_group fp8 fp8_group", sizes=RAGGED),
    "compressed-mxfp8": _compressed({"Linear": MXFP8}, "mxfp8 mxfp8 mxfp8", sizes=RAGGED),
    "compressed-mxfp4": _compressed({"Linear": MXFP4}, "float float mxfp4", ["lm_head", "re:.*self_attn.*"]),
    "compressed-nvfp4": _compressed({"Linear": NVFP4}, "nvfp4 nvfp4 nvfp4", **_HYBRID),
    "compressed-int4": _compressed({"Linear": int4(32)}, "int4+g32 int4+g32 int4+g32", sizes=RAGGED),
    "compressed-int4-zeros": _compressed({"Linear": int4(128, False)}, "int4+g128+zero int4+g128+zero int4+g128+zero"),
    "compressed-int4-rows": _compressed({"Linear": int4(-1)}, "int4+g128 int4+g128 int4+g128", sizes=RAGGED),
    "compressed-mixed": _compressed(
        {"q_proj": FP8_ROW, "[kv]_proj": FP8_BLOCK, "o_proj": NVFP4, "down_proj": int4(64, False), "Linear": int4(256)},
        "fp8_group nvfp4 int4+g64+zero",
    ),
    "modelopt-nvfp4": Spelling(
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*.0.self_attn.o*"]}},
        {r"0\.self_attn\.o": None, MATRICES: modelopt(NVFP4)},
        "nvfp4 float nvfp4",
        sizes=RAGGED,
        file="hf_quant_config.json",
    ),
    "modelopt-fp8": _modelopt("FP8", modelopt(FP8_TENSOR, torch.squeeze), "fp8_row fp8_tensor fp8_row"),
    "modelopt-fp8-row": _modelopt("FP8_PER_CHANNEL_PER_TOKEN", modelopt(FP8_ROW, torch.squeeze), "fp8_row " * 3),
    "modelopt-fp8-block": _modelopt("FP8_PB_WO", modelopt(FP8_BLOCK, lambda s: s[:, None, :, None]), "fp8 fp8 fp8"),
    "modelopt-mxfp8": _modelopt("MXFP8", modelopt(MXFP8), "mxfp8 mxfp8 mxfp8"),
    "modelopt-mixed": Spelling(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED_LAYERS},
        {f"lm_head|{EXPERTS}": modelopt(NVFP4), "in_proj_qkv|in_proj_z|out_proj": modelopt(FP8_TENSOR, torch.squeeze)},
        "fp8_row fp8_tensor nvfp4",
        **_HYBRID,
    ),
    "gptq": Spelling(
        {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*o_proj": {}, r"+:.*\.experts\.": {"group_size": 32}}},
        {"o_proj": None, EXPERTS: gptq(32), MATRICES: gptq(128)},
        "int4+g128 float int4+g32",
    ),
    "gptq-zeros": Spelling(
        {"bits": 4, "group_size": 64, "sym": False},
        {MATRICES: gptq(64, symmetric=False)},
        "int4+g64+zero " * 3,
        file="quantize_config.json",
    ),
    "gptq-v2-rows": Spelling(
        {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"},
        {MATRICES: gptq(-1, symmetric=False, version=2)},
        "int4+g128+zero " * 3,
        sizes=RAGGED,
    ),
    "awq": Spelling(
        {
            "quant_method": "awq",
            "group_size": 32,
            "version": "GEMM",
            "modules_to_not_convert": ["in_proj_a", "in_proj_b"],
        },
        {"in_proj_[ab]": None, MATRICES: awq(32)},
        "int4+g32+zero " * 3,
        **_HYBRID,
    ),
    "deepseek-v3": _fp8({MATRICES: _SHORT_BLOCKS}, "fp8 fp8 fp8", **_LATENT),
    "kimi-k2.5": _compressed(
        {"Linear": int4(32)},
        "float float int4+g32",
        ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
        **_LATENT,
    ),
}


@functools.cache
def _float_checkpoint(family, stacked, sizes):
    with tempfile.TemporaryDirectory() as folder:
        model = random_checkpoint(family, Path(folder), stacked=stacked, **json.loads(sizes))
        tensors = {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}
        return type(model), Path(folder, "config.json").read_text(), tensors


@torch.no_grad()
def write(spelling, folder):
    """Save the checkpoint, and return transformers' logits for IDS on its decoded weights."""
    model_type, config, floats = _float_checkpoint(spelling.family, spelling.stacked, json.dumps(spelling.sizes))
    stored, decoded = {}, dict(floats)
    for name, weight in floats.items():
        writer = next((writer for pattern, writer in spelling.writers.items() if re.search(pattern, name)), None)
        if writer is None or weight.dim() < 2 or name.endswith("bias"):
            stored[name] = weight
            continue
        tensors, decoded[name] = writer(weight)
        for suffix, tensor in tensors.items():
            is_stack = not name.endswith(".weight")
            stored[name + suffix.removeprefix("weight") if is_stack else name.removesuffix("weight") + suffix] = tensor

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config)
    save(folder, {name: tensor.float() for name, tensor in decoded.items()})
    transformers.logging.disable_progress_bar()
    stock = model_type.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    logits = stock(IDS[None], use_cache=False).logits[0]
    del stock
    save(folder, stored)
    if spelling.file:
        (folder / spelling.file).write_text(json.dumps(spelling.config))
    else:
        configure(folder, quantization_config=spelling.config, **spelling.top_level)
    return logits


def save(folder, tensors):
    (folder / "model.safetensors").unlink(missing_ok=True)  # it may still be mapped
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def edit(folder, change):
    save(folder, change(load_file(folder / "model.safetensors")))


def configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
