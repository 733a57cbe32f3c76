import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hal
from hal.core.graph.compiling import is_tracing, trace
from hal.core.pools import Pool
from hal.testing import sample_weights
from hal.vendor import Tape, launch

ATTENTION = hal.AttentionSpec(4, 2, 4, "float32", block_size=4, capture=True)
# (query_lens, kv_lens): growing, shrinking, mixed, and past the largest bucket.
STEPS = [
    ([3, 2, 1], [3, 2, 1]),
    ([1, 1, 1], [4, 3, 2]),
    ([1], [5]),
    ([2, 3], [7, 6]),
    ([1, 1], [8, 7]),
    ([4, 5], [12, 12]),
]
BUCKETS = [hal.Bucket(4, 4, 3, decode_only=True), hal.Bucket(8, 3, 3)]


class Layer:
    """Every op, chained."""

    def __init__(self, backend):
        def build(spec):
            return backend.build(spec.replace(capture=True), **sample_weights(spec))

        self.norm = build(hal.NormSpec(16, "float32"))
        self.qkv = build(hal.QKVSpec(ATTENTION, 16, rope=hal.RopeSpec(), qk_norm="per_head", output_gate=True))
        self.attention = build(ATTENTION)
        self.linear = build(hal.LinearSpec(16, 16, "float32"))
        self.delta = build(hal.DeltaNetSpec(1, 2, 4, 4, "float32"))
        self.router = build(hal.RouterSpec(16, 2))
        self.experts = build(hal.ExpertsSpec(16, 2, 16, 4, "float32"))
        self.moe = build(hal.MoESpec(hal.RouterSpec(4, 2), hal.ExpertsSpec(4, 2, 16, 8, "float32"), shared=4))
        self.cache, self.state = self.attention.new_cache(9), self.delta.new_state(3)

    def __call__(self, x, batch):
        q, gate = self.qkv(self.norm(x), self.cache, batch)
        attended = self.attention(q, self.cache, batch) * gate.sigmoid()
        h, x = self.norm(self.linear(attended.flatten(1)), residual=x)
        mixed = self.delta(h, x[:, :2], x[:, 2:4], self.state, batch)
        return self.moe(h) + self.experts(h, *self.router(x)), mixed

    def pools(self):
        return self.cache.k, self.cache.v, self.state.conv, self.state.recurrent


def batch_for(query_lens, kv_lens):
    tables = [[3 * i + 2, 3 * i, 3 * i + 1] for i in range(len(kv_lens))]
    return hal.Batch.create(query_lens, kv_lens, tables, 4, state_slots=range(len(kv_lens)))


