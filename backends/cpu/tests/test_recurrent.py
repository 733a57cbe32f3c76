"""Kimi delta attention, Mamba-2, drafts and saved states against the reference, on every build of the kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.testing import sample_weights

KDA = hal.DeltaNetSpec(1, 2, 40, 128, "float32", decay_per_channel=True, max_drafts=4, saves_state=True)
MAMBA = hal.Mamba2Spec(6, 64, 2, 40, "float32", max_drafts=4, saves_state=True)


def inputs(spec, tokens):
    sizes, generator = spec.state_sizes, torch.Generator().manual_seed(0)
    widths = [sizes.channels, sizes.heads * sizes.decays, sizes.heads][: 2 if spec.op == "mamba2" else 3]
    x, a, *b = torch.randn(tokens, sum(widths), generator=generator).to(spec.dtype).split(widths, 1)
    return x, a.sub_(2), *b


def run(backend, spec, arguments, batch, accepted=None, **marks):
    """The output, and the states before and after any commit."""
    op, generator = backend.build(spec, **sample_weights(spec)), torch.Generator().manual_seed(1)
    state = op.new_state(6)
    for pool in (state.conv, state.recurrent):
        pool.copy_(torch.randn(pool.shape, generator=generator) / 2)
    out = op(*arguments, state, batch, **{name: torch.tensor(values) for name, values in marks.items()})
    verified = (state.conv.clone(), state.recurrent.clone())
    if accepted is not None:
        op.commit(state, batch, torch.tensor(accepted))
    return out, *verified, state.conv, state.recurrent


def assert_close(got, expected):
    for found, wanted in zip(got, expected, strict=True):
        largest = float(wanted.abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(
            found, wanted, atol=3e-6 * max(largest, 1), rtol=torch.finfo(wanted.dtype).eps + 1e-5
        )


@st.composite
def calls(draw):
    sizes = st.sampled_from([16, 64]) | st.integers(1, 70)
    key_heads, group, key_dim, value_dim = draw(st.integers(1, 2)), draw(st.integers(1, 3)), draw(sizes), draw(sizes)
    shared = {
        "dtype": draw(st.sampled_from(["float32", "bfloat16"])),
        "conv_size": draw(st.sampled_from([4, 1, 7])),
        "max_drafts": draw(st.sampled_from([4, 20])),
        "saves_state": True,
    }
    if draw(st.booleans()):
        spec = hal.Mamba2Spec(key_heads * group, value_dim, key_heads, key_dim, **shared)
    else:
        decay = {"decay_per_channel": draw(st.booleans()), "decay_bound": draw(st.sampled_from([None, -5.0]))}
        spec = hal.DeltaNetSpec(key_heads, key_heads * group, key_dim, value_dim, **shared, **decay)
    queries = draw(st.lists(st.sampled_from([1, 2, 5, 16, 21, 37]), min_size=1, max_size=3))
    earlier = [draw(st.sampled_from([0, 9])) for _ in queries]
    drafts = [draw(st.integers(0, min(new, spec.max_drafts))) for new in queries]
    saved = [draw(st.just(0) | st.integers(0, new - held)) for new, held in zip(queries, drafts, strict=True)]
    marks = {
        "drafts": drafts,
        "accepted": [draw(st.just(held) | st.integers(0, held)) for held in drafts],
        "save_lens": [old + new if new else 0 for old, new in zip(earlier, saved, strict=True)],
        "save_slots": [1, 3, 5][: len(queries)],
    }
    keys = [old + new for old, new in zip(earlier, queries, strict=True)]
    return spec, hal.Batch.create(queries, keys, state_slots=[4, 0, 2][: len(queries)]), marks


@settings(max_examples=40)
@given(calls())
def test_any_call_and_its_commit_match_the_reference(cpu, reference, set_threads, call):
    spec, batch, marks = call
    set_threads(1)
    arguments = inputs(spec, batch.num_tokens)
    assert_close(*(run(backend, spec, arguments, batch, **marks) for backend in (cpu, reference)))


@pytest.mark.parametrize("gates", [[-100.0], [1e4], [3e4, -9, -9, -9, -9]])
def test_channels_with_any_decay_lie_beside_ordinary_ones(cpu, reference, gates):
    qkv, a, b = inputs(KDA, 40)
    a[:, ::3] = torch.tensor(gates).repeat(40)[:40, None]
    batch = hal.Batch.create([39, 1], [50, 50], state_slots=[0, 1])
    assert_close(*(run(backend, KDA, (qkv, a, b), batch) for backend in (cpu, reference)))


@pytest.mark.parametrize("spec", [KDA, MAMBA], ids=["kda", "mamba2"])
@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_threads_change_no_bit(cpu, set_threads, spec, tokens):
    spec = spec.replace(**{"key_dim" if spec is KDA else "state_size": 130})
    batch, marks = (
        hal.Batch.create([tokens], [30], state_slots=[1]),
        {"drafts": [tokens // 5], "accepted": [tokens // 5]},
    )
    set_threads(1)
    whole = run(cpu, spec, inputs(spec, tokens), batch, **marks)
    set_threads(7)
    assert all(map(torch.equal, run(cpu, spec, inputs(spec, tokens), batch, **marks), whole))


@pytest.mark.parametrize("options", [{"gate_first": True, "num_groups": 3}, {"gate_activation": "sigmoid"}])
def test_gated_norms_match_the_reference(cpu, reference, options):
    spec = hal.NormSpec(111, "float32", gated=True, **options)
    x, gate, residual = torch.randn(3, 5, 111, generator=torch.Generator().manual_seed(0))
    ops = (backend.build(spec, **sample_weights(spec)) for backend in (cpu, reference))
    assert_close(*(op(x, gate=gate, residual=residual) for op in ops))
