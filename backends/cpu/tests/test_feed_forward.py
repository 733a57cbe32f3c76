"""Router, experts, MoE, linear and norm against the reference, on every build of the kernels."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.testing import run_sample, sample_weights
from hal_backends.cpu import _native
from hal_backends.cpu.reference import experts as reference_experts
from hal_backends.cpu.reference import moe as reference_moe

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FORMATS = [*((dtype, None) for dtype in DTYPES), (torch.bfloat16, "w8a16"), (torch.bfloat16, "w8a8")]
SMOOTHED = hal.QuantSpec(scheme="w8a8", smooth=True)

seeded = settings(max_examples=40)
dtypes, flags = st.sampled_from(DTYPES), st.booleans()
quants = st.sampled_from([None, None, "w8a16", "w8a8", SMOOTHED])
sizes = st.integers(1, 70) | st.sampled_from([16, 32, 64, 129, 261])
token_counts = st.integers(1, 20)


@st.composite
def router_specs(draw):
    hashed = draw(st.integers(0, 4)) == 4
    groups, group_size = 1 if hashed else draw(st.integers(1, 4)), draw(st.integers(1, 9))
    top_groups = draw(st.integers(1, groups))
    return hal.RouterSpec(
        num_experts=groups * group_size,
        top_k=draw(st.integers(1, min(top_groups * group_size, 5))),
        scoring=draw(st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"])),
        renormalize=draw(flags),
        scale=draw(st.sampled_from([1.0, 2.5])),
        num_groups=groups,
        top_groups=top_groups,
        has_selection_bias=not hashed and draw(flags),
        hashed=hashed,
    )


@st.composite
def moe_specs(draw):
    router, gated = draw(router_specs()), draw(flags)
    kind = draw(st.sampled_from(["silu", "gelu", "gelu_tanh", "relu2"] + ["gpt_oss"] * gated))
    experts = hal.ExpertsSpec(
        num_experts=router.num_experts,
        top_k=router.top_k,
        hidden_size=draw(sizes),
        intermediate_size=draw(sizes),
        dtype=draw(dtypes),
        activation=hal.ActivationSpec(kind=kind, limit=0.7 if gated and draw(flags) else None),
        gated=gated,
        weight_input=draw(flags),
        has_bias=draw(flags),
        quant=draw(quants),
        num_local_experts=draw(st.none() | st.integers(1, router.num_experts)),
    )
    shared = st.builds(hal.SharedExpertSpec, intermediate_size=sizes, has_gate=flags, quant=quants)
    return hal.MoESpec(router=router, experts=experts, shared=draw(st.none() | shared), has_logit_bias=draw(flags))


def assert_close(got, want, *, requantised=False):
    """Within the result's one rounding, and float32's error. A requantised row may have a value one level off."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    noise = 2e-5 * float(want.double().square().mean().sqrt()) + 1e-7
    close = torch.isclose(got.double(), want.double(), rtol=torch.finfo(want.dtype).eps + 1e-5, atol=noise)
    if requantised:
        assert close.all(-1).sum() >= math.floor(0.8 * len(want))
        close = torch.isclose(got.double(), want.double(), rtol=0.02, atol=2000 * noise)
    assert close.all(), f"off by up to {(got.double() - want.double()).abs().max():.3g}; allowed: {noise:.3g}"


def multiplies_in_bfloat16(spec):
    has_instruction = _native.library().isa.endswith(("_bf16", "_dots"))
    return has_instruction and spec.traits().get("dtype") == "bfloat16"


def is_requantised(spec):
    return "w8a8" in spec.traits().values() or (spec.op in ("experts", "moe") and multiplies_in_bfloat16(spec))


@contextlib.contextmanager
def rounding_as_the_build_does(spec):
    """The bfloat16 instruction takes its operands in bfloat16, so the reference rounds those where a build does."""

    def project(x, tensors, matrix, bias, quant, *expert, exact=reference_experts.project):
        if multiplies_in_bfloat16(spec) and matrix.endswith("w2") and not (quant and quant.scheme == "w8a8"):
            x = x.bfloat16().double()
        return exact(x, tensors, matrix, bias, quant, *expert)

    with mock.patch.object(reference_experts, "project", project), mock.patch.object(reference_moe, "project", project):
        yield