def assert_follows_eager(backend, layer, run, steps):
    eager = Layer(backend)
    for lengths in steps:
        batch = batch_for(*lengths)
        x = torch.randn(batch.num_tokens, 16, generator=torch.Generator().manual_seed(sum(lengths[1])))
        torch.testing.assert_close(run(x, batch), eager(x, batch), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(layer.pools(), eager.pools(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_replay_equals_eager_and_python_runs_only_to_capture(backend, mode):
    calls = []
    with mode():
        layer = Layer(backend)
        runner = hal.GraphRunner(backend, lambda x, batch: calls.append(len(x)) or layer(x, batch), BUCKETS)
        assert_follows_eager(backend, layer, runner, STEPS)
    assert runner.captured == BUCKETS[::-1]
    assert calls == [8, 8, 4, 4, 9]


def test_a_replay_refuses_what_the_ops_would(backend):
    layer = Layer(backend)
    runner = hal.GraphRunner(backend, layer, BUCKETS)
    with pytest.raises(hal.InvalidInput, match="block 9, which is out of range"):
        runner(torch.ones(1, 16), hal.Batch.create([1], [1], [[9]], 4, state_slots=[0]))
    with pytest.raises(hal.InvalidInput, match="input 0 has 2 rows; expected 1"):
        runner(torch.ones(2, 16), batch_for([1], [1]))
    assert not any(pool.any() for pool in layer.pools())


def test_graph_levels_are_enforced():
    backend = hal.get_backend("reference")
    layer = Layer(backend)
    layer.attention.support = layer.attention.support.model_copy(update={"graph": "decode"})
    runner = hal.GraphRunner(backend, layer, BUCKETS)
    with pytest.warns(hal.FallbackWarning, match="runs eagerly.*only for decode"):
        assert_follows_eager(backend, layer, runner, STEPS)
    assert runner.captured == BUCKETS[:1]
    layer.norm.support = layer.norm.support.model_copy(update={"graph": "none"})
    with pytest.raises(hal.CaptureError, match="norm kernel reference cannot be captured"):
        hal.GraphRunner(backend, layer.norm, [4])(torch.ones(2, 16))


UNSAFE = [
    lambda x: x * x.sum().item(),
    lambda x: x if x.sum() > 0 else -x,
    lambda x: x * len(x.tolist()),
    lambda x: x * x.numpy().sum(),
    lambda x: x.cpu() + 1,
    lambda x: x.to("cpu") + 1,
    lambda x: x[x > 0],
    lambda x: x.nonzero(),
    lambda x: x.unique(),
    lambda x: torch.bincount(x.long()),
    lambda x: x.repeat_interleave(x.long()),
    lambda x: x + torch.tensor([1.0, 2, 3, 4]),
    lambda x: x[[0, 2, 1, 3]],
    lambda x: x.clone().index_put_((x == 0,), x),
    lambda x: x[: x.long().max()],
    lambda x: x * torch.equal(x, x),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("step", UNSAFE)
def test_what_would_break_on_a_device_fails_here_with_its_line(step, mode):
    with mode(), pytest.raises(hal.CaptureError, match=f"test_graphs.py:{step.__code__.co_firstlineno}: lambda"):
        hal.GraphRunner(hal.get_backend("reference"), step, [4])(torch.ones(4))
    assert not hal.vendor.is_capturing()


def test_a_tape_freezes_scalars_and_follows_tensors():
    x, out, factor = torch.ones(2, 3), torch.zeros(2, 3), [2.0]
    with Tape() as tape:
        launch(lambda source, target, by: target.copy_(source * by[0] * source.sum().item()), x, out, factor)
        result = (out.bfloat16() * 0.5).t_().unsqueeze_(0)
        result[0, 0] = 7
        result[result > 100] = -1
    x.fill_(2)
    factor[0] = 100.0
    tape.replay()
    assert result.tolist() == [[[7, 7], [24, 24], [24, 24]]] and result.dtype is torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_trace_serves_every_batch_and_keeps_its_writes(compiler):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    backend, counter = hal.get_backend("cpu"), CompileCounterWithBackend(compiler)
    layer = Layer(backend)
    steps = [STEPS[0], STEPS[1], ([5], [9]), ([1, 1], [10, 4]), ([2, 8], [12, 12])]
    assert_follows_eager(backend, layer, torch.compile(layer, backend=counter, fullgraph=True, dynamic=True), steps)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_cache_writes_survive_compilation():
    torch._dynamo.reset()
    attention = hal.get_backend("cpu").build(ATTENTION)
    cache = attention.new_cache(9)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def step(q, k, batch):
        cache.write(k, -k, batch.slots)
        return attention(q, cache, batch)

    batch, q, k = batch_for([3, 2], [3, 2]), torch.randn(5, 4, 4), torch.randn(5, 2, 4)
    out = step(q, k, batch)
    torch.testing.assert_close(cache.read(batch.slots), (k, -k))
    torch.testing.assert_close(out, attention(q, cache, batch))


@pytest.mark.slow
def test_inductor_keeps_the_rest_of_a_cache_that_shares_its_storage():
    torch._dynamo.reset()
    qkv = hal.get_backend("cpu").build(hal.QKVSpec(ATTENTION, 16, projected=True))
    compiled, eager = (torch.arange(4.0).view(4, 1, 1, 1, 1).repeat(1, 9, 4, 2, 4) for _ in range(2))
    x, batch = torch.randn(5, 32), batch_for([3, 2], [3, 2])
    step = torch.compile(lambda *arguments: qkv(*arguments), fullgraph=True, dynamic=True)
    step(x, hal.KVCache(compiled[2], compiled[3]), batch)
    qkv(x, hal.KVCache(eager[2], eager[3]), batch)
    assert torch.equal(compiled, eager)


class Ledger(Pool):
    """Three tensors of three dtypes, written by a call with three results of three shapes."""

    def record(self, x):
        if is_tracing():
            results = ((x.shape, x.dtype), (x.shape[:1], torch.int64), ((), torch.float16))
            return trace(self._handle, [x], *results, pool=self._traced)
        codes, scales, calls = self._tensors
        codes.copy_(x.sign())
        scales.copy_(x.abs().amax(1))
        calls += 1
        return x * 2, x.argmax(1), x.sum().half()

    def _untraced(self, inputs, pool):
        return self._over(*pool).record(*inputs)


@pytest.mark.slow
def test_a_compiled_call_may_write_any_pool_and_return_any_shapes():
    torch._dynamo.reset()
    compiled, eager = (
        Ledger(torch.zeros(2, 3, dtype=torch.int8), torch.zeros(2), torch.zeros(2, dtype=torch.int32)) for _ in range(2)
    )
    x = torch.tensor([[1.0, -4, 2], [0, 3, -1]])
    step = torch.compile(lambda x: compiled.record(x), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(x), eager.record(x))
    torch.testing.assert_close(compiled._tensors, eager._tensors)
    assert (compiled._tensors[1].tolist(), compiled.nbytes) == ([4, 3], 22)


class Doubler:
    def __call__(self, x):
        return x * 2


def callable_objects_share_a_trace():
    """Older torch guards on the identity of any object that is called."""
    from torch._dynamo.testing import CompileCounter

    counter = CompileCounter()
    step = torch.compile(lambda layer, x: layer(x), backend=counter, fullgraph=True)
    for layer in [Doubler(), Doubler()]:
        step(layer, torch.ones(2))
    return counter.frame_count == 1


@pytest.mark.slow
def test_layers_and_copied_batches_share_a_trace_while_other_threads_run_eagerly():
    shared = callable_objects_share_a_trace()
    torch._dynamo.reset()
    backend, batch, x = hal.get_backend("cpu"), batch_for([3], [3]), torch.ones(3, 32)
    spec, eager_results = hal.QKVSpec(ATTENTION, 32), []
    layers = [backend.build(spec, **sample_weights(spec, seed=seed)) for seed in range(10)]
    if not shared:
        layers = layers[:1] * 10
    cache = backend.build(ATTENTION).new_cache(9)

    def compiler(graph, inputs):
        with ThreadPoolExecutor() as pool:
            eager_results.append(pool.submit(layers[0], x, cache, batch).result())
        return graph

    step = torch.compile(lambda layer, batch: layer(x, cache, batch), backend=compiler, fullgraph=True)
    for layer in layers:
        assert torch.equal(step(layer, pickle.loads(pickle.dumps(batch_for([3], [3])))), layer(x, cache, batch))
    assert len(eager_results) == 1


def test_a_scalar_tensor_starts_afresh_at_each_replay():
    runner = hal.GraphRunner(hal.get_backend("reference"), lambda x: x + torch.tensor(0.0).add_(x.sum()), [2])
    assert [runner(torch.ones(2)).tolist() for _ in range(2)] == [[3, 3], [3, 3]]


def test_padding_sequences_fit_a_decode_bucket_only_at_the_end():
    bucket = hal.Bucket(4, 4, 1, decode_only=True)
    assert hal.Batch.create([1, 1, 0], [3, 2, 0], [[0], [1], []], 4, pad_to=bucket).slots.tolist() == [2, 5, -1, -1]
    with pytest.raises(hal.InvalidInput, match="this batch needs"):
        hal.Batch.create([1, 0, 1], [3, 0, 2], [[0], [], [1]], 4, pad_to=bucket)
