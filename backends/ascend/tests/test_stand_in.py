"""The `torch_npu` stand-in gives the documented results and refuses what the documents rule out."""

import math
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention, silu
from torch.testing import assert_close

from hal_backends.ascend import _stand_in

BF16, F16 = torch.bfloat16, torch.float16
IDS = torch.tensor([[2, 0], [1, 2], [0, 2]], dtype=torch.int32)
TOKENS = torch.arange(3.0)[:, None].repeat(1, 16)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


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


def permute(npu, x=TOKENS, ids=IDS, **options):
    defaults = {"expert_num": 4, "active_expert_range": [0, 4], "expert_tokens_num_flag": True}
    return npu.npu_moe_init_routing_v2(x, ids, **defaults | options)


def matmul(npu, x, weight, groups, **options):
    return npu.npu_grouped_matmul(
        [x], [weight], group_list=torch.tensor(groups), **{"split_item": 2, "group_type": 0} | options
    )[0]


def paged(q_ends, kv_lens, size=128, block_size=128, **options):
    """Zero queries over values that equal their position, so each output is the mean position seen."""
    cache = torch.full((2, block_size, size), torch.nan, dtype=F16)
    cache[:, :8] = torch.arange(8.0)[:, None]
    arguments = {
        "actual_seq_lengths": q_ends,
        "actual_seq_lengths_kv": kv_lens,
        "block_table": ints([[1], [0]]),
        "block_size": block_size,
        "num_heads": 2,
        "num_key_value_heads": 1,
        "input_layout": "TND",
    }
    return (torch.zeros(5, 2, size, dtype=F16), cache, cache), arguments | options


def seen(npu, *args, **options):
    tensors, arguments = paged(*args, **options)
    return npu.npu_fused_infer_attention_score(*tensors, **arguments)[0][:, 0, 0].tolist()


@pytest.mark.parametrize(
    ("chip", "socs"), [("a2", range(220, 226)), ("a3", range(250, 256)), ("310p", range(200, 206))]
)
def test_detection(chip, socs):
    assert load(chip).npu.get_soc_version() in socs
    assert torch.npu.is_bf16_supported() == (chip != "310p")


def test_gating_normalises_sigmoid_but_not_softmax(npu):
    logits = torch.tensor([[1.0, 2, 3, 4]]).log().repeat(3, 1)
    weights, ids, rows = npu.npu_moe_gating_top_k_softmax(logits, None, 2)
    assert (ids[0].tolist(), rows.tolist()) == ([3, 2], [[0, 3], [1, 4], [2, 5]])
    assert_close(weights[0], torch.tensor([0.4, 0.3]))
    assert_close(npu.npu_moe_gating_top_k_softmax_v2(logits, k=2, renorm=1)[0][0], torch.tensor([4 / 7, 3 / 7]))
    assert torch.equal(npu.npu_moe_gating_top_k_softmax_v2(logits, k=2)[1], ids)
    assert_close(npu.npu_moe_gating_top_k(logits, 2, routed_scaling_factor=2.0)[0][0], torch.tensor([0.8, 0.6]))
    weights, ids, scores = npu.npu_moe_gating_top_k(
        torch.zeros(1, 4), 2, norm_type=1, bias=torch.tensor([0.0, 0, 1, 2])
    )
    assert (weights.tolist(), ids.tolist()) == ([[0.5, 0.5]], [[3, 2]])
    assert scores.isnan().all()


@pytest.mark.parametrize(("mode", "expected"), [(0, [0, 1]), (1, [3, 4])])
def test_group_rating(npu, mode, expected):
    logits = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.1]]).logit()
    assert npu.npu_moe_gating_top_k(logits, 2, norm_type=1, group_count=2, group_select_mode=mode)[1].tolist() == [
        expected
    ]


def test_hash_routing_needs_the_newer_wheel(npu):
    table = {"input_ids": ints([2]), "tid2eid": IDS}
    assert npu.npu_moe_gating_top_k(torch.zeros(1, 4), 2, **table)[1].tolist() == [[0, 2]]
    with pytest.raises(TypeError, match="input_ids"):
        load(version="2.10.0.post4").npu_moe_gating_top_k(torch.zeros(1, 4), 2, **table)


