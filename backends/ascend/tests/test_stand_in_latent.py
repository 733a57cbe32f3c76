"""The `torch_npu` stand-in's latent and sparse attention, against their equations."""

import sys

import pytest
import torch
from torch.testing import assert_close

from hal_backends.ascend import _stand_in

BF16 = torch.bfloat16
# Two sequences, with 2 and 1 new tokens, in blocks of 16.
TABLE, Q_ENDS, KV_LENS = torch.tensor([[2, 0], [1, 0]], dtype=torch.int32), [2, 3], [19, 5]
SEEN = [[*range(32, 48), 0, 1], [*range(32, 48), 0, 1, 2], [*range(16, 21)]]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random(*shape):
    return torch.randn(shape).to(BF16)


def load(chip="a2", **options):
    _stand_in.install(chip, **options)
    return sys.modules["torch_npu"]


@pytest.fixture(autouse=True)
def npu():
    torch.manual_seed(0)
    yield load()
    _stand_in.uninstall()


@pytest.fixture(scope="module")
def mask():
    return torch.ones(2048, 2048, dtype=torch.int8).triu_(1)


def near(found, expected):
    assert_close(found.float(), expected.float(), atol=0.03, rtol=0.03)


def turned(x, angles):
    """Adjacent channels as complex numbers. The real parts come first."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous()) * torch.polar(torch.ones(()), angles)
    return torch.cat([pairs.real, pairs.imag], -1)


def tables(angles):
    return torch.cat([angles, angles], -1).cos().to(BF16), torch.cat([angles, angles], -1).sin().to(BF16)


def operands(heads=4):
    return random(3, heads, 512), random(3, heads, 64), random(3, 16, 1, 512), random(3, 16, 1, 64)


def attended(q, q_rope, latent, rope, slots):
    """Each token's result over the cache slots listed for it."""
    latent, rope = latent.view(-1, 512).float(), rope.view(-1, 64).float()
    scores = 0.05 * (q.float() @ latent.T + q_rope.float() @ rope.T)
    return torch.stack([scores[token][:, own].softmax(-1) @ latent[own] for token, own in enumerate(slots)])


def test_the_store_regroups_channels_and_takes_the_rotary_cache_first(npu):
    kv, gamma, angles = random(1, 1, 3, 576), random(512), torch.randn(1, 1, 3, 32)
    rope, latent = torch.zeros(2, 16, 1, 64, dtype=BF16), torch.zeros(2, 16, 1, 512, dtype=BF16)
    arguments = kv, gamma, *tables(angles), torch.tensor([17, -1, 2])
    results = npu.npu_kv_rmsnorm_rope_cache(*arguments, rope, latent, cache_mode="PA", is_output_kv=True)
    near(results[2], turned(kv[..., 512:], angles))
    near(results[3], torch.rms_norm(kv[..., :512].float(), [512], gamma.float(), 1e-5))
    for cache, rows in ((rope, results[2]), (latent, results[3])):
        assert torch.equal(cache.view(32, -1)[[17, 2]], rows[0, 0, ::2]) and cache.any(-1).sum() == 2
    assert torch.equal(npu.npu_interleave_rope(kv[..., 512:].contiguous(), *tables(angles)), results[2])
    assert npu.npu_kv_rmsnorm_rope_cache(*arguments, rope, latent, cache_mode="PA")[3].isnan().all()
    with pytest.raises(RuntimeError, match="ckv_cache has shape"):
        npu.npu_kv_rmsnorm_rope_cache(*arguments, latent, rope, cache_mode="PA")
    by_token = [x.transpose(0, 2) if x.dim() == 4 else x for x in arguments]
    found = npu.npu_kv_rmsnorm_rope_cache(*by_token, rope, latent, cache_mode="PA", is_output_kv=True)[3]
    assert torch.equal(found, results[3].transpose(0, 2))


