import copy
import pickle

import pytest
import torch
from pydantic import ValidationError

import hal
from hal.testing import sample_weights

EXPERTS = hal.ExpertsSpec(4, 2, 8, 6, "float32", max_tokens=5)
ATTENTION = hal.AttentionSpec(4, 2, 8, "float32", block_size=4)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: hal.RouterSpec(4, 5), "top_k is 5; expected at most num_experts, 4"),
        (lambda: hal.RouterSpec(9, 2, num_groups=2), "divisor"),
        (lambda: hal.RouterSpec(8, 3, num_groups=4), "2 experts of the top groups"),
        (lambda: hal.RouterSpec(4, 2).model_copy(update={"top_k": 9}), "top_k is 9"),
        (lambda: hal.RouterSpec(4, True), "expected a count"),
        (lambda: hal.RouterSpec(4, 2, scale=float("nan")), "finite"),
        (lambda: hal.RouterSpec(4, 2, topk=2), "Extra inputs"),
        (lambda: EXPERTS.replace(dtype=torch.int8), "dtype is int8"),
        (lambda: EXPERTS.replace(activation="gpt_oss", gated=False), "need a gate"),
        (lambda: hal.MoESpec(hal.RouterSpec(4, 1), EXPERTS), "router.top_k is 1"),
        (lambda: ATTENTION.replace(num_heads=3), "multiple of num_kv_heads"),
        (lambda: ATTENTION.replace(window=3, causal=False), "needs causal"),
        (lambda: hal.QKVSpec(ATTENTION, 8, rope=hal.RopeSpec(sections=(1, 1, 1))), "sum of rotary_dim / 2, 4"),
    ],
)
def test_impossible_specs(make, problem):
    with pytest.raises(ValidationError, match=problem):
        make()


def test_specs_are_frozen_values_that_round_trip():
    spec = hal.MoESpec(
        hal.RouterSpec(4, 2), EXPERTS.replace(quant="w8a8", activation="gpt_oss"), shared=3, router_dtype="fp32"
    )
    assert {spec} == {hal.MoESpec.model_validate_json(spec.model_dump_json()), pickle.loads(pickle.dumps(spec))}
    with pytest.raises(ValidationError, match="frozen"):
        spec.shared = None


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"scheme": "int4", "group_size": 48}, "group_size is 48; int4 takes 32 or 64 or 128"),
        ({"scheme": "mxfp4", "zero_point": True}, "zero_point is True; mxfp4 takes no zero_point"),
        ({"scheme": "fp8", "activations": "int8"}, "activations is int8; fp8 takes fp8"),
        ({"scheme": "w8a16", "activations": "int8"}, "w8a16 takes no activations"),
    ],
)
def test_a_format_refuses_choices_that_it_lacks(fields, problem):
    with pytest.raises(ValidationError, match=problem):
        EXPERTS.replace(quant=fields)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"w2": None}, r"missing w2 \[4, 8, 6\]"),
        ({"w2": torch.ones(4, 6, 8)}, r"w2 has shape \[4, 6, 8\]; expected \[4, 8, 6\]"),
        ({"w2": torch.ones(4, 8, 6).half()}, "w2 has dtype float16; expected float32"),
        ({"w2": torch.ones(4, 8, 6, device="meta")}, "w2 is on device meta; expected cpu"),
        ({"w2": [1.0]}, "w2 is list"),
        ({"b2": torch.ones(4, 8)}, "got b2, which this spec does not ask for"),
        ({"expert_map": torch.tensor([0, 1, 2, 4])}, "expert_map holds 4"),
    ],
)
def test_bad_weights(backend, changes, problem):
    with pytest.raises(hal.InvalidInput, match=problem):
        backend.build(EXPERTS, **sample_weights(EXPERTS) | changes)


