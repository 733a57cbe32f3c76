"""The `ixformer` stand-in gives the known results and refuses what is known not to work."""

import importlib

import pytest
import torch
from torch.nn.functional import normalize, silu
from torch.testing import assert_close

from hal_backends.corex import _stand_in

BF16, F16 = torch.bfloat16, torch.float16
IDS = torch.tensor([[2, 0], [1, 2], [0, 2]], dtype=torch.int32)
NATIVE = {"backend": "ixformer_native"}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def load(module="inference.functions", **options):
    _stand_in.install(**options)
    return importlib.import_module(f"ixformer.{module}")


def capture():
    cuda = _stand_in.installed().cuda
    graph = cuda.CUDAGraph()
    return graph, cuda.graph(graph)


@pytest.fixture(autouse=True)
def ops():
    torch.manual_seed(0)
    yield load()
    _stand_in.uninstall()


def mixture(x, weight, gates, ids):
    return torch.einsum("th,tknh,tk->tn", x.float(), weight[ids].float(), gates)


def near(actual, expected, share=0.01):
    return (actual - expected).norm() < share * expected.norm()


def test_version_06_lacks_what_07_added(ops):
    added = set(vars(ops)) - set(vars(load(version="0.6.0")))
    assert {"moe_w16a16_group_gemm", "moe_w16a16_group_gemv", "moe_w8a8_group_gemv", "rms_norm_qk"} <= added
    assert "moe_w8a8_group_gemm" not in added
    assert not hasattr(load("_C.infer", version="0.6.0"), "chunk_gated_delta_rule")
    with pytest.raises(TypeError, match="check_valid"):
        load(version="0.6.0").moe_expand_input(torch.ones(3, 2, dtype=F16), IDS.flatten(), 6, 2, check_valid=True)


def test_where_the_version_and_the_chip_are_told():
    assert load("cuda").cuda_arch == "ivcore11"
    assert load("version", version="0.6.0").__version__ == "0.6.0"
    assert not {"__version__", "cuda"} & set(vars(importlib.import_module("ixformer")))


def test_a_float32_selection_bias_is_not_rounded(ops):
    call = torch.zeros(1, 4), 1, 1, 1, "sigmoid", torch.tensor([1, 1, 1.001, 1])
    assert ops.moe_grouped_topk(*call)[1].item() == 2
    with pytest.raises(RuntimeError, match=r"gating_output is torch\.float32"):
        load(grouped_dtypes="both_agree").moe_grouped_topk(*call)


def test_softmax_router(ops):
    logits = torch.tensor([[1.0, 2, 3, 4]]).log()
    assert_close(ops.moe_topk_softmax(logits, 2), (torch.tensor([[4 / 7, 3 / 7]]), ints([[3, 2]])))
    assert_close(ops.moe_topk_softmax(logits, 2, renormalize=False)[0], torch.tensor([[0.4, 0.3]]))
    assert load(top_k_ties="higher").moe_topk_softmax(0 * logits, 2)[1].tolist() == [[3, 2]]


@pytest.mark.parametrize(("reading", "expected"), [("best", [0, 1]), ("best_two_with_bias", [2, 3])])
def test_group_rating(reading, expected):
    bias = torch.tensor([0.4, -0.4, 0.1, 0.0], dtype=BF16)
    weights, ids = load(group_rating=reading).moe_grouped_topk(0 * bias[None], 2, 2, 1, "sigmoid", bias)
    assert (weights.tolist(), ids.tolist()) == ([[0.5, 0.5]], [expected])


def test_index_example(ops):
    assert_close(
        ops.moe_compute_token_index(IDS, 4),
        (ints([3, 0, 2, 4, 1, 5]), ints([1, 4, 2, 0, 3, 5]), ints([2, 1, 3, 0]), None),
    )
    assert_close(
        ops.moe_compute_token_index_ep(IDS, 4, 2, 4),
        (ints([0, -1, -1, 1, -1, 2]), ints([0, 3, 5]), ints([3, 0]), None, 3),
    )
    assert load(pair_order="reversed").moe_compute_token_index(IDS, 4)[1].tolist() == [4, 1, 2, 5, 3, 0]
    assert load(faults={"moe_compute_token_index": "index"}).moe_compute_token_index(IDS, 4)[0].tolist() == [
        1,
        4,
        2,
        0,
        3,
        5,
    ]


