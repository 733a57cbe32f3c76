"""fp8 and four-bit weights against the reference, on every build of the kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.testing import run_sample, sample_weights
from hal_backends.cpu import _native

FOUR_BITS = [
    {"scheme": "mxfp4"},
    {"scheme": "nvfp4"},
    {"scheme": "int4"},
    {"scheme": "int4", "group_size": 32, "zero_point": True},
]
QUANTS = [
    *(hal.QuantSpec(scheme=scheme) for scheme in ("fp8", "fp8_group", "fp8_row", "fp8_tensor", "mxfp8")),
    *(hal.QuantSpec(**fields, activations=activations) for fields in FOUR_BITS for activations in (None, "int8")),
]
# One for each decoder and step.
KERNELS = [QUANTS[0], *QUANTS[-6:-4], *QUANTS[-2:]]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def name_of(quant):
    return "-".join(str(value) for value in quant.model_dump().values() if value)


def rows(tokens, columns, dtype):
    return torch.randn(tokens, columns, generator=torch.Generator().manual_seed(0)).to(dtype)


def assert_close(got, want, *, roundings):
    """Within float32's error, the result's own rounding, and `roundings` of each row's typical size."""
    unit, got, want = torch.finfo(want.dtype).eps, got.double(), want.double()
    allowed = (2e-5 + roundings) * want.square().mean(-1, keepdim=True).sqrt() + (unit + 1e-5) * want.abs()
    assert ((got - want).abs() <= allowed).all(), f"off by {((got - want).abs() / allowed).max():.3g} allowances"


def roundings_in_a_product(quant, dtype):
    """The bfloat16 instruction rounds each weight whose scale has more bits than its code leaves room for."""
    has_instruction = _native.library().isa.endswith(("_bf16", "_dots"))
    inexact = quant.scheme in ("fp8", "fp8_group", "int4") and not quant.activations
    return 2**-7 if has_instruction and inexact and dtype == torch.bfloat16 else 0


@settings(max_examples=30)
@given(
    st.sampled_from(QUANTS),
    st.sampled_from(DTYPES),
    st.integers(1, 150).map(lambda half: 2 * half) | st.sampled_from([128, 256]),
    st.integers(8, 40) | st.just(261),
    st.integers(1, 14),
)
def test_linear(cpu, reference, quant, dtype, columns, outputs, tokens):
    spec = hal.LinearSpec(in_features=columns, out_features=outputs, dtype=dtype, quant=quant, has_bias=True)
    weights, x = sample_weights(spec), rows(tokens, columns, torch.float32).to(dtype)
    if quant.activations:  # whole numbers up to 127 quantise exactly, so no input lies near a tie
        x = (x.float() * 30).round().clamp(-127, 127).index_fill(1, torch.arange(0, columns, 32), 127).to(dtype) / 64
    assert cpu.supports(spec).native
    got, want = (backend.build(spec, **weights)(x) for backend in (cpu, reference))
    assert_close(got, want, roundings=roundings_in_a_product(quant, dtype))


@pytest.mark.parametrize("quant", KERNELS, ids=name_of)
@pytest.mark.parametrize(("dtype", "columns"), [(torch.float32, 4400), (torch.bfloat16, 2304)])
def test_a_row_is_the_same_in_registers_and_decoded(cpu, reference, set_threads, quant, dtype, columns):
    """Rows are long enough for several runs of the inner loop, with and without a short last round."""
    spec = hal.LinearSpec(in_features=columns, out_features=43, dtype=dtype, quant=quant)
    weights, x = sample_weights(spec), rows(9, columns, dtype)
    linear = cpu.build(spec, **weights)
    set_threads(1)
    together = linear(x)
    flipped_ties = 2e-3 if quant.activations else 0
    want = reference.build(spec, **weights)(x)
    assert_close(together, want, roundings=roundings_in_a_product(quant, dtype) + flipped_ties)
    set_threads(3)
    for tokens in range(1, 6):
        assert torch.equal(linear(x[:tokens]), together[:tokens])


@pytest.mark.parametrize("quant", KERNELS, ids=name_of)
@pytest.mark.parametrize("tokens", [1, 12])
def test_experts_with_a_shared_one_in_another_format(cpu, reference, quant, tokens):
    experts = hal.ExpertsSpec(
        num_experts=3, top_k=2, hidden_size=160, intermediate_size=96, dtype="float32", quant=quant, has_bias=True
    )
    shared = hal.SharedExpertSpec(intermediate_size=24, quant="fp8_tensor")
    spec = hal.MoESpec(router=hal.RouterSpec(num_experts=3, top_k=2), experts=experts, shared=shared)
    weights = sample_weights(spec)
    assert cpu.supports(spec).kernel == "native"
    got, want = (run_sample(backend.build(spec, **weights), tokens) for backend in (cpu, reference))
    for name in want:
        assert_close(got[name], want[name], roundings=5e-3 if quant.activations else 0)


@pytest.mark.parametrize("tokens", [1, 9])
def test_every_e4m3_is_exact_as_a_code_and_as_a_scale(cpu, tokens):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)[:, None]
    want, ones = codes.view(torch.float8_e4m3fn).float().T.expand(tokens, -1), torch.ones(254)
    spec = hal.LinearSpec(in_features=1, out_features=254, dtype="float32", quant="fp8_row")
    assert torch.equal(cpu.build(spec, weight=codes, weight_scale=ones)(torch.ones(tokens, 1)), want)

    one_and_zero = torch.full_like(codes, 2)
    tensors = {"weight": one_and_zero, "weight_scale": codes, "weight_global_scale": ones}
    assert torch.equal(cpu.build(spec.replace(in_features=2, quant="nvfp4"), **tensors)(torch.ones(tokens, 2)), want)


@pytest.mark.parametrize("quant", [QUANTS[0], QUANTS[2], *QUANTS[5::2]], ids=name_of)
def test_each_bfloat16_weight_is_its_code_times_its_own_scale(cpu, set_threads, quant):
    """Some builds look weights up in tables, and change them where rows cross from one fp8 block to the next."""
    spec = hal.LinearSpec(in_features=320, out_features=300, dtype="bfloat16", quant=quant)
    weights, x = sample_weights(spec), torch.eye(320, dtype=torch.bfloat16)[::7]
    linear = cpu.build(spec, **weights)
    want = hal.get_backend("reference").build(spec, **weights)(x)
    set_threads(1)
    assert_close(linear(x), want, roundings=0)
    assert_close(linear(x[-2:]), want[-2:], roundings=0)


@pytest.mark.parametrize("quant", [QUANTS[1], *QUANTS[-2:]], ids=name_of)
@pytest.mark.parametrize("tokens", [1, 9])
def test_strided_parts_and_a_neighbours_nan_change_nothing(cpu, quant, tokens):
    spec = hal.LinearSpec(in_features=160, out_features=12, dtype="float32", quant=quant)
    weights, x = sample_weights(spec), rows(tokens, 160, torch.float32)
    want = cpu.build(spec, **weights)(x)
    views = {name: torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]] for name, tensor in weights.items()}
    views["weight_scale"][1::2] = torch.nan
    assert torch.equal(cpu.build(spec, **views)(x)[:, ::2], want[:, ::2])


def test_fp8_activations_fall_back_with_the_reason():
    spec = hal.LinearSpec(in_features=8, out_features=8, dtype="float32", quant={"scheme": "fp8", "activations": "fp8"})
    support = hal.get_backend("cpu").supports(spec)
    assert support and not support.native and "no fp8 arithmetic" in str(support)