def test_the_prolog_follows_its_equations(npu):
    torch.npu.config.allow_internal_format = True
    x, down, up, kv_down = random(2, 1024), random(1024, 1536) / 32, random(1536, 384) / 40, random(1024, 576) / 32
    absorb, ones, angles = random(2, 128, 512) / 12, torch.ones(1536, dtype=BF16), torch.randn(2, 32)
    latent, rope = torch.zeros(1, 16, 1, 512, dtype=BF16), torch.zeros(1, 16, 1, 64, dtype=BF16)
    tiled = [npu.npu_format_cast(weight, 29) for weight in (down, up, kv_down)]
    rest = absorb, tiled[2], ones, ones[:512], *tables(angles)[::-1], latent, rope
    q, q_rope, _, normed, _ = npu.npu_mla_prolog_v3(
        x, *tiled[:2], *rest, cache_index=torch.tensor([3, 1]), query_norm_flag=True
    )
    near(normed, torch.rms_norm(x.float() @ down.float(), [1536], eps=1e-5))
    heads, kv = (normed.float() @ up.float()).view(2, 2, 192), x.float() @ kv_down.float()
    near(q, (heads[:, :, None, :128] @ absorb.float())[:, :, 0])
    near(q_rope, turned(heads[..., 128:], angles[:, None]))
    near(latent[0, [3, 1], 0], torch.rms_norm(kv[:, :512], [512], eps=1e-5))
    near(rope[0, [3, 1], 0], turned(kv[:, 512:], angles))
    with pytest.raises(RuntimeError, match="weight_dq must be NZ"):
        npu.npu_mla_prolog_v3(x, down, tiled[1], *rest, cache_index=torch.tensor([3, 1]))


def absorbed(npu, q, q_rope, latent, rope, **options):
    cache = latent.view(3, 1, 16, 512)
    defaults = {
        "query_rope": q_rope,
        "key_rope": rope.view(3, 1, 16, 64),
        "num_heads": q.shape[1],
        "num_key_value_heads": 1,
        "input_layout": "TND",
        "scale": 0.05,
        "block_table": TABLE,
        "block_size": 16,
        "actual_seq_lengths": Q_ENDS,
        "actual_seq_lengths_kv": KV_LENS,
    }
    return npu.npu_fused_infer_attention_score(q, cache, cache, **defaults | options)[0]


def test_absorbed_attention_in_each_layout(npu, mask):
    q, q_rope, *caches = tensors = operands(128)
    expected = attended(*tensors, SEEN)
    near(absorbed(npu, *tensors, sparse_mode=3, atten_mask=mask), expected)
    near(absorbed(npu, *tensors, sparse_mode=3, atten_mask=mask, input_layout="TND_NTD"), expected.transpose(0, 1))
    last = q[1:, :, None], q_rope[1:, :, None]
    out = absorbed(npu, *last, *caches, input_layout="BNSD_NBSD", actual_seq_lengths=None)
    near(out, expected[1:].transpose(0, 1)[:, :, None])


def test_absorbed_attention_limits(npu):
    with pytest.raises(RuntimeError, match="power of two"):
        absorbed(npu, *operands(3))
    with pytest.raises(RuntimeError, match="key_rope is required"):
        absorbed(npu, *operands(), key_rope=None)
    with pytest.raises(RuntimeError, match="only the v2 op"):
        absorbed(npu, *operands(), softmax_lse_flag=True)
    long = random(18, 1, 512), random(18, 1, 64), *operands()[2:]
    assert absorbed(npu, *long, actual_seq_lengths=[17, 18]).isfinite().all()
    with pytest.raises(RuntimeError, match="16 queries"):
        absorbed(load(version="2.9.0"), *long, actual_seq_lengths=[17, 18])


def test_expanded_attention_in_parts_merges_to_the_whole(npu):
    q, k, v = random(2, 3, 192), random(7, 3, 192), random(7, 3, 128)
    expected = (0.1 * q.float().transpose(0, 1) @ k.float().permute(1, 2, 0)).softmax(-1) @ v.float().transpose(0, 1)
    options = {"num_heads": 3, "input_layout": "TND", "scale": 0.1, "actual_seq_lengths": [2], "softmax_lse_flag": True}
    joined = npu.npu_fused_infer_attention_score(q, k[:3], v[:3], actual_seq_lengths_kv=[3], **options)
    q_nope, q_rope, k_nope, k_rope = (part.contiguous() for x in (q, k[3:]) for part in x.split(128, -1))
    split = npu.npu_fused_infer_attention_score(
        q_nope, k_nope, v[3:], query_rope=q_rope, key_rope=k_rope, actual_seq_lengths_kv=[4], **options
    )
    outs, totals = zip(*((out.view(6, 128), lse.flatten()) for out, lse in (joined, split)), strict=True)
    near(npu.npu_attention_update(totals, outs, 0)[0].view(2, 3, 128), expected.transpose(0, 1))


