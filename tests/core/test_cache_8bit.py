import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.testing import sample_weights
from hal.vendor import AttentionKernel, QKVKernel, all_options

SPEC = hal.AttentionSpec(2, 2, 3, "float32", block_size=4)
FP8, INT8 = SPEC.replace(cache_dtype="fp8"), SPEC.replace(cache_dtype="int8")
PORTABLE = hal.get_backend("reference").with_kernel("portable")
both_types = pytest.mark.parametrize("spec", [FP8, INT8], ids=lambda spec: spec.cache_dtype)


def build(backend, spec):
    return backend.build(spec, **sample_weights(spec))


def test_fp8_by_hand(backend):
    cache = backend.build(FP8, k_scale=torch.tensor([0.5, 2.0]), v_scale=4).new_cache(1)
    rows = torch.tensor([[[8.5, 9.5, -1000.0], [8.5, 2**-8, math.inf]]])
    cache.write(rows, rows, [2])
    k, v = cache.read([2, -1])
    assert k.tolist() == [[[8, 10, -224], [8, 2**-8, 896]], [[0] * 3] * 2]  # ties go to even, and the ends clamp
    assert v[0].tolist() == [[8, 10, -1024], [8, 0, 1792]]
    assert cache.k[0, 2, 0].view(torch.float8_e4m3fn).tolist() == [16, 20, -448]


def test_int8_by_hand(backend):
    cache = backend.build(INT8).new_cache(1)
    rows = torch.tensor([[[-254.0, 5.0, 7.0], [0.0, 0.0, 0.0]]])
    cache.write(rows, rows / 4, [1])
    assert cache.k[0, 1].tolist() == cache.v[0, 1].tolist() == [[-127, 2, 4], [0, 0, 0]]
    assert torch.equal(cache.k_scale[0, 1], torch.tensor([2, 1e-6]))
    assert cache.read([1])[1].tolist() == [[[-63.5, 1, 2], [0, 0, 0]]]


@both_types
@settings(max_examples=15)
@given(
    layout=st.sampled_from(["token_major", "head_major", "key_transposed", "stacked"]),
    slots=st.lists(st.integers(-6, 11), unique=True, max_size=8),
)
def test_a_write_changes_its_slots_and_no_other(spec, layout, slots):
    op = build(PORTABLE, spec.replace(cache_layout=layout))
    cache = op.new_cache(3)
    assert cache.layouts[0] == layout and cache.nbytes == op.cache_bytes(3) == 12 * spec.cache_bytes_per_token
    cache.write(*torch.randn(2, 12, 2, 3), range(12))
    expected, new = torch.stack(cache.read(range(12))), torch.randn(2, len(slots), 2, 3)
    for row, slot in enumerate(slots):
        if slot >= 0:
            expected[:, slot] = new[:, row]
    cache.write(new[0], new[1], slots)
    torch.testing.assert_close(torch.stack(cache.read(range(12))), expected, rtol=1 / 16, atol=0.02)


@both_types
def test_copies_of_blocks_and_of_the_cache_keep_the_scales(backend, spec):
    cache = build(backend, spec).new_cache(2)
    cache.write(*torch.randn(2, 8, 2, 3), range(8))
    before = torch.stack(cache.read(range(8)))
    cache.copy_blocks([0, 1], [1, 0])
    assert torch.equal(torch.stack(copy.deepcopy(cache).read(range(8))), before.roll(4, 1))


def test_an_engines_tensors(backend):
    q, k, v = torch.randn(3, 5, 2, 3)
    batch, scales = hal.Batch.create([3, 2], [3, 2], [[2], [0]], 4), torch.full((3, 4, 2, 2), math.nan)
    for spec, dtype, given_scales in ((FP8, torch.float8_e4m3fn, ()), (INT8, torch.int8, scales.unbind(-1))):
        op, memory = build(backend, spec), torch.full((3, 2, 4, 6), 127, dtype=torch.int8).view(dtype)
        own, wrapped = op.new_cache(3), op.wrap_cache(*memory.transpose(1, 2).chunk(2, -1), *given_scales)
        own.write(k, v, batch.slots), wrapped.write(k, v, batch.slots)
        assert torch.equal(memory[2, :, 1, :3].view(own.k.dtype), own.k[2, 1])
        torch.testing.assert_close(op(q, wrapped, batch), op(q, own, batch))


