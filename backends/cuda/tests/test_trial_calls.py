"""On a GPU, the trial reaches the tiles and splits that serve real traffic."""

import pytest
import torch

import hal
from hal import testing
from hal.runtime.trial.plan import large_calls, plan
from hal_backends.cuda._gpu import Gpu
from hal_backends.cuda._tiles import H100

GEMMS = [("_gemm", rows) for rows in (16, 32, 64, 128)]


class Listing(Gpu):
    def __init__(self):
        super().__init__(torch.device("cpu"), H100)
        self.seen = set()

    def launch(self, kernel, grid, *args, **options):
        self.seen |= {kernel.fn.__name__, (kernel.fn.__name__, options.get("ROWS"))}


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [
        (hal.ExpertsSpec(32, 2, 2048, 768, "bfloat16"), {"_count", *GEMMS}),
        (hal.LinearSpec(64, 2048, "bfloat16", quant="w8a8"), {*GEMMS}),
        (hal.AttentionSpec(8, 1, 128, "bfloat16"), {"_merge", ("_attend", 16), ("_attend", 128)}),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_the_trial_reaches_every_tile(interpreted, spec, wanted):
    gpu, offer = Listing(), interpreted._offers[spec.op, "triton"]
    interpreted._plugin.gpu = lambda target: gpu
    small, calls = plan(offer.claims, spec)
    op = testing.sample_op(interpreted.with_kernel("triton"), small)
    for tokens, decode, _, context in calls + large_calls(offer.kernel, small):
        testing.run_sample(op, tokens, decode=decode, context=context)
    assert wanted <= gpu.seen
