"""The reference's decoders, held to those of compressed-tensors, transformers and torch."""

import pytest
import torch

import hal
from hal_backends.cpu.reference.formats import decode, e4m3, nearest_e4m3, round_activations

pytest.importorskip("compressed_tensors")
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationScheme
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn


def codes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.uint8)


def fp8_codes(*shape):
    drawn = codes(*shape)
    return drawn - (drawn % 128 == 127).byte()  # no NaN


def scales(*shape):
    """With so few bits that every product is exact in float32."""
    return (codes(*shape, low=1) / 1024).bfloat16().float()


def ours(quant, **parts):
    tensors = {"w" if role == "values" else f"w_{role}": part for role, part in parts.items()}
    return decode(tensors, "w", hal.QuantSpec.model_validate(quant))


def theirs(stored_as, weights, **tensors):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return BaseCompressor.get_value_from_registry(stored_as).decompress(tensors, scheme)["weight"].double()


def test_every_e4m3_code_and_rounding_is_torchs():
    every = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(e4m3(every), every.view(FP8).double(), rtol=0, atol=0, equal_nan=True)
    rising = e4m3(every[:127])
    ties = (rising[1:] + rising[:-1]) / 2
    x = torch.cat([rising, ties, ties * 1.0001, ties * 0.9999, torch.tensor([1e-30, 470.0, 1e9])])
    for signed in (x, -x):
        assert torch.equal(nearest_e4m3(signed), signed.clamp(-448, 448).to(FP8).double())


@pytest.mark.parametrize(
    ("scheme", "arguments", "grid", "held"),
    [
        ("fp8", {"strategy": "block", "block_structure": [128, 128]}, (2, 3), (2, 3)),
        ("fp8_group", {"strategy": "group", "group_size": 128}, (192, 3), (192, 3)),
        ("fp8_row", {"strategy": "channel"}, (192, 1), (192,)),
        ("fp8_tensor", {"strategy": "tensor"}, (1,), ()),
    ],
)
def test_fp8_is_compressed_tensors(scheme, arguments, grid, held):
    values, scale = fp8_codes(192, 300 if scheme == "fp8" else 384), scales(*grid)  # short last blocks
    expected = theirs("float-quantized", {"type": "float"} | arguments, weight=values.view(FP8), weight_scale=scale)
    assert torch.equal(ours(scheme, values=values, scale=scale.view(held)), expected)


def test_block_fp8_is_transformers():
    values, scale = fp8_codes(256, 384), scales(2, 3)
    expected = Fp8Dequantize(None)._dequantize_one(values.view(FP8), scale)
    assert torch.equal(ours("fp8", values=values, scale=scale), expected.double())


def test_mxfp8_is_both_libraries():
    values, scale = fp8_codes(6, 96), codes(6, 3, low=100, high=140)
    found, arguments = ours("mxfp8", values=values, scale=scale), {"type": "float", "group_size": 32}
    assert torch.equal(found, theirs("mxfp8-quantized", arguments, weight=values.view(FP8), weight_scale=scale))
    assert torch.equal(found, Fp8Dequantize(None)._dequantize_one(values.view(FP8), scale).double())


def test_mxfp4_is_both_libraries():
    values, scale = codes(6, 48), codes(6, 3, low=100, high=140)
    found, arguments = ours("mxfp4", values=values, scale=scale), {"type": "float", "num_bits": 4, "group_size": 32}
    assert torch.equal(found, theirs("mxfp4-pack-quantized", arguments, weight_packed=values, weight_scale=scale))
    assert torch.equal(found, Fp8Dequantize(None)._dequantize_one(values.view(torch.int8), scale).double())
    assert torch.equal(found, convert_moe_packed_tensors(values.view(1, 6, 3, 16), scale[None])[0].T.double())


def test_nvfp4_is_compressed_tensors():
    values, scale = codes(6, 48), codes(6, 6, high=127)
    arguments = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
    stored = {"weight_packed": values, "weight_scale": scale.view(FP8), "weight_global_scale": torch.tensor([64.0])}
    found = ours("nvfp4", values=values, scale=scale, global_scale=torch.full((6,), 1 / 64))
    assert torch.equal(found, theirs("nvfp4-pack-quantized", arguments, **stored))


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_int4_is_compressed_tensors(group, zero_point):
    values, scale, zero = codes(16, 128), scales(16, 256 // group), codes(16, 256 // group, high=16)
    stored = {"weight_packed": values.view(torch.int32), "weight_scale": scale, "weight_shape": torch.tensor([16, 256])}
    if zero_point:
        stored["weight_zero_point"] = pack_to_int32(zero.to(torch.int8) - 8, 4, packed_dim=0)
    expected = theirs("pack-quantized", {"num_bits": 4, "group_size": group, "symmetric": not zero_point}, **stored)
    quant = {"scheme": "int4", "group_size": group, "zero_point": zero_point}
    assert torch.equal(ours(quant, values=values, scale=scale, zero=zero), expected)


def test_each_run_of_activations_has_its_own_scale():
    x = torch.zeros(1, 131, dtype=torch.float64)
    x[0, [0, 1, 2, 32, 33, 128, 129, 130]] = x.new_tensor([127, 2.5, 3.5, 448, 17, 889, 10, 38])
    as_int8 = round_activations(x, hal.QuantSpec(scheme="mxfp4", activations="int8"))
    assert as_int8[as_int8 != 0].tolist() == pytest.approx([127, 2, 4, 448, 5 * 448 / 127, 889, 7, 35])
    as_fp8 = round_activations(x, hal.QuantSpec(scheme="fp8", activations="fp8"))
    assert as_fp8[as_fp8 != 0].tolist() == pytest.approx([128, 2.5, 3.5, 448, 16, 889, 5 * 889 / 448, 20 * 889 / 448])