def test_init_routing_v1_example(npu):
    row_idx = ints([[0, 3], [1, 4], [2, 5]])
    rows, index, experts = npu.npu_moe_init_routing(TOKENS, row_idx, IDS, 99)
    assert (rows[:, 0].tolist(), index.tolist(), experts.tolist()) == (
        [0, 2, 1, 0, 1, 2],
        [3, 2, 1, 0, 4, 5],
        [0, 0, 1, 2, 2, 2],
    )
    assert_close(npu.npu_moe_compute_expert_tokens(experts, 4), ints([2, 3, 6, 6]))
    assert len(npu.npu_moe_init_routing(TOKENS, row_idx, IDS, 2)[0]) == 4


def test_init_routing_v2_example(npu):
    rows, index, totals, _ = permute(npu)
    assert (rows[:, 0].tolist(), index.tolist()) == ([0, 2, 1, 0, 1, 2], [3, 0, 2, 4, 1, 5])
    assert_close(totals, torch.tensor([2, 3, 6, 6]))
    assert permute(npu, row_idx_type=1)[1].tolist() == [1, 4, 2, 0, 3, 5]
    assert permute(npu, expert_tokens_num_flag=False)[2].min() > 2**31
    rows, index, counts, _ = permute(npu, active_expert_range=[1, 3], expert_tokens_num_type=1)
    assert (rows[:4, 0].tolist(), index.tolist(), counts.tolist()) == ([1, 0, 1, 2], [1, -1, 0, 2, -1, 3], [1, 3])
    assert rows[4:].isnan().all() and len(rows) == 6
    assert_close(permute(load("310p"), expert_tokens_num_type=1)[2], ints([2, 3, 6, 6]))
    assert permute(load(faults={"npu_moe_init_routing_v2": "index"}))[1].tolist() == [3, 2, 1, 0, 4, 5]


def test_each_combine_reads_its_own_index_order(npu):
    rows, weights = torch.randn(6, 16), torch.rand(3, 2)
    token_major, k_major = ints([3, 0, 2, 4, 1, 5]), ints([3, 2, 1, 0, 4, 5])
    expected = torch.stack(
        [w[0] * rows[a] + w[1] * rows[b] for w, (a, b) in zip(weights, token_major.view(3, 2), strict=True)]
    )
    assert_close(npu.npu_moe_token_unpermute(rows, token_major, weights), expected)
    assert_close(npu.npu_moe_finalize_routing(rows, None, None, None, weights, k_major, None), expected)
    bias = torch.randn(4, 16)
    expected += TOKENS + (weights[..., None] * bias[IDS]).sum(1)
    assert_close(npu.npu_moe_finalize_routing(rows, TOKENS, None, bias, weights, token_major, IDS, 2), expected)


def test_unpermute_of_minus_one_under_each_reading(npu):
    arguments = torch.ones(2, 4), ints([0, -1]), torch.tensor([[1.0, 0.0]])
    assert npu.npu_moe_token_unpermute(*arguments).isnan().all()
    assert load(unpermute_negative="skip").npu_moe_token_unpermute(*arguments).eq(1).all()
    with pytest.raises(RuntimeError, match="outside"):
        load(unpermute_negative="error").npu_moe_token_unpermute(*arguments)


def test_grouped_matmul_leaves_uncovered_rows_nan(npu):
    x, weight = torch.randn(5, 8), torch.randn(3, 4, 8).mT
    for y in (matmul(npu, x, weight, [3, 3, 4]), matmul(npu, x, weight, [3, 0, 1], group_list_type=1)):
        assert_close(y[:4], torch.cat([x[:3] @ weight[0], x[3:4] @ weight[2]]))
        assert y[4].isnan().all()


def test_int8_accumulators_are_exact(npu):
    x, weight = torch.full((1, 4099), 127, dtype=torch.int8), torch.full((1, 4099, 1), 127, dtype=torch.int8)
    assert matmul(npu, x, weight, [1], output_dtype=torch.int32).item() == 4099 * 127 * 127


