"""Where a float16 result fits, no stage of the portable tier overflows on the way to it."""

import pytest
import torch

import hal
from hal.testing import sample_weights

EXPERTS = hal.ExpertsSpec(2, 1, 8, 8, "float16")
X = torch.full((3, 8), 64.0).half()


def assert_follows_the_reference(spec, weights, call):
    reference = hal.get_backend("reference")
    found, expected = (call(b.build(spec, **weights), b) for b in (reference.with_kernel("portable"), reference))
    assert expected.isfinite().all() and expected.any()
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)


def filled(spec, **values):
    return {name: w.fill_(values[name]) if name in values else w for name, w in sample_weights(spec).items()}


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize(("w13", "w2", "share"), [(1 / 16, 16, 1 / 8), (1, 2**-10, 1), (256, 2**-14, 2**-10)])
def test_experts(w13, w2, share, capture):
    routing = torch.full((3, 1), float(share)), torch.zeros(3, 1, dtype=torch.int32)
    spec = EXPERTS.replace(capture=capture)
    assert_follows_the_reference(spec, filled(spec, w13=w13, w2=w2), lambda op, _: op(X, *routing))


def test_routed_and_shared_outputs_that_cancel_and_logits_past_the_range():
    spec = hal.MoESpec(hal.RouterSpec(2, 1), EXPERTS, shared=8)
    weights = filled(spec, w13=1 / 16, w2=16, shared_w13=1 / 16, shared_w2=-15)
    weights["router_weight"] = torch.tensor([[256.0], [512.0]]).expand(2, 8).half()
    assert_follows_the_reference(spec, weights, lambda op, _: op(X))


def test_a_product_that_its_bias_brings_back():
    spec = hal.LinearSpec(8, 8, "float16", has_bias=True)
    weights = filled(spec, weight=160) | {"bias": torch.full((8,), -60000.0)}
    assert_follows_the_reference(spec, weights, lambda op, _: op(X))


def test_a_projection_that_a_norm_brings_back():
    batch = hal.Batch.create([3], [3], [[0]], 4)
    spec = hal.QKVSpec(hal.AttentionSpec(1, 1, 8, "float16", block_size=4), 8, qk_norm="per_head", rope=hal.RopeSpec())
    weights = sample_weights(spec)
    weights["weight"][:16] = 256

    def call(op, backend):
        return op(X, backend.build(op.spec.attention).new_cache(1), batch)

    assert_follows_the_reference(spec, weights, call)
    latent = hal.LatentQKVSpec(hal.LatentAttentionSpec(1, 8, 0, "float16", block_size=4), 8, query_rank=8)
    assert_follows_the_reference(latent, filled(latent, weight=256), call)


def test_a_query_that_absorbs_its_keys_projection():
    spec = hal.LatentAttentionSpec(1, 8, 0, "float16", head_dim=8, value_dim=8, block_size=4)
    batch = hal.Batch.create([3], [3], [[0]], 4)

    def call(op, _):
        cache = op.new_cache(1)
        cache.write(torch.linspace(1e-4, 1e-3, 24).view(3, 8).half(), batch.slots)
        return op(X[:, None], cache, batch)

    assert_follows_the_reference(spec, filled(spec, kv_up=256), call)
