"""The gated delta net against the reference, on every build of the kernels."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.testing import sample_weights
from hal.vendor import Tape

SMALL = hal.DeltaNetSpec(num_key_heads=2, num_value_heads=4, key_dim=16, value_dim=16, dtype="float32")
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def build(backend, spec=SMALL):
    return backend.build(spec, **sample_weights(spec))


def inputs(spec, tokens, gate_dtype=torch.float32):
    """Strided, as the columns of one projection are."""
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(tokens, sum(spec.widths) + 3, generator=generator).to(spec.dtype)[:, 3:]
    a, b = torch.randn(tokens, 2 * spec.num_value_heads, generator=generator).to(gate_dtype).chunk(2, 1)
    return qkv, a.sub_(2), b


def used_state(op, slots=4):
    state, generator = op.new_state(slots), torch.Generator().manual_seed(1)
    for pool in (state.conv, state.recurrent):
        pool.copy_(torch.randn(pool.shape, generator=generator) / 2)
    return state


def run(op, arguments, batch):
    state = used_state(op)
    return op(*arguments, state, batch), state.conv, state.recurrent


def assert_close(got, expected):
    """Only results and states are rounded, so each may be one step of its dtype away."""
    for found, wanted in zip(got, expected, strict=True):
        torch.testing.assert_close(found, wanted, atol=3e-6, rtol=torch.finfo(wanted.dtype).eps + 1e-5)


def unchecked(tokens, query_start, kv_lens, state_slots):
    return hal.Batch.from_tensors(
        query_start=torch.tensor(query_start),
        kv_lens=torch.tensor(kv_lens),
        state_slots=torch.tensor(state_slots),
        block_table=torch.zeros(len(kv_lens), 1, dtype=torch.int32),
        slots=torch.full((tokens,), -1),
        positions=torch.arange(tokens),
        block_size=1,
    )


@st.composite
def specs(draw):
    key_heads, sizes = draw(st.integers(1, 2)), st.sampled_from([16, 32, 64]) | st.integers(1, 70)
    return hal.DeltaNetSpec(
        num_key_heads=key_heads,
        num_value_heads=key_heads * draw(st.integers(1, 3)),
        key_dim=draw(sizes),
        value_dim=draw(sizes),
        dtype=draw(dtypes),
        conv_size=draw(st.sampled_from([4, 1, 2, 7, 19])),
        state_dtype=draw(st.none() | dtypes),
    )


sequences = st.tuples(st.integers(0, 3) | st.sampled_from([1, 15, 16, 17, 37]), st.sampled_from([0, 9]))


@settings(max_examples=40)
@given(specs(), st.lists(sequences, min_size=1, max_size=4), st.permutations([3, 2, 0, -1]), dtypes)
def test_any_batch_matches_the_reference(cpu, reference, set_threads, spec, lengths, slots, gate_dtype):
    set_threads(1)
    queries, keys = [new for new, _ in lengths], [new + old for new, old in lengths]
    batch = hal.Batch.create(queries, keys, state_slots=slots[: len(lengths)], pad_to=sum(queries) + 1)
    arguments = inputs(spec, batch.num_tokens, gate_dtype)
    for tensor in arguments:
        tensor[-1] = math.nan
    assert_close(*(run(build(backend, spec), arguments, batch) for backend in (cpu, reference)))


def test_qwen_sizes_match_the_reference(cpu, reference):
    spec = hal.DeltaNetSpec(num_key_heads=1, num_value_heads=2, key_dim=128, value_dim=128, dtype="bfloat16")
    batch = hal.Batch.create([1, 20], [5, 20], state_slots=[1, 0])
    assert_close(*(run(build(backend, spec), inputs(spec, 21), batch) for backend in (cpu, reference)))


@pytest.mark.parametrize("pattern", [[-100.0], [1e4], [3e4, -9, -9, -9, -9], [-20.0, 20.0]])
def test_extreme_decay_loses_no_accuracy(cpu, reference, pattern):
    qkv, a, b = inputs(SMALL, 40)
    a[:] = torch.tensor(pattern).repeat(40)[:40, None]
    arguments = (qkv[:1].expand(40, -1), a, b + 5)  # repeated keys, fully written, make a chunk's system hardest
    batch = hal.Batch.create([39, 1], [50, 50], state_slots=[0, 1])
    assert_close(*(run(build(backend), arguments, batch) for backend in (cpu, reference)))


@pytest.mark.parametrize("tokens", [1, 2, 20])
def test_a_new_sequence_ignores_what_its_slot_held(cpu, tokens):
    op, batch = build(cpu), hal.Batch.create([tokens], [tokens], state_slots=[0])
    clean, dirty = op.new_state(1), op.new_state(1)
    dirty.conv.fill_(math.nan)
    dirty.recurrent.fill_(math.nan)
    assert torch.equal(op(*inputs(SMALL, tokens), dirty, batch), op(*inputs(SMALL, tokens), clean, batch))
    assert torch.equal(dirty.conv, clean.conv)
    assert torch.equal(dirty.recurrent, clean.recurrent)


def test_a_nan_does_not_reach_earlier_tokens(cpu):
    qkv, a, b = inputs(SMALL, 12)
    qkv[7] = math.nan
    out, _, _ = run(build(cpu), (qkv, a, b), hal.Batch.create([12], [12], state_slots=[0]))
    assert out.isnan().flatten(1).any(1).tolist() == [False] * 7 + [True] * 5


def test_bits_depend_on_neither_the_batch_nor_the_threads(cpu, set_threads):
    op, arguments = build(cpu), inputs(SMALL, 41)
    set_threads(3)
    together, _, _ = run(op, arguments, hal.Batch.create([40, 1], [50, 9], state_slots=[0, 1]))
    set_threads(1)
    for rows, length, slot in [(slice(0, 40), 50, 0), (slice(40, 41), 9, 1)]:
        batch = hal.Batch.create([rows.stop - rows.start], [length], state_slots=[slot])
        assert torch.equal(run(op, [tensor[rows] for tensor in arguments], batch)[0], together[rows])


@pytest.mark.parametrize("tokens", [1, 18])
@pytest.mark.parametrize(("value_dim", "state_dtype"), [(128, "float32"), (70, "float32"), (80, "bfloat16")])
def test_sharing_a_key_head_between_threads_changes_no_bit(cpu, set_threads, tokens, value_dim, state_dtype):
    spec = SMALL.replace(num_key_heads=1, num_value_heads=2, key_dim=250, value_dim=value_dim, state_dtype=state_dtype)
    op, batch = build(cpu, spec), hal.Batch.create([tokens], [30], state_slots=[1])
    set_threads(1)
    whole = run(op, inputs(spec, tokens), batch)
    for threads in (2, 7):
        set_threads(threads)
        assert all(map(torch.equal, run(op, inputs(spec, tokens), batch), whole))


@pytest.mark.slow
def test_one_token_keeps_many_threads_busy(count_tasks):
    spec = hal.DeltaNetSpec(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, dtype="bfloat16")
    op, batch = build(hal.get_backend("cpu", strict=True), spec), hal.Batch.create([1], [9], state_slots=[0])
    state = op.new_state(1)
    for threads in (32, 48, 64, 96, 128):
        sharing = count_tasks(threads, lambda: op(*inputs(spec, 1), state, batch))
        assert (sharing.barriers, sharing.alone) == (1, [])
        assert sharing.efficiency > (0.99 if threads in (32, 64, 128) else 0.65)


@pytest.mark.parametrize(
    ("query_start", "kv_lens", "state_slots", "message"),
    [
        ([0, 2, 4], [5, 5], [0, 1], r"query_start\[2\] is 4"),
        ([0, 2, 1], [5, 5], [0, 1], r"query_start\[2\] is 1"),
        ([0, 2, 3], [5, -1], [0, 1], r"kv_lens\[1\] is -1"),
        ([0, 2, 3], [5, 5], [0, 4], r"state_slots\[1\] is 4, which is out of range; expected 0 to 3"),
        ([0, 2, 3], [5, 5], [2, 2], "is 2, as another's is"),
    ],
)
def test_a_bad_batch_is_refused_before_any_write(cpu, query_start, kv_lens, state_slots, message):
    op = build(cpu)
    state, before = used_state(op), used_state(op)
    with pytest.raises(hal.InvalidInput, match=message):
        op(*inputs(SMALL, 3), state, unchecked(3, query_start, kv_lens, state_slots))
    assert torch.equal(state.conv, before.conv)
    assert torch.equal(state.recurrent, before.recurrent)


def test_a_replay_reads_the_batch_afresh(cpu):
    op, arguments, batch = build(cpu), inputs(SMALL, 5), unchecked(5, [0, 0, 0], [0, 0], [-1, -1])
    state, step = used_state(op), unchecked(5, [0, 3, 4], [3, 8], [2, 0])
    with Tape() as tape:
        out = op(*arguments, state, batch)
    for name in ("query_start", "kv_lens", "state_slots"):
        getattr(batch, name).copy_(getattr(step, name))
    tape.replay()
    assert all(map(torch.equal, (out, state.conv, state.recurrent), run(op, arguments, step)))
