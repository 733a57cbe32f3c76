"""Weights and calls for any spec: for a backend's own tests and tuner, benchmarks and the trial at build.

This is a quick look at a kernel. `hal conform` is the proof.
"""

from hal.runtime.samples.calls import run_sample, sample_call, sample_op, sample_weights
from hal.runtime.samples.compare import compare_samples

__all__ = ["compare_samples", "run_sample", "sample_call", "sample_op", "sample_weights"]