def index(function, *tensors, **options):
    lengths = {"actual_seq_lengths_query": ints(Q_ENDS), "actual_seq_lengths_key": ints(KV_LENS)}
    layouts = {"layout_query": "TND", "layout_key": "PA_BSND"}
    return function(*tensors, **lengths | layouts | {"block_table": TABLE, "sparse_count": 6} | options)


def best_positions(q, keys, weights):
    scores = ((q.float() @ keys.float().view(-1, 128).T).relu() * weights.float()[..., None]).sum(1)
    ranked = [scores[token, own].argsort(descending=True).tolist() for token, own in enumerate(SEEN)]
    return [[[*positions, -1][:6]] for positions in ranked]


def test_the_indexer_ranks_visible_keys_and_fills_with_minus_one(npu):
    tensors = random(3, 16, 128), random(3, 16, 1, 128), random(3, 16)
    assert index(npu.npu_lightning_indexer, *tensors)[0].tolist() == best_positions(*tensors)


def test_the_quantised_indexer_applies_both_scales():
    q, keys = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((3, 8, 128), (3, 16, 1, 128)))
    weights, q_scales, key_scales = torch.randn(3, 8).half(), torch.rand(3, 8).half(), torch.rand(3, 16, 1).half()
    found = index(load("a3").npu_quant_lightning_indexer, q, keys, weights, q_scales, key_scales, 0, 0)
    assert found.tolist() == best_positions(q, keys * key_scales.float()[..., None], weights * q_scales)


@pytest.mark.parametrize(
    ("chip", "heads", "options", "message"),
    [
        ("a2", 65, {}, "at most 64"),
        ("950", 4, {}, "head count"),
        ("a2", 4, {"sparse_count": 2049}, "sparse_count"),
        ("a2", 4, {"actual_seq_lengths_key": torch.tensor(KV_LENS)}, "torch.int64"),
        ("a2", 4, {"layout_key": "BSND"}, "key's layout"),
    ],
)
def test_indexer_limits(chip, heads, options, message):
    tensors = random(3, heads, 128), random(3, 16, 1, 128), random(3, heads)
    with pytest.raises(RuntimeError, match=message):
        index(load(chip).npu_lightning_indexer, *tensors, **options)


def sparse(npu, q, q_rope, latent, rope, positions, **options):
    defaults = {
        "block_table": TABLE,
        "actual_seq_lengths_query": ints(Q_ENDS),
        "actual_seq_lengths_kv": ints(KV_LENS),
        "query_rope": q_rope,
        "key_rope": rope,
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "attention_mode": 2,
    }
    return npu.npu_sparse_flash_attention(q, latent, latent, ints(positions)[:, None], 0.05, **defaults | options)[0]


def test_sparse_attention_reads_positions_and_stays_causal(npu):
    tensors = operands()
    out = sparse(npu, *tensors, [[17, 18, 0], [18, 3, -1], [4, -1, -1]])
    near(out, attended(*tensors, [[1, 32], [2, 35], [20]]))


def test_sparse_lengths_need_no_update_in_a_graph(npu):
    tensors, lengths, graph = (
        (random(3, 16, 128), random(3, 16, 1, 128), random(3, 16)),
        ints([2, 1]),
        torch.npu.NPUGraph(),
    )
    options = {"actual_seq_lengths_query": ints(Q_ENDS), "block_table": TABLE, "sparse_count": 6}
    with torch.npu.graph(graph):
        found, _ = npu.npu_lightning_indexer(
            *tensors, actual_seq_lengths_key=lengths, layout_query="TND", layout_key="PA_BSND", **options
        )
    lengths.copy_(ints(KV_LENS))
    graph.replay()
    assert found.tolist() == best_positions(*tensors)


@pytest.mark.parametrize(
    ("heads", "row", "options", "message"),
    [
        (4, [0, 1], {"attention_mode": 0}, "attention_mode is 0"),
        (4, [-1, 1], {}, "may follow a -1"),
        (4, [1, 1], {}, "count twice"),
        (4, [0, 1], {"sinks": torch.zeros(4)}, "no sinks"),
        (4, [0, 1], {"key_rope": torch.zeros(3, 16, 1, 576, dtype=BF16)[..., 512:]}, "must be contiguous"),
        (3, [0, 1], {}, "power of two"),
    ],
)
def test_sparse_attention_limits(npu, heads, row, options, message):
    with pytest.raises(RuntimeError, match=message):
        sparse(npu, *operands(heads), [row] * 3, **options)
