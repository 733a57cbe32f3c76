"""Attention's later options and the merge, against dense formulas and against each other."""

import math

import pytest
import torch

import hal
from hal.testing import compare_samples, run_sample, sample_weights
from hal.vendor import AttentionKernel, Claims, Plugin, Target, all_options

REFERENCE = hal.get_backend("reference")
BACKENDS = {"reference": REFERENCE, "portable": REFERENCE.with_kernel("portable"), "cpu": hal.get_backend("cpu")}
BASE = hal.AttentionSpec(4, 2, 12, "float32", block_size=4)
each_backend = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)


def filled(op, queries, keys, freed=0):
    """q, k, v, the cache that holds them, and the batch."""
    torch.manual_seed(0)
    q, k, v = torch.randn(queries, 4, 12), torch.randn(keys, 2, 12), torch.randn(keys, 2, op.spec.value_size)
    blocks = math.ceil(keys / 4)
    cache = op.new_cache(blocks)
    cache.write(k, v, list(range(keys)))
    return q, k, v, cache, hal.Batch.create([queries], [keys], [[-1] * freed + list(range(freed, blocks))], 4)


def dense(q, k, v, visible):
    scores = torch.einsum("thd,shd->hts", q, k.repeat_interleave(2, 1)) / 12**0.5
    scores = scores.masked_fill(~visible, -math.inf)
    return torch.einsum("hts,shd->thd", scores.softmax(-1), v.repeat_interleave(2, 1)), scores.logsumexp(-1).T


