"""Loading, memory and threads: what the kernels need from their surroundings."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hal
from hal.testing import sample_weights
from hal.vendor import Target
from hal_backends.cpu import CpuPlugin, _native, _pages, _plans

EXPERTS = hal.ExpertsSpec(num_experts=8, top_k=2, hidden_size=96, intermediate_size=80, dtype=torch.bfloat16)
MOE = hal.MoESpec(router=hal.RouterSpec(num_experts=8, top_k=2), experts=EXPERTS, shared=24)
LINEAR = hal.LinearSpec(in_features=40, out_features=3, dtype=torch.float32)


@pytest.fixture
def native():
    return hal.get_backend("cpu", strict=True)


@pytest.fixture
def reload_library():
    _native.library.cache_clear()
    yield
    _native.library.cache_clear()


def test_the_environment_picks_an_instruction_set(reload_library, monkeypatch):
    monkeypatch.setenv("HAL_CPU_ISA", "plain")
    assert hal.get_backend("cpu").capabilities.target.features == ("plain",)


def test_an_instruction_set_that_cannot_run_is_refused(reload_library, monkeypatch):
    monkeypatch.setenv("HAL_CPU_ISA", "altivec")
    with pytest.raises(hal.BackendUnavailable, match=r"HAL_CPU_ISA is 'altivec'.*plain"):
        hal.get_backend("cpu")


@pytest.mark.parametrize(("content", "cause"), [(None, "was not built"), (b"not a library", "does not load")])
def test_without_a_library_the_portable_tier_runs_and_says_why(reload_library, monkeypatch, tmp_path, content, cause):
    if content:
        (tmp_path / "libhal_plain.so").write_bytes(content)
    monkeypatch.setenv("HAL_CPU_LIBRARY_DIR", str(tmp_path))
    backend = hal.get_backend("cpu")
    support = backend.supports(LINEAR)
    assert support and not support.native
    assert cause in str(support) and "portable tier" in backend.capabilities.target.sdk


def test_kernels_never_run_on_hardware_are_not_declared_proven():
    unproven = dict.fromkeys(["neon", "neon_dot", "neon_bf16"], False)
    for isa, proven in (dict.fromkeys(["avx512_bf16", "avx512", "avx2", "plain"], True) | unproven).items():
        offers = CpuPlugin().kernels(Target(device="cpu", chip="any", features=(isa,)))
        assert {offer.claims.proven for offer in offers} == {proven}


def test_weights_are_read_in_place(native):
    weights = sample_weights(MOE)
    held = native.build(MOE, **weights).weights()
    assert {name: t.data_ptr() for name, t in held.items()} == {name: t.data_ptr() for name, t in weights.items()}


def test_large_weights_keep_their_address_and_values_on_huge_pages(native, monkeypatch):
    calls = []
    madvise = _pages._madvise() or (lambda *arguments: -1)
    monkeypatch.setattr(_pages, "_madvise", lambda: lambda *call: (calls.append(call), madvise(*call)))
    spec = hal.LinearSpec(in_features=1024, out_features=1300, dtype=torch.float32)
    weight = torch.arange(1300.0)[:, None].repeat(1, 1024)
    assert torch.equal(native.build(spec, weight=weight)(torch.ones(1024)), torch.arange(1300.0) * 1024)
    [(start, length, _)] = calls
    assert weight.data_ptr() <= start < start + length <= weight.data_ptr() + weight.nbytes

    monkeypatch.setenv("HAL_CPU_HUGE_PAGES", "0")
    native.build(spec, weight=weight)
    assert len(calls) == 1


@pytest.mark.parametrize("isa", ["best", pytest.param("asan", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("move", [lambda t: setattr(t, "data", torch.zeros(1)), torch.Tensor.share_memory_])
def test_the_op_survives_its_weights_moving(cpu, move):
    weight = torch.ones(3, 40)
    linear = cpu.build(LINEAR, weight=weight)
    move(weight)
    gc.collect()
    reused = [torch.full((3, 40), math.nan) for _ in range(20)]
    assert linear(torch.ones(40)).tolist() == [40] * 3 and reused


def test_tensors_without_memory_are_refused(native):
    weight, x = torch.ones(3, 40), torch.ones(1, 40)
    linear = native.build(LINEAR, weight=weight)
    x.untyped_storage().resize_(0)
    with pytest.raises(hal.InvalidInput, match="no memory behind it"):
        linear(x)
    weight.untyped_storage().resize_(8)
    with pytest.raises(hal.InvalidInput, match="weight has no memory behind it"):
        linear(torch.ones(1, 40))


def test_a_failed_allocation_is_an_error():
    vast = _plans.Matrix(rows=1, columns=2**50)
    experts = _plans.Experts(w13=vast, w2=_plans.Matrix(rows=1, columns=1), experts=1, local_experts=1, top_k=1)
    out = torch.zeros(1)
    for name, plan, arguments in [
        ("hal_linear", vast, (0, 0, 0, 1, 0, 1)),
        ("hal_route", _plans.Router(experts=2**50), (0, 0, 0, 0, 1, 0, 0, 1)),
        ("hal_experts", _plans.Layer(routed=experts), (0, 0, 1, 0, out.data_ptr(), 4, 0, 1)),
    ]:
        with pytest.raises(MemoryError, match="scratch memory"):
            _native.check(_native.entry(name, plan, len(arguments))(*arguments))


def test_offsets_past_2_to_the_31(native):
    """Two experts, and two tokens, that far apart. The memory between is never touched, so it costs nothing."""
    spec = EXPERTS.replace(num_experts=2)
    weights, x = sample_weights(spec), torch.randn(2, 96).bfloat16()
    gap, start, pool = 2**31 + 64, 0, torch.empty(2**31 + 2**16, dtype=torch.bfloat16)
    far = {}
    for name, tensor in (weights | {"x": x}).items():
        far[name] = pool.as_strided(tensor.shape, (gap, *tensor.stride()[1:]), start).copy_(tensor)
        start += tensor[0].numel()
    routing = torch.ones(2, 2), torch.tensor([[0, 1], [1, 0]])
    far_x = far.pop("x")
    assert torch.equal(native.build(spec, **far)(far_x, *routing), native.build(spec, **weights)(x, *routing))


def test_one_op_from_several_threads(native, set_threads):
    set_threads(2)
    moe = native.build(MOE, **sample_weights(MOE))
    inputs = [torch.randn(1 + i % 9, 96).bfloat16() for i in range(48)]
    expected = [moe(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(moe, inputs), expected))


def test_results_land_on_the_cpu_whatever_the_default_device(native):
    moe, x = native.build(MOE, **sample_weights(MOE)), torch.randn(3, 96).bfloat16()
    with torch.device("meta"):
        out = moe(x)
    assert torch.equal(out, moe(x))


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["asan"], indirect=True)
def test_the_sanitizer_sees_one_element_too_many(isa):
    weight, x, out = torch.ones(40), torch.ones(39), torch.zeros(1)
    linear = _native.entry("hal_linear", _plans.Matrix(_plans.Stack(weight.data_ptr()), rows=1, columns=40), 6)
    with pytest.raises(AssertionError, match=r"AddressSanitizer.*\nREAD of size"):
        linear(0, x.data_ptr(), 40, 1, out.data_ptr(), 1)