@pytest.mark.parametrize("order", _stand_in.READINGS["pair_order"])
def test_the_gemv_pipeline_replays_on_new_routing(order):
    ops = load(pair_order=order)
    x, weight, gates, ids = torch.randn(3, 8).half(), torch.randn(4, 6, 8).half(), torch.rand(3, 2), IDS.clone()
    graph, capturing = capture()
    with capturing:
        src_to_dst, dst_to_src, counts = ops.moe_compute_token_index_for_decode(topk_ids=ids, num_experts=4)
        rows = ops.moe_expand_input(x, dst_to_src, 6, 2, src_to_dst)
        y = ops.moe_w16a16_group_gemv(
            input=rows, weight=weight, output_dtype=F16, tokens_per_experts_gpu=counts, dst_to_src=dst_to_src
        )
        out = ops.moe_output_reduce_sum(y.view(3, 2, 6), gates)
    ids.copy_(3 - IDS)
    graph.replay()
    assert near(out, mixture(x, weight, gates, ids))


@pytest.mark.parametrize("reading", _stand_in.READINGS["dropped_rows"])
def test_expert_parallel_rows_stay_unwritten(reading):
    ops = load(dropped_rows=reading)
    x, weight, gates = torch.randn(3, 8).half(), torch.randn(4, 6, 8).half(), torch.rand(3, 2)
    src_to_dst, dst_to_src, counts, _, rows = ops.moe_compute_token_index_ep(IDS, 4, 2, 4)
    y = torch.full((6, 6), torch.nan, dtype=F16)
    expanded = ops.moe_expand_input(x, dst_to_src, rows, 2)
    ops.moe_w16a16_group_gemm(
        input=expanded, weight=weight[2:], output_dtype=F16, tokens_per_experts=counts, dst_to_src=dst_to_src, output=y
    )
    assert y[:, 0].isnan().tolist() == [False, True, True, False, True, False]
    out = ops.moe_output_reduce_sum(y.view(3, 2, 6), gates, mask=src_to_dst == -1)
    assert near(out, mixture(x, weight, gates * (IDS >= 2), IDS)) if reading == "skipped" else out.isnan().all()


def test_group_layout_path():
    ops = load(chip="ivcore30")
    x, weight, gates = torch.randn(3, 32).to(BF16), torch.randn(4, 32, 32).to(BF16), torch.rand(3, 2)
    src_to_dst, dst_to_src, layout = ops.moe_compute_token_index_ep_group_layout(
        IDS, 0, 2, expert_map=ints([1, -1, 0, -1]), **NATIVE
    )
    rows = ops.moe_expand_input(x, dst_to_src, 6, 2, check_valid=True, **NATIVE)
    y = ops.moe_w16a16_group_gemm_ixmm(rows, weight[[2, 0]].mT.contiguous(), layout, backend="ixmm")
    assert y[5].isnan().all()
    assert near(
        ops.moe_gather_output_reduce_sum(y, gates, src_to_dst, **NATIVE), mixture(x, weight, gates * (IDS != 1), IDS)
    )


def test_dispatch_then_combine(ops):
    x, gates = torch.randn(3, 8).half(), torch.rand(3, 2)
    rows, _, sorted_gates, tokens = ops.moe_dispatch(x, gates, IDS, 4)
    assert near(ops.moe_combine(0 * x, rows, sorted_gates, tokens, True), x * gates.sum(1, keepdim=True))


def test_the_scaling_factor_needs_a_residual(ops):
    rows = torch.ones(1, 2, 1, dtype=F16)
    assert ops.moe_output_reduce_sum(rows, scaling_factor=3.0) == 2
    assert ops.moe_output_reduce_sum(rows, scaling_factor=3.0, extra_residual=rows[:, 0]) == 7
    assert load(lone_scaling="applied").moe_output_reduce_sum(rows, scaling_factor=3.0) == 6


def test_quantisation_example(ops):
    values, scales = ops.moe_expand_input_dynamic_scaled_int8(torch.tensor([[0.5, -2.0]], dtype=F16), ints([0]), 1, 1)
    assert values.tolist() == [[32, -127]]
    assert_close(scales, torch.tensor([2 / 127]))


