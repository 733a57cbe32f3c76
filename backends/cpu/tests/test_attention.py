"""Attention and the KV store against the reference, on every build of the kernels."""

import math
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.testing import sample_weights
from hal.vendor import Tape
from hal_backends.cpu import _native

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CODES = {"fp8": torch.uint8, "int8": torch.int8}
BFLOAT16_DOT_BUILDS = {"avx512_bf16", "neon_bf16", "lanes16_dots"}

# Orders of (block, token, head, dim) in memory, for K and for V.
LAYOUTS = {
    "key_transposed": ((0, 2, 3, 1), (0, 2, 1, 3)),
    "token_major": ((0, 1, 2, 3), (0, 1, 2, 3)),
    "head_major": ((0, 2, 1, 3), (0, 2, 1, 3)),
    "both_transposed": ((0, 2, 3, 1), (0, 2, 3, 1)),
    "heads_innermost": ((3, 1, 0, 2), (1, 0, 3, 2)),
}


def pool(shape, order, dtype, gap=0):
    """NaN everywhere, with `gap` unused elements after each innermost row."""
    sizes = [shape[axis] for axis in order]
    memory = torch.full([*sizes[:-1], sizes[-1] + gap], math.nan if dtype.is_floating_point else 0x7F, dtype=dtype)[
        ..., : sizes[-1]
    ]
    return memory.permute([order.index(axis) for axis in range(4)])


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def paged(op, queries, keys, layout="key_transposed", gap=0, pad_to=None, k=None, v=None):
    """A cache whose blocks are shuffled and whose unused slots hold NaN, and the batch for it."""
    spec, size = op.spec, op.spec.block_size
    counts = [-(-length // size) for length in keys]
    free = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(1)).tolist()
    shape = (len(free), size, spec.num_kv_heads, spec.head_dim)
    tables = [[free.pop() for _ in range(count)] for count in counts]
    shapes, stored = (shape, (*shape[:3], spec.value_size)), CODES.get(spec.cache_dtype, spec.dtype)
    pools = [pool(each, order, stored, gap) for each, order in zip(shapes, LAYOUTS[layout], strict=True)]
    if spec.cache_dtype == "int8":
        pools += [pool((*shape[:3], 1), order, torch.float32, gap)[..., 0] for order in LAYOUTS[layout]]
    cache = op.wrap_cache(*pools)
    k, v = (
        randn(sum(keys), *shapes[seed - 2][2:], dtype=spec.dtype, seed=seed) if given is None else given
        for seed, given in ((2, k), (3, v))
    )
    cache.write(k, v, hal.Batch.create(keys, keys, tables, size).slots)
    return cache, hal.Batch.create(queries, keys, tables, size, pad_to=pad_to)


def build(backend, heads=4, kv_heads=2, head_dim=16, dtype=torch.float32, block_size=32, **options):
    spec = hal.AttentionSpec(
        num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, dtype=dtype, block_size=block_size, **options
    )
    return backend.build(spec, **sample_weights(spec))


def assert_matches(reference, op, q, cache, batch, **keywords):
    """The result is rounded, so it may be one step of its dtype away. A bfloat16 dot product rounds each weight too."""
    exact = reference.build(op.spec, **op.weights())
    out, expected = op(q, cache, batch, **keywords), exact(q, cache, batch, **keywords)
    if op.spec.returns_lse:
        (out, lse), (expected, expected_lse) = out, expected
        torch.testing.assert_close(lse, expected_lse, atol=2**-8 if q.dtype == torch.bfloat16 else 1e-5, rtol=1e-6)
        exact = reference.build(op.spec.replace(returns_lse=False), **op.weights())
    if q.dtype == torch.bfloat16 and not op.spec.cache_dtype and _native.library().isa in BFLOAT16_DOT_BUILDS:
        # A weight that is off by a share e moves the result by at most e * weight * |value - result|.
        sizes = exact(q, exact.wrap_cache(cache.k, cache.v.abs()), batch, **keywords).float() + expected.abs()
        error = out.float() - expected
        out_of_reach = error - error.clamp(-(2**-8) * sizes, 2**-8 * sizes)
        found, expected = expected + out_of_reach, expected.float()
    else:
        found = out
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=torch.finfo(q.dtype).eps + 1e-5)
    return out


