"""The experts in compressed formats."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import hal
from hal.testing import compare_samples, run_sample, sample_weights


@pytest.mark.parametrize(
    ("chip", "quant", "kernel"),
    [
        ("a2", "int4+g32", "routing_v2_int4"),
        ("950", "int4+g64+zero", "routing_v2_int4"),
        ("950", "fp8+fp8", "routing_v2_fp8"),
        ("950", "fp8_row", "routing_v2_fp8_row"),
        ("950", "fp8_tensor", "routing_v2_fp8_row"),
        ("950", "mxfp4", "routing_v2_mxfp4"),
        ("310p", "w8a8", "argsort_w8a8"),
    ],
)
def test_weights_stay_compressed_and_come_back_exactly(emulated, chip, quant, kernel):
    spec = hal.ExpertsSpec(3, 2, 256, 128, "float16" if chip == "310p" else "bfloat16", quant=quant)
    weights = sample_weights(spec)
    op = emulated("ascend", chip=chip, strict=True).build(spec, **weights)
    assert op.support.kernel == kernel
    expected = run_sample(hal.get_backend("reference").build(spec, **weights), 5)
    assert compare_samples(spec, run_sample(op, 5, mode="replayed"), expected) is None
    torch.testing.assert_close(op.weights(), weights, rtol=0, atol=0)
    held = sum(tensor.nbytes for tensor in tree_leaves([op._kernel.operands, op._kernel.tensors]))
    assert held < 1.25 * sum(tensor.nbytes for tensor in weights.values())


def test_int4_scales_in_the_ops_dtype_are_held_once(emulated):
    spec = hal.ExpertsSpec(2, 1, 128, 128, "bfloat16", quant="int4+g32")
    weights = {name: each.bfloat16() if "scale" in name else each for name, each in sample_weights(spec).items()}
    op = emulated("ascend", strict=True).build(spec, **weights)
    torch.testing.assert_close(op.weights(), weights, rtol=0, atol=0)
    assert not op._kernel.tensors


@pytest.mark.parametrize(
    ("chip", "quant", "reason"),
    [
        ("a3", "fp8+fp8", "only 950 multiplies fp8"),
        ("a3", "int4+zero", "only 950 takes one for each group"),
        ("a3", "int4+int8", "not one for each run of 32"),
        ("950", "fp8", "native as 'fp8+fp8'"),
        ("950", "w8a8", "tiled weights cast back"),
    ],
)
def test_other_formats_are_portable_with_a_reason(chip, quant, reason):
    support = hal.known_capabilities("ascend")[chip].supports(hal.ExpertsSpec(8, 2, 256, 128, "bfloat16", quant=quant))
    assert support.kernel == "portable" and reason in str(support)
