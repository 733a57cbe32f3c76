"""The indexer's contract, by hand and against the reference."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import hal
from hal.core.random import Random
from hal.ops.registry import sample_of
from hal.ops.sample_sequences import Sequences
from hal.testing import compare_samples, run_sample, sample_call

VARIANTS = {
    "tokens": {},
    "pooled rows": {"pool_ratio": 4},
    "whole groups and the unfinished one": {"pool_ratio": 3, "expands": True},
    "block maxima": {"group_size": 5, "per_head": True, "local_groups": 2, "expands": True},
}


def build(tier, spec):
    return hal.get_backend("reference" if tier == "reference" else "cpu").with_kernel(tier).build(spec)


def choose(tier, keys, **fields):
    """What the last token of one sequence chooses, when each key is its own score."""
    op = build(tier, hal.IndexerSpec(num_heads=1, head_dim=1, dtype="float32", block_size=4, **fields))
    cache, length = op.new_cache(3), len(keys)
    cache.write(torch.tensor(keys)[:, None], torch.arange(4, 4 + length))
    indices = op(torch.ones(1, 1, 1), None, cache, hal.Batch.create([1], [length], [[1, 2]], 4))
    return sorted(indices.flatten().tolist(), key=lambda index: (index < 0, index))


@pytest.mark.parametrize("tier", ["portable", "reference"])
def test_worked_examples(tier):
    keys = [5.0, 1.0, 0.5, 2.0, 7.0, 3.0, 0.2]
    assert choose(tier, keys, top_k=2) == [0, 4]
    assert choose(tier, keys[:2], top_k=3) == [0, 1, -1]
    assert choose(tier, keys, top_k=2, local_groups=1) == [4, 6]
    assert choose(tier, keys, top_k=2, group_size=2) == [0, 2]
    assert choose(tier, keys, top_k=2, group_size=2, local_groups=1, expands=True) == [4, 5, 6, -1]
    assert choose(tier, [-3.0, -1.0, -2.0], top_k=1, per_head=True) == [1]
    assert choose(tier, [float("nan"), 1.0, float("nan")], top_k=3) == [0, 1, 2]
    pooled = [9.0, 9.0, 1.0, 1.0, 4.0, 4.0, 99.0]  # the last group is unfinished, so it is no candidate
    assert choose(tier, pooled, top_k=2, pool_ratio=2) == [0, 2]
    assert choose(tier, pooled, top_k=1, pool_ratio=2, expands=True) == [0, 1, 6]


@pytest.mark.parametrize("mode", ["eager", "padded", "replayed"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_portable_agrees_with_the_reference(variant, mode):
    spec = hal.IndexerSpec(3, 8, 6, "float32", block_size=7, **VARIANTS[variant])
    for decode in (False, True):
        got, expected = (
            run_sample(build(tier, spec), 13, decode=decode, mode=mode) for tier in ("portable", "reference")
        )
        assert compare_samples(spec, got, expected) is None


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(VARIANTS.values())),
    st.integers(2, 1500),
    st.integers(1, 70),
    st.integers(0, 5000),
    st.integers(1, 70),
    st.booleans(),
)
def test_the_running_top_k_is_exact_over_any_number_of_tiles(variant, top_k, block_size, context, tokens, capture):
    spec = hal.IndexerSpec(2, 4, top_k, "float32", block_size=block_size, capture=capture, **variant)
    sample, step = sample_of(spec, Random(top_k)), Sequences([tokens], [context + tokens], block_size)
    inputs, pools = sample.inputs(tokens), sample.pools(step)
    # Positive, so that no score ties at 0; and small integers with a rising last element, so that all are exact.
    inputs["q"], keys = inputs["q"].mul(4).round().abs(), (inputs["k"], pools["k"])
    inputs["q"][..., -1] = 1
    inputs.pop("weights", None)
    for first, tensor in zip((0, tokens), keys, strict=True):
        tensor.round_().abs_()[..., -1] = (
            torch.arange(first, first + tensor[..., -1].numel()).view(tensor.shape[:-1]) / 8192
        )
    ops = (build(tier, spec) for tier in ("portable", "reference"))
    got, expected = (sample.call(op, inputs, *sample.stage(op, step, pools))["indices"].sort().values for op in ops)
    assert torch.equal(got, expected)


@pytest.mark.parametrize("capture", [False, True])
def test_memory_does_not_grow_with_queries_times_keys(capture):
    def largest_tensor(length):
        sizes = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
                return result

        call = sample_call(build("portable", hal.IndexerSpec(2, 2, 4, "float32", capture=capture)), 70, context=length)
        with Watch():
            call()
        return max(sizes)

    assert largest_tensor(2000) == largest_tensor(8000)


@pytest.mark.slow
def test_the_write_and_the_choice_survive_compilation():
    torch._dynamo.reset()
    op = hal.get_backend("cpu").build(hal.IndexerSpec(1, 1, 1, "float32", block_size=4, per_head=True))
    cache, batch = op.new_cache(1), hal.Batch.create([3], [3], [[0]], 4)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def step(q, k, batch):
        cache.write(k, batch.slots)
        return op(q, None, cache, batch)

    assert step(torch.ones(3, 1, 1), torch.tensor([[1.0], [3], [2]]), batch).tolist() == [[[0]], [[1]], [[1]]]
    assert cache.k.flatten().tolist() == [1, 3, 2, 0]


def test_a_pickled_cache_keeps_its_addressing():
    cache = build("portable", hal.IndexerSpec(1, 2, 1, "float32", block_size=7, pool_ratio=3)).new_cache(2)
    cache.write(torch.ones(2, 2), [13, -1])
    assert pickle.loads(pickle.dumps(cache)).read([13, 9, -1]).tolist() == [[1, 1], [0, 0], [0, 0]]


def test_bad_input_is_named():
    op = build("portable", hal.IndexerSpec(2, 4, 3, "float32", block_size=4, per_head=True))
    q, cache, batch = torch.zeros(1, 2, 4), op.new_cache(1), hal.Batch.create([1], [1], [[0]], 4)
    with pytest.raises(hal.InvalidInput, match="with per_head no heads are summed"):
        op(q, torch.ones(1, 2), cache, batch)
    with pytest.raises(hal.InvalidInput, match="cache has pool_ratio 2; expected 1"):
        op(q, None, hal.IndexerCache(torch.zeros(1, 2, 4), 4, 2), batch)
    with pytest.raises(hal.InvalidInput, match="k has 3 rows in a block; expected 4"):
        op.wrap_cache(torch.zeros(1, 3, 4))
    with pytest.raises(hal.InvalidInput, match="uses block 1"):
        op(q, None, cache, hal.Batch.create([1], [1], [[1]], 4))
    with pytest.raises(ValueError, match="at most one of them"):
        op.spec.replace(pool_ratio=2, group_size=2)
    with pytest.raises(ValueError, match="local_groups is 4"):
        op.spec.replace(local_groups=4)
