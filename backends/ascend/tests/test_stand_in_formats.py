"""The `torch_npu` stand-in's quantised matmuls, against products of the weights that they stand for."""

import sys

import pytest
import torch
from torch.testing import assert_close

from hal_backends.ascend import _stand_in

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Two experts, with one row and two.
ROWS, DEPTH, WIDTH = 3, 256, 192


def load(chip, **options):
    _stand_in.install(chip, **options)
    torch.npu.config.allow_internal_format = True
    return sys.modules["torch_npu"]


@pytest.fixture(autouse=True)
def x():
    torch.manual_seed(0)
    yield torch.randn(ROWS, DEPTH).to(BF16)
    _stand_in.uninstall()


def matmul(npu, x, weight, **options):
    lists = {name: [value] if torch.is_tensor(value) else value for name, value in options.items()}
    defaults = {"split_item": 2, "group_type": 0, "group_list": torch.tensor([1, 2]), "group_list_type": 1}
    return npu.npu_grouped_matmul([x], [weight], **defaults | {"output_dtype": BF16} | lists)[0]


def assert_product(found, x, weight, tolerance=0.005):
    expected = torch.einsum("mk,mkn->mn", x.float(), weight[[0, 1, 1]].float())
    assert (found - expected).norm() < tolerance * expected.norm()


def int4s():
    return torch.randint(-8, 8, (2, DEPTH, WIDTH), dtype=torch.int32)


def pack(npu, values):
    return npu.npu_convert_weight_to_int4pack(values.flatten(0, 1)).view(2, DEPTH, -1)


def test_int4_packing_puts_the_first_value_lowest():
    values = torch.tensor([[1, 2, 3, 4, 5, -8, -1, 7]], dtype=torch.int32)
    assert load("a2").npu_convert_weight_to_int4pack(values).item() == 0x7F854321


@pytest.mark.parametrize(("reading", "share"), [("added", 1), ("ignored", 0)])
def test_w4a16_adds_its_offset(x, reading, share):
    npu, values = load("a2", group_offsets=reading), int4s()
    scale, offset = torch.rand(2, 8, WIDTH).to(BF16), torch.randint(-7, 8, (2, 8, WIDTH)).to(BF16)
    found = matmul(npu, x, pack(npu, values), antiquant_scale=scale, antiquant_offset=offset)
    assert_product(
        found, x, (values + share * offset.repeat_interleave(32, 1)) * scale.float().repeat_interleave(32, 1)
    )


def test_w4a8_needs_its_correction(x):
    npu, values, scale = load("a2"), int4s(), torch.rand(2, 1, WIDTH)
    rows, row_scales = npu.npu_dynamic_quant(x)
    weight = npu.npu_format_cast(pack(npu, values).view(torch.int8), 29).view(torch.int32)
    options = {"scale": scale.view(torch.int32).long(), "per_token_scale": row_scales}
    correction = 8 * (values * scale).sum(1)
    assert_product(matmul(npu, rows, weight, bias=correction, **options), rows * row_scales[:, None], values * scale)
    with pytest.raises(AssertionError):
        assert_product(matmul(npu, rows, weight, bias=0 * correction, **options), x, values * scale, 0.05)


def test_fp8_by_channel(x):
    npu, weight, scale = load("950"), torch.randn(2, WIDTH, DEPTH).to(E4M3).mT, torch.rand(2, WIDTH).to(BF16)
    real = weight.float() * scale[:, None]
    assert_product(matmul(npu, x, weight, antiquant_scale=scale), x, real)
    rows, row_scales = npu.npu_dynamic_quant(x, dst_type=E4M3)
    assert rows.float().abs().amax(1).eq(448).all()
    assert_product(matmul(npu, rows, weight, scale=scale.float(), per_token_scale=row_scales), x, real, 0.04)


def test_fp8_by_block(x):
    npu, weight, scale = load("950"), torch.randn(2, WIDTH, DEPTH).to(E4M3).mT, torch.rand(2, 2, 2).mT
    x[:, 128:] *= 8
    rows, row_scales = npu.npu_dynamic_block_quant(x, dst_type=E4M3)
    assert_close(row_scales, x.float().view(ROWS, 2, 128).abs().amax(-1) / 448)
    real = weight.float() * torch.kron(scale.contiguous(), torch.ones(1, 128, 128))[..., :WIDTH]
    assert_product(matmul(npu, rows, weight, scale=scale, per_token_scale=row_scales), x, real, 0.04)
    with pytest.raises(RuntimeError, match="transposed if"):
        matmul(npu, rows, weight, scale=scale.contiguous(), per_token_scale=row_scales)


def test_mx_quantisation_of_the_manuals_example():
    npu, x = load("950"), torch.tensor([[0, 8, 64, 512], [0, 0, 1, 480]], dtype=BF16)
    values, scales = npu.npu_dynamic_mx_quant(x, dst_type=E4M3)
    assert (values.tolist(), scales.tolist()) == ([[0, 4, 32, 256], [0, 0, 1, 448]], [[[128, 0]], [[127, 0]]])
    assert npu.npu_dynamic_mx_quant(x, dst_type=E4M3, scale_alg=1)[0][1].tolist() == [0, 0, 0.5, 240]
    ids = torch.tensor([[1], [0]], dtype=torch.int32)
    rows, _, _, routed = npu.npu_moe_init_routing_v2(x, ids, expert_num=2, active_expert_range=[0, 2], quant_mode=3)
    assert (rows.tolist(), routed.float()[:, 0].tolist()) == (values.tolist()[::-1], [1, 2])