def unchecked(batch, **changes):
    fields = ("query_start", "kv_lens", "block_table", "slots", "positions")
    tensors = {name: getattr(batch, name) for name in fields} | {k: torch.tensor(v) for k, v in changes.items()}
    return hal.Batch.from_tensors(**tensors, block_size=batch.block_size)


@st.composite
def options(draw):
    kv_heads, causal = draw(st.integers(1, 2)), draw(st.sampled_from([True, True, False]))
    return {
        "heads": kv_heads * draw(st.integers(1, 9)),
        "kv_heads": kv_heads,
        "head_dim": draw(st.sampled_from([16, 32, 64, 80]) | st.integers(1, 40)),
        "dtype": draw(st.sampled_from(DTYPES)),
        "block_size": draw(st.sampled_from([32, 16, 48, 256]) | st.integers(1, 20)),
        "scale": draw(st.sampled_from([None, 0.3])),
        "causal": causal,
        "window": draw(st.none() | st.integers(1, 150)) if causal else None,
        "softcap": draw(st.sampled_from([None, 1.5, 50.0])),
        "has_sinks": draw(st.booleans()),
        "cache_dtype": draw(st.sampled_from([None, None, "fp8", "int8"])),
    }


sequences = st.tuples(st.integers(0, 2) | st.integers(0, 30), st.integers(0, 40) | st.sampled_from([120, 127, 500]))


@settings(max_examples=40)
@given(options(), st.lists(sequences, min_size=1, max_size=3), st.sampled_from(list(LAYOUTS)), st.sampled_from([0, 3]))
def test_any_batch_matches_the_reference(cpu, reference, set_threads, options, lengths, layout, gap):
    set_threads(1)
    op = build(cpu, **options)
    queries, keys = [new for new, _ in lengths], [new + old for new, old in lengths]
    cache, batch = paged(op, queries, keys, layout, gap, pad_to=sum(queries) + 2)
    q = randn(batch.num_tokens, op.spec.head_dim + gap, op.spec.num_heads, dtype=op.spec.dtype)[:, gap:].mT
    q[sum(queries) :] = math.nan
    out = assert_matches(reference, op, q, cache, batch)
    set_threads(2)
    assert torch.equal(op(q, cache, batch), out)


@st.composite
def later_options(draw):
    chosen = draw(options()) | {"value_dim": draw(st.none() | st.sampled_from([32, 64]) | st.integers(1, 70))}
    chosen |= {"returns_lse": draw(st.booleans()), "top_k": draw(st.none() | st.integers(1, 200))}
    if chosen["causal"]:
        chosen["chunk"] = draw(st.none() | st.integers(1, 150))
    if chosen["top_k"]:
        chosen["index_span"] = draw(st.sampled_from([1, 3, 4, 32, 96, 2**30]))
        chosen["heads"] *= draw(st.sampled_from([1, 1, 7]))
    return chosen


