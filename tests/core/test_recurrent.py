"""Drafts and saved states, held against plain calls on the tokens that count."""

import pytest
import torch

import hal
from hal.testing import sample_weights

pytestmark = pytest.mark.filterwarnings("ignore::hal.FallbackWarning")
MARKED = {"max_drafts": 3, "saves_state": True}
SPECS = {
    "deltanet": hal.DeltaNetSpec(1, 2, 8, 12, "float32", **MARKED),
    "kda": hal.DeltaNetSpec(2, 2, 8, 8, "float32", decay_per_channel=True, **MARKED),
    "bounded": hal.DeltaNetSpec(1, 2, 8, 8, "float32", decay_per_channel=True, decay_bound=-5, conv_size=1, **MARKED),
    "mamba2": hal.Mamba2Spec(4, 6, 2, 8, "float32", **MARKED),
}
KERNELS = {
    "reference": lambda: hal.get_backend("reference"),
    "portable": lambda: hal.get_backend("cpu").with_kernel("portable"),
    "cpu": lambda: hal.get_backend("cpu"),
}


def build(kernel, spec):
    return KERNELS[kernel]().build(spec, **sample_weights(spec))


def tokens(spec, count):
    sizes = spec.state_sizes
    widths = [sizes.channels, sizes.heads * sizes.decays, sizes.heads][: 3 if spec.op == "deltanet" else 2]
    generator = torch.Generator().manual_seed(count)
    return [torch.randn(count, width, generator=generator) for width in widths]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def alone(spec, inputs):
    """The outputs and the state of a new sequence, from a spec that knows no marks."""
    op = build("reference", spec.replace(max_drafts=0, saves_state=False))
    state, count = op.new_state(1), len(inputs[0])
    return op(*inputs, state, hal.Batch.create([count], [count], state_slots=[0])), state


