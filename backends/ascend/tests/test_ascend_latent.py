"""Latent attention, the indexer and sparse attention, and the models that use them."""

from collections import defaultdict

import pytest
import torch
from vendor_cases import build

import hal
from hal.testing import compare_samples
from hal_backends.ascend import _latent, _stand_in

SPEC = hal.LatentAttentionSpec(3, 512, 64, "bfloat16", head_dim=128, value_dim=128, block_size=128)


def attend(backend, spec, queries, keys, indices=None):
    """A padded step over a cache whose unused rows hold NaN, under an autocast. Each sequence has two blocks."""
    torch.manual_seed(0)
    op, tables = build(backend, spec), [[2 * i + 2, 2 * i + 1] for i in range(len(keys))]
    cache = op.new_cache(4 * len(keys))
    cache.latent.fill_(torch.nan)
    cache.write(torch.randn(sum(keys), 576).bfloat16(), hal.Batch.create(keys, keys, tables, 128).slots)
    batch = hal.Batch.create(queries, keys, tables, 128, pad_to=sum(queries) + 2)
    q = torch.randn(batch.num_tokens, 3, spec.query_dim).bfloat16()
    with torch.autocast("cpu", torch.float16):
        return {"out": op(q, cache, batch, indices=indices)[: sum(queries)]}


@pytest.mark.parametrize(("kernel", "calls"), [("fused_infer_expanded", 3), ("fused_infer_absorbed", 2)])
def test_a_mixed_batch_is_cut_into_calls_that_the_op_takes(emulated, monkeypatch, kernel, calls):
    monkeypatch.setattr(_latent, "_MAX_EXPANDED_KEYS", 2 * (140 + 33))  # two heads at a time
    monkeypatch.setattr(_latent, "MAX_SEQUENCES", 4)  # of the 7 absorbed runs
    backend, step = emulated("ascend").with_kernel(kernel), ([1, 17, 0, 16, 33], [130, 140, 0, 20, 33])
    found, expected = (attend(each, SPEC, *step) for each in (backend, hal.get_backend("reference")))
    assert compare_samples(SPEC, found, expected) is None
    assert _stand_in.installed().calls["npu_fused_infer_attention_score"] == calls


def test_sparse_attention_finds_visible_keys_behind_hidden_ones(emulated):
    spec = SPEC.replace(top_k=3)
    indices = torch.tensor([[130, 129, 5], [-1, -1, -1], [2, 1, 0], [2, -1, -1], [0, 1, 2], [7, 7, 7], [2**30, 0, 0]])
    backends = emulated("ascend", strict=True), hal.get_backend("reference")
    found, expected = (attend(backend, spec, [2, 3], [131, 3], indices.int()) for backend in backends)
    assert compare_samples(spec, found, expected) is None
    assert found["out"].flatten(1).any(1).tolist() == [True, False, True, False, True]


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_the_indexers_weights_may_lie_outside_float16(emulated, factor):
    op = emulated("ascend", strict=True).build(hal.IndexerSpec(2, 128, 1, "float16"))
    cache, q = op.new_cache(1), torch.eye(2, 128).half()[None]
    cache.k[0, 1, 0], cache.k[0, 2, 1] = 1, 1
    batch = hal.Batch.create([1], [4], [[0]], 128)
    chosen = [op(q, torch.tensor([weights]) * factor, cache, batch).item() for weights in ([2.0, 1.0], [1.0, 2.0])]
    assert chosen == [1, 2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hal.FallbackWarning")
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize("chip", ["a2", *(pytest.param(chip, marks=pytest.mark.extended) for chip in ("a3", "950"))])
def test_tiny_deepseek_models_match_transformers_on_native_kernels(emulated, chip, family, graph):
    pytest.importorskip("transformers")
    from hal.models.testing import assert_matches_transformers

    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes |= {"n_routed_experts": 9}  # the gating op wants three to a group
    expected = {"latent_qkv": {"kv_rmsnorm_rope_cache"}, "latent_attention": {"fused_infer_expanded"}}
    if family == "deepseek_v32":
        sizes |= {"index_head_dim": 128, "index_topk": 12}
        expected |= {"latent_attention": {"sparse_flash_attention"}, "indexer": {"lightning_indexer"}}
    backend = emulated("ascend", chip=chip, strict=True)
    supports = assert_matches_transformers(
        backend, family, dtype=torch.bfloat16, sizes=sizes, prompt_lens=(18, 3), steps=6, graph=graph
    )
    kernels = defaultdict(set)
    while supports:
        support = supports.pop()
        supports += support.parts.values()
        if not support.parts:
            kernels[support.op].add(support.kernel)
    assert {op: kernels[op] for op in expected} == expected
