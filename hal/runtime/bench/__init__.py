"""`hal bench`: each op beside its baselines and the device's floors, interleaved so that drift hits them alike."""

from collections.abc import Callable, Iterator, Sequence

import torch

import hal
from hal.runtime.bench import attention, feed_forward
from hal.runtime.bench.case import Case, Options, Suite
from hal.runtime.bench.floors import Floors
from hal.runtime.bench.report import Report, Result
from hal.runtime.bench.timing import call_overhead, measure
from hal.runtime.bench.tuning import tune

__all__ = ["SUITES", "Case", "Options", "run", "tune"]

SUITES: dict[str, Suite] = {
    "experts": feed_forward.EXPERTS,
    "moe": feed_forward.MOE,
    "router": feed_forward.ROUTER,
    "linear": feed_forward.LINEAR,
    "norm": feed_forward.NORM,
    "attention": attention.ATTENTION,
    "qkv": attention.QKV,
    "deltanet": attention.DELTANET,
}


def run(
    backend: hal.Backend, ops: Sequence[str], options: Options, on_case: Callable[[Case], None] = lambda case: None
) -> Report:
    if unknown := [op for op in ops if op not in SUITES]:
        raise hal.InvalidInput(f"op is {unknown[0]!r}; expected one of: {', '.join(SUITES)}")
    floors = Floors(backend, options.dtype)
    results: list[Result] = []
    overhead, skipped = {}, {}

    def cases(op: str) -> Iterator[Case]:
        try:
            overhead[op] = call_overhead(SUITES[op].smallest_call(backend, options), backend)
            yield from SUITES[op].cases(backend, options)
        except hal.Unsupported as error:
            skipped[op] = str(error)

    with torch.inference_mode():
        for op in dict.fromkeys(ops or SUITES):
            for case in cases(op):
                on_case(case)
                results.append(measure(case, backend, floors, options))
                del case  # or its weights would outlive the making of the next case's
    return Report(
        backend=backend.name,
        target=backend.capabilities.target,
        torch_version=torch.__version__,
        threads=torch.get_num_threads(),
        results=results,
        call_overhead_us=overhead,
        skipped=skipped,
    )