def assert_holds(state, slot, spec, inputs):
    want = alone(spec, inputs)[1]
    assert torch.equal(state.conv[slot], want.conv[0])
    torch.testing.assert_close(state.recurrent[slot], want.recurrent[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", SPECS)
def test_a_mixed_batch_verifies_saves_and_commits(name, kernel, capture):
    spec = SPECS[name].replace(capture=capture)
    op = build(kernel, spec)
    state, streams = op.new_state(5), [tokens(spec, count) for count in (9, 21, 3)]
    state.recurrent.fill_(torch.nan)
    op(*(x[:5] for x in streams[0]), state, hal.Batch.create([5], [5], state_slots=[2]))

    # A token with three drafts, a prompt that is saved, and a new sequence of nothing but drafts.
    batch = hal.Batch.create([4, 21, 3], [9, 21, 3], state_slots=[2, 0, 3])
    inputs = [torch.cat([first[5:], *others]) for first, *others in zip(*streams, strict=True)]
    out = op(*inputs, state, batch, drafts=ints(3, 0, 3), save_lens=ints(6, 16, 0), save_slots=ints(4, 1, 0))
    want = torch.cat([alone(spec, stream)[0] for stream in streams])[5:]
    torch.testing.assert_close(out, want, atol=1e-5, rtol=1e-4)
    for slot, stream, length in ((2, 0, 6), (4, 0, 6), (0, 1, 21), (1, 1, 16), (3, 2, 0)):
        assert_holds(state, slot, spec, [x[:length] for x in streams[stream]])

    op.commit(state, hal.Batch.create([1, 1, 1], [3, 9, 22], state_slots=[3, 2, 0]), ints(2, 2, 0))
    for slot, stream, length in ((2, 0, 8), (0, 1, 21), (3, 2, 2)):
        assert_holds(state, slot, spec, [x[:length] for x in streams[stream]])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["kda", "mamba2"])
def test_a_graph_clamps_marks_that_it_cannot_check(name, kernel):
    spec = SPECS[name]
    op, inputs = build(kernel, spec), tokens(spec, 5)
    state, batch = op.new_state(2), hal.Batch.create([5], [5], state_slots=[1])
    drafts, lengths, slots, accepted = ints(9), ints(2), ints(7), ints(8)
    with hal.vendor.Tape():
        op(*inputs, state, batch, drafts=drafts, save_lens=lengths, save_slots=slots)
        op.commit(state, batch, accepted)
    assert_holds(state, 1, spec, inputs)
    assert not state.recurrent[0].any()


@pytest.mark.parametrize("name", ["kda", "mamba2"])
def test_verifying_and_committing_compile(name):
    spec = SPECS[name]
    op, inputs = build("cpu", spec), tokens(spec, 4)
    state, batch = op.new_state(1), hal.Batch.create([4], [4], state_slots=[0])

    def step(drafts, accepted):
        out = op(*inputs, state, batch, drafts=drafts)
        op.commit(state, batch, accepted)
        return out

    out = torch.compile(step, backend="aot_eager", fullgraph=True)(ints(3), ints(1))
    torch.testing.assert_close(out, alone(spec, inputs)[0], atol=1e-5, rtol=1e-4)
    assert_holds(state, 0, spec, [x[:2] for x in inputs])


@pytest.mark.parametrize("kernel", ["portable", "cpu"])
@pytest.mark.parametrize("name", ["kda", "bounded"])
def test_any_decay_stays_finite(name, kernel):
    spec = SPECS[name]
    qkv, a, b = tokens(spec, 40)
    a[::3, ::2], a[1::3, 1::2], a[20] = 3e38, -3e38, 1e4
    op = build(kernel, spec)
    out = op(qkv, a, b, op.new_state(1), hal.Batch.create([40], [40], state_slots=[0]))
    torch.testing.assert_close(out, alone(spec, [qkv, a, b])[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("marks", "words"),
    [
        ({"drafts": ints(4, 0)}, r"drafts\[0\] is 4; expected 0 to 3"),
        ({"drafts": ints(0, 3)}, r"drafts\[1\] is 3; expected 0 to 2"),
        ({"drafts": ints(1)}, "drafts has shape"),
        ({"drafts": [1, 1]}, "drafts is list"),
        ({"save_lens": ints(4, 0)}, "save_slots is NoneType"),
        ({"save_lens": ints(3, 0), "save_slots": ints(2, 0)}, "above 3 and at most 8"),
        ({"save_lens": ints(8, 0), "save_slots": ints(2, 0), "drafts": ints(1, 0)}, "at most 7"),
        ({"save_lens": ints(8, 0), "save_slots": ints(3, 0)}, "out of range"),
        ({"save_lens": ints(8, 0), "save_slots": ints(1, 0)}, "writes already"),
        ({"save_lens": ints(8, 1), "save_slots": ints(2, 2)}, "writes already"),
    ],
)
def test_bad_marks_are_refused_before_any_write(marks, words):
    op = build("cpu", SPECS["mamba2"])
    state = op.new_state(3)
    with pytest.raises(hal.InvalidInput, match=words):
        op(*tokens(op.spec, 7), state, hal.Batch.create([5, 2], [8, 2], state_slots=[0, 1]), **marks)
    assert not state.conv.any()


def test_marks_need_their_options():
    marked, plain = (build("cpu", SPECS["deltanet"].replace(max_drafts=n, saves_state=False)) for n in (3, 0))
    inputs, batch = tokens(plain.spec, 2), hal.Batch.create([2], [2], state_slots=[0])
    for words, call in {
        "drafts needs a spec with max_drafts": lambda: plain(*inputs, plain.new_state(1), batch, drafts=ints(1)),
        "commit needs a spec with max_drafts": lambda: plain.commit(plain.new_state(1), batch, ints(1)),
        "saves_state=True": lambda: plain(*inputs, plain.new_state(2), batch, save_lens=ints(1), save_slots=ints(1)),
        "state.draft_inputs is NoneType": lambda: marked(*inputs, plain.new_state(1), batch),
        r"accepted\[0\] is 4": lambda: marked.commit(marked.new_state(1), batch, ints(4)),
    }.items():
        with pytest.raises(hal.InvalidInput, match=words):
            call()
