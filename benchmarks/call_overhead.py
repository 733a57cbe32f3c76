"""The cpu backend's call overhead, as `hal bench` measures it, against its target. Exits 1 if that is missed."""

import sys

import report
import torch

import hal
from hal.runtime.bench.case import Options, smallest_call
from hal.runtime.bench.timing import call_overhead

OPS = ("experts", "moe", "router", "linear", "norm")
MICROSECONDS = 15


@torch.inference_mode()
def main() -> None:
    backend, verdicts = hal.get_backend("cpu", strict=True), []
    print(report.heading())
    for op in OPS:
        spent = call_overhead(smallest_call(op, backend, Options()), backend)
        verdicts.append(report.Target(op, spent, MICROSECONDS, at_most=True).verdict)
        print(f"{op:8} {spent:5.1f} us  <= {MICROSECONDS}  {verdicts[-1]}")
    sys.exit("MISSED" in verdicts)


if __name__ == "__main__":
    main()
