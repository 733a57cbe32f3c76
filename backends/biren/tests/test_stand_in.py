"""The Biren stand-ins give the known results under each guess at a layout, and refuse what is known not to work."""

import faulthandler
import multiprocessing
import signal
import sys

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from hal_backends.biren import _stand_in

BF16 = torch.bfloat16
SPLIT, SIZE = [24, 12, 12], 12


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def load(module="torch_br", **options):
    _stand_in.install("br106m" if module == "torch_br" else "br2xx", **options)
    return sys.modules[module]


@pytest.fixture(autouse=True)
def br():
    torch.manual_seed(0)
    yield load()
    _stand_in.uninstall()


class Layer:
    """One front end's tensors, laid out as the default readings expect, and its results from complex arithmetic."""

    def __init__(self, tokens=3):
        self.x, self.weight = torch.randn(1, tokens, 8).to(BF16), torch.randn(48, 8).to(BF16)
        self.norms, self.angles = torch.rand(2, SIZE) + 0.5, torch.rand(8, SIZE // 2) * 6
        self.sin, self.cos = self.angles.sin().repeat(1, 2), self.angles.cos().repeat(1, 2)
        self.combined = torch.cat([self.angles.cos(), self.angles.sin()], 1)
        self.cache = torch.full((2, 3, 4, 1, SIZE), torch.nan, dtype=BF16)
        self.positions, self.slots = ints([2, 3, 4]), ints([10, 11, 0])
        self.batch = ints([[2, 0]]), ints([0, 3]), ints([2])

    def qkv(self):
        return (self.x.float() @ self.weight.float().T).to(BF16)

    def small(self, br, **options):
        tail = self.sin, self.cos, self.cache, self.positions, self.slots
        return br.br_qwen3_prefix_attn_infer(self.x, self.weight, SPLIT, SIZE, 1e-6, *self.norms, *tail, **options)

    def large(self, br):
        tail = self.sin, self.cos, self.cache, self.positions, self.slots, *self.batch
        return br.br_fused_rms_rope_kvstore_infer(self.qkv(), SPLIT, SIZE, 1e-6, *self.norms, *tail)

    def expected(self, angles=None):
        turn = torch.exp(1j * (self.angles[self.positions] if angles is None else angles))[:, None]
        q, k, v = self.qkv().split(SPLIT, -1)

        def finish(x, weight):
            turned = (
                torch.complex(*torch.rms_norm(x.float().view(3, -1, SIZE), [SIZE], weight, 1e-6).chunk(2, -1)) * turn
            )
            return torch.cat([turned.real, turned.imag], -1).view(1, 3, -1).to(BF16)

        return finish(q, self.norms[0]), finish(k, self.norms[1]), v


def test_the_two_stacks_differ_by_package(br):
    assert "torch_supa" not in sys.modules and not hasattr(torch.supa, "is_current_stream_capturing")
    assert br.supa.get_device_properties(0).max_compute_units == 16
    load("torch_supa")
    assert "torch_br" not in sys.modules and not torch.supa.is_current_stream_capturing()


@pytest.mark.parametrize("path", [Layer.small, Layer.large])
def test_front_end_returns_and_stores(br, path):
    layer = Layer()
    q, k, v = path(layer, br)
    assert_close((q, k, v), layer.expected())
    stored = layer.cache.view(2, 12, SIZE)
    assert torch.equal(stored[:, layer.slots], torch.cat([k, v]))
    assert stored[:, 1:10].isnan().all()


@pytest.mark.parametrize(("variant", "axes"), [("interleaved", [0, 1, 2, 0, 1, 2]), ("chunked", [0, 0, 1, 1, 2, 2])])
def test_mrope_variants(variant, axes):
    br, layer, positions = load(mrope=variant), Layer(), ints([[0, 1, 2], [3, 4, 5], [7, 6, 1]])
    expected = layer.expected(torch.stack([layer.angles[positions[axis], j] for j, axis in enumerate(axes)], 1))
    common = SPLIT, SIZE, 1e-6, *layer.norms, layer.combined, layer.cache, positions, layer.slots
    assert_close(br.br_qwen3_vl_prefix_attn_infer(layer.x, layer.weight, *common, 2), expected)
    assert_close(br.br_fused_rms_mrope_kvstore_infer(layer.qkv(), *common, *layer.batch, 2), expected)
    assert layer.cache.view(2, 12, SIZE)[0, :, 0].isfinite().nonzero().flatten().tolist() == [0, 10, 11]


def colmajor(br, weight):
    return br._empty_ut_only(size=weight.T.shape, dtype=BF16, device="cpu", tensor_type="colmajor").copy_(weight.T)


@pytest.mark.parametrize(
    ("reading", "names", "convert"),
    [
        ({"cache_layout": "heads_first"}, ["cache"], lambda br, x: x.transpose(2, 3).contiguous()),
        ({"cache_layout": "blocks_first"}, ["cache"], lambda br, x: x.transpose(0, 1).contiguous()),
        ({"block_size": 128}, ["cache"], lambda br, x: x.repeat(1, 1, 32, 1, 1)),
        ({"weight_layout": "in_out"}, ["weight"], lambda br, x: x.T.contiguous()),
        ({"weight_layout": "colmajor"}, ["weight"], colmajor),
        ({"table_layout": "half"}, ["sin", "cos"], lambda br, x: x[:, :6].contiguous()),
        ({"index_dtype": "int64"}, ["positions", "slots"], lambda br, x: x.long()),
    ],
)
def test_each_layout_refuses_the_default_and_takes_its_own(reading, names, convert):
    br, layer = load(**reading), Layer()
    expected = layer.expected()
    with pytest.raises(RuntimeError, match=r"expected|supported"):
        layer.small(br)
    for name in names:
        setattr(layer, name, convert(br, getattr(layer, name)))
    assert_close(layer.small(br), expected)


def test_quantised_projection(br):
    layer = Layer()
    values, scales = torch.randint(-128, 128, (48, 8), dtype=torch.int8), 2.0 ** torch.randint(-8, -5, (48,))
    layer.weight = values * scales[:, None]
    expected, layer.weight = layer.expected(), values
    assert_close(layer.small(br, scales=scales), expected)
    with pytest.raises(RuntimeError, match="scales is required"):
        layer.small(br)


def test_context_lens_must_agree_with_the_slots():
    br, layer = load(context_lens="with_new"), Layer()
    with pytest.raises(RuntimeError, match="a token's place"):
        layer.large(br)
    layer.batch[2].fill_(5)
    assert_close(layer.large(br), layer.expected())
    with pytest.raises(RuntimeError, match="disagree"):
        layer.large(load())


@pytest.mark.parametrize("path", [Layer.small, Layer.large])
def test_two_dies_take_the_first_halves_first(path):
    _stand_in.install("br166m")
    br, layer = sys.modules["torch_br"], Layer()
    expected = layer.expected()
    assert not torch.allclose(path(layer, br)[2], expected[2])
    q0, q1, k0, k1, v0, v1 = layer.weight.split([12, 12, 6, 6, 6, 6])
    layer.weight = torch.cat([q0, k0, v0, q1, k1, v1])
    assert_close(path(layer, br), expected)


def test_front_end_limits(br):
    with pytest.raises(RuntimeError, match="513 tokens"):
        Layer(513).small(br)
    layer = Layer()
    layer.norms = layer.norms.to(BF16)
    with pytest.raises(RuntimeError, match=r"a norm weight is torch\.bfloat16"):
        layer.small(br)
    layer.x = layer.x[0]
    with pytest.raises(RuntimeError, match=r"expected \[1, \*, \*\]"):
        layer.small(br)


def test_float16_aborts_the_process(br):
    layer = Layer()
    layer.x = layer.x.half()
    child = multiprocessing.get_context("fork").Process(target=lambda: (faulthandler.disable(), layer.small(br)))
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGABRT


def test_graph_needs_a_device_and_replays_on_new_data(br):
    layer, graph = Layer(), torch.supa.SUPAGraph()
    with pytest.raises(RuntimeError, match="error 101"):
        torch.supa.Stream()
    torch.supa.set_device(0)
    with torch.supa.graph(graph, stream=torch.supa.Stream()):
        out = layer.small(br)
    layer.x.normal_()
    layer.positions.add_(2)
    graph.replay()
    assert_close(out, layer.expected())


def test_norms(br):
    x, weight = torch.randn(1, 3, 8).to(BF16), torch.randn(8)
    expected = torch.rms_norm(x.float(), [8], weight, 0.1).to(BF16)
    assert_close((br.supa_rmsnorm_infer(x, weight, 0.1), br.supa_rmsnorm(x, weight, 0.1)), (expected, expected))
    for arguments, message in (
        ((x[0], weight), "has shape"),
        ((x, weight.to(BF16)), "the weight is"),
        ((x.half(), weight), "x is"),
    ):
        with pytest.raises(RuntimeError, match=message):
            br.supa_rmsnorm(*arguments, 0.1)


def test_the_two_ropes_differ_in_table_order_and_pairing(br):
    x, zero, one = torch.tensor([[[1, 2, 3, 4]]], dtype=BF16), torch.zeros(1, 4), torch.ones(1, 4)
    assert br.supa_rope_apply(x, zero[None], one[None]).flatten().tolist() == [-3, -4, 1, 2]
    assert br.supa_rope_infer_v2(x, x, one, zero, ints([0]), 4, rope_type="Wan")[1].flatten().tolist() == [-2, 1, -4, 3]
    with pytest.raises(RuntimeError, match="above 1024"):
        br.supa_rope_apply(x.repeat(1025, 1, 1), zero[None], one[None])


@pytest.mark.parametrize(("reading", "expected"), [("top_left", [0, 0.5]), ("bottom_right", [1.5, 2])])
def test_dense_causal_alignment(reading, expected):
    v = torch.arange(5, dtype=BF16).view(1, 5, 1)
    out, _ = load(dense_causal=reading).sueager_scaled_dot_product_attention_fwd(0 * v[:, :2], v, v, is_causal=True)
    assert out.flatten().tolist() == expected


def paged(module, block_size=128):
    cache = torch.full((2, block_size, 1, 8), torch.nan, dtype=BF16)
    cache[1, :5] = torch.arange(5.0)[:, None, None]
    batch = {"cu_seqlens_q": ints([0, 2]), "max_seqlen_q": 2, "cache_seqlens": ints([5]), "page_table": ints([[1]])}
    out, lse = module.flash_attn_with_kvcache(
        torch.zeros(3, 2, 8, dtype=BF16), cache, cache, causal=True, return_softmax_lse=True, **batch
    )
    return out[:, 0, 0], lse[0]


def test_br2xx_paged_attention():
    out, lse = paged(load("suattention"))
    assert out[:2].tolist() == [1.5, 2] and out[2].isnan()
    assert_close(lse[:2], torch.tensor([4.0, 5.0]).log())
    assert paged(load("suattention", unused_slots="multiplied"))[0].isnan().all()
    assert paged(load("suattention", faults={"flash_attn_with_kvcache": "index"}))[0][:2].tolist() == [0, 0.5]
    with pytest.raises(RuntimeError, match="128"):
        paged(load("suattention"), 16)


def test_br2xx_varlen_attention():
    varlen, v = load("suattention").flash_attn_varlen_func, torch.arange(3, dtype=BF16).view(3, 1, 1)
    options = {"cu_seqlens_k": ints([0, 3]), "max_seqlen_q": 3, "max_seqlen_k": 3, "return_attn_probs": True}
    out, _ = varlen(0 * v, v, v, cu_seqlens_q=ints([0, 3]), causal=True, window_size=(1, 0), **options)
    assert out.flatten().tolist() == [0, 0.5, 1.5]
    assert varlen(0 * v[:1], v, v, cu_seqlens_q=ints([0, 1]), causal=True, **options)[0] == 1
    with pytest.raises(RuntimeError, match="storage offset"):
        varlen(v, v, v, cu_seqlens_q=ints([9, 0, 3])[1:], **options)


X, INDEX = torch.ones(4, 4), torch.tensor([0])
MISSING = {
    "scatter_add": lambda: X.clone().scatter_add_(0, INDEX[None], X),
    "glu": lambda: functional.glu(X),
    "embedding": lambda: functional.embedding(INDEX, X),
    "pad": lambda: functional.pad(X, (1, 1)),
    "5-D index_add": lambda: X.view(1, 2, 2, 2, 2).index_add(0, INDEX, X.view(1, 2, 2, 2, 2)),
    "depthwise": lambda: functional.conv1d(X[None], X.view(4, 2, 2), groups=2),
    "1-D operand": lambda: X[0] @ X,
    "linear in float16": lambda: functional.linear(X.half(), X.half()),
    "mm in float16": lambda: torch.ops.aten.mm.default(X.half(), X.half()),
    "does not take torch.float64": lambda: torch.einsum("ij,jk->ik", X.double(), X.double()),
}


@pytest.mark.parametrize("message", MISSING)
def test_stock_ops_that_the_stack_lacks(message):
    MISSING[message]()
    with pytest.raises(RuntimeError, match=message), _stand_in.stock_ops():
        MISSING[message]()


def test_stock_ops_that_the_stack_has():
    with _stand_in.stock_ops():
        y = functional.conv1d((X @ X).index_add(0, INDEX, X[:1])[None], X[:, None], groups=4)
    assert y.flatten().tolist() == [20, 16, 16, 16]
