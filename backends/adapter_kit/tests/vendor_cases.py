"""Specs that reach every vendor kernel, and calls that are harder on an op than the trial's."""

import warnings

import torch

import hal
from hal.testing import compare_samples, run_sample, sample_weights

CHIPS = {
    "ascend-a2": {"chip": "a2"},
    "ascend-a3": {"chip": "a3", "version": "2.10.0.post4"},
    "ascend-950": {"chip": "950"},
    "ascend-310p": {"chip": "310p"},
    "corex-0.7": {"chip": "ivcore11"},
    "corex-0.6": {"version": "0.6.0"},
    "corex-ivcore30": {"chip": "ivcore30"},
    "biren-br1xx": {"chip": "br166m"},
    "biren-br2xx": {"chip": "br2xx"},
}
NAN = float("nan")


def specs(dtype="bfloat16"):
    def experts(**fields):
        return hal.ExpertsSpec(6, 2, 64, 64, dtype, max_tokens=48, **fields)

    def attention(head_dim=64, **fields):
        return hal.AttentionSpec(4, 2, head_dim, dtype, **fields)

    def latent(**fields):
        return hal.LatentAttentionSpec(2, 512, 64, dtype, head_dim=128, value_dim=128, **fields)

    def qkv(qk_norm="per_head", rope=None, **fields):
        rope = hal.RopeSpec(**{"max_position": 300, "theta": 100.0} | (rope or {}))
        return hal.QKVSpec(attention(), 32, rope=rope, qk_norm=qk_norm, **fields)

    groups, smooth = {"num_groups": 4, "top_groups": 2}, hal.QuantSpec(scheme="w8a8", smooth=True)
    interleaved = {"sections": (8, 12, 12), "interleaved_sections": True}
    return {
        "softmax": hal.RouterSpec(8, 2),
        "raw softmax": hal.RouterSpec(8, 2, renormalize=False, scale=2.0),
        "raw sigmoid groups": hal.RouterSpec(16, 3, scoring="sigmoid", renormalize=False, **groups),
        "biased groups": hal.RouterSpec(16, 3, scoring="sigmoid", has_selection_bias=True, scale=2.5, **groups),
        "biased sigmoid": hal.RouterSpec(8, 2, scoring="sigmoid", has_selection_bias=True, scale=2.5),
        "sqrt softplus": hal.RouterSpec(8, 2, scoring="sqrt_softplus", has_selection_bias=True),
        "experts": experts(),
        "local experts": experts(num_local_experts=3),
        "narrow experts": hal.ExpertsSpec(6, 2, 32, 48, dtype),
        "gpt-oss experts": experts(activation="gpt_oss", has_bias=True, num_local_experts=3),
        "w8a8 experts": experts(quant="w8a8"),
        "smooth local experts": experts(quant=smooth, num_local_experts=3),
        "int4 experts": hal.ExpertsSpec(6, 2, 128, 128, dtype, quant="int4+g32", num_local_experts=3),
        "moe": hal.MoESpec(hal.RouterSpec(6, 2), experts(), shared=hal.SharedExpertSpec(64, has_gate=True)),
        "linear": hal.LinearSpec(64, 32, dtype, has_bias=True),
        "w8a8 linear": hal.LinearSpec(64, 32, dtype, has_bias=True, quant=smooth),
        "norm": hal.NormSpec(64, dtype),
        "gated norm": hal.NormSpec(64, dtype, offset=1.0, gated=True, input_scale=0.5),
        "attention": attention(),
        "wide attention": attention(128, causal=False),
        "window": attention(window=5),
        "softcap": attention(softcap=3.0),
        "sinks": attention(has_sinks=True),
        "head size 512": attention(512),
        "latent": latent(),
        "sparse latent": latent(top_k=4),
        "qkv": qkv(),
        "qkv mrope": qkv(rope=interleaved),
        "qkv w8a16": qkv(quant="w8a16", has_bias=True),
        "rope": qkv(projected=True),
        "mrope": qkv(rope=interleaved, projected=True),
        "mrope blocks": qkv(rope={"sections": (8, 12, 12)}, projected=True),
        "adjacent rope": qkv(None, {"pairing": "adjacent"}, projected=True),
        "partial rope": qkv("across_heads", {"pairing": "adjacent", "rotary_dim": 32}, projected=True),
        "deltanet": hal.DeltaNetSpec(2, 4, 16, 16, dtype, state_dtype="bfloat16"),
        "latent rope": hal.LatentQKVSpec(
            latent(), 32, rope=hal.RopeSpec(pairing="adjacent"), projected=True, deinterleaved=None
        ),
        "indexer": hal.IndexerSpec(8, 128, 4, dtype),
        "fp8 experts": hal.ExpertsSpec(6, 2, 128, 128, dtype, quant="fp8+fp8"),
        "fp8_row experts": experts(quant="fp8_row", has_bias=True),
        "mxfp4 experts": experts(quant="mxfp4", activation="gpt_oss", has_bias=True),
    }


