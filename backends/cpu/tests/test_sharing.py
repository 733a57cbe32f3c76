"""At one token, a real model's matrix products offer a large machine an even share of work, with few barriers.

Tasks are counted and not timed. Only the matrices' rows decide how they are cut, so the columns here are few.
"""

import pytest
import torch

import hal

pytestmark = pytest.mark.slow
THREADS = [32, 48, 64, 96, 128]


def zeros(spec):
    return {name: torch.zeros(weight.shape) for name, weight in spec.tensors().items()}


@pytest.mark.parametrize("rows", [1024, 2048, 5120], ids=["granite_output", "qwen3_output", "qwen3_qkv"])
def test_linear(count_tasks, rows):
    spec = hal.LinearSpec(in_features=64, out_features=rows, dtype=torch.float32)
    linear = hal.get_backend("cpu").build(spec, **zeros(spec))
    for threads in THREADS:
        sharing = count_tasks(threads, lambda: linear(torch.ones(1, 64)))
        assert sharing.barriers == 1 and len(sharing.shared[0]) >= threads and sharing.efficiency > 0.88


@pytest.mark.parametrize(
    ("hidden", "width", "shared"), [(1024, 512, None), (2048, 512, 512)], ids=["granite", "qwen3.5"]
)
def test_moe(count_tasks, hidden, width, shared):
    experts = hal.ExpertsSpec(num_experts=8, top_k=8, hidden_size=hidden, intermediate_size=width, dtype=torch.float32)
    spec = hal.MoESpec(router=hal.RouterSpec(num_experts=8, top_k=8), experts=experts, shared=shared)
    moe = hal.get_backend("cpu").build(spec, **zeros(spec))
    for threads in (32, 96, 128):
        sharing = count_tasks(threads, lambda: moe(torch.ones(1, hidden)))
        assert sharing.barriers == 2 and min(map(len, sharing.shared)) >= threads and sharing.efficiency > 0.8
