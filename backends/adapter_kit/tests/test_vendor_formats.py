"""The published weight formats on devices that have no arithmetic for them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hal
from hal.testing import compare_samples, run_sample, sample_weights
from hal_backends.biren._stand_in._stock import stock_ops

EVERYWHERE = {torch.float32, torch.bfloat16, torch.uint8, torch.int32, torch.int64, torch.bool}


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.seen |= {leaf.dtype for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor)}
        return out


@pytest.mark.parametrize("name", ["ascend", "corex", "biren"])
def test_each_format_runs_and_replays_with_common_dtypes_and_ops(emulated, name):
    backend, reference = emulated(name).with_kernel("portable"), hal.get_backend("reference")
    for quant in ["fp8+fp8", "fp8_group", "fp8_row", "fp8_tensor", "mxfp8", "mxfp4+int8", "nvfp4", "int4+g32+zero"]:
        spec = hal.ExpertsSpec(3, 2, 136, 72, "bfloat16", quant=quant)
        weights = sample_weights(spec)
        op, expected = backend.build(spec, **weights), run_sample(reference.build(spec, **weights), 5)
        inputs = torch.ones(5, 136).bfloat16(), torch.ones(5, 2), torch.tensor([[0, 2]] * 5)
        with stock_ops(), Dtypes() as dtypes:
            op(*inputs)
        assert torch.float32 in dtypes.seen and dtypes.seen <= EVERYWHERE
        assert compare_samples(spec, run_sample(op, 5, mode="replayed"), expected) is None