def test_smoothed_int8_pipeline_over_nz_weights(npu):
    x, weight = torch.randn(3, 16).to(BF16), torch.randint(-128, 128, (4, 16, 128), dtype=torch.int8)
    scale, smooth, inner_smooth = torch.rand(4, 128) / 200, torch.rand(4, 16) + 0.5, torch.rand(4, 64) + 0.5
    with pytest.raises(RuntimeError, match="allow_internal_format"):
        npu.npu_format_cast(weight, 29)
    torch.npu.config.allow_internal_format = True
    tiled = npu.npu_format_cast(weight, 29)
    assert not torch.equal(tiled, weight) and torch.equal(npu.npu_format_cast(tiled, 2), weight)
    rows, _, counts, row_scales = permute(npu, x, scale=smooth, quant_mode=1, expert_tokens_num_type=1)
    raw = matmul(npu, rows, tiled, counts.tolist(), group_list_type=1, output_dtype=torch.int32)
    values, scales = npu.npu_dequant_swiglu_quant(
        raw,
        weight_scale=scale,
        activation_scale=row_scales,
        quant_scale=inner_smooth,
        group_index=counts,
        activate_left=True,
        quant_mode=1,
    )
    experts = [0, 0, 1, 2, 2, 2]
    inner = (
        torch.einsum("mh,mhn->mn", x[[0, 2, 1, 0, 1, 2]] * smooth[experts], weight[experts].float()) * scale[experts]
    )
    expected = silu(inner[:, :64]) * inner[:, 64:] * inner_smooth[experts]
    assert (values * scales[:, None] - expected).norm() < 0.03 * expected.norm()
    scaled = matmul(npu, rows, tiled, [2, 3, 6, 6], scale=[scale], per_token_scale=[row_scales], output_dtype=F16)
    assert (scaled - inner).norm() < 0.02 * inner.norm()
    with pytest.raises(RuntimeError, match="cannot be viewed or sliced"):
        matmul(npu, rows, tiled[:2], [2, 3], output_dtype=torch.int32)


def test_dynamic_quant_readings(npu):
    x = torch.tensor([[1.25, 127.0], [0, 0]], dtype=F16)
    options = {"smooth_scales": torch.tensor([[2, 1], [1, 1]], dtype=F16), "group_index": ints([1, 2])}
    values, scales = npu.npu_dynamic_quant(x, **options)
    assert (values.tolist(), scales.tolist()) == ([[2, 127], [0, 0]], [1, 0])
    values, scales = load(quant_ties="away", zero_row="nan").npu_dynamic_quant(x, **options)
    assert values[0, 0] == 3 and scales[1].isnan()


def test_norms_and_swiglu(npu):
    x, residual, gamma = torch.randn(2, 3, 8), torch.randn(2, 3, 8), torch.randn(8)
    assert_close(npu.npu_rms_norm(x, gamma, epsilon=0.1)[0], torch.rms_norm(x, [8], gamma, 0.1))
    assert_close(npu.npu_gemma_rms_norm(x, gamma, 0.1)[0], torch.rms_norm(x, [8], 1 + gamma, 0.1))
    assert_close(
        npu.npu_add_rms_norm(x, residual, gamma, 0.1)[::2],
        (torch.rms_norm(x + residual, [8], gamma, 0.1), x + residual),
    )
    assert_close(npu.npu_swiglu(x), silu(x[..., :4]) * x[..., 4:])


@pytest.mark.parametrize(("mode", "partner"), [("half", 16), ("interleave", 1)])
def test_partial_rope_pairing(npu, mode, partner):
    table = torch.tensor([[math.cos(1)] * 16 + [math.sin(1)] * 16])
    x = torch.zeros(1, 64)
    x[0, [0, 40]] = 1
    expected = x.clone()
    expected[0, [0, partner]] = table[0, [0, 16]]
    assert_close(npu.npu_mrope(ints([0]), x, x, table, 64, rotary_mode=mode), (expected, expected))
    cos, sin = (torch.full((1, 1, 32), value) for value in (math.cos(1), math.sin(1)))
    assert_close(npu.npu_rotary_mul(x[None, :, :32], cos, sin, mode)[0], expected[:, :32])


@pytest.mark.parametrize(
    ("mode", "axes"), [("default", [0] * 24 + [1] * 20 + [2] * 20), ("interleave", [0, 1, 2] * 20 + [0] * 4)]
)
def test_mrope_picks_an_axis_for_each_frequency(npu, mode, axes):
    table, x = torch.zeros(3, 128), torch.ones(1, 128)
    table[:, :64] = torch.arange(3)[:, None]
    q, _ = npu.npu_mrope(ints([[0], [1], [2]]), x, x, table, 128, mrope_section=[24, 20, 20], cache_mode=mode)
    assert q[0].tolist() == axes * 2


def test_atb_rope_keeps_the_first_table(npu):
    q, k = torch.ones(2, 1, 2, dtype=F16)
    for cos in (2.0, 5.0):
        npu._npu_rotary_embedding(ints([0]), q, k, 2, torch.tensor([[cos, 0]], dtype=F16), True)
    assert q.tolist() == [[4, 4]]


