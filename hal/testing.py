"""Seeded weights and calls for any spec: for a backend's own tests, benchmarks and the trial at build.

This is a quick look at a kernel. `hal conform` is the proof.
"""

from hal.runtime.samples.calls import run_sample
from hal.runtime.samples.compare import compare_samples
from hal.runtime.samples.weights import sample_weights

__all__ = ["compare_samples", "run_sample", "sample_weights"]
