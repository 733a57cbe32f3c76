"""Pooling, pooled attention and hyper-connections: against transformers, under speculation, and compiled."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.testing import sample_weights

BACKENDS = {
    "reference": lambda: hal.get_backend("reference"),
    "portable": lambda: hal.get_backend("reference").with_kernel("portable"),
}
ROPE = hal.RopeSpec(rotary_dim=4, pairing="adjacent")
SPEC = hal.PoolingSpec(head_dim=8, pool_ratio=4, dtype=torch.float32, overlap=True, normed=True, rope=ROPE)


@pytest.fixture(params=BACKENDS, scope="module")
def backend(request):
    return BACKENDS[request.param]()


@pytest.fixture
def v4():
    return pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")


def tensor(*values):
    return torch.tensor(values, dtype=torch.int32)


def feed(op, state, tokens, start, end, slot=0, **marks):
    batch = hal.Batch.create([end - start], [end], [list(range(20))], 5, state_slots=[slot])
    values, *gates = tokens[start:end].split(op.spec.width, 1)
    return op(values, gates[0] if gates else None, state, batch, **marks)


@pytest.mark.parametrize("overlap", [False, True])
def test_rows_are_those_of_transformers(v4, backend, overlap):
    spec = SPEC.replace(overlap=overlap, rotates_last=True)
    weights, tokens = sample_weights(spec), torch.randn(19, 2 * spec.width, generator=torch.Generator().manual_seed(0))
    op = backend.build(spec, **weights)
    rows, slots = feed(op, op.new_state(1), tokens, 0, 19)
    counts = torch.arange(20)[None]
    pooled, positions, *_ = v4.compress_kv(*tokens[None].chunk(2, -1), weights["bias"], counts, None, int(overlap))
    angles = (positions[..., None] * ROPE.frequencies(8)).repeat_interleave(2, -1)
    normed = torch.nn.functional.rms_norm(pooled, [8], weights["norm"], spec.eps)
    expected = v4.apply_rotary_pos_emb(normed[:, None], angles.cos(), angles.sin())[0, 0, :4]
    torch.testing.assert_close(rows[3::4], expected)
    assert slots.tolist() == [token if token % 4 == 3 else -1 for token in range(19)]
    assert not rows[slots < 0].any()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.lists(
        st.tuples(st.integers(1, 12), st.integers(0, 3), st.integers(0, 3), st.booleans()), min_size=2, max_size=5
    ),
)
def test_rejected_drafts_and_saved_tails_change_no_row(backend, ratio, overlap, gated, capture, steps):
    """Each step has sure tokens, right drafts and wrong ones. Some resume from a tail saved after their first token."""
    spec = SPEC.replace(pool_ratio=ratio, overlap=overlap, gated=gated, capture=capture, max_drafts=6, saves_state=True)
    op = backend.build(spec, **sample_weights(spec))
    tokens = torch.randn(100, spec.tail_shape[1], generator=torch.Generator().manual_seed(0))
    expected, _ = feed(op, op.new_state(1), tokens, 0, 100)
    state, length, slot = op.new_state(2), 0, 0
    state.tail.fill_(torch.nan)
    for sure, right, wrong, resumes in steps:
        end = length + sure + right
        marks = {"drafts": tensor(right + wrong), "save_lens": tensor(length + 1), "save_slots": tensor(1 - slot)}
        drafted = torch.cat([tokens[:end], torch.full_like(tokens, torch.nan)])
        rows, _ = feed(op, state, drafted, length, end + wrong, slot, **marks)
        torch.testing.assert_close(rows[: end - length], expected[length:end])
        length, slot = (length + 1, 1 - slot) if resumes else (end, slot)


def test_bad_calls_name_their_cause(backend):
    op = backend.build(SPEC, **sample_weights(SPEC))
    state, x, batch = op.new_state(2), torch.zeros(1, 16), hal.Batch.create([1], [1], state_slots=[0])
    for message, call in {
        "gates are missing": lambda: op(x, None, state, batch),
        "no state_slots": lambda: op(x, x, state, hal.Batch.create([1], [1])),
        "state slot 2": lambda: op(x, x, state, hal.Batch.create([1], [1], state_slots=[2])),
        "state.tail has shape": lambda: op(x, x, hal.PoolingState(state.tail[:, :4]), batch),
        "max_drafts above 0": lambda: op.commit(state, batch, tensor(0)),
        "saves_state=True": lambda: op(x, x, state, batch, save_lens=tensor(1), save_slots=tensor(1)),
    }.items():
        with pytest.raises(hal.InvalidInput, match=message):
            call()


def test_hyper_connections_are_those_of_transformers(v4, backend):
    config = v4.DeepseekV4Config(hidden_size=6, hc_mult=3, hc_eps=1e-2, hc_sinkhorn_iters=3)
    spec = hal.HyperConnectionSpec(hidden_size=6, num_streams=3, dtype=torch.float32, eps=1e-2, sinkhorn_steps=3)
    ops, modules = [], [v4.DeepseekV4HyperConnection(config), v4.DeepseekV4HyperHead(config)]
    for module, each in zip(modules, (spec, spec.replace(final=True)), strict=True):
        weights = sample_weights(each)
        module.load_state_dict(dict(zip(module.state_dict(), weights.values(), strict=True)))
        ops.append(backend.build(each, **weights))
    streams = torch.randn(5, 3, 6, generator=torch.Generator().manual_seed(0))
    expected = streams[None]
    for _ in range(2):
        post, mixing, x = modules[0](expected)
        expected = post[..., None] * x.sin()[:, :, None] + mixing.mT @ expected
    x, gains = ops[0](streams)
    x, gains, streams = ops[0](streams, update=x.sin(), gains=gains)
    torch.testing.assert_close(ops[1](streams, update=x.sin(), gains=gains), modules[1](expected)[0])
    with pytest.raises(hal.InvalidInput, match="gains is missing"):
        ops[0](streams, update=x)


@pytest.mark.parametrize("kernel", ["reference", "composed"])
def test_the_pooled_cache_may_have_blocks_of_its_own_while_the_window_frees_its(kernel):
    spec = hal.PooledAttentionSpec(2, 8, 3, 2, torch.float32, has_sinks=True, block_size=4, frees_blocks=True)
    weights, generator = sample_weights(spec), torch.Generator().manual_seed(0)
    op = hal.get_backend("reference").with_kernel(kernel, op=spec.op).build(spec, **weights)
    q, rows, pooled_rows = (torch.randn(shape, generator=generator) for shape in ([1, 2, 8], [3, 8], [5, 8]))
    cache, pooled = op.new_cache(1), op.new_pooled_cache(3)
    cache.write(rows, [0, 1, 2])
    pooled.write(pooled_rows, [9, 11, 1, 3, 5])
    batch, pooled_batch = (hal.Batch.create([1], [11], [table], 4) for table in ([-1, -1, 0], [2, 0, 1]))
    keys = torch.cat([rows, pooled_rows])
    expected = torch.cat([q[0] @ keys.T / 8**0.5, weights["sinks"][:, None]], 1).softmax(1)[:, :-1] @ keys
    torch.testing.assert_close(op(q, cache, pooled, batch, pooled_batch=pooled_batch)[0], expected)
    other_lengths = hal.Batch.create([1], [10], [[2, 0, 1]], 4)
    for message, call in {
        "is -1, and its key 0 is needed": lambda: op(q, cache, pooled, batch),
        "other lengths": lambda: op(q, cache, pooled, batch, pooled_batch=other_lengths),
        "cache has pool_ratio 2; expected 1": lambda: op(q, pooled, cache, batch),
        "indices is given": lambda: op(q, cache, pooled, batch, pooled_batch=pooled_batch, indices=q),
    }.items():
        with pytest.raises(hal.InvalidInput, match=message):
            call()


@pytest.mark.extended
def test_all_three_survive_compilation():
    torch._dynamo.reset()
    specs = [
        hal.HyperConnectionSpec(8, 2, torch.float32),
        hal.PoolingSpec(8, 2, torch.float32, saves_state=True),
        hal.PooledAttentionSpec(1, 8, 2, 2, torch.float32, block_size=4),
    ]
    connection, pooling, attention = (hal.get_backend("cpu").build(spec, **sample_weights(spec)) for spec in specs)

    def step(streams, cache, pooled, state, batch, saves):
        x, gains = connection(streams)
        cache.write(x, batch.slots)
        pooled.write(*pooling(x, x, state, batch, save_lens=saves, save_slots=saves))
        return connection(streams, update=attention(x[:, None], cache, pooled, batch)[:, 0], gains=gains)

    def run(step):
        pools = attention.new_cache(2), attention.new_pooled_cache(2), pooling.new_state(2)
        streams = torch.randn(5, 2, 8, generator=torch.Generator().manual_seed(0))
        results = step(streams, *pools, hal.Batch.create([5], [5], [[1, 0]], 4, state_slots=[0]), tensor(1))
        return *results, pools[1].latent, pools[2].tail

    torch.testing.assert_close(run(torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)), run(step))