@settings(max_examples=40)
@given(later_options(), st.lists(sequences, min_size=1, max_size=3), st.sampled_from(list(LAYOUTS)))
def test_later_options_match_the_reference(cpu, reference, set_threads, options, lengths, layout):
    set_threads(1)
    op = build(cpu, **options)
    spec, queries, keys = op.spec, [new for new, _ in lengths], [new + old for new, old in lengths]
    cache, batch = paged(op, queries, keys, layout, pad_to=sum(queries) + 2)
    q, chosen = randn(batch.num_tokens, spec.num_heads, spec.head_dim, dtype=spec.dtype), {}
    if spec.top_k:  # some lie outside the sequence, on either side
        count = max(spec.top_k, max(keys) // spec.index_span) + 3
        chosen["indices"] = randn(len(q), spec.num_kv_heads, count).topk(spec.top_k).indices.int() - 2
    out = assert_matches(reference, op, q, cache, batch, **chosen)
    set_threads(2)
    again = op(q, cache, batch, **chosen)
    assert torch.equal(again[0] if spec.returns_lse else again, out)


@pytest.mark.parametrize("dtype", DTYPES)
def test_merge_matches_the_reference(cpu, reference, dtype):
    spec = hal.MergeSpec(3, 21, dtype)
    outs, lses = randn(2, 9, 3, 21, dtype=dtype), 30 * randn(2, 9, 3, seed=1)
    lses[0, ::2] = lses[1, ::3] = -math.inf
    outs[0, ::2] = outs[1, ::3] = math.nan
    torch.testing.assert_close(*(each.build(spec)(outs[0], lses[0], outs[1], lses[1]) for each in (cpu, reference)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(8, 1, 128), (4, 2, 64), (1, 1, 256), (3, 1, 96), (71, 1, 8), (200, 1, 4)]
)
@pytest.mark.parametrize("layout", ["key_transposed", "token_major"])
def test_head_shapes(cpu, reference, heads, kv_heads, head_dim, layout):
    op = build(cpu, heads, kv_heads, head_dim, torch.bfloat16)
    cache, batch = paged(op, [1, 5], [161, 9], layout)
    assert_matches(reference, op, randn(6, heads, 2 * head_dim, dtype=torch.bfloat16)[..., :head_dim], cache, batch)


@pytest.mark.parametrize(("window", "dtype"), [(None, torch.float32), (600, torch.float32), (333, torch.bfloat16)])
def test_a_row_has_the_same_bits_however_it_is_computed(cpu, reference, set_threads, window, dtype):
    """Prefill, chunks, decode, split-KV, another layout and another block size."""
    length, last = 1100, 110
    op, other = (build(cpu, 2, 1, 32, dtype, size, window=window, has_sinks=True) for size in (32, 7))
    q = randn(last, 2, 32, dtype=dtype) * 2
    set_threads(1)
    cache, batch = paged(op, [last], [length])
    whole = assert_matches(reference, op, q, cache, batch)
    assert torch.equal(other(q, *paged(other, [last], [length], "token_major")), whole)
    set_threads(3)
    table = batch.block_table.tolist()
    for first, count in [(0, last), (109, 1), (33, 1), (34, 1), (30, 9), (0, 40)]:
        end = length - last + first + count
        mixed = hal.Batch.create([count, 1], [end, 3], table * 2, 32)
        assert torch.equal(op(torch.cat([q[first : first + count], q[:1]]), cache, mixed)[:-1], whole[first:][:count])


def test_long_sequences_are_split_by_parts_or_tiles_to_the_same_bits(cpu, reference, set_threads):
    op, q = build(cpu, 1, 1, 4), randn(1, 1, 4)
    cache, batch = paged(op, [1], [17_000])
    set_threads(1)
    whole = assert_matches(reference, op, q, cache, batch)
    for threads in (2, 3):
        set_threads(threads)
        assert torch.equal(op(q, cache, batch), whole)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["key_transposed", "token_major"])
@pytest.mark.parametrize(("kv_heads", "keys"), [(4, 2048), (8, 2048), (4, 5000), (4, 20_000)])
def test_one_token_keeps_many_threads_busy(count_tasks, kv_heads, keys, layout):
    """Tasks do not depend on the head size, which is small here to save time."""
    op, q = build(hal.get_backend("cpu", strict=True), 32, kv_heads, 2), randn(1, 32, 2)
    cache, batch = paged(op, [1], [keys], layout)
    results = []
    for threads in (32, 48, 64, 96, 128):
        sharing = count_tasks(threads, lambda: results.append(op(q, cache, batch)))
        assert (sharing.barriers, sharing.alone) == (2, [])
        assert len(sharing.shared[1]) == 32
        assert sharing.efficiency > (0.9 if keys == 2048 and threads in (32, 64, 128) else 0.6)
        assert torch.equal(results[0], results[-1])


@pytest.mark.parametrize("block_size", [16, 5])
def test_reading_all_heads_together_changes_no_bit(cpu, set_threads, block_size):
    """A token-major cache is read that way, whole or split, when the threads have enough keys to share."""
    op, q = build(cpu, 6, 3, block_size=block_size, dtype=torch.bfloat16), randn(3, 6, 16, dtype=torch.bfloat16)
    for threads in (1, 2):
        set_threads(threads)
        results = [op(q, *paged(op, [2, 1], [1200, 30], layout)) for layout in ("token_major", "key_transposed")]
        assert torch.equal(*results)