def check_against_reference(cpu, reference, spec, tokens, weights=None):
    weights = weights or sample_weights(spec)
    assert cpu.supports(spec).native
    got = run_sample(cpu.build(spec, **weights), tokens)
    with rounding_as_the_build_does(spec):
        want = run_sample(reference.build(spec, **weights), tokens)
    for name in want:
        assert_close(got[name], want[name], requantised=is_requantised(spec))


@seeded
@given(router_specs(), token_counts)
def test_router(cpu, reference, spec, tokens):
    check_against_reference(cpu, reference, spec, tokens)


@seeded
@given(moe_specs(), token_counts)
def test_experts(cpu, reference, spec, tokens):
    check_against_reference(cpu, reference, spec.experts, tokens)


@seeded
@given(moe_specs(), token_counts, dtypes)
def test_moe_from_input_logits_or_routing(cpu, reference, spec, tokens, router_dtype):
    weights = sample_weights(spec)
    weights["router_weight"] = weights["router_weight"].to(router_dtype)
    ours, theirs = cpu.build(spec, **weights), reference.build(spec, **weights)
    assert ours.support.kernel == "native"
    random, experts = torch.Generator().manual_seed(0), spec.experts
    x = torch.randn(tokens, experts.hidden_size, generator=random).to(experts.dtype)
    logits = torch.randn(tokens, experts.num_experts, generator=random)
    routing = logits.sigmoid().topk(experts.top_k)
    for given_by_caller in ({}, {"logits": logits.to(router_dtype)}, {"routing": tuple(routing)}):
        with rounding_as_the_build_does(spec):
            got, want = (op(x, token_ids=torch.arange(tokens), **given_by_caller) for op in (ours, theirs))
        assert_close(got, want, requantised=is_requantised(spec))


@seeded
@given(st.builds(hal.LinearSpec, in_features=sizes, out_features=sizes, dtype=dtypes, has_bias=flags, quant=quants,
                 max_tokens=st.none(), capture=flags), token_counts)  # fmt: skip
def test_linear(cpu, reference, spec, tokens):
    check_against_reference(cpu, reference, spec, tokens)


@seeded
@given(sizes, dtypes, flags, st.sampled_from([0.0, 1.0]), st.sampled_from([1.0, 0.22]), token_counts)
def test_norm(cpu, reference, size, dtype, gated, offset, input_scale, tokens):
    spec = hal.NormSpec(size=size, dtype=dtype, gated=gated, offset=offset, input_scale=input_scale)
    weights = sample_weights(spec)
    ours, theirs = cpu.build(spec, **weights), reference.build(spec, **weights)
    x, residual, gate = torch.randn(3, tokens, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    gate = gate if gated else None
    assert_close(ours(x, gate=gate), theirs(x, gate=gate))
    normed, total = ours(x, residual=residual, gate=gate)
    assert_close(total, theirs(x, residual=residual, gate=gate)[1])
    assert_close(normed, theirs(total, gate=gate))


@pytest.mark.parametrize(("dtype", "quant"), FORMATS)
@pytest.mark.parametrize(("tokens", "columns", "rows"), [(1, 2100, 270), (7, 2100, 70), (200, 40, 21)])
def test_linear_across_blocks_and_threads(cpu, reference, set_threads, dtype, quant, tokens, columns, rows):
    set_threads(3)
    spec = hal.LinearSpec(in_features=columns, out_features=rows, dtype=dtype, quant=quant, has_bias=True)
    check_against_reference(cpu, reference, spec, tokens)


@pytest.mark.parametrize(("dtype", "quant"), FORMATS)
def test_every_tile_gives_a_token_the_same_result(cpu, reference, dtype, quant):
    spec = hal.LinearSpec(in_features=200, out_features=37, dtype=dtype, quant=quant)
    weights = sample_weights(spec)
    x = torch.randn(9, 200, generator=torch.Generator().manual_seed(0)).to(dtype)
    linear = cpu.build(spec, **weights)
    together = linear(x)
    assert_close(together, reference.build(spec, **weights)(x), requantised=is_requantised(spec))
    for tokens in range(1, 9):
        assert torch.equal(linear(x[:tokens]), together[:tokens])


def test_an_expert_with_more_tokens_than_one_product_takes(cpu, reference, set_threads):
    set_threads(2)
    spec = hal.ExpertsSpec(num_experts=2, top_k=2, hidden_size=33, intermediate_size=19, dtype=torch.float32)
    check_against_reference(cpu, reference, spec, 401)


@pytest.mark.parametrize("isa", ["best", pytest.param("asan", marks=pytest.mark.slow)], indirect=True)
def test_many_tokens_are_chunked(isa, reference):
    """Few rows are enough for several chunks when rows are wide."""
    cpu = hal.get_backend("cpu")
    router = hal.RouterSpec(num_experts=3, top_k=2, hashed=True)
    experts = hal.ExpertsSpec(num_experts=3, top_k=2, hidden_size=40000, intermediate_size=2, dtype=torch.float32)
    check_against_reference(cpu, reference, hal.MoESpec(router=router, experts=experts, shared=2), 107)
    check_against_reference(cpu, reference, experts, 107)
    check_against_reference(cpu, reference, hal.LinearSpec(in_features=6000, out_features=3, dtype="float32"), 400)


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_extremes_neither_saturate_nor_overflow(cpu, sign):
    columns = 140_000  # 128 * 127 times this is past 2^31
    spec = hal.LinearSpec(in_features=columns, out_features=2, dtype=torch.float32, quant="w8a8")
    weight = torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, columns)
    out = cpu.build(spec, weight=weight, weight_scale=torch.ones(2))(torch.full((1, columns), 127.0 * sign))
    assert out[0].tolist() == pytest.approx([-128 * 127 * columns * sign, 127 * 127 * columns * sign], rel=1e-6)


