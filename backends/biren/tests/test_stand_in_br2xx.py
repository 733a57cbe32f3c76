"""The BR2xx stand-in's latent attention and routers."""

import sys

import pytest
import torch
from torch.testing import assert_close

from hal_backends.biren import _stand_in

BF16 = torch.bfloat16


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture(autouse=True)
def mla():
    torch.manual_seed(0)
    _stand_in.install("br2xx")
    yield sys.modules["flash_mla"]
    _stand_in.uninstall()


def attention(q, rows):
    return ((q.float() @ rows.float().T * 0.1).softmax(-1) @ rows[:, :512].float()).to(BF16)


def decode(mla, q, cache, table, lengths, schedule=None):
    schedule = schedule or mla.FlashMLASchedMeta()
    options = {"head_dim_v": 512, "softmax_scale": 0.1, "tile_scheduler_metadata": schedule, "num_splits": None}
    return mla.flash_mla_with_kvcache(q, cache, table, lengths, **options)[0]


def operands(block_size=64):
    return torch.randn(1, 1, 3, 576).to(BF16), torch.randn(2, block_size, 1, 576).to(BF16), ints([[1, 0]])


def test_a_graph_follows_the_lengths_only_with_a_fresh_schedule(mla):
    (q, cache, table), lengths, used = operands(), ints([3]), mla.FlashMLASchedMeta()
    assert_close(decode(mla, q, cache, table, lengths, used), attention(q, cache[1, :3, 0]))
    torch.supa.set_device(0)
    fresh, stale = torch.supa.SUPAGraph(), torch.supa.SUPAGraph()
    with torch.supa.graph(fresh):
        out = decode(mla, q, cache, table, lengths)
    with torch.supa.graph(stale):
        decode(mla, q, cache, table, lengths, used)
    lengths.fill_(66)
    fresh.replay()
    assert_close(out, attention(q, torch.cat([cache[1], cache[0, :2]])[:, 0]))
    with pytest.raises(RuntimeError, match="made for other lengths"):
        stale.replay()


def test_dense_decode_limits(mla):
    with pytest.raises(RuntimeError, match=r"expected \[\*, 64, 1, 576\]"):
        decode(mla, *operands(128), ints([3]))
    with pytest.raises(RuntimeError, match="must be a FlashMLASchedMeta"):
        decode(mla, *operands(), ints([3]), ints([1]))
    _stand_in.install("br2xx", dense_schedule="tensors")
    with pytest.raises(RuntimeError, match="as tensors"):
        decode(sys.modules["flash_mla"], *operands(), ints([3]))


def test_sparse_attention(mla):
    q, kv = torch.randn(1, 64, 576).to(BF16), torch.randn(5, 1, 576).to(BF16)
    indices = ints([[[3, -1, 1, 5] + [-1] * 124]])
    assert_close(mla.flash_mla_sparse_fwd(q, kv, indices=indices, sm_scale=0.1)[0], attention(q, kv[[3, 1], 0]))
    with pytest.raises(RuntimeError, match="number of heads is 16"):
        mla.flash_mla_sparse_fwd(q[:, :16], kv, indices=indices, sm_scale=0.1)
    with pytest.raises(RuntimeError, match="multiple of 128"):
        mla.flash_mla_sparse_fwd(q, kv, indices=indices[..., :64], sm_scale=0.1)


SCORES, BIAS = torch.tensor([[0.1, 0.2, 0.3, 0.4]]), torch.tensor([0.5, 0, 0, 0])
SOFTPLUS_LOGITS = SCORES.square().expm1().log()


@pytest.mark.parametrize(
    ("name", "arguments", "weights", "ids"),
    [
        ("topk_softmax", (SCORES.log(), False, None), [0.4, 0.3], [3, 2]),
        ("topk_softmax", (SCORES.log(), True, BIAS), [0.2, 0.8], [0, 3]),
        ("topk_sigmoid", (SCORES.logit(), True, BIAS, 2.0), [0.4, 1.6], [0, 3]),
        ("topk_softplus_sqrt", (SOFTPLUS_LOGITS, False, 2.0, BIAS, None, None), [0.2, 0.8], [0, 3]),
        (
            "topk_softplus_sqrt",
            (SOFTPLUS_LOGITS, True, 1.0, None, ints([1]), ints([[0, 3], [1, 2]])),
            [0.4, 0.6],
            [1, 2],
        ),
    ],
)
def test_routers_fill_their_buffers(name, arguments, weights, ids):
    buffers = torch.empty(1, 2), ints([[9, 9]]), ints([[9, 9]])
    assert getattr(torch.ops._moe_C, name)(*buffers, *arguments, None) is None
    assert_close(buffers[:2], (torch.tensor([weights]), ints([ids])))


def test_a_group_is_rated_by_its_best_two_even_with_a_bias_of_zero():
    scores = torch.tensor([[0.9, 0.1, 0.5, 0.75]])
    expected = torch.tensor([[1.2, 0.8]]), ints([[3, 2]])
    assert_close(torch.ops._moe_C.grouped_topk(scores, 2, 1, 2, True, 2.0, torch.zeros(4), 0), expected)
    assert_close(torch.ops._moe_C.grouped_topk(scores.logit(), 2, 1, 2, True, 2.0, torch.zeros(4), 1), expected)


@pytest.mark.parametrize(
    ("experts", "groups", "kept", "k", "message"),
    [(64, 1, 1, 33, "topk is 33"), (4, 4, 2, 2, "needs two"), (64, 16, 4, 8, "only 8 groups"), (6, 4, 1, 1, "not fit")],
)
def test_grouped_router_limits(experts, groups, kept, k, message):
    with pytest.raises(RuntimeError, match=message):
        torch.ops._moe_C.grouped_topk(torch.zeros(1, experts), groups, kept, k, True, 1.0, torch.zeros(experts), 1)


def test_the_softplus_router_takes_only_some_expert_counts():
    buffers = torch.empty(1, 2), ints([[0, 0]]), ints([[0, 0]])
    with pytest.raises(RuntimeError, match="number of experts is 12"):
        torch.ops._moe_C.topk_softplus_sqrt(*buffers, torch.zeros(1, 12), True, 1.0, None, None, None, None)


def test_the_routers_leave_with_the_stand_in():
    _stand_in.uninstall()
    assert "_moe_C" not in vars(torch.ops)