@pytest.mark.parametrize(
    ("options", "queries", "values", "expected"),
    [
        ({}, 1, [7.0], [7.0]),
        ({}, 2, [0.0, 1, 2, 3, 4], [1.5, 2.0]),
        ({"causal": False}, 2, [0.0, 1, 2, 3, 4], [2.0, 2.0]),
        ({"window": 2}, 1, [math.nan, 1, 2], [1.5]),
        ({"dtype": torch.float16}, 1, [30000.0] * 256, [30000.0]),
    ],
)
def test_equal_scores_average_the_visible_values(cpu, options, queries, values, expected):
    op = build(cpu, 1, 1, **options)
    v = torch.tensor(values, dtype=op.spec.dtype)[:, None, None].expand(-1, 1, 16)
    out = op(v.new_zeros(queries, 1, 16), *paged(op, [queries], [len(values)], v=v))
    assert out.tolist() == [[[value] * 16] for value in expected]


@pytest.mark.parametrize("sink", [-math.inf, -1e4, 1e4])
def test_scores_far_apart_neither_overflow_nor_vanish(cpu, reference, set_threads, sink):
    set_threads(2)
    spec = hal.AttentionSpec(num_heads=2, num_kv_heads=1, head_dim=16, dtype="float32", scale=1.0, has_sinks=True)
    op = cpu.build(spec, sinks=torch.full((2,), sink))
    k = torch.arange(1, 1101.0)[:, None, None].expand(-1, 1, 16)
    q = torch.tensor([[[20.0], [-20.0]]]).expand(1, 2, 16)
    assert_matches(reference, op, q, *paged(op, [1], [1100], k=k))


def test_a_nan_stays_in_its_own_row(cpu):
    op = build(cpu)
    cache, batch = paged(op, [20, 1], [20, 9])
    q = randn(21, 4, 16)
    q[3, 1, 0] = math.nan
    assert op(q, cache, batch).isnan().any(-1).nonzero().tolist() == [[3, 1]]


@pytest.mark.parametrize(("heads", "window"), [(1, None), (1, 3), (4, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_reaches_only_the_queries_that_see_it(cpu, heads, window, dtype):
    """In a key or a value, and in either half of a pair of keys."""
    op, q = build(cpu, heads, 1, 32, dtype, window=window), randn(20, heads, 32, dtype=dtype)
    for name, key in [("v", 8), ("v", 9), ("k", 9)]:
        spoiled = randn(20, 1, 32, dtype=dtype).index_fill(0, torch.tensor(key), math.nan)
        out = op(q, *paged(op, [20], [20], **{name: spoiled}))
        assert out.flatten(1).isnan().any(1).nonzero()[:, 0].tolist() == list(range(key, 20)[:window])


def test_bfloat16_weights_sum_to_one(cpu):
    """Each of these weights rounds down by nearly half a step, which equal values would show."""
    op = build(cpu, 1, 1, dtype=torch.bfloat16, scale=-math.log(0.5019))
    k = torch.zeros(128, 1, 16, dtype=torch.bfloat16)
    k[0, 0, 0] = 1
    v = torch.full_like(k, 255.0)
    assert torch.equal(op(k[:1], *paged(op, [1], [128], k=k, v=v)), v[:1])


def test_bfloat16_queries_are_not_rounded_after_scaling(cpu):
    """Both scores are exactly 0, from large terms that cancel."""
    op, q = build(cpu, 1, 1, dtype=torch.bfloat16, scale=0.3), torch.zeros(1, 1, 16, dtype=torch.bfloat16)
    k = torch.zeros(2, 1, 16, dtype=torch.bfloat16)
    q[0, 0, :2], k[0, 0, :2] = torch.tensor([3.0, 7.0]), torch.tensor([448.0, -192.0])
    v = torch.tensor([0.0, 2.0], dtype=torch.bfloat16)[:, None, None].expand(-1, 1, 16)
    assert op(q, *paged(op, [1], [2], k=k, v=v)).tolist() == [[[1.0] * 16]]


def test_blocks_that_no_query_sees_may_be_freed(cpu):
    op = build(cpu, window=10, block_size=16)
    cache, batch = paged(op, [20], [70])
    q, table = randn(20, 4, 16), batch.block_table[0].tolist()
    freed = unchecked(batch, block_table=[[-1, 2**31 - 1, *table[2:], -1]])
    assert torch.equal(op(q, cache, freed), op(q, cache, batch))


def test_rows_of_no_sequence_are_zero(cpu):
    op = build(cpu)
    cache, batch = paged(op, [2, 2], [5, 5])
    out = op(randn(4, 4, 16), cache, unchecked(batch, query_start=[1, 2, 3], kv_lens=[5, 0]))
    assert out.flatten(1).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_start": [-1, 2, 3]}, r"query_start\[0\] is -1; expected 0 to 3"),
        ({"query_start": [0, 2, 1]}, r"query_start\[2\] is 1; expected 2 to 3"),
        ({"query_start": [0, 2, 4]}, r"query_start\[2\] is 4"),
        ({"kv_lens": [1, 40]}, r"kv_lens\[0\] is 1; expected at least the 2 new tokens"),
        ({"kv_lens": [2, -(2**31)]}, r"kv_lens\[1\] is -2147483648"),
        ({"kv_lens": [2, 65]}, r"too short: it has 2 blocks of 32, and kv_lens\[1\] is 65"),
        ({"kv_lens": [2, 2**31 - 1]}, "too short"),
        ({"block_table": [[0, 0], [1, 4]]}, r"block_table\[1, 1\] is 4, which is out of range; expected 0 to 3"),
        ({"block_table": [[-1, 0], [1, 2]]}, r"block_table\[0, 0\] is -1"),
    ],
)
def test_a_bad_batch_is_refused_by_name(cpu, reference, changes, message):
    op = build(cpu)
    cache, batch = paged(op, [2, 1], [2, 40])
    q = randn(3, 4, 16)
    with pytest.raises(hal.InvalidInput, match=message):
        op(q, cache, unchecked(batch, **changes))
    assert_matches(reference, op, q, cache, batch)


int32s = st.integers(0, 4) | st.integers(-2, 70) | st.sampled_from([2**31 - 1, -(2**31)])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 8), int32s), min_size=1, max_size=2), st.sampled_from([None, 3]))
def test_a_damaged_batch_is_refused_or_computed(cpu, damage, window):
    op = build(cpu, window=window)
    cache = op.wrap_cache(*(randn(3, 32, 2, 16, seed=seed) for seed in range(2)))
    values = [0, 3, 4, 9, 40, 0, 0, 1, 2]
    for place, value in damage:
        values[place] = value
    batch = hal.Batch.create([3, 1], [9, 40], [[0], [1, 2]], 32)
    batch = unchecked(batch, query_start=values[:3], kv_lens=values[3:5], block_table=[values[5:7], values[7:]])
    try:
        out = op(randn(4, 4, 16), cache, batch)
    except hal.InvalidInput:
        return
    assert out.abs().max() <= cache.v.abs().max()