def test_smoothed_int8_pipeline(ops):
    x, weight = torch.randn(3, 64).half(), torch.randint(-128, 128, (4, 64, 8), dtype=torch.int8)
    w_scales, smooth, inner_smooth = torch.rand(4, 8) / 400, torch.rand(4, 64).half(), torch.rand(4, 4).half()
    _, order, counts, _ = ops.moe_compute_token_index(IDS, 4)
    rows, scales = ops.moe_expand_input_dynamic_scaled_int8(x, order, 6, 2, topk_ids=IDS, smooth_scales=smooth)
    y = ops.moe_w8a8_group_gemm(rows, weight, scales, w_scales, F16, counts, format="NN")
    experts = IDS.flatten()[order]
    assert near(
        y,
        torch.einsum("mh,mhn->mn", x[order // 2].float() * smooth[experts], weight[experts].float())
        * w_scales[experts],
        0.02,
    )
    assert_close(y, ops.moe_w8a8_group_gemm(rows, weight.mT.contiguous(), scales, w_scales, F16, counts))
    assert_close(
        y,
        ops.moe_w8a8_group_gemv(
            input=rows, weight=weight, i_scales=scales, w_scales=w_scales, output_dtype=F16, tokens_per_experts=counts
        ),
    )
    operands = {"input": rows, "weight": weight, "i_scales": scales, "w_scales": w_scales, "output_dtype": F16}
    operands |= {"tokens_per_experts": counts, "dst_to_src": order}
    for scattered in (ops.moe_w8a8_group_gemm(**operands, format="NN"), ops.moe_w8a8_group_gemv(**operands)):
        assert_close(scattered[order], y)
    values, scales = ops.activation_dynamic_scaled_int8(y, None, inner_smooth, order, IDS, "swiglu")
    assert near(values * scales[:, None], silu(y[:, :4].float()) * y[:, 4:] * inner_smooth[experts])
    assert ops.activation_dynamic_scaled_int8(y)[0].shape == (6, 8)


@pytest.mark.parametrize(("reading", "factor"), [("global", 3), ("local", 1)])
def test_smoothing_table_under_expert_parallelism(reading, factor):
    ops = load(smooth_table=reading)
    order = ops.moe_compute_token_index_ep(IDS, 4, 2, 4)[1]
    options = {"topk_ids": IDS, "smooth_scales": torch.arange(1.0, 5)[:, None]}
    assert (
        ops.moe_expand_input_dynamic_scaled_int8(torch.full((3, 1), 127, dtype=F16), order, 3, 2, **options)[1]
        .eq(factor)
        .all()
    )


def test_dense_layers(ops):
    x, weight = torch.randn(2, 3, 64).half(), torch.randn(64).half()

    def norm(x):
        return torch.rms_norm(x.float(), [64], weight.float(), 1e-5).half()

    assert_close(ops.rms_norm(x, weight), norm(x))
    assert_close(ops.residual_rms_norm(x, weight, residual=x), (norm(2 * x), 2 * x))
    assert_close(ops.rms_norm_qk(x[:, :2], x[:, 2:], weight, weight, eps=1e-5), (norm(x[:, :2]), norm(x[:, 2:])))
    assert near(ops.linear(x, x[0], weight[:3]), x.float() @ x[0].float().T + weight[:3])
    with pytest.raises(RuntimeError, match="directly follow"):
        ops.rms_norm_qk(x, x.clone(), weight, weight, eps=1e-5)


@pytest.mark.parametrize(("neox", "expected"), [(True, [-3, -4, 1, 2]), (False, [-2, 1, -4, 3])])
def test_rope_turns_in_place(ops, neox, expected):
    q, k = torch.tensor([[[1, 2, 3, 4]]] * 2, dtype=F16)
    assert ops.vllm_rotary_embedding(torch.tensor([0]), q, k, 4, torch.tensor([[0, 0, 1, 1]], dtype=F16), neox) is None
    assert q.tolist() == k.tolist() == [expected]


@pytest.mark.parametrize(("reading", "written"), [("skip", [[2, 5]]), ("wrap", [[2, 5], [2, 15]])])
def test_slot_example(reading, written):
    rows, (keys, values) = torch.ones(2, 2, 8, dtype=F16), torch.zeros(2, 3, 2, 16, 8, dtype=F16)
    load(negative_slot=reading).vllm_reshape_and_cache(rows, 2 * rows, keys, values, torch.tensor([37, -1]))
    assert keys[:, 1, :, 0].nonzero().tolist() == written
    assert torch.equal(values, 2 * keys)


def positions_cache(block_size=16):
    """With zero queries, an output is the mean position seen."""
    cache = torch.full((2, 1, block_size, 64), torch.nan, dtype=F16)
    cache[:, :, :8] = torch.arange(8.0)[:, None]
    return cache


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3.5, 3.5, 3.5, 0.5, 0.5]),
        ({"causal": True}, [2.5, 3, 3.5, 0, 0.5]),
        ({"causal": True, "window_size": (1, 0)}, [4.5, 5.5, 6.5, 0, 0.5]),
    ],
)
def test_prefill_example(options, expected):
    prefill, cache = load("contrib.vllm_flash_attn").flash_attn_varlen_func, positions_cache()
    out = prefill(
        torch.zeros(6, 2, 64, dtype=F16),
        cache,
        cache,
        ints([0, 3, 5]),
        ints([0, 8, 10]),
        3,
        8,
        block_table=ints([[1], [0]]),
        **options,
    )
    assert out[:5, 0, 0].tolist() == expected
    assert out[5].isnan().all()


