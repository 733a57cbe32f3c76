"""Latent attention, its front end and the indexer against the reference, on every build of the kernels."""

import math

import pytest
import torch

import hal
from hal.testing import sample_weights
from hal_backends.cpu import _indexer, _latent

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
THREADS = [32, 48, 96, 128]


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def build(backend, heads=3, latent_dim=40, rotary_dim=6, dtype="float32", **options):
    options = {"head_dim": 9, "value_dim": 19, "block_size": 7} | options
    spec = hal.LatentAttentionSpec(heads, latent_dim, rotary_dim, dtype, **options)
    return backend.build(spec, **sample_weights(spec))


def paged(op, queries, keys, rows=None):
    """A cache whose blocks are shuffled and whose unused float rows hold NaN, and the batch for it."""
    spec, size = op.spec, op.spec.block_size
    counts = [-(-length // size) for length in keys]
    free = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(1)).tolist()
    cache, tables = op.new_cache(len(free)), [[free.pop() for _ in range(count)] for count in counts]
    parts = [cache.k] if isinstance(cache, hal.IndexerCache) else [cache.latent, cache.rotary]
    for part in filter(torch.is_floating_point, parts):
        part.fill_(math.nan)
    whole = hal.Batch.create(keys, keys, tables, size)
    rows = randn(sum(keys), sum(part.shape[2] for part in parts), dtype=spec.dtype, seed=2) if rows is None else rows
    cache.write(rows, torch.where((whole.positions + 1) % spec.pool_ratio == 0, whole.slots, -1))
    return cache, hal.Batch.create(queries, keys, tables, size)


def queries_of(op, batch):
    return randn(batch.num_tokens, op.spec.num_heads, op.spec.query_dim, dtype=op.spec.dtype)


def assert_close(got, want, dtype):
    torch.testing.assert_close(got, want, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def with_batch(batch, **changes):
    """As an engine's own tensors, which nothing checks on the host."""
    names = ("query_start", "kv_lens", "block_table", "slots", "positions", "block_size")
    return hal.Batch.from_tensors(**{name: getattr(batch, name) for name in names} | changes)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "has_sinks": True},
        {"dtype": "float32", "window": 90, "cache_layout": "split"},
        {"dtype": "float16", "pool_ratio": 3, "cache_dtype": "int8"},
        {"dtype": "bfloat16", "cache_dtype": "fp8", "head_dim": None, "value_dim": None, "rotary_dim": 0},
    ],
    ids=["sinks", "window", "pooled", "bare"],
)
def test_a_mixed_batch_takes_both_forms(cpu, reference, set_threads, options):
    set_threads(3)
    op = build(cpu, returns_lse=True, **options)
    cache, batch = paged(op, [1, 70, 3, 0, 66], [400, 70, 195, 5, 230])
    q = queries_of(op, batch)
    assert_close(op(q, cache, batch), reference.build(op.spec, **op.weights())(q, cache, batch), q.dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_threads_split_the_heads_and_keys_of_one_token(cpu, reference, set_threads, dtype):
    set_threads(7)
    op = build(cpu, heads=70, latent_dim=136, dtype=dtype)
    cache, batch = paged(op, [1], [600])
    q = queries_of(op, batch)
    assert_close(op(q, cache, batch), reference.build(op.spec, **op.weights())(q, cache, batch), q.dtype)


def test_indices_that_name_no_visible_row_are_skipped(cpu, reference):
    op = build(cpu, top_k=200, returns_lse=True)
    cache, batch = paged(op, [2, 1], [400, 9])
    indices = torch.full((3, 200), -1, dtype=torch.int32)
    indices[0], indices[2, 5] = torch.arange(399, 0, -2), 2**31 - 1
    indices[0, 7] = -5
    q = queries_of(op, batch)
    out, lse = op(q, cache, batch, indices=indices)
    assert_close((out, lse), reference.build(op.spec, **op.weights())(q, cache, batch, indices=indices), q.dtype)
    assert not out[1:].any() and lse[1:].isneginf().all()


def test_a_prompt_whose_indices_name_every_key_runs_as_a_dense_one(cpu, reference):
    sparse, dense = build(cpu, top_k=70), build(cpu)
    cache, batch = paged(sparse, [60], [60])
    q, indices = queries_of(sparse, batch), torch.arange(70, dtype=torch.int32).repeat(60, 1)
    indices[indices > torch.arange(60)[:, None]] = -1
    assert torch.equal(sparse(q, cache, batch, indices=indices), dense(q, cache, batch))
    indices[30, 30] = -1
    exact = reference.build(sparse.spec, **sparse.weights())
    assert_close(sparse(q, cache, batch, indices=indices), exact(q, cache, batch, indices=indices), q.dtype)


@pytest.mark.parametrize("queries", [5, 80], ids=["absorbed", "expanded"])
def test_a_nan_reaches_only_the_queries_that_see_it(cpu, queries):
    op, rows = build(cpu, dtype="bfloat16", window=30), randn(140, 46, dtype=torch.bfloat16)
    cache, batch = paged(op, [queries], [140], rows)
    q = queries_of(op, batch)
    clean = op(q, cache, batch)
    rows[: 140 - queries - 29] = rows[-2:, 0] = math.nan
    freed = batch.block_table.clone()
    freed[0, :4] = -1
    out = op(q, paged(op, [queries], [140], rows)[0], with_batch(batch, block_table=freed))
    assert torch.equal(out[:-2], clean[:-2]) and out[-2:].isnan().all()


def test_bad_blocks_and_slots_are_named(cpu):
    attention, indexer = build(cpu), cpu.build(hal.IndexerSpec(3, 15, 4, "float32", block_size=7))
    for op, arguments in ((attention, ()), (indexer, (None,))):
        cache, batch = paged(op, [1], [20])
        with pytest.raises(hal.InvalidInput, match=r"block_table\[0, 1\] is 4, which is out of range"):
            op(randn(1, 3, 15), *arguments, cache, with_batch(batch, block_table=torch.tensor([[0, 4, 1]]).int()))
        with pytest.raises(hal.InvalidInput, match="block_table is too short: it has 3 blocks of 7"):
            op(randn(1, 3, 15), *arguments, cache, with_batch(batch, kv_lens=torch.tensor([22]).int()))
    front = cpu.build(hal.LatentQKVSpec(attention.spec, 8, projected=True), kv_norm=torch.ones(40))
    with pytest.raises(hal.InvalidInput, match=r"slots\[0\] is 28"):
        front(randn(1, 45), attention.new_cache(4), with_batch(batch, slots=torch.tensor([28])), kv=randn(1, 46))


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ({"dtype": "bfloat16"}, {"rope": hal.RopeSpec(pairing="adjacent"), "deinterleaved": True}),
        (
            {"head_dim": None, "value_dim": None, "rotary_dim": 0},
            {"rope": hal.RopeSpec(rotary_dim=10), "query_norm": True},
        ),
    ],
    ids=["deinterleaved", "bare"],
)
def test_the_front_end(cpu, reference, attention, options):
    op = build(cpu, **attention)
    spec, (_, batch) = hal.LatentQKVSpec(op.spec, 8, projected=True, **options), paged(op, [9, 1], [9, 30])
    x, kv = (randn(10, width, dtype=op.spec.dtype) for width in spec.widths)
    results = []
    for backend in (cpu, reference):
        cache = op.new_cache(8)
        results.append((backend.build(spec, **sample_weights(spec))(x, cache, batch, kv=kv), cache.joined))
    assert_close(*results, x.dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "top_k": 40},
        {"dtype": "float32", "top_k": 5, "pool_ratio": 4, "expands": True},
        {"dtype": "float16", "top_k": 4, "per_head": True, "group_size": 19, "local_groups": 1, "expands": True},
    ],
    ids=["plain", "pooled", "groups"],
)
def test_the_indexer_takes_the_earlier_of_equal_scores(cpu, reference, set_threads, options):
    """Small integers make every score exact, and many equal."""
    set_threads(3)
    op = cpu.build(hal.IndexerSpec(num_heads=29, head_dim=21, block_size=7, **options))
    dtype = op.spec.dtype
    cache, batch = paged(op, [1, 45, 0, 2], [500, 45, 3, 130], randn(678, 21).round().to(dtype))
    q, weights = randn(48, 29, 21, seed=1).round().to(dtype), None if op.spec.per_head else randn(48, 29).round()
    assert torch.equal(op(q, weights, cache, batch), reference.build(op.spec)(q, weights, cache, batch))


