"""Inputs aimed at this backend's own design: its sort, chunks, splits, integer ranges and numerical shortcuts."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hal
from hal import testing
from hal.vendor import Tape
from hal_backends.cuda._cache import Cache
from hal_backends.cuda._gpu import Recorder
from hal_backends.cuda._interpreter import InterpretedGpu
from hal_backends.cuda._kernels import attention, experts
from hal_backends.cuda._kernels.quantize import quantize
from hal_backends.cuda._kernels.sort import sort_pairs
from hal_backends.cuda._tiles import H100

GPU = InterpretedGpu(torch.device("cpu"), H100)
F32 = torch.float32


def build(backend, spec, **changes):
    return backend.build(spec, **testing.sample_weights(spec) | changes)


def randn(*shape, dtype=F32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def launches(call):
    with hal.vendor.Tape() as tape:
        call()
    return [step.name for step in tape.steps if step.is_launch]


@settings(max_examples=12)
@given(pairs=st.integers(1, 600), count=st.integers(1, 140), rows=st.sampled_from([16, 128]), skew=st.booleans())
@example(pairs=1300, count=7, rows=64, skew=False)  # counted by a launch of its own
@example(pairs=1100, count=2100, rows=16, skew=False)  # whose counts take several steps to add up
def test_the_sort_is_stable_and_its_tiles_cover_it(pairs, count, rows, skew):
    ids = torch.randint(-1, 2 if skew else count + 1, (pairs,), generator=torch.Generator().manual_seed(pairs))
    ids[0] += 2**32  # valid only if narrowed too early
    order, tiles, used = sort_pairs(GPU, ids, None, count, count, rows)
    expected = []
    for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():
        expected += [(expert, piece.tolist()) for piece in (ids == expert).nonzero()[:, 0].split(rows)]
    assert [
        (expert, order[start : start + size].tolist()) for expert, start, size, _ in tiles[:used].tolist()
    ] == expected


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (1, ["row_products", "route", "gemm", "project_and_combine"]),
        (5, ["route", "place", "gemm", "gemm", "combine"]),
    ],
)
def test_the_launches_of_a_layer(interpreted, tokens, expected):
    spec = hal.MoESpec(hal.RouterSpec(4, 2), hal.ExpertsSpec(4, 2, 16, 16, "bfloat16"))
    op, x = build(interpreted, spec), randn(tokens, 16, dtype=torch.bfloat16)
    assert launches(lambda: op(x)) == expected


def test_chunks_change_nothing(interpreted, monkeypatch):
    spec = hal.MoESpec(hal.RouterSpec(2, 1), hal.ExpertsSpec(2, 1, 16, 16, F32), shared=16)
    op, x = build(interpreted, spec), randn(33, 16)
    whole = op(x)
    monkeypatch.setattr(experts, "SCRATCH_BYTES", 1)
    assert launches(lambda: op(x)).count("place") == 2  # and the last token on the path that does not sort
    torch.testing.assert_close(op(x), whole)


@pytest.mark.parametrize("quant", [None, "w8a8"])
def test_scratch_is_bounded(quant):
    def matrices(*shape):
        weight = torch.empty(shape, dtype=torch.int8 if quant else torch.bfloat16, device="meta")
        tensors = {"w": weight, "w_scale": weight[..., 0], "w_smooth": weight[:, 0]}
        return hal.vendor.Matrix.find(tensors, "w", quant and hal.QuantSpec(quant))

    class Counting(Recorder):
        def empty(self, *shape, dtype):
            sizes.append(math.prod(shape) * dtype.itemsize)
            return torch.empty(shape, dtype=dtype, device="meta")

    layer = experts.Experts(matrices(256, 4096, 7168), matrices(256, 7168, 2048), experts.Activation("silu", True), 256)
    sizes, gpu, x = [], Counting(GPU), torch.empty(10**6, 7168, dtype=torch.bfloat16, device="meta")
    experts.run_experts(gpu, x, x[:, :8].float(), x[:, :8].int(), layer)
    chunks = sum(launch.kernel.fn.__name__ == "_combine" for launch in gpu.launches)
    assert experts.SCRATCH_BYTES / 2 < (sum(sizes) - x.nbytes) / chunks <= experts.SCRATCH_BYTES


def test_rows_round_to_even_and_keep_their_nan():
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, -127], [0] * 7, [1e-44] * 7, [1, math.nan, 0, 0, 0, 0, 0]])
    values, scales = quantize(GPU, x, None)
    assert values[:3].tolist() == [[127, 0, 2, 2, 0, -2, -127], [0] * 7, [0] * 7]
    assert scales.tolist() == [1, 0, 0, math.inf]


@pytest.mark.slow
def test_the_longest_int8_sum_does_not_overflow(interpreted):
    size = 131072
    spec = hal.LinearSpec(size, 1, F32, quant="w8a8")
    op = interpreted.build(spec, weight=torch.full((1, size), -128, dtype=torch.int8), weight_scale=torch.ones(1))
    assert op(torch.full((1, size), -127.0)).item() == 128 * 127 * size
    assert not interpreted.supports(spec.replace(in_features=size + 1))


def far_apart(*shape, dtype=torch.float16):
    """Three slices of which the last lies past 2^31 elements. Only the pages that are touched take memory."""
    strides = (2**30 + 16, *torch.empty(shape).stride())
    return torch.empty_strided((3, *shape), strides, dtype=dtype).copy_(randn(3, *shape) / 4)


@pytest.mark.parametrize(
    ("spec", "tokens", "is_described"),
    [
        (hal.ExpertsSpec(2, 1, 72, 136, "bfloat16", has_bias=True), 140, True),
        (hal.LinearSpec(144, 40, "float16", quant="w8a8"), 70, True),
        (hal.LinearSpec(20, 40, "float16", quant="w8a8"), 70, False),
    ],
    ids=["gated", "int8", "unaligned"],
)
def test_large_tiles_take_aligned_weights_by_tma(interpreted, reference, spec, tokens, is_described):
    gpu = InterpretedGpu(GPU.device, H100._replace(multiprocessors=1))
    execute, described = gpu.execute, set()
    gpu.execute = lambda *args, **named: (described.add(bool(named.get("described"))), execute(*args, **named))
    interpreted._plugin.gpu = lambda target: gpu
    found, expected = (testing.run_sample(build(backend, spec), tokens) for backend in (interpreted, reference))
    assert testing.compare_samples(spec, found, expected) is None
    assert any(described) == is_described


def test_offsets_past_32_bits(interpreted, reference):
    dtype, x, w13 = torch.float16, far_apart(16), far_apart(32, 16)
    paged = hal.AttentionSpec(1, 1, 16, dtype, block_size=4, cache_layout="strided")
    results = []
    for backend in interpreted, reference:
        layer = build(backend, hal.ExpertsSpec(3, 1, 16, 16, dtype), w13=w13)
        routing = torch.ones(3, 1), torch.tensor([[2], [1], [2]])
        found = [layer(x, *routing), layer(x[:1], routing[0][:1], routing[1][:1])]
        found += [
            build(backend, hal.NormSpec(16, dtype))(x),
            build(backend, hal.RouterSpec(16, 1, renormalize=False))(x)[0],
        ]
        cache, batch = hal.KVCache(*far_apart(2, 4, 1, 16).unbind(1)), hal.Batch.create([3], [6], [[1, 2]], 4)
        q = build(backend, hal.QKVSpec(paged, 48, projected=True))(far_apart(48), cache, batch)
        found += [q, build(backend, paged)(x[:, None], cache, batch)]
        results.append(torch.cat([tensor.flatten().float() for tensor in found]))
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("programs", "steps", "expected"), [(4, 512, (64, 64)), (64, 32, (6, 6)), (1024, 512, (1, 4))])
def test_decode_fills_one_wave(programs, steps, expected):
    assert attention.count_splits(programs, steps, 132) == expected


@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_a_long_sequence_is_split_beside_short_ones(reference, multiprocessors):
    spec = hal.AttentionSpec(2, 1, 16, torch.float16, has_sinks=True)
    op, lengths = build(reference, spec), [2100, 1, 130]
    cache, q = hal.KVCache(*randn(2, 140, 16, 1, 16, dtype=spec.dtype)), randn(3, 2, 16, dtype=spec.dtype)
    batch = hal.Batch.create([1] * 3, lengths, [range(139, -1, -1)] * 3, 16)
    gpu = InterpretedGpu(GPU.device, H100._replace(multiprocessors=multiprocessors))
    arguments = q, Cache(cache.k, cache.v), None, batch.kv_lens, batch.block_table
    out = attention.attend(gpu, *arguments, max_query_len=1, max_kv_len=2100, scale=0.25, sinks=op.weights()["sinks"])
    torch.testing.assert_close(out, op(q, cache, batch), atol=1e-3, rtol=1e-3)


def test_short_queries_beside_a_prompt_have_their_keys_split(interpreted, reference):
    spec = hal.AttentionSpec(4, 1, 16, torch.float16, has_sinks=True, returns_lse=True)
    cache, q = hal.KVCache(*randn(2, 40, 16, 1, 16, dtype=spec.dtype)), randn(26, 4, 16, dtype=spec.dtype)
    tables = [[*range(first, 40), *range(first)] for first in (0, 7, 20)]
    batch = hal.Batch.create([1, 20, 5], [600, 30, 300], tables, 16)
    op = build(interpreted, spec)
    with Tape() as tape:
        found = op(q, cache, batch)
    launches = [(step.kwargs.get("KIND"), step.kwargs.get("IN_PARTS")) for step in tape.steps]
    assert [launch for launch in launches if launch[0]] == [("short", True), ("long", False)]
    torch.testing.assert_close(found, build(reference, spec)(q, cache, batch), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("decode", [False, True])
def test_an_engines_bad_indices_touch_no_other_memory(interpreted, decode, monkeypatch):
    """On a GPU, `from_tensors` cannot check values without a sync. The interpreter raises at any stray access."""
    monkeypatch.setattr(hal.Batch, "_check_lengths", lambda batch: None)
    wrong = torch.tensor([-7, 2**31 - 1])
    batch = hal.Batch.from_tensors(
        query_start=torch.tensor([0, 1, 99]),
        kv_lens=wrong,
        block_table=wrong.repeat(2, 1),
        slots=wrong,
        positions=wrong,
        state_slots=wrong,
        block_size=16,
        decode_only=decode,
    )
    spec = hal.AttentionSpec(1, 1, 16, F32)
    attend, rule = interpreted.build(spec), build(interpreted, hal.DeltaNetSpec(1, 1, 16, 16, F32))
    cache, state = attend.new_cache(2), rule.new_state(2)
    q = interpreted.build(hal.QKVSpec(spec, 48, rope=hal.RopeSpec(), projected=True))(randn(2, 48), cache, batch)
    attend(q, cache, batch)
    rule(randn(2, 48), randn(2, 1), randn(2, 1), state, batch)
    assert not any(tensor.any() for tensor in (cache.k, cache.v, state.conv, state.recurrent))

    latent = hal.LatentAttentionSpec(1, 16, 0, F32)
    rows, keys = (interpreted.build(each).new_cache(2) for each in (latent, hal.IndexerSpec(1, 16, 3, F32)))
    front = build(interpreted, hal.LatentQKVSpec(latent, 16, projected=True))
    q = front(randn(2, 16), rows, batch, kv=randn(2, 16))
    indices = interpreted.build(hal.IndexerSpec(1, 16, 3, F32))(q, None, keys, batch)
    interpreted.build(latent)(q, rows, batch)
    interpreted.build(latent.replace(top_k=3))(q, rows, batch, indices=indices + 2**30)
    pooling = build(interpreted, hal.PoolingSpec(16, 1, F32))
    tails = pooling.new_state(2)
    pooling(q[:, 0], q[:, 0], tails, batch)
    assert not rows.latent.any() and not tails.tail.any()


def test_more_sequences_than_one_search_step(interpreted, reference):
    lengths = [0] * 256 + [2]
    batch, spec = hal.Batch.create(lengths, lengths, [[0]] * 257, 16), hal.AttentionSpec(1, 1, 16, F32)
    cache, q = hal.KVCache(*randn(2, 1, 16, 1, 16)), randn(2, 1, 16)
    torch.testing.assert_close(*(backend.build(spec)(q, cache, batch) for backend in (interpreted, reference)))


def test_angles_are_exact_at_any_position(interpreted):
    paged, rope = hal.AttentionSpec(1, 1, 64, F32), hal.RopeSpec(theta=50)
    positions = [0, 1, 11, 262143, 2**31 + 5]
    batch = hal.Batch.create([5], [5], [[0]], 16, positions=positions)
    op, x = interpreted.build(hal.QKVSpec(paged, 1, rope=rope, projected=True)), torch.zeros(5, 192)
    x[:, :32] = 1
    angles = torch.tensor(positions).double()[:, None] * rope.frequencies(64)
    q = op(x, interpreted.build(paged).new_cache(1), batch)
    torch.testing.assert_close(q[:, 0].double(), torch.cat([angles.cos(), angles.sin()], 1), atol=5e-7, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "first_a", "chip"), [(torch.bfloat16, -9, "h100"), (torch.float16, -9, "a100"), (F32, 1e9, "h100")]
)
def test_chunks_of_like_keys_and_extreme_decay(reference, dtype, first_a, chip):
    """Equal keys with beta near 1 are the worst case for the inverse, and one huge decay for the running total."""
    spec, batch = hal.DeltaNetSpec(1, 1, 16, 16, dtype, conv_size=1), hal.Batch.create([70], [70], state_slots=[0])
    qkv, a, b = randn(70, 48, dtype=dtype), randn(70, 1) - 6, torch.full((70, 1), 6.0)
    qkv[:, :32], a[1] = qkv[0, 16:32].repeat(2), first_a
    backends = hal.get_backend("cuda", emulate={"chip": chip}), reference
    found, expected = (
        op(qkv, a, b, op.new_state(1), batch).double() for op in (build(each, spec) for each in backends)
    )
    # An output sums 64 rounded updates that nearly cancel, so it is off by some sqrt(64) roundings.
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-5)
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1).mean()).max() < tolerance


@pytest.fixture
def tf32_allowed():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float16, F32])
def test_float32_logits_are_not_rounded(interpreted, tf32_allowed, tokens, weight_dtype):
    """Even where the process has allowed cuBLAS to use TF32. The second expert wins by 2^-13."""
    spec = hal.MoESpec(hal.RouterSpec(2, 1), hal.ExpertsSpec(2, 1, 16, 16, "bfloat16"), router_dtype=F32)
    weight = torch.zeros(2, 16)
    weight[:, 0] = 1
    weight[1, 0 if weight_dtype == F32 else 1] += 2**-13
    op, x = build(interpreted, spec, router_weight=weight.to(weight_dtype)), torch.ones(tokens, 16).bfloat16()
    assert torch.equal(op(x), op(x, routing=(torch.ones(tokens, 1), torch.ones(tokens, 1, dtype=torch.int32))))
    assert launches(lambda: op(x))[0] == ("row_products" if tokens == 2 else "gemm")