def decode(ops, lengths, bound=8, block_size=16):
    cache, table, (q, out) = positions_cache(block_size), ints([[1]]), torch.zeros(2, 1, 2, 64, dtype=F16)
    return lambda: ops.vllm_paged_attention(out, q, cache, cache, 1, 1.0, table, lengths, block_size, bound)


def test_a_graph_follows_lengths_but_freezes_their_bound(ops):
    lengths = ints([3])
    step, (graph, capturing) = decode(ops, lengths, bound=5), capture()
    with capturing:
        out = step()
    lengths.fill_(5)
    graph.replay()
    assert out.eq(2).all()
    lengths.fill_(6)
    with pytest.raises(RuntimeError, match="exceeds max_context_len=5"):
        graph.replay()


def test_sinks_join_the_denominator_in_both_phases():
    flash, cache, q = load("contrib.vllm_flash_attn"), positions_cache(), torch.zeros(1, 2, 64, dtype=F16)
    common = {"block_table": ints([[1]]), "softmax_scale": 1.0, "sinks": torch.tensor([0, -1000], dtype=F16)}
    prefill = q, cache, cache, ints([0, 1]), ints([0, 3]), 1, 3
    step = {"cache_seqlens": ints([3]), "max_context_len": 3}
    assert flash.flash_attn_varlen_func(*prefill, **common)[0, :, 0].tolist() == [0.75, 1]
    assert flash.flash_attn_with_kvcache(q[:, None], cache, cache, **step, **common)[0, 0, :, 0].tolist() == [0.75, 1]
    with pytest.raises(RuntimeError, match=r"sinks is torch\.float16"):
        load("contrib.vllm_flash_attn", sinks_dtype="float32").flash_attn_varlen_func(*prefill, **common)
    old = load("contrib.vllm_flash_attn", version="0.6.0")
    with pytest.raises(TypeError, match="sinks"):
        old.flash_attn_varlen_func(*prefill, **common)
    del common["sinks"]
    with pytest.raises(RuntimeError, match="block size is 32"):
        old.flash_attn_with_kvcache(q[:, None], positions_cache(32), positions_cache(32), **step, **common)


def test_head_size_512_came_with_07():
    x, ends = torch.ones(1, 1, 512, dtype=F16), ints([0, 1])
    assert load("contrib.vllm_flash_attn").flash_attn_varlen_func(x, x, x, ends, ends, 1, 1).equal(x)
    with pytest.raises(RuntimeError, match="head size is 512"):
        load("contrib.vllm_flash_attn", version="0.6.0").flash_attn_varlen_func(x, x, x, ends, ends, 1, 1)


def test_a_float32_pool_is_in_doubt_only_for_decode():
    x, ends, state = torch.ones(1, 1, 1, dtype=BF16), ints([0, 1]), torch.full((1, 1, 1, 1), 1.001)
    operands = x, x, x, x.clone(), torch.zeros(1, 1), x[0] / 2, state
    step = *operands, ends, ints([[0]]), 1.0, False, None, None
    infer = load("_C.infer", state_dtype="bfloat16", null_slot="skipped")
    infer.chunk_gated_delta_rule(*operands, ints([1]), ends, ends, ints([0]), 1.0, None)
    assert state.item() == pytest.approx(1.0005)
    with pytest.raises(RuntimeError, match=r"state is torch\.float32"):
        infer.fused_recurrent_gated_delta_rule(*step)
    load("_C.infer").fused_recurrent_gated_delta_rule(*step)
    assert state.item() == pytest.approx(1.00025)