@pytest.mark.parametrize(("reading", "written"), [("skip", [5]), ("wrap", [5, 7])])
def test_scatter_of_a_negative_slot(reading, written):
    rows, (keys, values) = torch.ones(2, 1, 4), torch.zeros(2, 2, 4, 1, 4)
    load(negative_slot=reading).npu_scatter_pa_kv_cache(rows, 2 * rows, keys, values, ints([5, -1]), cache_mode="Norm")
    assert keys.view(8, 4)[:, 0].nonzero()[:, 0].tolist() == written
    assert torch.equal(values, 2 * keys)


def test_a_slot_written_twice_is_garbage(npu):
    rows, (keys, values) = torch.ones(3, 1, 4), torch.zeros(2, 1, 4, 1, 4)
    npu._npu_reshape_and_cache(rows, rows, keys, values, ints([1, 1, 2]))
    assert keys[0, 1].isnan().all() and keys[0, 2].eq(1).all()


def test_attention_example(npu, mask):
    assert seen(npu, [2, 5], [7, 3], sparse_mode=3, atten_mask=mask) == [2.5, 3, 0, 0.5, 1]
    assert seen(npu, [2, 5], [7, 3], sparse_mode=2, atten_mask=mask) == [0, 0.5, 0, 0.5, 1]
    assert seen(npu, [2, 5], [7, 3]) == [3, 3, 1, 1, 1]
    assert seen(load(paged_kv_lengths="cumulative"), [2, 5], [7, 10]) == [3, 3, 1, 1, 1]


@pytest.mark.parametrize(("reading", "last"), [("inclusive", 5), ("exclusive", 5.5)])
def test_window_band(mask, reading, last):
    assert (
        seen(load(window_band=reading), [2, 5], [7, 3], sparse_mode=4, atten_mask=mask, pre_tokens=2, next_tokens=0)[1]
        == last
    )


