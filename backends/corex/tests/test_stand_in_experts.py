"""The `ixformer` stand-in's int4 experts, and the block ops that 0.6.0 has for 16-bit ones."""

import importlib

import pytest
import torch
from torch.testing import assert_close

from hal_backends.corex import _stand_in

F16 = torch.float16
IDS = torch.tensor([[2, 0], [1, 2], [0, 2]], dtype=torch.int32)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def load(**options):
    _stand_in.install(**options)
    return importlib.import_module("ixformer.functions")


@pytest.fixture(autouse=True)
def ops():
    torch.manual_seed(0)
    yield load()
    _stand_in.uninstall()


def awq():
    """Two experts of two groups. Every word counts its nibbles up from 8; only one group has a zero point."""
    zeros = torch.zeros(2, 2, 1, dtype=torch.int32)
    zeros[1, 1] = 0x10
    return {
        "input": torch.eye(64, dtype=F16)[[0, 0, 32]],
        "weight": torch.full((2, 64, 1), 0xFEDCBA98 - 2**32, dtype=torch.int32),
        "w_scales": torch.tensor([[1, 2], [3, -4]], dtype=F16)[..., None].repeat(1, 1, 8),
        "quant_type": "awq",
        "w_zeros": zeros,
        "group_size": 32,
        "tokens_per_experts_gpu": ints([1, 2]),
    }


def test_int4_nibble_order_groups_and_scatter(ops):
    codes = torch.tensor([8, 12, 9, 13, 10, 14, 11, 15], dtype=F16)
    expected = torch.stack([codes, 3 * codes, -4 * (codes - torch.eye(8, dtype=F16)[2])])
    assert ops.moe_w4a16_group_gemm(**awq(), tokens_per_experts=ints([1, 2])).equal(expected)
    assert ops.moe_w4a16_group_gemv(**awq(), dst_to_src=ints([2, 0, 1])).equal(expected[[1, 2, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens_per_experts_gpu": None}, "tokens_per_experts_gpu is required"),
        ({"w_zeros": None}, "w_zeros is required"),
        ({"group_size": -1}, "group_size is -1"),
        ({"w_scales": torch.ones(2, 2, 8)}, "w_scales is torch.float32"),
        ({"quant_type": "gptq"}, "quant_type is 'gptq'"),
    ],
)
def test_int4_limits(ops, change, message):
    with pytest.raises(RuntimeError, match=message):
        ops.moe_w4a16_group_gemm(**awq() | change, tokens_per_experts=ints([1, 2]))


def test_only_the_int4_gemv_can_be_captured_and_06_lacks_it(ops):
    cuda, call = _stand_in.installed().cuda, awq()
    graph, counts = cuda.CUDAGraph(), ints([1, 2])
    with cuda.graph(graph):
        out = ops.moe_w4a16_group_gemv(**call)
    call["tokens_per_experts_gpu"].copy_(ints([3, 0]))
    graph.replay()
    assert out[:, 0].tolist() == [8, 8, 16]
    with pytest.raises(RuntimeError, match="cannot be captured"), cuda.graph(cuda.CUDAGraph()):
        ops.moe_w4a16_group_gemm(**call, tokens_per_experts=counts)
    assert not hasattr(load(version="0.6.0"), "moe_w4a16_group_gemv")


def aligned(ops, padding=6):
    tables = torch.full((6 + 4 * 31,), padding, dtype=torch.int32), ints([-1] * 10), ints([0])
    ops.vllm_moe_align_block_size(IDS, 4, 32, *tables)
    return tables


def test_block_ops_give_two_expert_layers_on_06():
    ops = load(version="0.6.0")
    order, owners, total = tables = aligned(ops)
    assert (total.item(), owners[:3].tolist()) == (96, [0, 1, 2])
    assert order[:96].view(3, 32)[:, :4].tolist() == [[1, 4, 6, 6], [2, 6, 6, 6], [0, 3, 5, 6]]
    x, weight, gates = torch.randn(3, 8).half(), torch.randn(4, 8, 8).half(), torch.rand(3, 2)
    first, second = torch.empty(2, 3, 2, 8, dtype=F16)
    ops.vllm_invoke_fused_moe_kernel(x, weight, first, gates, IDS, *tables, False, 2, 32)
    ops.vllm_invoke_fused_moe_kernel(first.view(6, 8), weight, second, gates, IDS, *tables, True, 1, 32)
    assert_close(first, torch.einsum("th,tknh->tkn", x.float(), weight[IDS].float()).half())
    assert_close(second, torch.einsum("tkh,tknh,tk->tkn", first.float(), weight[IDS].float(), gates).half())


def test_block_ops_need_filled_padding_and_the_host(ops):
    operands = torch.ones(3, 8, dtype=F16), torch.ones(4, 8, 8, dtype=F16), torch.empty(3, 2, 8, dtype=F16)
    operands += torch.ones(3, 2), IDS
    with pytest.raises(RuntimeError, match="lists a pair twice"):
        ops.vllm_invoke_fused_moe_kernel(*operands, *aligned(ops, padding=0), False, 2, 32)
    cuda, tables = _stand_in.installed().cuda, aligned(ops)
    with pytest.raises(RuntimeError, match="cannot be captured"), cuda.graph(cuda.CUDAGraph()):
        ops.vllm_invoke_fused_moe_kernel(*operands, *tables, False, 2, 32)