@pytest.mark.parametrize("layout", list(LAYOUTS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_store_changes_its_slots_and_nothing_else(cpu, layout, dtype):
    op = build(cpu, head_dim=5, dtype=dtype, block_size=4)
    cache = op.wrap_cache(*(pool((3, 4, 2, 5), order, dtype, gap=1) for order in LAYOUTS[layout]))
    k, v = randn(4, 2, 10, dtype=dtype)[..., :5], randn(4, 5, 2, dtype=dtype, seed=1).mT
    cache.write(k, v, torch.tensor([6, -1, 0, 6]))
    for stored, rows in ((cache.k, k), (cache.v, v)):
        assert torch.equal(stored[0, 0], rows[2])
        assert torch.equal(stored[1, 2], rows[3])
        assert (~stored._base.isnan()).sum() == 2 * rows[0].numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_runs_of_slots_are_stored_bit_for_bit(cpu, dtype):
    op = build(cpu, head_dim=32, dtype=dtype, block_size=40)
    cache = op.wrap_cache(*(pool((6, 40, 2, 32), order, dtype, gap=3) for order in LAYOUTS["both_transposed"]))
    # Across a block's end, with a hole, falling, and up to the pool's last slot.
    slots = torch.tensor([*range(3, 75), *range(80, 87), -1, *range(88, 120), *range(160, 120, -1), *range(208, 240)])
    bits = torch.randint(256, (2, len(slots), 2, 32 * dtype.itemsize), generator=torch.Generator().manual_seed(0))
    k, v = bits.to(torch.uint8).view(dtype)
    expected = [x.flatten(0, 1).index_put((slots[slots >= 0],), y[slots >= 0]) for x, y in ((cache.k, k), (cache.v, v))]
    cache.write(k, v, slots)
    for stored, rows in zip((cache.k, cache.v), expected, strict=True):
        assert torch.equal(stored.flatten(0, 1).view(torch.uint8), rows.contiguous().view(torch.uint8))
        assert stored._base[..., 40:].isnan().all()


def test_a_replay_reads_the_batch_afresh_and_checks_it(cpu):
    op = build(cpu)
    cache, batch = paged(op, [2, 1], [20, 40])
    q, k, slots = randn(3, 4, 16), randn(3, 2, 16), batch.slots.clone()
    with Tape() as tape:
        cache.write(k, k, slots)
        out = op(q, cache, batch)
    batch.query_start[1], batch.kv_lens[1] = 1, 7
    tape.replay()
    assert torch.equal(out, op(q, cache, unchecked(batch)))
    before = cache.v.clone()
    k += 1
    slots[2] = 128
    with pytest.raises(hal.InvalidInput, match=r"slots\[2\] is 128, which is out of range; expected 0 to 127"):
        tape.replay()
    torch.testing.assert_close(cache.v, before, rtol=0, atol=0, equal_nan=True)


def test_a_freed_cache_is_refused(cpu):
    op = build(cpu)
    cache, batch = paged(op, [1], [1])
    cache.v.untyped_storage().resize_(0)
    with pytest.raises(hal.InvalidInput, match="no memory"):
        op(randn(1, 4, 16), cache, batch)
    with pytest.raises(hal.InvalidInput, match="no memory"):
        cache.write(randn(1, 2, 16), randn(1, 2, 16), [0])


def test_offsets_past_32_bits(reference, tmp_path):
    op, far = build(hal.get_backend("cpu", strict=True), dtype=torch.bfloat16), 2**32 + 64
    memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=far + 2048, dtype=torch.bfloat16)
    shape = (2, 32, 2, 16)
    cache = op.wrap_cache(
        memory.as_strided(shape, (far, 1, 512, 32)), memory.as_strided(shape, (far, 16, 512, 1), 1024)
    )
    k, v = randn(2, 40, 2, 16, dtype=torch.bfloat16)
    cache.write(k, v, torch.arange(40))
    assert torch.equal(cache.k[1, :8], k[32:])
    for queries in (1, 40):
        batch = hal.Batch.create([queries], [40], [[0, 1]], 32)
        assert_matches(reference, op, randn(queries, 4, 16, dtype=torch.bfloat16), cache, batch)
    (tmp_path / "sparse").unlink()


def test_threads_may_share_an_op(set_threads):
    set_threads(2)
    op = build(hal.get_backend("cpu", strict=True))
    cache, batch = paged(op, [30, 1], [90, 1500])
    inputs = [randn(31, 4, 16, seed=seed) for seed in range(3)]
    expected, same = [op(q, cache, batch) for q in inputs], []

    def repeat(q, out):
        same.extend(torch.equal(op(q, cache, batch), out) for _ in range(10))

    threads = [threading.Thread(target=repeat, args=pair) for pair in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert same == [True] * 30


@pytest.mark.parametrize("layout", ["key_transposed", "token_major", "heads_innermost"])
@pytest.mark.parametrize("cache_dtype", list(CODES))
def test_an_8_bit_cache_is_read_in_place_and_packed(cpu, reference, set_threads, cache_dtype, layout):
    set_threads(2)
    op = build(cpu, head_dim=64, dtype=torch.bfloat16, cache_dtype=cache_dtype, window=300)
    cache, batch = paged(op, [1, 2, 14], [400, 131, 150], layout)
    assert op.support.native
    assert_matches(reference, op, randn(17, 4, 64, dtype=torch.bfloat16), cache, batch)


@pytest.mark.parametrize("layout", ["key_transposed", "token_major"])
@pytest.mark.parametrize("cache_dtype", list(CODES))
def test_every_float16_is_stored_as_the_portable_tier_stores_it(cpu, cache_dtype, layout):
    rows = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).view(-1, 2, 31)
    spec = hal.AttentionSpec(2, 2, 31, "float16", block_size=32, cache_dtype=cache_dtype, cache_layout=layout)
    scales = {"v_scale": torch.tensor([0.3, 7.0])} if cache_dtype == "fp8" else {}
    caches = [backend.build(spec, **scales).new_cache(16) for backend in (cpu, cpu.with_kernel("portable"))]
    for cache in caches:
        cache.write(rows, -rows, range(512))
    torch.testing.assert_close(*(cache.read(range(512)) for cache in caches), rtol=0, atol=0)
