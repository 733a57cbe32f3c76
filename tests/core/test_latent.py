"""Latent attention and its front end on the portable tier."""

import copy
import pickle

import pytest
import torch

import hal
import hal.vendor
from hal.testing import compare_samples, run_sample, sample_weights

PORTABLE = hal.get_backend("cpu").with_kernel("portable")
REFERENCE = hal.get_backend("reference")
DENSE = hal.LatentAttentionSpec(3, 24, 8, "float32", head_dim=10, value_dim=12, block_size=6)
BARE = hal.LatentAttentionSpec(3, 24, 0, "float32", block_size=6)
ROPE = hal.RopeSpec(pairing="adjacent", scaling=hal.YarnScaling(8, 64))
SPECS = {
    "dense": DENSE,
    "window": BARE.replace(window=9, has_sinks=True, returns_lse=True, cache_dtype="int8"),
    "sparse": DENSE.replace(top_k=7, cache_layout="split", cache_dtype="fp8", dtype="bfloat16"),
    "pooled": DENSE.replace(pool_ratio=4, returns_lse=True, cache_dtype="int8"),
    "pooled and sparse": BARE.replace(pool_ratio=4, top_k=5, returns_lse=True),
    "ranked": hal.LatentQKVSpec(DENSE, 32, query_rank=16, rope=ROPE, returns_query_latent=True, has_bias=True),
    "quantised": hal.LatentQKVSpec(DENSE, 32, query_rank=16, quant=hal.QuantSpec("w8a8", smooth=True)),
    "deinterleaved": hal.LatentQKVSpec(DENSE.replace(cache_dtype="fp8"), 32, rope=ROPE, deinterleaved=True),
    "rotated latent": hal.LatentQKVSpec(BARE, 32, rope=hal.RopeSpec(rotary_dim=8), query_norm=True, projected=True),
}


def build(spec, backend=PORTABLE):
    return backend.build(spec, **sample_weights(spec))


@pytest.mark.parametrize("name", SPECS)
def test_the_portable_tier_agrees_with_the_reference(name):
    spec = SPECS[name]
    op, oracle = build(spec), build(spec, REFERENCE)
    for decode, mode in ((False, "eager"), (True, "padded"), (False, "replayed")):
        found, expected = run_sample(op, 9, decode=decode, mode=mode), run_sample(oracle, 9, decode=decode)
        assert compare_samples(spec, found, expected) is None
    torch.testing.assert_close(op.weights(), sample_weights(spec))


@pytest.mark.parametrize(("layout", "cache_dtype"), [("joined", None), ("joined", "int8"), ("split", "fp8")])
def test_a_compiled_layer_writes_the_cache_and_reads_it(layout, cache_dtype):
    spec = DENSE.replace(cache_layout=layout, cache_dtype=cache_dtype, returns_lse=True)
    front, attention = build(hal.LatentQKVSpec(spec, 32, query_rank=16, rope=ROPE)), build(spec)
    x, batch = torch.randn(5, 32), hal.Batch.create([5], [5], [[1]], 6)

    def layer(x, cache):
        return attention(front(x, cache, batch), cache, batch)

    eager, compiled = attention.new_cache(2), attention.new_cache(2)
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x, compiled), layer(x, eager))
    assert torch.equal(compiled.read(batch.slots), eager.read(batch.slots))
    assert eager.nbytes == attention.cache_bytes(2)


def test_an_engines_joined_rows_are_used_in_place():
    attention, memory, rows = build(DENSE), torch.zeros(3, 6, 32), torch.randn(2, 32)
    cache = attention.wrap_cache(memory)
    cache.write(rows, [7, -1])
    cache.copy_blocks([1], [2])
    assert cache.layouts == ("joined", "strided")
    assert torch.equal(memory[1:, 1], rows[[0, 0]])
    assert memory.count_nonzero() == 64
    for clone in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert clone.layouts == cache.layouts
        assert torch.equal(clone.read([13])[0], rows[0])


def test_a_pooled_row_lives_with_its_groups_last_token():
    cache = build(BARE.replace(pool_ratio=4)).new_cache(2)
    cache.write(torch.arange(1.0, 4)[:, None].expand(3, 24), [3, 7, 11])
    assert cache.latent[..., 0].tolist() == [[1, 0], [2, 3]]


def test_out_receives_the_result():
    attention, batch = build(DENSE), hal.Batch.create([2], [2], [[0]], 6)
    cache, q, out = attention.new_cache(1), torch.randn(2, 3, 18), torch.empty(2, 3, 12)
    cache.write(torch.randn(2, 32), batch.slots)
    assert attention(q, cache, batch, out=out) is out
    assert torch.equal(out, attention(q, cache, batch))


def test_the_backends_best_kernel_chooses_what_a_spec_leaves_open():
    limits = {"cache_layout": hal.vendor.one_of("split"), "deinterleaved": hal.vendor.one_of(True)}
    kernels = [hal.vendor.Claims(op, "sdk", limits) for op in ("latent_attention", "latent_qkv")]
    vendor = PORTABLE.capabilities.model_copy(update={"kernels": kernels})
    spec = hal.LatentQKVSpec(DENSE, 32, rope=ROPE, deinterleaved=None)
    chosen, plain = spec._settled(vendor), spec._settled(PORTABLE.capabilities)
    assert (chosen.attention.cache_layout, chosen.deinterleaved) == ("split", True)
    assert (plain.attention.cache_layout, plain.deinterleaved) == ("joined", False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DENSE.replace(value_dim=None), "expected both"),
        (lambda: DENSE.replace(window=4, top_k=4), "excludes top_k"),
        (lambda: hal.LatentQKVSpec(DENSE.replace(pool_ratio=2), 32), "pool_ratio is 2"),
        (lambda: hal.LatentQKVSpec(DENSE, 32, rope=hal.RopeSpec(rotary_dim=4)), "rotary_dim is 8"),
        (lambda: hal.LatentQKVSpec(BARE, 32, rope=ROPE), "rope.rotary_dim is None"),
        (lambda: hal.LatentQKVSpec(DENSE, 32, returns_query_latent=True), "expected a query_rank"),
        (lambda: build(DENSE).wrap_cache(torch.zeros(2, 6, 24)), "cache has rotary_dim 0; expected 8"),
        (lambda: build(DENSE).wrap_cache(torch.zeros(2, 5, 32)), "5 rows in a block; expected 6"),
        (lambda: build(DENSE).new_cache(1).write(torch.zeros(1, 32), [6]), "slots holds 6"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_indices_come_exactly_when_the_spec_has_a_top_k():
    batch, q = hal.Batch.create([1], [1], [[0]], 6), torch.zeros(1, 3, 18)
    dense, sparse = build(DENSE), build(DENSE.replace(top_k=2))
    with pytest.raises(hal.InvalidInput, match="indices is missing"):
        sparse(q, sparse.new_cache(1), batch)
    with pytest.raises(hal.InvalidInput, match="indices is given"):
        dense(q, dense.new_cache(1), batch, indices=torch.zeros(1, 2, dtype=torch.int32))