def test_delta_rule_prefill_and_decode_agree():
    infer = load("_C.infer")
    q, k, v = (torch.randn(2, *shape).to(BF16) for shape in ((1, 4), (1, 4), (2, 6)))
    g, beta, ends = -torch.rand(2, 2), torch.rand(2, 2).to(BF16), ints([0, 2])
    state, (out, stepped) = torch.zeros(3, 2, 6, 4, dtype=BF16), torch.empty(2, 2, 2, 6, dtype=BF16)
    state[1] = torch.nan
    unit_q, unit_k = normalize(q, dim=-1), normalize(k, dim=-1)
    infer.chunk_gated_delta_rule(unit_q, unit_k, v, out, g, beta, state, ints([0]), ends, ends, ints([1]), 0.5, None)
    assert near(out[0], beta[0, :, None] * v[0].float() * 0.5 * (unit_q[0].float() * unit_k[0]).sum())
    for t in range(2):
        row = [x[t : t + 1] for x in (q, k, v, stepped, g, beta)]
        infer.fused_recurrent_gated_delta_rule(*row, state, ints([0, 1]), ints([[2]]), 0.5, True, None, None)
    assert near(stepped.float(), out.float(), 0.03) and near(state[2].float(), state[1].float(), 0.03)
    assert not state[0].any()


X, W, X8 = torch.ones(2, 8, dtype=F16), torch.ones(2, 8, 8, dtype=F16), torch.ones(2, 8, dtype=torch.int8)
COUNTS, HOST = ints([1, 1]), ints([0, 0, 0, 0])
GEMM = {"input": X, "weight": W, "output_dtype": F16, "tokens_per_experts": COUNTS}
REFUSED = {
    "gating_output is torch.float16": lambda o: o.moe_topk_softmax(X, 2),
    "bias is torch.float16": lambda o: o.moe_grouped_topk(X.float(), 2, 2, 1, "sigmoid", X[0]),
    "topk_ids is torch.int64": lambda o: o.moe_compute_token_index(IDS.long(), 4),
    "outside": lambda o: o.moe_compute_token_index(IDS - 1, 4),
    "may not be empty": lambda o: o.moe_w16a16_group_gemm(**GEMM | {"input": X[:0]}),
    "last stride": lambda o: o.moe_w16a16_group_gemm(**GEMM | {"weight": W.mT}),
    "tokens_per_experts_gpu": lambda o: o.moe_w16a16_group_gemv(**GEMM),
    "positional": lambda o: o.moe_w16a16_group_gemm(*GEMM.values()),
    "multiple of 64": lambda o: o.moe_w8a8_group_gemm(X8, W.to(torch.int8), X[:, 0].float(), X.float(), F16, COUNTS),
    "format must be int": lambda o: o.moe_w8a8_group_gemv(**GEMM, i_scales=X, w_scales=X, format="NN"),
    "not available on ivcore11": lambda o: o.moe_compute_token_index_ep_group_layout(IDS, 0, 4, **NATIVE),
    "weight is torch.float32": lambda o: o.rms_norm(X, X[0].float()),
    "positions is torch.int32": lambda o: o.vllm_rotary_embedding(COUNTS, X, X, 8, X),
    "cos_sin_cache has shape": lambda o: o.vllm_rotary_embedding(COUNTS.long(), X, X, 8, X[:, :4]),
    "slot_mapping is torch.int32": lambda o: o.vllm_reshape_and_cache(W, W, W[None], W[None], COUNTS),
    "block size is 8": lambda o: decode(o, ints([1]), block_size=8)(),
    "is empty": lambda o: decode(o, ints([0]))(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_limits(ops, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        REFUSED[message](ops)


@pytest.mark.parametrize(
    "call",
    [
        lambda o: o.moe_w16a16_group_gemm(**GEMM),
        lambda o: o.moe_compute_token_index_ep(IDS, 4, 0, 2),
        lambda o: o.moe_compute_token_index(IDS, 4, expert_sizes_cpu=HOST),
    ],
    ids=["gemm", "index_ep", "host_counts"],
)
def test_ops_with_host_data_run_eagerly_but_cannot_be_captured(ops, call):
    call(ops)
    with pytest.raises(RuntimeError, match="capture"), capture()[1]:
        call(ops)
