"""Small floats in plain ops, against torch's own dtypes and hand-worked values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hal
from hal.formats.codes import E2M1, E4M3, decode_e8m0, encode_e8m0

BYTES = torch.arange(256, dtype=torch.uint8)
PORTABLE = hal.get_backend("reference").with_kernel("portable")


def test_every_e4m3_code_and_every_tie_between_two():
    codes = BYTES[BYTES & 0x7F != 0x7F]
    values = codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(E4M3.decode(codes), values)
    ordered = values.sort().values
    ties = (ordered[1:] + ordered[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), torch.tensor([465, -1e30])])
    expected = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(E4M3.decode(E4M3.encode(x)), expected)
    assert torch.equal(E4M3.round(x), expected)


def test_e2m1_ties_go_to_the_even_code():
    assert E2M1.decode(BYTES[:16]).tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
    x = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.01, 100, -2.5])
    assert E2M1.encode(x).tolist() == [0, 1, 2, 2, 4, 4, 6, 6, 7, 7, 12]


def test_every_e8m0_code():
    assert decode_e8m0(BYTES[:255]).tolist() == [2.0 ** (code - 127) for code in range(255)]


@given(st.floats(2.0**-126, 2.0**127, width=32))
def test_an_e8m0_scale_is_the_least_power_of_two_that_suffices(x):
    assert x <= float(decode_e8m0(encode_e8m0(torch.tensor([x])))) < 2 * x


def uint8(*rows):
    return torch.tensor(rows, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("quant", "tensors", "weights"),
    [
        ("fp8_tensor", {"": uint8([0x7E, 0x81]), "_scale": torch.tensor([2.0])}, [896, -(2**-8)]),
        ("mxfp8", {"": uint8([0x38, 0xC4]), "_scale": uint8([129])}, [4, -12]),
        ("mxfp4", {"": uint8([0xF1]), "_scale": uint8([126])}, [0.25, -3]),
        ("nvfp4", {"": uint8([0x53]), "_scale": uint8([0x40]), "_global_scale": torch.tensor([5.0])}, [15, 30]),
        ("int4", {"": uint8([0xF0]), "_scale": torch.tensor([[-0.5]]).half()}, [4, -3.5]),
        ("int4+zero", {"": uint8([0xF0]), "_scale": torch.ones(1, 1), "_zero": uint8([16])}, [-16, -1]),
    ],
)
def test_worked_weights(quant, tensors, weights):
    op = PORTABLE.build(hal.LinearSpec(2, 1, "float32", quant=quant), **{f"weight{k}": t for k, t in tensors.items()})
    assert op(torch.eye(2)).flatten().tolist() == weights


def test_build_views_the_right_float8_dtype_and_refuses_another():
    spec, weight = hal.LinearSpec(2, 1, "float32", quant="fp8_row"), torch.tensor([[3.0, -0.5]])
    op = PORTABLE.build(spec, weight=weight.to(torch.float8_e4m3fn), weight_scale=torch.ones(1, 1))
    assert torch.equal(op(torch.eye(2)), weight.T) and op.weights()["weight"].dtype is torch.uint8
    with pytest.raises(hal.InvalidInput, match="weight has dtype float8_e5m2; expected uint8 or float8_e4m3fn"):
        PORTABLE.build(spec, weight=weight.to(torch.float8_e5m2), weight_scale=torch.ones(1))