def exponents():
    """As a checkpoint holds them, and what they multiply each input by."""
    stored = torch.randint(124, 130, (2, WIDTH, DEPTH // 32), dtype=torch.uint8)
    return stored, (2.0 ** (stored - 127.0)).repeat_interleave(32, 2).mT


def test_mxfp8(x):
    npu, weight, (stored, factors) = load("950"), torch.randn(2, WIDTH, DEPTH).to(E4M3).mT, exponents()
    rows, row_scales = npu.npu_dynamic_mx_quant(x, dst_type=E4M3)
    scales = {"scale": stored.view(2, WIDTH, -1, 2).transpose(1, 2), "per_token_scale": row_scales}
    types = {"scale_dtype": npu.float8_e8m0fnu, "per_token_scale_dtype": npu.float8_e8m0fnu}
    assert_product(matmul(npu, rows, weight, **scales, **types), x, weight.float() * factors, 0.05)
    with pytest.raises(RuntimeError, match="scale_dtype is None"):
        matmul(npu, rows, weight, **scales)


def test_mxfp4_with_16_bit_rows_and_with_fp8_rows(x):
    npu, codes, (stored, factors) = load("950"), torch.randint(16, (2, WIDTH, DEPTH)), exponents()
    real = FP4[codes].mT * factors
    weight = npu.npu_convert_weight_to_int4pack(npu.npu_format_cast(FP4[codes].mT, 29, customize_dtype=BF16))
    assert (weight.dtype, *weight.shape) == (torch.float32, 2, DEPTH, WIDTH // 8)
    assert_product(matmul(npu, x, weight, antiquant_scale=stored.mT.contiguous()), x, real)
    with pytest.raises(RuntimeError, match="must be NZ"):
        matmul(npu, x, weight.clone(), antiquant_scale=stored.mT.contiguous())

    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    weight = npu.npu_format_cast(packed, 29, customize_dtype=E4M3, input_dtype=npu.float4_e2m1fn_x2).mT
    rows, row_scales = npu.npu_dynamic_mx_quant(x, dst_type=E4M3)
    scales = {"antiquant_scale": stored.view(2, WIDTH, -1, 2).transpose(1, 2), "per_token_scale": row_scales}
    types = {"weight_dtype": npu.float4_e2m1fn_x2, "per_token_scale_dtype": torch.float8_e8m0fnu, "x_dtype": E4M3}
    assert_product(matmul(npu, rows, weight, **scales, **types), x, real, 0.05)


def test_310p_quantises_its_own_rows(x):
    npu, weight, scale = (
        load("310p"),
        torch.randint(-127, 128, (2, WIDTH, DEPTH), dtype=torch.int8),
        torch.rand(2, WIDTH),
    )
    found = npu.npu_quant_grouped_matmul_dequant(x.half(), npu.npu_format_cast(weight, 29), scale, torch.tensor([1, 3]))
    assert_product(found, x, weight.mT * scale[:, None], 0.02)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def tiled_int8(npu, depth, width):
    weight = npu.npu_format_cast(zeros(2, depth, width, dtype=torch.int8), 29)
    return matmul(npu, zeros(3, depth, dtype=torch.int8), weight, output_dtype=torch.int32)


X, INT4, FP8 = zeros(3, 64), zeros(2, 64, 1, dtype=torch.int32), zeros(2, 64, 8, dtype=E4M3)
REFUSED = [
    ("a2", "multiples of 16 and outputs of 32", lambda n: tiled_int8(n, 16, 48)),
    ("a2", "multiples of 16 and outputs of 32", lambda n: tiled_int8(n, 24, 32)),
    ("a2", "multiples of 16 and outputs of 16", lambda n: matmul(n, X, n.npu_format_cast(zeros(2, 64, 8), 29))),
    ("a2", "antiquant_offset is required", lambda n: matmul(n, X, INT4, antiquant_scale=zeros(2, 2, 8))),
    ("a2", "3 groups do not divide", lambda n: matmul(n, X, INT4, antiquant_scale=zeros(2, 3, 8))),
    ("a2", "weight is torch.float8", lambda n: matmul(n, X, FP8, antiquant_scale=zeros(2, 8))),
    ("a2", "dst_type", lambda n: n.npu_dynamic_quant(X, dst_type=E4M3)),
    ("a2", "outside", lambda n: n.npu_convert_weight_to_int4pack(torch.full((1, 8), 8, dtype=torch.int32))),
    ("a3", "not available", lambda n: n.npu_dynamic_mx_quant(X, dst_type=E4M3)),
    ("950", "group size is 16", lambda n: matmul(n, X, INT4, antiquant_scale=zeros(2, 4, 8))),
    ("950", "must be transposed", lambda n: matmul(n, X, FP8, antiquant_scale=zeros(2, 8))),
    ("950", "scale must be None", lambda n: matmul(n, X, INT4, antiquant_scale=zeros(2, 8), scale=zeros(2, 8))),
    ("950", "fp4 values", lambda n: n.npu_convert_weight_to_int4pack(torch.full((1, 8), 5.0))),
]


@pytest.mark.parametrize(("chip", "message", "call"), REFUSED, ids=[f"{chip}-{text}" for chip, text, _ in REFUSED])
def test_limits(chip, message, call):
    with pytest.raises(RuntimeError, match=message):
        call(load(chip))
