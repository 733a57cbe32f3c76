"""The paths of latent attention and of the indexer that only long or large batches take, made short."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal import testing
from hal.core.random import Random
from hal.ops.registry import sample_of
from hal.ops.sample_sequences import Sequences
from hal_backends.cuda._interpreter import interpret
from hal_backends.cuda._kernels import indexer, latent_absorbed, latent_attention
from hal_backends.cuda._kernels.select import rank_of, select

SPEC = hal.LatentAttentionSpec(2, 24, 8, "float16", head_dim=12, value_dim=20, block_size=16, returns_lse=True)


def run(backend, spec, queries, keys, padding=0):
    op = backend.build(spec, **testing.sample_weights(spec, device=backend.device))
    sample, step, tokens = sample_of(op.spec, Random(0)), Sequences(queries, keys, 16), sum(queries)
    inputs = sample.fitted(sample.inputs(tokens + padding), step)
    pool, batch = sample.stage(op, step, sample.pools(step))
    if padding:
        batch = batch._padded(hal.Bucket(tokens + padding, len(queries) + 1, batch.block_table.shape[1]))
    results = sample.call(op, {name: value.to(op.device) for name, value in inputs.items()}, pool, batch)
    return {name: value[:tokens].cpu() for name, value in results.items()}


@pytest.fixture
def launched(backend, monkeypatch):
    """Each launch's name, and the size of its grid's last axis."""
    gpu, seen = backend._plugin.gpu(backend.capabilities.target), []
    launch = gpu.launch

    def note(kernel, grid, *args, **options):
        seen.append((options.get("WHICH") or kernel.fn.__name__, grid[-1]))
        launch(kernel, grid, *args, **options)

    monkeypatch.setattr(gpu, "launch", note)
    return seen


@pytest.mark.parametrize("changes", [{}, {"cache_dtype": "fp8"}, {"rotary_dim": 0, "cache_dtype": "int8"}], ids=str)
def test_prompts_are_expanded_beside_shorter_queries(backend, reference, launched, monkeypatch, changes):
    monkeypatch.setattr(latent_attention, "LEAST_EXPANDED", 8)
    lengths = [1, 7, 0, 8, 9 if changes else 140], [20, 7, 0, 30, 9 if changes else 140]
    spec = SPEC.replace(**changes)
    found, expected = (run(each, spec, *lengths, padding=9) for each in (backend, reference))
    assert testing.compare_samples(spec, found, expected) is None
    assert launched[-1][0] == "_attend_expanded"


@pytest.mark.parametrize("changes", [{}, {"top_k": 8}, {"rotary_dim": 0, "window": 20}], ids=str)
def test_the_transposed_products_of_older_chips_agree(reference, changes):
    backend, spec = hal.get_backend("cuda", emulate={"chip": "a100"}, strict=True), SPEC.replace(**changes)
    found, expected = (run(each, spec, [1, 7], [70, 9], padding=1) for each in (backend, reference))
    assert testing.compare_samples(spec, found, expected) is None


def test_decode_rows_split_their_keys_beside_a_prompt(backend, reference, launched, monkeypatch):
    monkeypatch.setattr(latent_absorbed, "_LEAST_KEYS_APART", 100)
    spec, lengths = SPEC.replace(has_sinks=True), ([1, 40, 0, 1], [300, 45, 0, 1])
    found, expected = (run(each, spec, *lengths, padding=1) for each in (backend, reference))
    assert testing.compare_samples(spec, found, expected) is None
    assert {("singles", 3), ("others", 1)} <= set(launched)


@pytest.mark.parametrize(
    ("changes", "queries", "which"), [({"top_k": 270}, [1, 1], "tokens"), ({"window": 270}, [3, 2], "all")], ids=str
)
def test_chosen_keys_and_drafts_are_split(backend, reference, launched, changes, queries, which):
    spec = SPEC.replace(**changes)
    found, expected = (run(each, spec, queries, [330, 5]) for each in (backend, reference))
    assert testing.compare_samples(spec, found, expected) is None
    assert (which, 3) in launched


@pytest.mark.parametrize(
    ("programs", "keys", "expected"), [(2, 32768, (64, 64)), (32, 2048, (4, 4)), (128, 163840, (1, 8))]
)
def test_decode_fills_one_wave(programs, keys, expected):
    assert latent_absorbed._count_splits(programs, keys, 132) == expected


def test_the_indexers_scratch_is_bounded_and_chunks_change_nothing(backend, launched, monkeypatch):
    spec, lengths = hal.IndexerSpec(2, 8, 3, "float16", block_size=16, pool_ratio=2, expands=True), ([4, 3], [40, 12])
    whole = run(backend, spec, *lengths, padding=1)
    launched.clear()
    monkeypatch.setattr(indexer, "SCRATCH_BYTES", 3 * 32 * 4)
    assert torch.equal(run(backend, spec, *lengths, padding=1)["indices"], whole["indices"])
    assert [name for name, _ in launched].count("_score") == 3


@triton.jit
def _select(scores, ranks, out, count, wanted):
    index = tl.arange(0, 64)
    tl.store(ranks + index, rank_of(tl.load(scores + index, mask=index < count, other=float("inf"))))
    tl.debug_barrier()
    select(ranks, count, wanted, out, 16)


_NEIGHBOURS = [1.0 + n * 2.0**-23 for n in range(6)]  # which only the last digit tells apart


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(width=32) | st.sampled_from(_NEIGHBOURS), min_size=2, max_size=50), st.integers(0, 99))
def test_selection_is_exact_and_ascending(values, number):
    scores, wanted = torch.tensor(values), 1 + number % (len(values) - 1)
    out = torch.full((wanted,), -1, dtype=torch.int32)
    interpret(_select, (1,), scores, torch.empty(64, dtype=torch.int32), out, len(values), wanted)
    scores = torch.where(scores.isnan(), -torch.inf, scores)
    assert out.tolist() == sorted(set(out.tolist())) and out[0] >= 0
    assert torch.equal(scores[out.long()].sort().values, scores.sort().values[-wanted:])
