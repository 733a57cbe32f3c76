"""The latent attention that CoreX and BR2xx share."""

import importlib

import pytest
import torch
from vendor_cases import build

import hal
from hal.testing import compare_samples
from hal_backends._adapter_kit import mla

pytestmark = pytest.mark.parametrize(("name", "chip"), [("corex", "ivcore11"), ("biren", "br2xx")])

SPEC = hal.LatentAttentionSpec(3, 512, 64, "bfloat16", head_dim=128, value_dim=128, block_size=128)


def attend(backend, spec, queries, keys, indices=None):
    """A padded step over a cache whose unused rows hold NaN. Each sequence has two blocks."""
    torch.manual_seed(0)
    op, tables = build(backend, spec), [[2 * i + 2, 2 * i + 1] for i in range(len(keys))]
    cache = op.new_cache(2 * len(keys) + 1)
    cache.joined.fill_(torch.nan)
    cache.write(torch.randn(sum(keys), 576).bfloat16(), hal.Batch.create(keys, keys, tables, 128).slots)
    batch = hal.Batch.create(queries, keys, tables, 128, pad_to=sum(queries) + 2)
    q = torch.randn(batch.num_tokens, 3, spec.query_dim).bfloat16()
    with torch.autocast("cpu", torch.float16):
        return {"out": op(q, cache, batch, indices=indices)[: sum(queries)]}


def test_prompts_are_expanded_and_other_rows_absorbed(emulated, monkeypatch, name, chip):
    monkeypatch.setattr(mla, "_EXPANDED_ELEMENTS", 2 * 140 * 192)  # two heads at a time for the longer prompt
    backend, step = emulated(name, chip=chip, strict=True), ([1, 64, 0, 3, 93], [130, 140, 0, 9, 93])
    found, expected = (attend(each, SPEC, *step) for each in (backend, hal.get_backend("reference")))
    assert compare_samples(SPEC, found, expected) is None
    calls = importlib.import_module(f"hal_backends.{name}._stand_in").installed().calls
    assert calls["flash_attn_varlen_func"] == 3
    assert calls["vllm_paged_attention_mla" if name == "corex" else "flash_mla_with_kvcache"] == 1


def test_sparse_attention_keeps_the_causal_mask(emulated, name, chip):
    spec = SPEC.replace(top_k=3, has_sinks=True)
    indices = torch.tensor([[130, 129, 5], [130, -1, -1], [1, 2, -1], [-1, -1, -1], [7, 7, 7], [2**30, 0, 0]]).int()
    backends = emulated(name, chip=chip, strict=True), hal.get_backend("reference")
    found, expected = (attend(backend, spec, [2, 2], [131, 2], indices) for backend in backends)
    assert compare_samples(spec, found, expected) is None
    assert found["out"][:2].any(-1).all() and not found["out"][2:].any()
