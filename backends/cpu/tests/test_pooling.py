"""Pooling and hyper-connections against the reference, on every build."""

import pytest
import torch

import hal

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def weights_of(spec):
    generator = torch.manual_seed(0)
    return {name: torch.randn(weight.shape, generator=generator) for name, weight in spec.tensors().items()}


def assert_close(got, want, dtype):
    torch.testing.assert_close(got, want, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "gated": False, "normed": True, "rope": hal.RopeSpec(rotary_dim=10)},
        {"dtype": "float16", "max_drafts": 2},
        {
            "dtype": "bfloat16",
            "overlap": True,
            "rope": hal.RopeSpec(rotary_dim=6, pairing="adjacent"),
            "rotates_last": True,
        },
    ],
    ids=["mean", "gated", "overlapping"],
)
def test_pooling_continues_from_its_tail_and_saves_it(cpu, reference, options):
    spec = hal.PoolingSpec(head_dim=37, pool_ratio=3, saves_state=True, **options)
    ops = [backend.build(spec, **weights_of(spec)) for backend in (cpu, reference)]
    states, lengths = [op.new_state(4) for op in ops], torch.zeros(3, dtype=torch.int32)
    for state in states:
        state.tail.fill_(torch.nan)
    for queries in ([11, 2, 4], [1, 1, 3], [2, 14, 0]):
        lengths += torch.tensor(queries)
        tables = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
        batch = hal.Batch.create(queries, lengths.tolist(), tables, 8, state_slots=[2, 0, 1])
        values, gates = torch.randn(2, sum(queries), spec.width).to(spec.dtype)
        saving = {"save_lens": torch.tensor([0, lengths[1] - queries[1] // 2, 0]).int()}
        saving["save_slots"] = torch.tensor([0, 3, 0]).int()
        (rows, slots), (want_rows, want_slots) = (
            op(values, gates if spec.gated else None, state, batch, **saving)
            for op, state in zip(ops, states, strict=True)
        )
        assert_close(rows, want_rows, spec.dtype)
        assert torch.equal(slots, want_slots)
        torch.testing.assert_close(states[0].tail, states[1].tail, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float32"}, {"dtype": "bfloat16", "mixes": False, "post_eps": 0.1}, {"dtype": "float16", "final": True}],
    ids=["mixed", "unmixed", "final"],
)
def test_hyper_connections(cpu, reference, options):
    spec = hal.HyperConnectionSpec(hidden_size=45, num_streams=3, **options)
    weights = weights_of(spec)
    weights["weight"] /= 12
    ops = [backend.build(spec, **weights) for backend in (cpu, reference)]
    streams, update = torch.randn(5, 3, 45).to(spec.dtype), torch.randn(5, 45).to(spec.dtype)
    for after in ({}, {"update": update, "gains": torch.rand(5, spec.num_gains)}):
        assert_close(*(op(streams, **after) for op in ops), spec.dtype)


def test_hyper_connections_give_a_token_the_same_bits_in_any_chunk():
    spec = hal.HyperConnectionSpec(hidden_size=4096, num_streams=4, dtype="bfloat16")
    op = hal.get_backend("cpu", strict=True).build(spec, **weights_of(spec))
    streams, update, gains = torch.randn(50, 4, 4096).bfloat16(), torch.randn(50, 4096).bfloat16(), torch.rand(50, 20)
    together, alone = op(streams, update=update, gains=gains), op(streams[-1:], update=update[-1:], gains=gains[-1:])
    assert all(torch.equal(many[-1:], one) for many, one in zip(together, alone, strict=True))
