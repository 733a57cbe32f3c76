"""The formats' codes, one by one, against torch's own conversions; then whole products against the reference."""

import itertools
import math

import pytest
import torch

import hal
from hal import testing
from hal_backends.cuda._interpreter import InterpretedGpu
from hal_backends.cuda._kernels.quantize import quantize_runs
from hal_backends.cuda._tiles import H100, Tile

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
BYTES = torch.arange(256, dtype=torch.uint8)
NUMBERS = BYTES[BYTES % 128 != 127]  # of e4m3
NIBBLES = torch.stack([BYTES % 16, BYTES // 16], 1).long()
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def seen_weights(backend, dtype, quant, columns, **tensors):
    spec = hal.LinearSpec(columns, len(tensors["weight"]), dtype, quant=quant)
    op = backend.build(spec, **{name: tensor.to(backend.device) for name, tensor in tensors.items()})
    return op(torch.eye(columns, dtype=dtype, device=backend.device)).T.cpu()


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_code_is_decoded_exactly(backend, dtype):
    found = seen_weights(backend, dtype, "fp8_tensor", 2, weight=NUMBERS.view(-1, 2), weight_scale=torch.ones(()))
    assert torch.equal(found, NUMBERS.view(-1, 2).view(E4M3).to(dtype))

    scales, ones = NUMBERS.repeat(2)[:256, None], torch.ones(256)
    found = seen_weights(
        backend, dtype, "nvfp4", 2, weight=BYTES[:, None], weight_scale=scales, weight_global_scale=ones
    )
    assert torch.equal(found, (E2M1[NIBBLES] * scales.view(E4M3).float()).to(dtype))

    zeros, quant = BYTES[:, None] % 17, hal.QuantSpec("int4", zero_point=True)
    found = seen_weights(
        backend, dtype, quant, 2, weight=BYTES[:, None], weight_scale=-ones[:, None], weight_zero=zeros
    )
    assert torch.equal(found, (zeros - NIBBLES).to(dtype))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_every_power_of_two_scale_is_exact(backend, dtype):
    scales, ones = BYTES[:255, None], torch.full((255, 1), 0xA2, dtype=torch.uint8)  # 1 and -1
    found = seen_weights(backend, dtype, "mxfp4", 2, weight=ones, weight_scale=scales)
    assert found[:, 0].tolist() == (-found[:, 1]).tolist() == [2.0 ** (code - 127) for code in range(255)]


def test_a_wider_scale_rounds_a_weight_once(backend):
    codes, scales = BYTES[:, None].repeat(1, 32), torch.linspace(1, 2, 512).view(256, 2).half()
    found = seen_weights(backend, BF16, hal.QuantSpec("int4", group_size=32), 64, weight=codes, weight_scale=scales)
    assert torch.equal(found, ((NIBBLES.repeat(1, 32) - 8) * scales.float().repeat_interleave(32, 1)).bfloat16())


def test_runs_round_as_torch_does_and_keep_their_nan():
    exact = BYTES[:127].view(E4M3).float()
    ties = torch.cat([(exact[1:] + exact[:-1]) / 2, exact[:1]])
    x = torch.stack([exact, ties, ties.nextafter(exact), -ties.nextafter(exact + 99), exact * 0, exact * math.nan])
    x = torch.cat([x, torch.tensor([448.0] * 4 + [0, 1])[:, None], torch.full((6, 1), -896.0)], 1)
    codes, scales = quantize_runs(InterpretedGpu(torch.device("cpu"), H100), x)
    assert torch.equal(codes[:5, :128], x[:5, :128].to(E4M3).view(torch.uint8))
    assert scales[:, 0].tolist() == pytest.approx([1, 1, 1, 1, 1e-10 / 448, math.inf], rel=1e-6, abs=0)
    assert scales[:, 1].tolist() == [2] * 6 and codes[:, 128].view(E4M3).tolist() == [-448] * 6


@pytest.mark.parametrize(
    ("chip", "quant", "reason"),
    [
        ("a100", hal.QuantSpec("fp8", activations="fp8"), "needs sm_89"),
        ("h100", hal.QuantSpec("mxfp4", activations="int8"), "no kernel for int8"),
    ],
)
def test_activations_that_a_chip_lacks_are_declined(chip, quant, reason):
    backend = hal.get_backend("cuda", emulate={"chip": chip}, strict=True)
    experts = hal.ExpertsSpec(2, 1, 32, 32, BF16)
    shared = hal.MoESpec(hal.RouterSpec(2, 1), experts, shared={"intermediate_size": 32, "quant": quant})
    for spec in hal.LinearSpec(32, 32, BF16, quant=quant), experts.replace(quant=quant), shared:
        with pytest.raises(hal.Unsupported, match=reason):
            testing.sample_op(backend, spec)
    assert backend.supports(experts.replace(quant=quant.scheme)).kernel == "triton"


FP8 = ("fp8", "fp8_group", "fp8_row", "fp8_tensor")
QUANTS = [
    *map(hal.QuantSpec, (*FP8, "mxfp8", "mxfp4", "nvfp4")),
    *(hal.QuantSpec(name, activations="fp8") for name in FP8),
    *(hal.QuantSpec("int4", group_size=size, zero_point=zero) for size in (32, 64, 128) for zero in (False, True)),
]


def label(quant):
    return "-".join(map(str, quant.model_dump(exclude_defaults=True).values()))


def matches(backend, reference, spec, tokens, prepare=lambda tensor: tensor):
    assert backend.supports(spec).native
    found, expected = (
        testing.run_sample(each.build(spec, **{name: prepare(tensor) for name, tensor in weights.items()}), tokens)
        for each in (backend, reference)
        for weights in [testing.sample_weights(spec, device=each.device)]
    )
    return testing.compare_samples(spec, found, expected) is None


@pytest.mark.parametrize(
    ("quant", "dtype"), [pytest.param(q, d, id=label(q)) for q, d in zip(QUANTS, itertools.cycle([BF16, FP16]))]
)
def test_strided_weights_with_short_blocks(interpreted, reference, quant, dtype):
    def strided(tensor):
        return tensor.repeat_interleave(2, 0)[::2] if tensor.dim() else tensor

    assert matches(interpreted, reference, hal.LinearSpec(290, 130, dtype, quant=quant, has_bias=True), 3, strided)


@pytest.mark.parametrize("depth", [16, 512])
@pytest.mark.parametrize("quant", [QUANTS[0], QUANTS[6], QUANTS[7], QUANTS[-1]], ids=label)
def test_a_tuned_step_may_be_any_size(interpreted, reference, monkeypatch, quant, depth):
    monkeypatch.setattr(InterpretedGpu, "tile", lambda *_: Tile(16, 16, depth, 4, 2))
    assert matches(interpreted, reference, hal.LinearSpec(160, 8, BF16, quant=quant), 2)


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("quant", QUANTS, ids=label)
def test_every_format_in_every_product(interpreted, reference, quant, dtype):
    experts = hal.ExpertsSpec(2, 2, 160, 136, dtype, quant=quant, has_bias=True)
    layer = hal.MoESpec(hal.RouterSpec(2, 2), experts, shared={"intermediate_size": 34, "quant": quant})
    qkv = hal.QKVSpec(hal.AttentionSpec(2, 1, 16, dtype), 256, quant=quant)
    for spec, tokens in (layer, 1), (experts, 17), (qkv, 3), (hal.LinearSpec(2880, 8, dtype, quant=quant), 2):
        assert matches(interpreted, reference, spec, tokens), (spec.op, tokens)