def test_read_does_not_round_up_to_infinity():
    cache = PORTABLE.build(FP8.replace(dtype="float16"), k_scale=256.0).new_cache(1)
    rows = torch.full((1, 2, 3), 65504.0, dtype=torch.float16)
    cache.write(rows, rows, [0])
    assert torch.equal(cache.read([0])[0], rows)


@both_types
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_steps_write_codes_and_scales(spec, compiler):
    backend = hal.get_backend("cpu")
    attention, qkv = build(backend, spec), backend.build(hal.QKVSpec(spec, 18, projected=True))
    x, batch = torch.randn(3, 18), hal.Batch.create([3], [3], [[1]], 4)

    def step(x, cache):
        q = qkv(x, cache, batch)
        cache.write(q, 2 * q, batch.slots - 4)
        return attention(q, cache, batch), *cache.read(batch.slots - 4)

    torch._dynamo.reset()
    got = torch.compile(step, backend=compiler, fullgraph=True)(x, attention.new_cache(2))
    torch.testing.assert_close(got, step(x, attention.new_cache(2)), rtol=0, atol=0)


@pytest.mark.parametrize("kernel", [AttentionKernel, QKVKernel])
def test_a_released_kernel_does_not_claim_it(kernel):
    spec = FP8.replace(cache_layout="stacked")
    spec = spec if kernel is AttentionKernel else hal.QKVSpec(spec, 8)
    claims = kernel.declare("old", all_options(type(spec))).claims
    assert claims.objections(spec) == ["cache_dtype is fp8; supported: None"]


CODES, ROW_SCALES = torch.zeros(2, 1, 4, 2, 3, dtype=torch.int8), torch.ones(2, 1, 4, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PORTABLE.build(SPEC, k_scale=2.0), "got k_scale, which this spec does not ask for"),
        (lambda: PORTABLE.build(INT8, v_scale=2.0), "got v_scale, which this spec does not ask for"),
        (lambda: PORTABLE.build(FP8, k_scale=0.0), "k_scale holds 0.0; expected positive"),
        (lambda: PORTABLE.build(FP8, v_scale=torch.tensor([1, math.nan])), "v_scale holds nan"),
        (lambda: PORTABLE.build(FP8, k_scale=torch.ones(3)), r"k_scale has shape \[3\]; expected \[2\]"),
        (lambda: PORTABLE.build(INT8).wrap_cache(*CODES), "k_scale is NoneType; expected a tensor of shape"),
        (lambda: PORTABLE.build(FP8).wrap_cache(*CODES), "as cache_dtype is fp8"),
        (lambda: PORTABLE.build(FP8).wrap_cache(*CODES.byte(), *torch.ones(2, 2)), "give k_scale and v_scale to build"),
        (lambda: PORTABLE.build(SPEC).wrap_cache(*CODES.float(), *ROW_SCALES), "only an 8-bit cache has scales"),
        (lambda: hal.KVCache(*CODES.byte(), dtype=torch.float32), "k_scale is NoneType"),
        (lambda: hal.KVCache(*CODES, *ROW_SCALES), "dtype is None; expected that of the keys that are written"),
        (lambda: hal.KVCache(*CODES, *torch.ones(2, 1, 1, 1).expand(2, 1, 4, 2)), "its elements overlap"),
        (
            lambda: PORTABLE.build(SPEC)(torch.ones(1, 2, 3), PORTABLE.build(INT8).new_cache(1), None),
            "cache has cache_dtype int8; expected None",
        ),
    ],
)
def test_scales_that_would_not_be_applied_are_refused(call, message):
    with pytest.raises(hal.InvalidInput, match=message):
        call()
