"""Nothing reaches a raw pointer unless it is a plain tensor with memory behind all of it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import hal
from hal.core.graph import compiling
from hal.core.memory import any_overlap
from hal.testing import sample_weights

LINEAR = hal.LinearSpec(8, 8, "float32", has_bias=True, capture=True)
ATTENTION = hal.AttentionSpec(2, 1, 8, "float32", block_size=4, cache_layout="strided", capture=True)


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def at_an_offset(like):
    return torch.stack([like, like])[1]


class Wrapper(torch.Tensor):
    """As DTensor is."""

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise AssertionError("it was used")


SPOILERS = {
    "freed": lambda x: shrunk(at_an_offset(x), 0),
    "one byte short": lambda x: shrunk(at_an_offset(x), 2 * x.nbytes - 1),
    "short and strided": lambda x: shrunk(torch.stack([x, x], -1)[..., 1], x.nbytes + 8),
    "wrapped": lambda x: torch.Tensor._make_wrapper_subclass(Wrapper, x.shape, x.stride(), 8),
    "negated": lambda x: torch.complex(x, -x).conj().imag,
    "all zero, with no memory": lambda x: torch._efficientzerotensor(x.shape),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_inputs_weights_and_caches_are_refused_by_name(backend, spoil):
    weights, pool = sample_weights(LINEAR), torch.zeros(2, 4, 1, 8)
    op, attention = backend.build(LINEAR, **weights), backend.build(ATTENTION)
    for name, call in [
        ("x", lambda: op(spoil(torch.ones(3, 8)))),
        ("input 0", lambda: hal.GraphRunner(backend, op, [4])(spoil(torch.ones(3, 8)))),
        ("weight", lambda: backend.build(LINEAR, **weights | {"weight": spoil(weights["weight"])})),
        ("bias", lambda: backend.build(LINEAR, **weights | {"bias": spoil(weights["bias"][None])})),
        ("v", lambda: attention.wrap_cache(pool, spoil(pool))),
        ("k", lambda: attention.new_cache(1).write(spoil(pool[0]), pool[0], [0, 1])),
    ]:
        with pytest.raises(hal.InvalidInput, match=f"^{name} (has (no memory|only)|is a)"):
            call()


def test_the_wrappers_of_vmap_are_refused_and_a_subclass_is_read_as_it_lies(backend):
    op, x = backend.build(LINEAR, **sample_weights(LINEAR)), torch.randn(3, 8)
    with pytest.raises(hal.InvalidInput, match="no memory"):
        torch.vmap(op)(x[None])

    class Lying(torch.Tensor):
        def data_ptr(self):
            return 8

    assert torch.equal(op(x.as_subclass(Lying)), op(x))


@pytest.mark.parametrize("from_graph", [False, True])
@pytest.mark.parametrize("name", ["weight", "k", "block_table", "kv_lens"])
def test_memory_that_is_freed_later_is_noticed(backend, name, from_graph):
    weights = {key: at_an_offset(value) for key, value in sample_weights(LINEAR).items()}
    linear, attention = backend.build(LINEAR, **weights), backend.build(ATTENTION)
    cache = attention.wrap_cache(*(at_an_offset(torch.zeros(2, 4, 1, 8)) for _ in range(2)))
    batch, q = hal.Batch.create([1], [3], [[1]], 4), torch.ones(1, 2, 8)

    def step(q, batch):
        return attention(linear(q), cache, batch)

    step = hal.GraphRunner(backend, step, [hal.Bucket(2, 2, 1, True)]) if from_graph else step
    step(q, batch)
    shrunk((weights | {"k": cache.k} | vars(batch))[name], 0)
    with pytest.raises(hal.InvalidInput, match=f"{name} has no memory"):
        step(q, batch)


def test_a_batch_keeps_the_form_that_was_checked(backend):
    attention, batch = backend.build(ATTENTION), hal.Batch.create([1, 1], [1, 1], [[0], [1]], 4)
    for name, value in [("state_slots", torch.tensor([2, 3])), ("num_tokens", 9), ("slots", None)]:
        with pytest.raises(AttributeError, match=f"{name} cannot be replaced"):
            setattr(batch, name, value)
    batch.kv_lens.resize_(1)
    with pytest.raises(hal.InvalidInput, match="kv_lens was changed in place"):
        attention(torch.ones(2, 2, 8), attention.new_cache(np.int64(2)), batch)


def test_a_cache_may_be_written_from_its_own_rows(backend):
    cache = backend.build(ATTENTION).new_cache(1)
    before = cache.k.normal_()[0, :3].clone(), cache.v.normal_()[0, :3].clone()
    cache.write(cache.k[0, :3], v=cache.v[0, :3], slots=[1, 2, 3])
    torch.testing.assert_close(cache.read([1, 2, 3]), before, atol=0, rtol=0)


def test_keys_and_values_in_one_memory_take_only_equal_rows(backend):
    both, rows, batch = torch.zeros(1, 4, 1, 8), torch.randn(2, 1, 8), hal.Batch.create([2], [2], [[0]], 4)
    attention = backend.build(ATTENTION)
    cache = attention.wrap_cache(both, both)
    with pytest.raises(hal.InvalidInput, match="overlap"):
        backend.build(hal.QKVSpec(ATTENTION, 8, projected=True))(torch.ones(2, 32), cache, batch)
    with pytest.raises(hal.InvalidInput, match="k and v differ"):
        cache.write(rows, -rows, batch.slots)
    assert not both.any()
    cache.write(rows, rows, batch.slots)
    torch.testing.assert_close(attention(torch.zeros(2, 2, 8), cache, batch)[1, 0], rows.mean(0)[0])


AXES = st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=3)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.tuples(AXES, st.integers(0, 9)), st.tuples(AXES, st.integers(0, 9)))
def test_overlap_is_exact(first, second):
    memory = torch.arange(100)
    a, b = (memory.as_strided(*zip(*axes, strict=True), offset) for axes, offset in (first, second))
    assert any_overlap((a, b)) == bool({*a.flatten().tolist()} & {*b.flatten().tolist()})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tracer", [lambda f, x: make_fx(f)(x), lambda f, x: make_fx(f, pre_dispatch=True)(x), torch.jit.trace]
)
def test_tracers_that_would_miss_the_work_are_refused(tracer):
    backend = hal.get_backend("cpu")
    op, cache, x = (
        backend.build(LINEAR, **sample_weights(LINEAR)),
        backend.build(ATTENTION).new_cache(1),
        torch.ones(2, 8),
    )
    runner = hal.GraphRunner(backend, op, [2])
    expected = runner(x).clone()
    for step in (lambda x: op(x), lambda x: runner(x), lambda x: cache.write(x[:, None], x[:, None], [0, 1]) or x):
        with pytest.raises(hal.CaptureError, match="would miss its work"):
            tracer(step, x)
    assert torch.equal(op(x), expected)


def test_a_handle_names_nothing_once_its_object_is_gone():
    handles = [hal.Batch.create([1], [1])._handle for _ in range(2)]
    assert abs(int(handles[0]) - int(handles[1])) > 2**20  # a count would name some object in another process too
    with pytest.raises(hal.CaptureError, match="another process's"):
        compiling.find(handles[0])
