"""The 8-bit caches: what is stored, bit for bit, and that nothing unused is read."""

import itertools

import pytest
import torch

import hal
from hal import testing

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SCALES = {"k_scale": torch.tensor([0.003, 0.7]), "v_scale": torch.tensor([0.11, 0.002])}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def build(backend, spec):
    return backend.build(spec, **SCALES if spec.cache_dtype == "fp8" else {})


@pytest.mark.parametrize("cache_dtype", ["fp8", "int8"])
def test_write_and_qkv_store_the_codes_that_torch_gives(interpreted, cache_dtype):
    spec = hal.AttentionSpec(2, 2, 24, FP32, block_size=4, cache_dtype=cache_dtype)
    x = randn(4, 3, 2, 24) * torch.tensor([1, 0, 1e-6, 300])[:, None, None, None]  # some clamp, some vanish
    written, projected = (build(interpreted, spec).new_cache(2) for _ in range(2))
    written.write(x[:, 1], x[:, 2], [4, 5, 6, 7])
    written.write(x[:1, 0], x[:1, 0], [-1])
    qkv = interpreted.build(hal.QKVSpec(spec, 1, projected=True))
    qkv(x.flatten(1), projected, hal.Batch.create([4], [4], [[1]], 4))
    for cache, (name, rows) in itertools.product((written, projected), {"k": x[:, 1], "v": x[:, 2]}.items()):
        if cache_dtype == "fp8":
            codes = (rows / SCALES[f"{name}_scale"][:, None]).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            scale = (rows.abs().amax(-1) / 127).clamp(min=1e-6)
            codes = (rows / scale[..., None]).round().to(torch.int8)
            assert torch.equal(getattr(cache, f"{name}_scale"), torch.stack([scale * 0, scale]))
        assert torch.equal(getattr(cache, name), torch.stack([codes * 0, codes]))


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("cache_dtype", ["fp8", "int8"])
def test_unused_slots_may_hold_anything(interpreted, reference, cache_dtype, queries):
    """Small values too: in float16, an int8 row's scale would underflow if it went on the softmax's weights."""
    spec, keys = hal.AttentionSpec(4, 2, 16, FP16, cache_dtype=cache_dtype), 300
    op = build(interpreted, spec)
    cache, batch = op.new_cache(20), hal.Batch.create([queries], [keys], [range(20)], 16)
    cache.k.fill_(0x7F), cache.v.fill_(0x7F)
    if cache_dtype == "int8":
        cache.k_scale.fill_(torch.nan), cache.v_scale.fill_(torch.nan)
    k, v = randn(2, keys, 2, 16).half()
    cache.write(k, v / 1000 + 0.002, torch.arange(keys))
    q = randn(queries, 4, 16).half()
    torch.testing.assert_close(op(q, cache, batch), build(reference, spec)(q, cache, batch), atol=0, rtol=2e-3)


@pytest.mark.extended
@pytest.mark.parametrize("layout", ["token_major", "head_major", "key_transposed"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("cache_dtype", ["fp8", "int8"])
def test_every_dtype_and_layout(interpreted, reference, cache_dtype, dtype, layout):
    attention = hal.AttentionSpec(4, 2, 24, dtype, cache_dtype=cache_dtype, cache_layout=layout)
    qkv = hal.QKVSpec(attention, 32, projected=True, rope=hal.RopeSpec(), qk_norm="per_head")
    for spec, tokens, decode in (attention, 2, True), (attention, 70, False), (qkv, 3, False):
        assert interpreted.supports(spec).kernel == "triton"
        found, expected = (
            testing.run_sample(backend.build(spec, **testing.sample_weights(spec)), tokens, decode=decode)
            for backend in (interpreted, reference)
        )
        assert testing.compare_samples(spec, found, expected) is None
