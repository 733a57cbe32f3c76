import pytest
import torch
import torch.nn.functional as F

import hal
from hal.testing import sample_weights

SPEC = hal.MLPSpec(16, 24, "float32", has_bias=True)


@pytest.mark.parametrize("shape", [(0, 16), (2, 3, 16), (1030, 16)])
def test_it_is_swiglu(backend, shape):
    w, x = sample_weights(SPEC), torch.randn(shape)
    op = backend.build(SPEC, **w)
    gate, up = F.linear(x, w["w13"], w["b13"]).chunk(2, -1)
    torch.testing.assert_close(op(x), F.linear(F.silu(gate) * up, w["w2"], w["b2"]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(op.weights(), w, atol=0, rtol=0)


def test_it_is_native_wherever_the_experts_are():
    spec = hal.MLPSpec(2048, 768, "bfloat16")
    documents = [hal.get_backend("cpu").capabilities, hal.known_capabilities("ascend")["a2"]]
    assert all(document.supports(spec, strict=True).native for document in documents)


def test_calibration_smooths_both_matrices_as_for_an_expert():
    spec, weights, x = SPEC.replace(quant="w8a8"), sample_weights(SPEC), torch.randn(40, 16)
    dense = hal.quantize(spec, weights, calibration=x)
    stacks = hal.quantize(spec.parts()["expert"], {name: w[None] for name, w in weights.items()}, calibration=x)
    assert "w2_smooth" in dense
    torch.testing.assert_close(dense, {name: stack[0] for name, stack in stacks.items()})