def test_unpaged_attention_matches_torch_in_each_layout(npu):
    q, k, v = (torch.randn(2, 3, heads, 64).half() for heads in (6, 2, 2))
    expected = scaled_dot_product_attention(
        *(x.repeat_interleave(6 // x.shape[2], 2).transpose(1, 2).float() for x in (q, k, v)), scale=1
    )
    lengths = {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [3, 6]}
    views = {
        "BSND": lambda x: x,
        "BSH": lambda x: x.flatten(2),
        "BNSD": lambda x: x.transpose(1, 2).contiguous(),
        "TND": lambda x: x.flatten(0, 1),
    }
    for layout, view in views.items():
        options = {"num_heads": 6, "num_key_value_heads": 2, "input_layout": layout} | (
            lengths if layout == "TND" else {}
        )
        out, _ = npu.npu_fused_infer_attention_score(view(q), view(k), view(v), **options)
        assert_close(out, view(expected.transpose(1, 2).half()))


def test_attention_v2_renames_keywords(npu, mask):
    tensors, arguments = paged([2, 5], [7, 3], sparse_mode=3, atten_mask=mask)
    with pytest.raises(TypeError, match="actual_seq_lengths"):
        npu.npu_fused_infer_attention_score_v2(*tensors, **arguments)
    renamed = {
        "actual_seq_lengths": "actual_seq_qlen",
        "actual_seq_lengths_kv": "actual_seq_kvlen",
        "num_heads": "num_query_heads",
    }
    arguments = {renamed.get(name, name): value for name, value in arguments.items()}
    assert npu.npu_fused_infer_attention_score_v2(*tensors, **arguments)[0][:, 0, 0].tolist() == [2.5, 3, 0, 0.5, 1]


def test_a_sink_takes_its_share(npu):
    x, lengths = torch.ones(1, 1, 128, dtype=F16), {"actual_seq_qlen": [1], "actual_seq_kvlen": [1]}
    out, _ = npu.npu_fused_infer_attention_score_v2(
        0 * x, x, x, input_layout="TND", learnable_sink=torch.zeros(1, dtype=F16), **lengths
    )
    assert out.eq(0.5).all()


@pytest.mark.parametrize(
    ("readings", "options", "message"),
    [
        ({}, {"q_ends": [2, 4]}, "covers 4 rows of 5"),
        ({}, {"kv_lens": [7]}, "one entry a sequence"),
        ({}, {"kv_lens": [129, 3]}, "needs 2 blocks"),
        ({}, {"size": 72}, "561002"),
        ({}, {"block_size": 16}, "multiple of 128"),
        ({}, {"block_table": torch.zeros(2, 1, dtype=torch.int64)}, "block_table is torch.int64"),
        ({}, {"sparse_mode": 3, "atten_mask": torch.ones(5, 5, dtype=torch.bool)}, r"expected \[2048, 2048\]"),
        ({}, {"sparse_mode": 3, "atten_mask": torch.ones(2048, 2048, dtype=torch.bool)}, "strictly above"),
        ({"tnd_head_dims": "128_192"}, {"size": 64}, "561002"),
        ({"tnd_paging": "refused"}, {}, "561002"),
        ({"empty_sequence": "refused"}, {"q_ends": [5, 5]}, "is empty"),
        ({"chip": "310p"}, {}, "not available on 310p"),
    ],
)
def test_attention_limits(readings, options, message):
    with pytest.raises(RuntimeError, match=message):
        seen(load(**readings), **{"q_ends": [2, 5], "kv_lens": [7, 3]} | options)


def test_capture_freezes_lengths_until_update(npu):
    lengths = [7, 3]
    tensors, arguments = paged([2, 5], lengths)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        out, _ = npu.npu_fused_infer_attention_score(*tensors, **arguments)
    lengths[0] = 5
    graph.replay()
    assert out[0, 0, 0] == 3
    graph.update(cpu_update_input=[{"actual_seq_lengths_kv": lengths}])
    graph.replay()
    assert out[0, 0, 0] == 2
    with pytest.raises(RuntimeError, match="2 updates for 1"):
        graph.update(cpu_update_input=[{}, {}])
    arguments["actual_seq_lengths_kv"] = torch.tensor(lengths)
    with pytest.raises(RuntimeError, match="107027"), torch.npu.graph(torch.npu.NPUGraph()):
        npu.npu_fused_infer_attention_score(*tensors, **arguments)


def test_manual_update(npu):
    tensors, arguments = paged([2, 5], [7, 3])
    workspace = npu._npu_fused_infer_attention_score_get_max_workspace(*tensors, **arguments)
    out, lse = torch.empty_like(tensors[0]), torch.empty(1)
    arguments |= {"workspace": workspace, "out": [out, lse]}
    graph, event, side = torch.npu.NPUGraph(), torch.npu.ExternalEvent(), torch.npu.Stream()
    with torch.npu.graph(graph):
        stream = torch.npu.current_stream()
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        npu.npu_fused_infer_attention_score.out(*tensors, **arguments)
        handle = torch.npu.graph_task_group_end(stream)
    with pytest.raises(RuntimeError, match="auto_dispatch_capture"):
        graph.update(cpu_update_input=[{}])
    for length in (5, 3):
        with torch.npu.stream(side):
            torch.npu.graph_task_update_begin(side, handle)
            npu.npu_fused_infer_attention_score.out(*tensors, **arguments | {"actual_seq_lengths_kv": [length, 3]})
            torch.npu.graph_task_update_end(side)
            event.record(side)
        graph.replay()
        assert out[0, 0, 0] == (length - 1) / 2
    with pytest.raises(RuntimeError, match="would hang"):
        graph.replay()


@pytest.mark.parametrize(("chip", "shape", "replayed"), [("a2", (1, 64, 1, 32), 1), ("310p", (1, 2, 64, 16), 2)])
def test_paged_decode_lengths_are_frozen_only_on_the_host(chip, shape, replayed):
    npu = load(chip)
    torch.npu.set_compile_mode(jit_compile=False)
    rows = torch.arange(5, dtype=F16)[:, None, None].repeat(1, 1, 32)
    keys, values = torch.full((2, *shape), torch.nan, dtype=F16)
    npu._npu_reshape_and_cache(rows, rows, keys, values, ints(range(5)))
    (q, out), lengths, table = torch.zeros(2, 1, 2, 32, dtype=F16), ints([3]), ints([[0]])
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        npu._npu_paged_attention(q, keys, values, 1, 2, 1.0, table, lengths, out)
    lengths.fill_(5)
    graph.replay()
    assert out.eq(replayed).all()


def test_delta_rule_follows_its_equations(npu):
    q, k, v = (torch.randn(3, *shape).mul(0.5).to(BF16) for shape in ((2, 4), (2, 4), (4, 6)))
    g, beta, pool = -torch.rand(3, 4), torch.rand(3, 4).to(BF16), torch.randn(3, 4, 6, 4).to(BF16)
    state, expected = pool[1].float(), torch.empty(3, 4, 6)
    for t in range(3):
        for h in range(4):
            key = k[t, h // 2].float()
            state[h] *= g[t, h].exp()
            state[h] += beta[t, h] * torch.outer(v[t, h] - state[h] @ key, key)
            expected[t, h] = state[h] @ (0.5 * q[t, h // 2].float())
    options = {"beta": beta, "g": g, "scale": 0.5, "actual_seq_lengths": ints([3])}
    out, final = npu.npu_chunk_gated_delta_rule(q, k, v, initial_state=pool[1:2], **options)
    assert_close((out, final[0]), (expected.to(BF16), state.to(BF16)))
    assert_close(npu.npu_recurrent_gated_delta_rule(q, k, v, pool, ssm_state_indices=ints([1, 0, 2]), **options), out)
    assert_close(pool[2], final[0])
    for state, slots, message in (
        (pool.float(), [0, 1, 2], "state is torch.float32"),
        (pool[:2], [0, 1, 1], "fewer than"),
        (pool, [0, -1, 1], "outside"),
    ):
        with pytest.raises(RuntimeError, match=message):
            npu.npu_recurrent_gated_delta_rule(q, k, v, state, ssm_state_indices=ints(slots), **options)


@pytest.mark.parametrize("quant_mode", [0, 2])
def test_dispatch_and_combine_over_two_uneven_ranks(npu, quant_mode):
    store = dist.HashStore()
    inputs = [(torch.randn(len(ids), 32).half(), ids, torch.rand(ids.shape)) for ids in (IDS, ints([[3, 1]]))]

    def run(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        group = (dist.ProcessGroupGloo(store, rank, 2, options).get_hccl_comm_name(rank), 2, rank, 4)
        x, ids, weights = inputs[rank]
        rows, scales, info, counts, received, _, _ = npu.npu_moe_distribute_dispatch_v2(
            x, ids, *group, global_bs=6, quant_mode=quant_mode
        )
        rows = (rows * scales[:, None]).half() if quant_mode else rows
        assert counts.tolist() == [[2, 2], [3, 1]][rank]
        assert len(rows) == 12 and rows[4:].isnan().all()
        # Expert e multiplies by e + 1.
        rows[:4] *= (torch.arange(2) + 2 * rank + 1).repeat_interleave(counts)[:, None]
        return npu.npu_moe_distribute_combine_v2(rows, ids, info, received, weights, *group, global_bs=6)

    with ThreadPoolExecutor(2) as pool:
        for out, (x, ids, weights) in zip(pool.map(run, range(2)), inputs, strict=True):
            expected = x * (weights * (ids + 1)).sum(1, keepdim=True)
            assert (out - expected).norm() < (0.01 if quant_mode else 0.001) * expected.norm()


X, W = torch.ones(2, 32), torch.ones(2, 32, 8)
X8, W8 = X.to(torch.int8), W.to(torch.int8)
REFUSED = [
    ("a2", "renorm is 1", lambda n: n.npu_moe_gating_top_k(X, 2, renorm=1)),
    ("a2", "bias is torch.float32", lambda n: n.npu_moe_gating_top_k(X.half(), 2, bias=X[0])),
    ("a2", "more than 2", lambda n: n.npu_moe_gating_top_k(X, 2, group_count=16)),
    ("a2", "expert_idx is torch.int64", lambda n: permute(n, ids=IDS.long())),
    ("a2", "active_expert_range", lambda n: permute(n, active_expert_range=[])),
    (
        "a2",
        "row count of scale",
        lambda n: permute(n, quant_mode=1, scale=torch.ones(4, 16), active_expert_range=[1, 3]),
    ),
    ("a2", "outside", lambda n: n.npu_moe_finalize_routing(X, None, None, None, None, ints([0, -1]), None)),
    ("a2", "probs is torch.int8", lambda n: n.npu_moe_token_unpermute(X.half(), ints([0, 1]), X8[:1, :2])),
    ("a2", "group_type is None", lambda n: matmul(n, X, W, [1, 2], group_type=None)),
    ("a2", "may not have length 1", lambda n: matmul(n, X, W[:1], [2], group_list_type=1)),
    ("a2", "may not be transposed", lambda n: matmul(n, torch.ones(32, 2).T, W, [1, 2])),
    ("a2", "bias is torch.bfloat16", lambda n: matmul(n, X.to(BF16), W.to(BF16), [1, 2], bias=[W[:, 0].to(BF16)])),
    ("a2", "scale is torch.float32", lambda n: matmul(n, X8, W8, [1, 2], scale=[W[:, 0]], output_dtype=BF16)),
    ("a2", "must not be empty", lambda n: n.npu_swiglu(X[:0])),
    ("a2", "input is torch.float32", lambda n: n.npu_dynamic_quant(X)),
    (
        "a2",
        "multiple of 64",
        lambda n: n.npu_dequant_swiglu_quant(X.half(), quant_mode=1, group_index=torch.tensor([2])),
    ),
    ("a2", "gamma has shape", lambda n: n.npu_rms_norm(X, torch.ones(8))),
    ("a2", "'interleaved'", lambda n: n.npu_mrope(ints([0, 1]), X, X, X, 32, rotary_mode="interleaved")),
    ("a2", "cos_sin_cache is", lambda n: n.npu_mrope(ints([0, 1]), X.half(), X.half(), X, 32)),
    ("a2", "mrope_section is", lambda n: n.npu_mrope(IDS % 2, X, X, X, 32, mrope_section=[6, 5, 5])),
    ("a2", "PA_NZ", lambda n: n.npu_scatter_pa_kv_cache(W, W, W[None], W[None], ints([0, 1]))),
    ("a2", "distinct", lambda n: n.npu_moe_distribute_dispatch_v2(X.half(), ints([[0, 0], [0, 1]]), "g", 2, 0, 4)),
    ("a3", "1024 to 8192", lambda n: n.npu_moe_distribute_dispatch_v2(X.half(), IDS[:2], "g", 2, 0, 4)),
    ("a3", "A2 only", lambda n: n.npu_moe_init_routing(TOKENS, IDS, IDS, 3)),
    ("310p", "no bfloat16", lambda n: n.npu_swiglu(X.to(BF16))),
    ("310p", "not available", lambda n: n.npu_moe_gating_top_k(X, 2)),
    ("310p", "multiple of 16", lambda n: matmul(n, X.half(), W.half(), [1, 2])),
    ("310p", "x is torch.int8", lambda n: matmul(n, X8, W8, [1, 2], output_dtype=torch.int32)),
    ("310p", "quant_mode is 1", lambda n: permute(n, quant_mode=1)),
    ("310p", "gamma is torch.float32", lambda n: n.npu_rms_norm(X.half(), X[0])),
    ("310p", "32 bytes", lambda n: n.npu_rms_norm(W.half(), W[0, 0].half())),
    ("310p", "rank of input", lambda n: n.npu_rotary_mul(W, W[:, :1], W[:, :1])),
    ("310p", "head size of 128", lambda n: n.npu_rotary_mul(W[None], W[None, :, :1], W[None, :, :1])),
    ("310p", "64 or 128", lambda n: n.npu_apply_rotary_pos_emb(W, W, W[:, :1], W[:, :1], "TND")),
    ("a2", "12 ranks", lambda n: n.npu_moe_distribute_dispatch_v2(X.half(), IDS[:2], "g", 12, 0, 12)),
    ("a2", "outside", lambda n: n.npu_scatter_nd_update_(X.clone(), ints([[0], [-1]]), X)),
    ("950", "not available", lambda n: n._npu_reshape_and_cache(W, W, W[None], W[None], ints([0, 1]))),
    ("910", "nothing is known", lambda n: n.npu_swiglu(X)),
]


@pytest.mark.parametrize(
    ("chip", "message", "call"), REFUSED, ids=[f"{chip}-{message}" for chip, message, _ in REFUSED]
)
def test_limits(chip, message, call):
    with pytest.raises(RuntimeError, match=message):
        call(load(chip))


def test_310p_captures_only_with_the_jit_off():
    npu, x = load("310p"), torch.ones(1, 1, 1, 128)
    with pytest.raises(RuntimeError, match="just in time"), torch.npu.graph(torch.npu.NPUGraph()):
        npu.npu_swiglu(X)
    torch.npu.set_compile_mode(jit_compile=False)
    with torch.npu.graph(torch.npu.NPUGraph()):
        npu.npu_swiglu(X)
    with pytest.raises(RuntimeError, match="not captured"), torch.npu.graph(torch.npu.NPUGraph()):
        npu.npu_rotary_mul(x, x, x)


def test_rotating_query_and_key_in_place():
    q, k, zero = torch.randn(1, 2, 3, 64), torch.randn(1, 2, 1, 64), torch.zeros(1, 2, 1, 64)
    expected = [torch.cat([-x[..., 32:], x[..., :32]], -1) for x in (q, k)]
    load("310p").npu_apply_rotary_pos_emb(q, k, zero, zero + 1)
    assert_close([q, k], expected)


@pytest.mark.parametrize("options", [{"version": "2.8.0"}, {"routing_totals": "refused"}])
def test_older_routing_gives_counts_only(options):
    npu = load(**options)
    assert permute(npu, expert_tokens_num_type=1, quant_mode=-1)[2].tolist() == [2, 1, 3, 0]
    with pytest.raises(RuntimeError, match="expert_tokens_num_type is 0"):
        permute(npu, quant_mode=-1)


def test_older_wheels_lack_keywords_and_differ_in_a_default():
    npu, arguments = load(version="2.9.0"), (W, W, W[None], W[None], ints([0, 1]))
    assert "cache_mode" not in [each.name for each in npu.npu_scatter_pa_kv_cache.default._schema.arguments]
    with pytest.raises(TypeError, match="cache_mode"):
        npu.npu_scatter_pa_kv_cache(*arguments, cache_mode="Norm")
    with pytest.raises(RuntimeError, match="PA_NZ"):
        npu.npu_scatter_pa_kv_cache(*arguments)
    with pytest.raises(RuntimeError, match="quant_mode is 0"):
        permute(npu)
    assert "cache_mode" in [each.name for each in load().npu_scatter_pa_kv_cache.default._schema.arguments]


def test_the_oldest_wheel_updates_only_the_first_attention_op():
    npu, x, graph = load(version="2.8.0"), torch.ones(1, 1, 128, dtype=F16), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        npu.npu_fused_infer_attention_score_v2(x, x, x, input_layout="TND", actual_seq_qlen=[1], actual_seq_kvlen=[1])
    with pytest.raises(RuntimeError, match="2 updates for 0"):
        graph.update(cpu_update_input=[{}, {}])


def lone_rank():
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)


def dispatch(npu, backend, tokens, **options):
    x, ids = torch.ones(tokens, 4096, dtype=F16), ints([[0, 1]]).repeat(tokens, 1)
    group = (backend.get_hccl_comm_name(0), 1, 0, 2)
    return npu.npu_moe_distribute_dispatch_v2(x, ids, *group, **{"global_bs": 128} | options)[0][: 2 * tokens]


def test_dispatch_needs_a_communicator_of_its_own(npu):
    backend = lone_rank()
    assert dispatch(npu, backend, 2).eq(1).all()
    with pytest.raises(RuntimeError, match="other layers gave 128"):
        dispatch(npu, backend, 2, global_bs=64)
    backend.allreduce([torch.ones(1)]).wait()
    with pytest.raises(RuntimeError, match="another collective"):
        dispatch(npu, backend, 2)


def test_a2_overruns_a_small_buffer_only_when_it_is_full(npu, monkeypatch):
    # 2 * (128 tokens * 2 experts * 8 KB + 2 MB)
    monkeypatch.setenv("HCCL_BUFFSIZE", "8")
    assert dispatch(npu, lone_rank(), 128).eq(1).all()
    monkeypatch.setenv("HCCL_BUFFSIZE", "7")
    assert dispatch(npu, lone_rank(), 3).eq(1).all()
    assert dispatch(npu, lone_rank(), 128).isnan().any()


def test_a3_refuses_a_small_buffer_and_routing_weights(monkeypatch):
    npu = load("a3")
    # 2 * 128 tokens * (2 experts * 8.5 KB + 3 * 8 KB) is 10.25 MB.
    monkeypatch.setenv("HCCL_BUFFSIZE", "11")
    assert dispatch(npu, lone_rank(), 3).eq(1).all()
    with pytest.raises(RuntimeError, match="expert_scales must be None"):
        dispatch(npu, lone_rank(), 3, expert_scales=torch.ones(3, 2))
    monkeypatch.setenv("HCCL_BUFFSIZE", "10")
    with pytest.raises(RuntimeError, match="11 MB are needed"):
        dispatch(npu, lone_rank(), 3)


def test_atb_ops_need_nnal():
    with pytest.raises(OSError, match="NNAL"):
        load(nnal="absent")._npu_reshape_and_cache(W, W, W[None], W[None], ints([0, 1]))


@pytest.mark.slow
def test_transformers_works_with_the_stand_in_and_after_it():
    probes = pytest.importorskip("transformers.utils.import_utils")
    probes.is_torch_npu_available.cache_clear()
    assert probes.is_torch_npu_available()
    runpy.run_path(
        str(Path(probes.__file__).parents[1] / "integrations" / "npu_flash_attention.py"),
        run_name="transformers.integrations.again",
    )
    _stand_in.uninstall()
    assert not probes.is_torch_npu_available()