def test_a_refused_call_leaves_the_op_usable(backend):
    op = backend.build(EXPERTS, **sample_weights(EXPERTS))
    x, weights, ids = torch.randn(6, 8), torch.ones(6, 2), torch.zeros(6, 2, dtype=torch.int64)
    before = op(x[:5], weights[:5], ids[:5])
    for arguments, problem in [
        ((x, weights, ids), "6 tokens; its spec's max_tokens is 5"),
        ((x[:5], weights, ids), r"weights has shape \[6, 2\]; expected \[5, 2\]"),
        ((x, ids, weights), "weights has dtype int64"),
        ((x.to_sparse(), weights, ids), "x is a sparse"),
        ((x[0], weights, ids), r"x has shape \[8\]; expected \[\*, 8\]"),
    ]:
        with pytest.raises(hal.InvalidInput, match=problem):
            op(*arguments)
    assert torch.equal(op(x[:5].requires_grad_(), weights[:5], ids[:5]), before)


def test_weights_come_back_as_they_were_given(backend):
    spec = hal.MoESpec(hal.RouterSpec(4, 2, has_selection_bias=True), EXPERTS.replace(has_bias=True), shared=3)
    given = sample_weights(spec)
    given |= {"b2": given["b2"].bfloat16(), "w2": given["w2"].mT.contiguous().mT}
    kept = copy.deepcopy(given)
    torch.testing.assert_close(backend.build(spec, **given).weights(), kept, atol=0, rtol=0)
    torch.testing.assert_close(given, kept, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"query_lens": [3, 7]}, r"query_lens\[1\] is 7; expected at most kv_lens\[1\], which is 6"),
        ({"query_lens": [3, 1.5]}, r"query_lens\[1\] is 1.5"),
        ({"kv_lens": [3]}, "kv_lens has 1 entries; expected 2"),
        ({"block_tables": [[0], [1]]}, r"block_tables\[1\] is too short"),
        ({"block_tables": [[0], [1, -2]]}, r"block_tables\[1\]\[1\] is -2, which is out of range"),
        ({"num_blocks": 2}, r"block_tables\[1\] holds block 2, which is out of range"),
        ({"block_tables": [[2], [1, 2]]}, "two new tokens to block 2, offset 1"),
        ({"block_size": None}, "block_size is None"),
        ({"state_slots": [1, 1]}, "state_slots holds 1 twice"),
        ({"positions": [0, 1]}, r"positions has shape \[2\]; expected \[4\]"),
        ({"pad_to": 3}, "pad_to is 3"),
        ({"pad_to": hal.Bucket(4, 2, 1)}, "this batch needs"),
    ],
)
def test_bad_batches(changes, problem):
    good = {"query_lens": [3, 1], "kv_lens": [3, 6], "block_tables": [[0], [1, 2]], "block_size": 4}
    with pytest.raises(hal.InvalidInput, match=problem):
        hal.Batch.create(**good | changes)


def test_a_batch_must_fit_its_cache(backend):
    attention = backend.build(ATTENTION)
    front = backend.build(hal.QKVSpec(ATTENTION, 8, projected=True))
    cache = attention.new_cache(2)
    assert cache.nbytes == attention.cache_bytes(2) == 2 * 2 * 4 * 2 * 8 * 4
    for batch, problem in [
        (hal.Batch.create([2], [5], [[0, 2]], 4), "block 2, which is out of range; expected 0 to 1"),
        (hal.Batch.create([2], [5], [[0]], 8), "block_size 8"),
        (hal.Batch.create([2], [5]), "no block_tables"),
    ]:
        with pytest.raises(hal.InvalidInput, match=problem):
            front(torch.ones(2, 64), cache, batch)
    with pytest.raises(hal.InvalidInput, match="slots holds 8"):
        cache.write(torch.ones(2, 2, 8), torch.ones(2, 2, 8), [0, 8])
    assert not cache.k.any() and not cache.v.any()
    with pytest.raises(hal.InvalidInput, match="cache has num_kv_heads 1; expected 2"):
        attention.wrap_cache(cache.k[:, :, :1], cache.v[:, :, :1])
    with pytest.raises(hal.InvalidInput, match="overlap"):
        attention.wrap_cache(cache.k[:1].expand(2, -1, -1, -1), cache.v)