def test_quantisation_rounds_ties_to_even_and_keeps_odd_rows_apart(cpu):
    spec = hal.LinearSpec(in_features=5, out_features=5, dtype=torch.float32, quant="w8a8")
    identity = cpu.build(spec, weight=torch.eye(5, dtype=torch.int8), weight_scale=torch.ones(5))
    out = identity(torch.tensor([[127, 0.5, 1.5, 2.5, -2.5], [0] * 5, [1, math.nan, 1, 1, 1], [1, math.inf, 1, 1, 1]]))
    assert out[:2].tolist() == [[127, 0, 2, 2, -2], [0] * 5]
    assert out[2:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_loads_and_rounds_as_in_torch(cpu, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    norm = cpu.build(hal.NormSpec(size=64, dtype=dtype, input_scale=1.5), weight=torch.ones(64))
    _, total = norm(values, residual=torch.zeros_like(values))
    torch.testing.assert_close(total, (values.float() * 1.5).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu2"])
def test_activations_over_their_whole_range(cpu, reference, kind):
    spec = hal.ExpertsSpec(
        num_experts=1, top_k=1, hidden_size=1, intermediate_size=1, dtype="float32", activation=kind, gated=False
    )
    x = torch.cat([torch.linspace(-12, 12, 193), torch.tensor([-1e15, -200, -88, 88, 200, 1e15, 1e-20, math.nan])])[
        :, None
    ]
    one, routing = torch.ones(1, 1, 1), (torch.ones_like(x), torch.zeros_like(x, dtype=torch.int32))
    got, want = (backend.build(spec, w13=one, w2=one)(x, *routing) for backend in (cpu, reference))
    torch.testing.assert_close(got, want, rtol=2e-6, atol=3e-7, equal_nan=True)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("groups", [1, 4])
def test_router_ties_and_odd_rows_choose_as_the_reference(cpu, reference, scoring, groups):
    spec = hal.RouterSpec(num_experts=12, top_k=3, scoring=scoring, num_groups=groups, top_groups=min(groups, 2))
    logits = torch.zeros(5, 12)
    logits[1], logits[2, :7], logits[3, 4], logits[4, 9] = math.nan, -math.inf, math.nan, 30
    got, want = (backend.build(spec)(logits) for backend in (cpu, reference))
    assert got[1].tolist() == want[1].tolist()
    torch.testing.assert_close(got[0], want[0], equal_nan=True)


def test_ids_from_anywhere_touch_no_other_memory(cpu, reference):
    experts = hal.ExpertsSpec(num_experts=4, top_k=2, hidden_size=9, intermediate_size=5, dtype="float32")
    spec = hal.MoESpec(router=hal.RouterSpec(num_experts=4, top_k=2, hashed=True), experts=experts)
    weights = sample_weights(spec)
    ours, theirs = cpu.build(spec, **weights), reference.build(spec, **weights)
    ids = torch.tensor([[-1, 4], [2**32 + 1, 3], [-(2**63), 2**63 - 1], [2, 2]])
    x, shares = torch.linspace(-1, 1, 36).view(4, 9), torch.where((ids >= 0) & (ids < 4), 0.5, math.nan)
    for call in ({"routing": (shares, ids)}, {"token_ids": ids[:, 0]}, {"token_ids": ids[:, 1]}):
        assert_close(ours(x, **call), theirs(x, **call))
    assert not ours(x, routing=(shares, torch.full_like(ids, -1))).any()


def test_index_tables_overwritten_after_build_stay_in_bounds(cpu):
    experts = hal.ExpertsSpec(
        num_experts=4, top_k=2, hidden_size=9, intermediate_size=5, dtype="float32", num_local_experts=2
    )
    spec = hal.MoESpec(router=hal.RouterSpec(num_experts=4, top_k=2, hashed=True), experts=experts)
    for table in ("expert_map", "token_table"):
        weights = sample_weights(spec)
        moe = cpu.build(spec, **weights)
        weights[table].fill_(1000)
        assert not moe(torch.ones(3, 9), token_ids=torch.arange(3)).any()


@pytest.mark.parametrize(
    "restride",
    [
        lambda t: torch.cat([t, t], -1)[..., t.shape[-1] :],
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
        lambda t: t.mT.contiguous().mT if t.dim() > 1 else t,
    ],
    ids=["row_gaps", "element_gaps", "transposed"],
)
def test_strided_weights_and_inputs_give_the_same_bits(cpu, restride):
    experts = hal.ExpertsSpec(num_experts=4, top_k=2, hidden_size=37, intermediate_size=18, dtype="bfloat16")
    spec = hal.MoESpec(router=hal.RouterSpec(num_experts=4, top_k=2), experts=experts, shared=7)
    weights = sample_weights(spec)
    dense, strided = cpu.build(spec, **weights), cpu.build(spec, **{name: restride(t) for name, t in weights.items()})
    x, logits = torch.randn(9, 37).bfloat16(), torch.randn(9, 4)
    routing = logits.topk(2)
    assert torch.equal(strided(restride(x)), dense(x))
    assert torch.equal(strided(x, logits=restride(logits)), dense(x, logits=logits))
    assert torch.equal(strided(x, routing=tuple(map(restride, routing))), dense(x, routing=tuple(routing)))
    assert torch.equal(strided(x[:1].expand(9, -1)), dense(x[:1]).expand(9, -1))
    assert all(torch.equal(strided.weights()[name], weight) for name, weight in weights.items())


@pytest.mark.parametrize(("dtype", "quant"), FORMATS)
def test_a_row_depends_on_neither_its_batch_nor_the_threads(cpu, set_threads, dtype, quant):
    # float32 outputs, where they are on offer, show a change in the order of a sum that rounding would hide.
    dtype = torch.float32 if quant else dtype
    experts = hal.ExpertsSpec(num_experts=4, top_k=3, hidden_size=2100, intermediate_size=21, dtype=dtype, quant=quant)
    spec = hal.MoESpec(router=hal.RouterSpec(num_experts=4, top_k=3), experts=experts, shared=5)
    moe = cpu.build(spec, **sample_weights(spec))
    x = torch.randn(13, 2100).to(dtype)
    x[-1] = math.nan
    set_threads(3)
    together = moe(x)
    set_threads(1)
    assert torch.equal(torch.cat([moe(part) for part in x[:-1].split([1, 2, 3, 6])]), together[:-1])
