import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.formats.quant import variants
from hal.testing import sample_weights
from hal.vendor import Matrix


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


def test_a_worked_row_and_an_all_zero_row():
    weight = torch.tensor([[0.5, -2.0], [0, 0]])
    tensors = hal.quantize(hal.LinearSpec(2, 2, "float32", quant="w8a16"), {"weight": weight})
    assert tensors["weight"].tolist() == [[32, -127], [0, 0]]
    assert tensors["weight_scale"].tolist() == pytest.approx([2 / 127, 1])
    assert weight.tolist() == [[0.5, -2.0], [0, 0]]


def test_smoothing_tames_an_outlier_channel(backend):
    experts = hal.ExpertsSpec(6, 2, 64, 32, "float32", num_local_experts=4)
    spec = hal.MoESpec(hal.RouterSpec(6, 2), experts, shared=16)
    quantised = spec.replace(experts=experts.replace(quant="w8a8"), shared=hal.SharedExpertSpec(16, quant="w8a8"))
    weights, generator = sample_weights(spec), torch.Generator().manual_seed(0)
    x = torch.randn(200, 64, generator=generator)
    x[:, 3] *= 60
    for name in ("w13", "shared_w13"):
        weights[name][..., 3] /= 60
    routing = backend.build(spec.router)(torch.randn(200, 6, generator=generator))
    expected = backend.build(spec, **weights)(x, routing=routing)
    plain, smoothed = (
        error(backend.build(quantised, **hal.quantize(quantised, weights, **options))(x, routing=routing), expected)
        for options in ({}, {"calibration": x, "routing": routing})
    )
    assert smoothed < 0.03 and smoothed < plain / 3


@pytest.mark.parametrize(
    ("quant", "weight", "options", "problem"),
    [
        (None, torch.ones(2, 3), {}, "quant=None"),
        ("mxfp4", torch.ones(2, 3), {}, "3 columns; mxfp4 expects a multiple of 2"),
        ("w8a8", torch.ones(3, 2), {}, r"weight has shape \[3, 2\]"),
        ("w8a8", torch.ones(2, 3) / 0, {}, "NaN or infinity"),
        ("w8a8", torch.ones(2, 3), {"calibration": torch.ones(4, 2)}, "calibration has shape"),
    ],
)
def test_bad_input(quant, weight, options, problem):
    with pytest.raises(hal.InvalidInput, match=problem):
        hal.quantize(hal.LinearSpec(3, 2, "float32", quant=quant), {"weight": weight}, **options)


WEIGHT_FORMATS = [quant for quant in variants() if not quant.activations]


def round_trip(quant, weight, dtype="float32", **options):
    spec = hal.LinearSpec(weight.shape[1], len(weight), dtype, quant=quant)
    tensors = hal.quantize(spec, {"weight": weight}, **options)
    assert {name: tensor.shape for name, tensor in tensors.items()} == {n: w.shape for n, w in spec.tensors().items()}
    return Matrix.find(tensors, "weight", spec.quant)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


# Rounding to steps of d costs d / sqrt(12). Of 32 normal values the largest magnitude is about 2.35, which gives
# 0.085 in 8 steps and 0.097 in 7; their range is about 4.1. Three mantissa bits cost 0.027.
@pytest.mark.parametrize(
    ("quant", "most"),
    [
        ("fp8", 0.027),
        ("mxfp8", 0.027),
        ("mxfp4", 0.114),
        ("nvfp4", 0.097),
        ("int4+g32", 0.088),
        ("int4+g32+zero", 0.083),
    ],
)
def test_normal_weights_lose_no_more_than_the_format_must(quant, most):
    weight = normal(256, 512) * 0.02
    assert error(round_trip(quant, weight, "bfloat16").decode(), weight) < most


@settings(max_examples=60)
@given(st.sampled_from(WEIGHT_FORMATS), st.integers(1, 140), st.integers(1, 140), st.integers(-80, 80))
def test_any_shape_and_magnitude_keeps_its_zeros_and_stays_close(quant, rows, pairs, exponent):
    weight = normal(rows, 2 * pairs, seed=rows)
    weight[1::2], weight[:, 32:160] = 0, 0
    found = round_trip(quant, weight * 2.0**exponent).decode() * 2.0**-exponent
    assert not found[weight == 0].any()
    assert (found - weight).abs().max() <= 0.2 * weight.abs().max()


@pytest.mark.parametrize("quant", WEIGHT_FORMATS, ids=lambda quant: quant.name)
def test_quantising_in_pieces_changes_nothing(quant, monkeypatch):
    weight = normal(300, 70) * torch.arange(300)[:, None]
    whole = round_trip(quant, weight)
    monkeypatch.setattr("hal.ops.quantize._CPU_PIECE_ELEMENTS", 70 * 50)
    torch.testing.assert_close(round_trip(quant, weight.T.contiguous().T).parts, whole.parts, rtol=0, atol=0)


def test_int4_uses_all_16_codes_whichever_extreme_is_larger():
    weight = torch.arange(-8.0, 8).repeat(2) * torch.tensor([[0.5], [-3]])
    assert torch.equal(round_trip("int4+g32", weight).decode(), weight)
    assert torch.equal(round_trip("int4+g32+zero", weight + 3).decode(), weight + 3)


def test_power_of_two_scales_clip_nothing():
    weight = torch.tensor([[448.0, 1], [449, 1], [-3, 0]])
    assert round_trip("fp8_row", weight, power_of_two_scales=True).parts["scale"].tolist() == [1, 2, 2**-7]


def test_weights_beyond_the_scales_dtype_are_refused():
    with pytest.raises(hal.InvalidInput, match="too large for scales in float16"):
        round_trip("int4", torch.full((1, 2), 1e6), "float16")