def specs_for(backend):
    return specs("bfloat16" if "bfloat16" in backend.capabilities.target.dtypes else "float16")


def native_cases(backend):
    """(claims, label, spec) for each native kernel and each spec that it takes."""
    for claims in backend.capabilities.kernels:
        for label, spec in specs_for(backend).items():
            if claims.native and claims.op == spec.op and backend.with_kernel(claims.name, op=claims.op).supports(spec):
                yield claims, label, spec


def build(backend, spec):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hal.FallbackWarning)
        return backend.build(spec, **sample_weights(spec, seed=3))


def assert_right(backend, op):
    """`op` agrees with the reference, eagerly and from graphs, on padding and on values that an SDK may not expect."""
    reference = hal.get_backend("reference")
    found, expected = exercise(backend, op), exercise(None, build(reference, op.spec))
    assert compare_samples(op.spec, found, expected) is None, (op, compare_samples(op.spec, found, expected))


def exercise(backend, op):
    """Results by name. With a backend, those called "graph" come from replays if the kernel can be captured."""
    torch.manual_seed(0)

    def graphed(step, bucket):
        return step if backend is None or op.support.graph == "none" else hal.GraphRunner(backend, step, [bucket])

    results = {f"sample {name}": value for name, value in run_sample(op, 9, seed=5).items()}
    if op.spec.op in ("latent_qkv", "indexer"):  # their samples know how to compare a cache and a choice
        modes = {"padded": "padded", "graph": "replayed" if backend else "eager"}
        samples = {title: run_sample(op, 7, mode=mode) for title, mode in modes.items()}
        return results | {f"{title} {name}": each[name] for title, each in samples.items() for name in each}
    run = {"router": _router, "experts": _experts, "moe": _rows, "linear": _rows, "norm": _rows}.get(op.spec.op, _steps)
    return results | run(op, graphed)


def _router(op, graphed):
    logits = torch.randn(5, op.spec.num_experts)
    logits[2] = NAN
    results = {}
    for name, call in (("eager", op), ("graph", graphed(op, 8))):
        weights, ids = call(logits)
        assert len(set(ids[2].tolist()) & set(range(op.spec.num_experts))) == op.spec.top_k
        results[name] = torch.zeros_like(logits).scatter(1, ids.long(), weights)[[0, 1, 3, 4]]
    return results


def _experts(op, graphed):
    """Token 0 is padding and sorts first; then come a zero row, dead ids with NaN weights, and a repeat."""
    x, weights = torch.randn(12, 2, op.spec.hidden_size).to(op.spec.dtype)[:, 0], torch.rand(12, 2)
    ids = torch.randint(6, (12, 2))
    ids[:5] = torch.tensor([[0, 1], [2, 3], [-1, 4], [2**40, 6], [5, 5]])
    if (local := op.weights().get("expert_map")) is not None:
        ids[0] = int((local == 0).nonzero())
    x[0], x[1], weights[2, 0], weights[3] = NAN, 0, NAN, NAN
    runner = graphed(op, 40)
    return {
        "eager": op(x, weights, ids)[1:],
        "all dead": op(x, weights, torch.full_like(ids, -1))[1:],
        "graph": runner(x, weights, ids)[1:].clone(),
        "next graph": runner(x[6:], weights[6:], ids[6:].flip(0)),
    }