def test_the_indexer_chooses_the_same_in_many_chunks_as_alone(set_threads):
    set_threads(1)
    op = hal.get_backend("cpu", strict=True).build(hal.IndexerSpec(2, 8, 6, "bfloat16", block_size=64))
    (cache, batch), q = paged(op, [200], [9000]), randn(200, 2, 8, dtype=torch.bfloat16)
    alone = hal.Batch.create([1], [9000], batch.block_table.tolist(), 64)
    assert torch.equal(op(q, None, cache, batch)[-1:], op(q[-1:], None, cache, alone))


def test_a_replay_makes_the_native_calls_directly(monkeypatch):
    cpu = hal.get_backend("cpu", strict=True)
    attention, indexer = build(cpu, top_k=4), cpu.build(hal.IndexerSpec(3, 15, 4, "float32", block_size=7))
    (cache, batch), (index_cache, _) = paged(attention, [1, 1], [20, 9]), paged(indexer, [1, 1], [20, 9])

    def step(q):
        return attention(q, cache, batch, indices=indexer(q, None, index_cache, batch))

    runner, inputs = hal.GraphRunner(cpu, step, [2]), randn(2, 2, 3, 15)
    expected = [step(q) for q in inputs]
    assert torch.equal(runner(inputs[0]), expected[0])
    for module in (_indexer, _latent):
        monkeypatch.setattr(module, "heads_of", None)
    assert torch.equal(runner(inputs[1]), expected[1])


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "keys"), [(128, 2048), (16, 4096)])
def test_one_token_gives_many_threads_an_even_share(count_tasks, heads, keys):
    """Only heads and keys decide how attention is cut, so the rows here are short."""
    op = build(hal.get_backend("cpu"), heads, latent_dim=16, rotary_dim=0, head_dim=2, value_dim=4, block_size=64)
    cache, batch = paged(op, [1], [keys])
    for threads in THREADS:
        sharing = count_tasks(threads, lambda: op(queries_of(op, batch), cache, batch))
        assert sharing.barriers == 3 and len(sharing.shared[1]) >= threads and sharing.efficiency > 0.9


@pytest.mark.slow
def test_one_token_gives_many_threads_an_even_share_of_the_indexers_keys(count_tasks):
    op = hal.get_backend("cpu").build(hal.IndexerSpec(2, 16, 8, "float32", block_size=64))
    cache, batch = paged(op, [1], [32768])
    for threads in THREADS:
        sharing = count_tasks(threads, lambda: op(randn(1, 2, 16), None, cache, batch))
        assert sharing.barriers == 1
        assert max(sharing.shared[0]) * threads < 1.15 * sum(sharing.shared[0])
