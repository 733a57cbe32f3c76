"""Every native kernel of the three adapters, against the reference."""

import pytest
import torch
from vendor_cases import CHIPS, assert_right, build, native_cases

import hal
from hal.testing import compare_samples, run_sample, sample_weights


@pytest.mark.parametrize(
    "chip", [pytest.param(c, marks=pytest.mark.slow) if "ascend" in c and "310p" not in c else c for c in CHIPS]
)
def test_every_kernel_is_right_and_gives_its_weights_back(emulated, chip):
    backend, reached = emulated(chip.split("-")[0], **CHIPS[chip]), set()
    for claims, _, spec in native_cases(backend):
        op = build(backend.with_kernel(claims.name, op=claims.op), spec)
        assert_right(backend, op)
        torch.testing.assert_close(op.weights(), sample_weights(spec, seed=3), rtol=0, atol=0)
        reached.add(claims.name)
        for tokens in claims.switches:
            found, expected = (run_sample(o, tokens + 1) for o in (op, build(hal.get_backend("reference"), spec)))
            assert compare_samples(spec, found, expected) is None
    assert reached == {claims.name for claims in backend.capabilities.kernels if claims.native}
