import pytest
import torch

import hal
from hal.testing import sample_weights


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