def _rows(op, graphed):
    spec = op.spec
    if spec.op == "moe":
        x, logits = torch.randn(5, 64).to(spec.experts.dtype), torch.randn(5, 6)
        return {"graph": graphed(lambda x, logits: op(x, logits=logits), 8)(x, logits)}
    x = torch.randn(64, 5).to(spec.dtype).T
    x[1] = 0
    before = x.clone()
    step = op if spec.op == "linear" else lambda x: op(x, residual=x, gate=x if spec.gated else None)[0]
    results = {"eager": step(x), "graph": graphed(step, 8)(x)}
    assert torch.equal(x, before)
    return results


def _steps(op, graphed):
    """A padded prefill with an empty sequence in its middle, then padded decodes, over pools full of junk."""
    setups = {"attention": _attention, "latent_attention": _latent_attention, "qkv": _qkv, "deltanet": _deltanet}
    step, inputs, pools, size = setups[op.spec.op](op)
    tables = [[3, 2, 1, 4, 5, 6, 7, 8, 9], [], [10], [11]]
    runner, results = graphed(step, hal.Bucket(5, 5, 9, decode_only=True)), {}
    for name, call, queries, keys, pad_to in [
        ("prefill", step, [130, 0, 3, 0], [130, 0, 3, 0], 136),
        ("decode", step, [1, 0, 1, 1], [131, 0, 4, 1], None),
        ("graph", runner, [1, 1, 1], [132, 5, 2], None),
        ("next graph", runner, [1], [133], None),
    ]:
        rows = [0, 1, 2, 3] if len(queries) == 4 else [0, 2, 3][: len(queries)]
        batch = hal.Batch.create(queries, keys, [tables[i] for i in rows], size, state_slots=rows, pad_to=pad_to)
        tensors = inputs(batch.num_tokens)
        for tensor in tensors:
            tensor[sum(queries) :] = NAN
        before = [tensor.clone() for tensor in tensors]
        results[name] = call(*tensors, batch)[: sum(queries)].clone()
        torch.testing.assert_close(list(tensors), before, rtol=0, atol=0, equal_nan=True)
    return results | {f"pool {i}": pool.nan_to_num(3.0) for i, pool in enumerate(pools)}


def _poisoned_cache(spec):
    cache = build(hal.get_backend("reference"), spec).new_cache(13)
    cache.k.fill_(NAN), cache.v.fill_(NAN)
    return cache


def _attention(op):
    spec, poisoned = op.spec, _poisoned_cache(op.spec)
    cache = op.wrap_cache(poisoned.k, poisoned.v)

    def step(q, k, v, batch):
        cache.write(k, v, batch.slots)
        return op(q, cache, batch)

    def inputs(tokens):
        return [torch.randn(tokens, heads, spec.head_dim).to(spec.dtype) for heads in (4, 2, 2)]

    return step, inputs, (cache.k, cache.v), spec.block_size


def _latent_attention(op):
    spec, cache = op.spec, op.new_cache(13)
    cache.latent.fill_(NAN), cache.rotary.fill_(NAN)

    def step(q, rows, batch):
        cache.write(rows, batch.slots)
        latest = (batch.positions[:, None] - 2 * torch.arange(spec.top_k or 0)).clamp(min=-1).int()
        return op(q, cache, batch, indices=latest if spec.top_k else None)

    def inputs(tokens):
        shapes = (spec.num_heads, spec.query_dim), (spec.latent_dim + spec.rotary_dim,)
        return [torch.randn(tokens, *shape).to(spec.dtype) for shape in shapes]

    return step, inputs, (cache.latent, cache.rotary), spec.block_size


def _qkv(op):
    spec, cache = op.spec, _poisoned_cache(op.spec.attention)
    width = sum(spec.widths) if spec.projected else spec.hidden_size

    def inputs(tokens):
        return [torch.randn(tokens, width).to(spec.attention.dtype)]

    return lambda x, batch: op(x, cache, batch), inputs, (cache.k, cache.v), cache.block_size


def _deltanet(op):
    spec, state = op.spec, op.new_state(5)
    state.conv.fill_(2), state.recurrent.fill_(0.25)

    def inputs(tokens):
        return [torch.randn(tokens, width).to(spec.dtype) for width in (sum(spec.widths), 4, 4)]

    return lambda qkv, a, b, batch: op(qkv, a, b, state, batch), inputs, (state.conv, state.recurrent), 16
