"""The `ixformer` stand-in's latent and sparse attention."""

import importlib

import pytest
import torch
from torch.testing import assert_close

from hal_backends.corex import _stand_in

BF16 = torch.bfloat16


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture(autouse=True)
def ops():
    torch.manual_seed(0)
    _stand_in.install()
    yield importlib.import_module("ixformer.functions")
    _stand_in.uninstall()


def attention(q, rows, rank):
    return ((q.float() @ rows.float().T * 0.1).softmax(-1) @ rows[:, :rank].float()).to(BF16)


def test_decode_reads_what_the_store_wrote(ops):
    rows, q = torch.randn(18, 12).to(BF16), torch.randn(1, 3, 12).to(BF16)
    cache, slots = torch.full((3, 16, 12), torch.nan, dtype=BF16), torch.tensor([*range(32, 48), 0, 1])
    ops.vllm_concat_and_cache_mla(rows[:, :8], rows[:, None, 8:], cache, slots, "auto", None)
    assert cache[0, 1].equal(rows[17]) and cache[1].isnan().all()
    out = ops.vllm_paged_attention_mla(q.new_empty(1, 3, 8), q, cache, 0.1, ints([[2, 0]]), ints([18]), 18)
    assert_close(out, attention(q, rows, 8))
    with pytest.raises(RuntimeError, match="k_pe has shape"):
        ops.vllm_concat_and_cache_mla(rows[:, :8], rows[:, 8:], cache, slots, "auto", None)
    with pytest.raises(RuntimeError, match="block size is 8"):
        ops.vllm_paged_attention_mla(out, q, cache.view(6, 8, 12), 0.1, ints([[4]]), ints([1]), 1)


def test_sparse_attention_skips_what_is_not_a_slot(ops):
    q, kv = torch.randn(1, 8, 576).to(BF16), torch.randn(5, 1, 576).to(BF16)
    kv[0] = torch.nan
    indices = ints([[[3, -1, 1, 5, 4] + [-1] * 123]])
    assert_close(ops.sparse_flash_attn(q, kv, indices, 0.1, 512), attention(q, kv[[3, 1, 4], 0], 512))
    out = ops.sparse_flash_attn(0 * q, kv, indices, 0.1, 512, topk_length=ints([1]), attn_sink=torch.zeros(8))
    assert out[0, 0].equal(kv[3, 0, :512] / 2)
    for arguments, message in (
        ((q[:, :4], kv, indices), "4 heads"),
        ((q, kv, indices[..., :5]), "multiple of 128"),
        ((q.half(), kv.half(), indices), "q is torch.float16"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ops.sparse_flash_attn(*arguments, 0.1, 512)
