"""`hal bench`: each op beside its baselines and the device's floors, interleaved so that drift hits them alike."""

from collections.abc import Callable, Iterator, Sequence

import torch

from hal.core.errors import InvalidInput, Unsupported
from hal.core.types import dtype_name
from hal.ops.registry import definitions
from hal.runtime.backend import Backend
from hal.runtime.bench.case import Case, Options, cases, smallest_call
from hal.runtime.bench.floors import Floors
from hal.runtime.bench.report import Report, Result
from hal.runtime.bench.timing import call_overhead, measure
from hal.runtime.bench.tuning import tune

__all__ = ["Case", "Options", "Report", "run", "tune"]


def run(
    backend: Backend, ops: Sequence[str], options: Options, on_case: Callable[[Case], None] = lambda case: None
) -> Report:
    known = definitions()
    if unknown := [op for op in ops if op not in known]:
        raise InvalidInput(f"op is {unknown[0]!r}; expected one of: {', '.join(known)}")
    floors = Floors(backend, options.dtype)
    results: list[Result] = []
    overhead, skipped = {}, {}

    def supported_cases(op: str) -> Iterator[Case]:
        try:
            overhead[op] = call_overhead(smallest_call(op, backend, options), backend)
            yield from cases(op, backend, options)
        except Unsupported as error:
            skipped[op] = str(error)

    with torch.inference_mode():
        for op in dict.fromkeys(ops or known):
            for case in supported_cases(op):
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
        model=options.model,
        dtype=dtype_name(options.dtype),
    )
