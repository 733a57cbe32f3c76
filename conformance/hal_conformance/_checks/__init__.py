"""The checks that suit any op. One is a function from a `Draw` to calls, registered with the specs that it wants."""

from hal.ops.registry import definitions
from hal.ops.sample import BatchSample
from hal_conformance._checks import (  # noqa: F401 (they register checks)
    extremes,
    general,
    given,
    graph,
    large,
    limits,
    products,
    serving,
    sizes,
)
from hal_conformance._checks.registry import BATCHED, EVERY_OP, UNBATCHED, Check
from hal_conformance._suite import find_suite, suite_of


def checks_of(op: str) -> dict[str, Check]:
    """By name, in the order in which they run."""
    is_batched = issubclass(definitions()[op].sample_type, BatchSample)
    groups = (EVERY_OP, BATCHED if is_batched else UNBATCHED, *suite_of(op).checks)
    found = {check.name: check for group in groups for check in group}
    return {check.name: check for check in sorted(found.values(), key=lambda check: check.turn)}


def all_checks() -> dict[str, Check]:
    return {name: check for op in definitions() if find_suite(op) for name, check in checks_of(op).items()}
