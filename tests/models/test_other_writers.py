"""GPTQ and ModelOpt files from their own libraries. Those need many packages, so the project does not install them."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("compressed_tensors")
import quantised_checkpoints as files
from quantised_checkpoints import IDS, SPELLINGS

from hal.models import load
from hal.models.testing import assert_close, stepped_logits

pytestmark = pytest.mark.extended


def assert_runs(cpu, folder, spelling, writer, scheme):
    expected = files.write(replace(SPELLINGS[spelling], writers={files.MATRICES: writer}), folder)
    model = load(folder, cpu)
    assert model.layers[0].feed_forward.moe.spec.experts.quant.scheme == scheme
    assert_close(stepped_logits(model, [IDS], [10])[0], expected, torch.float32)


def on_a_grid(weight):
    """A Linear whose weights int4 holds exactly, with its scales and zero points for groups of 64."""
    generator = torch.Generator().manual_seed(0)
    scale = (torch.rand(len(weight), weight.shape[1] // 64, generator=generator) / 100 + 0.01).half().float()
    zero = torch.randint(6, 11, scale.shape, generator=generator)
    each_scale, each_zero = scale.repeat_interleave(64, 1), zero.repeat_interleave(64, 1)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.copy_((((weight / each_scale).round() + each_zero).clamp(0, 15) - each_zero) * each_scale)
    return linear, scale, zero


@torch.no_grad()
def test_gptq_from_auto_round(cpu, tmp_path):
    packer = pytest.importorskip("auto_round_extension.torch.qlinear_torch_zp")

    def write(weight):
        linear, scale, zero = on_a_grid(weight)
        module = packer.QuantLinear(4, 64, *weight.shape[::-1], bias=False, g_idx=True)
        module.pack(linear, scale, zero, device="cpu")
        return module.state_dict(), linear.weight

    assert_runs(cpu, tmp_path, "gptq-zeros", write, "int4")


@torch.no_grad()
def test_awq_from_auto_round(cpu, tmp_path):
    packer = pytest.importorskip("auto_round.export.export_to_awq.utils")

    def write(weight):
        linear, scale, zero = on_a_grid(weight)
        module = packer.WQLinear_GEMM.from_linear(linear, 4, 64, scales=scale.T, zeros=zero.T, device="cpu")
        return module.state_dict(), linear.weight

    awq = replace(
        SPELLINGS["deepseek"], config={"quant_method": "awq", "group_size": 64}, writers={files.MATRICES: write}
    )
    expected = files.write(awq, tmp_path)
    assert_close(stepped_logits(load(tmp_path, cpu), [IDS], [10])[0], expected, torch.float32)


@torch.no_grad()
def test_nvfp4_from_modelopt(cpu, tmp_path):
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor")

    def write(weight):
        packed, scale, global_scale = tensors.NVFP4QTensor.quantize(weight, 16)
        decoded = packed.dequantize(torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: 16})
        return {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": global_scale}, decoded

    assert_runs(cpu, tmp_path, "modelopt-nvfp4", write, "nvfp4")