@each_backend
def test_a_chunk_hides_earlier_keys_which_may_then_be_freed(backend):
    op = backend.build(BASE.replace(chunk=10, value_dim=5, returns_lse=True, frees_blocks=True))
    q, k, v, cache, batch = filled(op, 12, 25, freed=2)
    cache.k[:2] = cache.v[:2] = cache.k[2, :2] = cache.v[2, :2] = math.nan
    own, key = torch.arange(13, 25)[:, None], torch.arange(25)
    torch.testing.assert_close(op(q, cache, batch), dense(q, k, v, (key <= own) & (key // 10 == own // 10)))


@each_backend
def test_two_sets_of_chosen_keys_merge_into_the_whole(backend):
    op = backend.build(BASE.replace(top_k=3, index_span=3, returns_lse=True))
    q, k, v, cache, batch = filled(op, 14, 14)
    halves = [torch.tensor(chosen, dtype=torch.int32).expand(14, 3) for chosen in ([4, 0, 2], [1, 3, -1])]
    first, second = (op(q, cache, batch, indices=indices) for indices in halves)
    assert second[1][:3].eq(-math.inf).all() and not second[0][:3].any()
    second[0][:3] = math.nan
    merged = backend.build(hal.MergeSpec(4, 12, "float32"))(*first, *second)
    torch.testing.assert_close(merged, dense(q, k, v, torch.ones(14, 14).tril().bool()))


@pytest.mark.parametrize(
    "spec",
    [
        BASE.replace(chunk=40, window=30, frees_blocks=True, value_dim=7, returns_lse=True, has_sinks=True),
        BASE.replace(top_k=5, index_span=3, cache_dtype="int8", softcap=2.0),
        hal.QKVSpec(BASE.replace(value_dim=7), 19, temperature=hal.QueryTemperature(0.3, 5, offset=1)),
        hal.QKVSpec(
            BASE,
            19,
            keys_as_values=True,
            qk_norm=hal.QKNormSpec(norms_values=True),
            rope=hal.RopeSpec(scaling=hal.ProportionalScaling(0.4)),
        ),
        hal.MergeSpec(3, 7, "bfloat16"),
    ],
    ids=lambda spec: spec.op,
)
def test_the_portable_tier_replays_what_the_reference_gives(spec):
    op, oracle = (BACKENDS[name].build(spec, **sample_weights(spec)) for name in ("portable", "reference"))
    for mode in ("padded", "replayed"):
        assert compare_samples(spec, run_sample(op, 9, mode=mode), run_sample(oracle, 9)) is None


@each_backend
def test_out_may_be_strided_or_q_itself(backend):
    op = backend.build(BASE)
    q, _, _, cache, batch = filled(op, 5, 9)
    expected = op(q, cache, batch)
    for out in (torch.empty(5, 4, 12), torch.empty(5, 4, 24)[..., ::2], q):
        assert op(q, cache, batch, out=out) is out
        assert torch.equal(out, expected)


def test_a_kernel_of_the_release_fills_out_without_being_given_it():
    class Doubling(AttentionKernel):
        def __call__(self, q, cache, batch):
            return 2 * q

    class Old(Plugin):
        def kernels(self, target):
            return [Doubling.declare("doubling", all_options(hal.AttentionSpec), proven=True)]

    op = hal.Backend("old", Old(), Target("cpu", "any")).build(BASE)
    q, _, _, cache, batch = filled(op, 5, 9)
    assert torch.equal(op(q, cache, batch, out=torch.empty_like(q)), 2 * q)


@pytest.mark.parametrize(
    "spec",
    [
        *(BASE.replace(**{name: 8}) for name in ("value_dim", "chunk", "top_k")),
        BASE.replace(returns_lse=True),
        BASE.replace(window=3, frees_blocks=True),
        hal.QKVSpec(BASE.replace(value_dim=8), 8),
        hal.QKVSpec(BASE, 8, keys_as_values=True),
        hal.QKVSpec(BASE, 8, qk_norm=hal.QKNormSpec(norms_values=True)),
        hal.QKVSpec(BASE, 8, temperature=hal.QueryTemperature(0.1, 8)),
        hal.QKVSpec(BASE, 8, rope=hal.RopeSpec(scaling=hal.ProportionalScaling(0.5))),
    ],
)
def test_no_kernel_of_the_release_gets_a_later_option(spec):
    assert len(Claims(spec.op, "old", all_options(type(spec))).objections(spec)) == 1


def test_a_freed_block_that_is_still_needed_is_refused():
    local = REFERENCE.build(BASE.replace(window=4, frees_blocks=True))
    q, _, _, cache, batch = filled(local, 1, 12, freed=2)
    runner = hal.GraphRunner(REFERENCE, lambda q, batch: local(q, cache, batch), [hal.Bucket(1, 1, 3, True)])
    runner(q, batch)
    with pytest.raises(hal.InvalidInput, match=r"block_tables\[0\]\[1\] is -1, and its key 7 is needed"):
        runner(q, hal.Batch.create([1], [11], [[-1, -1, 2]], 4))
    with pytest.raises(hal.InvalidInput, match="frees_blocks=True"):
        REFERENCE.build(BASE.replace(window=4))(q, cache, batch)
    for table in ([0, -1, 2], [-1, -1, -1]):
        with pytest.raises(hal.InvalidInput, match=r"block_tables\[0\]\[[12]\] is -1"):
            hal.Batch.create([1], [12], [table], 4)


@pytest.mark.parametrize(
    ("top_k", "keywords", "message"),
    [
        (2, {}, "indices is missing"),
        (None, {"indices": torch.zeros(5, 2, dtype=torch.int32)}, "indices is given"),
        (2, {"indices": torch.zeros(5, 4, 2, dtype=torch.int32)}, r"expected \[5, 2, 2\]"),
        (None, {"out": torch.zeros(5, 48)}, "out has shape"),
        (None, {"out": torch.zeros(1, 4, 12).expand(5, 4, 12)}, "overlap"),
    ],
)
def test_bad_keywords_are_named(top_k, keywords, message):
    op = REFERENCE.build(BASE.replace(top_k=top_k))
    q, _, _, cache, batch = filled(op, 5, 9)
    with pytest.raises(hal.InvalidInput, match=message):
        op(q, cache, batch, **keywords)


@pytest.mark.extended
def test_every_keyword_passes_through_a_compiled_graph():
    op = REFERENCE.build(BASE.replace(top_k=2, value_dim=5, returns_lse=True))
    q, _, _, cache, batch = filled(op, 5, 9)
    indices, out = torch.tensor([[3, 1]] * 5, dtype=torch.int32), torch.empty(5, 4, 5)
    compiled = torch.compile(
        lambda q: op(q, cache, batch, indices=indices, out=out), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close((out, compiled(q)[1]), op(q, cache, batch, indices=indices))
