"""What an engine's step uses: batches from arrays, and graphs over several batches and over sequences."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal

FULL = hal.AttentionSpec(2, 1, 8, "float32", block_size=4, capture=True)
FORMS = [
    lambda rows: rows,
    np.array,
    lambda rows: np.asfortranarray(rows, ">i4"),
    lambda rows: torch.tensor(rows, dtype=torch.int32),
    lambda rows: [torch.tensor(row) for row in rows],
    lambda rows: [np.array(row, np.int16) for row in rows],
]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=4),
    st.integers(1, 5),
    st.sampled_from(FORMS),
)
def test_every_form_of_table_gives_the_batch_that_plain_loops_give(sequences, size, form):
    queries, keys = [new for new, _, _ in sequences], [new + old for new, old, _ in sequences]
    rows, kept, slots = [], [], []
    for i, (new, old, freed) in enumerate(sequences):
        freed, needed = min(freed, old // size) if new else 0, -(-keys[i] // size)
        kept.append([-1] * freed + [100 * i + 20 - j for j in range(freed, needed)])
        rows.append(kept[-1] + [-7] * (16 - needed))
        slots += [kept[-1][p // size] * size + p % size for p in range(old, old + new)]
    batch = hal.Batch.create(np.array(queries), torch.tensor(keys), form(rows), size)
    width = max(1, *map(len, kept))
    assert batch.block_table.tolist() == [row + [0] * (width - len(row)) for row in kept]
    assert batch.slots.tolist() == slots
    assert batch.positions.tolist() == [p for new, old, _ in sequences for p in range(old, old + new)]


@pytest.mark.parametrize("form", [lambda rows: rows, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ([[0, 1, -1]], r"block_tables\[0\]\[2\] is -1"),
        ([[0, -1, 2]], r"block_tables\[0\]\[1\] is -1"),
        ([[-1, -1, -1]], r"block_tables\[0\]\[2\] is -1"),
        ([[0, 2**32 + 1, 2]], "4294967297, which is out of range"),
        ([[0, 1.5, 2]], "expected an integer"),
        ([[0, 1]], "too short"),
        ([[0, 1, 2]] * 2, "has 2 entries"),
    ],
)
def test_bad_tables(form, table, problem):
    with pytest.raises(hal.InvalidInput, match=problem):
        hal.Batch.create([1], [9], form(table), 4)


def wrapped(query_lens, kv_lens, **said):
    made = hal.Batch.create(query_lens, kv_lens, [[1, 2]] + [[0]] * (len(kv_lens) - 1), 4)
    tensors = {name: getattr(made, name) for name in ("query_start", "kv_lens", "block_table", "slots", "positions")}
    return hal.Batch.from_tensors(**tensors, block_size=4, **said)


@pytest.mark.parametrize(
    ("said", "problem"),
    [
        ({"max_kv_len": 4}, "max_kv_len is 4; expected at least"),
        ({"max_query_len": 1}, "max_query_len is 1, and sequence 0 has 2"),
        ({"decode_only": True}, "decode_only is set, and sequence 0 has 2"),
        ({"host": hal.HostLengths((2, 0), (4, 0))}, r"host has .* \(2, 4\) for sequence 0; expected \(2, 5\)"),
    ],
)
def test_an_understated_length_is_refused(said, problem):
    with pytest.raises(hal.InvalidInput, match=problem):
        wrapped([2, 0], [5, 0], **said)


def test_a_runner_refuses_a_bound_that_the_lengths_have_outgrown(backend):
    batch = wrapped([1], [5], max_kv_len=5)
    batch.kv_lens += 1
    with pytest.raises(hal.InvalidInput, match="max_kv_len is 5"):
        hal.GraphRunner(backend, lambda batch: batch.slots, [hal.Bucket(1, 1, 2)])(batch)


def test_windowed_and_full_layers_replay_from_pools_of_their_own(backend):
    full, windowed = backend.build(FULL), backend.build(FULL.replace(window=3, frees_blocks=True))
    large, small = full.new_cache(6), windowed.new_cache(2)
    for pool in (large.k, large.v, small.k, small.v):
        pool.normal_()

    def step(whole, q, recent):
        return full(q, large, whole) + windowed(q, small, recent)

    runner, q = hal.GraphRunner(backend, step, [hal.Bucket(2, 2, 4, decode_only=True)]), torch.randn(1, 2, 8)
    for length, table in [(4, [0]), (6, [0, 1]), (9, [-1, 1, 0]), (12, [-1, -1, 0])]:
        whole, recent = (hal.Batch.create([1], [length], [blocks], 4) for blocks in ([5, 3, 4], table))
        torch.testing.assert_close(runner(whole, q, recent), step(whole, q, recent))
    assert len(runner.captured) == 1
    with pytest.raises(hal.InvalidInput, match="is -1, and its key 0 is needed"):
        runner(recent, q, recent)
    with pytest.raises(hal.InvalidInput, match="block 5, which is out of range"):
        runner(whole, q, whole)
    with pytest.raises(hal.InvalidInput, match="expected the same counts"):
        runner(whole, q, hal.Batch.create([2], [2], [[0]], 4))


@pytest.mark.parametrize("bucket", [hal.Bucket(8, 3, 1), hal.Bucket(8, 8, 1), hal.Bucket(3, 3, 1, decode_only=True)])
def test_rows_may_stand_for_sequences(bucket):
    def step(x, scale, batch):
        last = x[(batch.query_start[1:] - 1).clamp(min=0)]
        return {"tokens": x + 1, "sequences": last * scale[:, None], "nothing": None}

    runner = hal.GraphRunner(hal.get_backend("cpu"), step, [bucket], per_sequence=[1])
    for lengths in ([1, 1], [3, 2], [1, 1, 0], [2, 0], [1], [2, 2, 4]):
        arguments = torch.randn(sum(lengths), 5), torch.randn(len(lengths)), hal.Batch.create(lengths, lengths)
        torch.testing.assert_close(runner(*arguments), step(*arguments))
    assert runner.captured == [bucket]
    with pytest.raises(hal.InvalidInput, match="list it in per_sequence"):
        hal.GraphRunner(hal.get_backend("cpu"), step, [bucket])(*arguments)


Result = dataclasses.make_dataclass("Result", ["rows"])


@pytest.mark.parametrize("step", [Result, len, lambda x: x.sum(0), lambda x: x.T, lambda x: x @ x.T, torch.sum])
def test_an_output_that_cannot_be_cut_to_the_call_is_refused(step):
    with pytest.raises(hal.InvalidInput, match="step returned"):
        hal.GraphRunner(hal.get_backend("cpu"), step, [4])(torch.ones(3, 4))


def test_a_runner_inside_a_runner_is_not_stale():
    backend = hal.get_backend("cpu")
    linear = backend.build(hal.LinearSpec(3, 3, "float32", capture=True), weight=torch.eye(3))
    inner = hal.GraphRunner(backend, linear, [2])
    x = inner(torch.ones(2, 3)).clone()
    outer = hal.GraphRunner(backend, lambda x: inner(x) + 1, [2])
    assert [outer(x * value)[0, 0].item() for value in (5, 7)] == [6, 8]
    replay = backend.capture(lambda: linear(x))
    with pytest.raises(hal.CaptureError, match="replayed inside a capture"):
        backend.capture(lambda: replay(None))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inputs_are_written_and_outputs_fed_back_as_in_an_eager_call(mode):
    with mode():
        runner = hal.GraphRunner(hal.get_backend("cpu"), lambda a, b: (b, a.add_(1)), [4])
        a, b = torch.zeros(2), torch.full((2,), 5.0)
        first = runner(a, b)
        assert a.tolist() == [1, 1] and b.tolist() == [5, 5]
        assert [each.tolist() for each in runner(*map(torch.clone, first))] == [[1, 1], [6, 6]]
        swap = hal.GraphRunner(hal.get_backend("cpu"), lambda a, b: (b, a), [4])
        assert [each.tolist() for each in swap(*swap(a, b))] == [[1, 1], [5, 5]]
